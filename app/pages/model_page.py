"""The page of one model: its skill and effect on the ensemble, their breakdowns, its forecasts and its calibration."""

from dataclasses import replace

from hubscore.app.pages import fragments
from hubscore.app.pages.data_loader import PageDataLoader
from hubscore.app.pages.fragments import RankingResult
from hubscore.app.pages.hub_view import ADDITIONS, IMPORTANCE, SKILL, HubView
from hubscore.app.pages.page import Page, encode_labels
from hubscore.app.pages.submission_status import get_refused_rounds
from hubscore.app.service import executor
from hubscore.app.store.hubs import StoredHub
from hubscore.engine.reports.content import Section
from hubscore.engine.reports.filters import ReportFilter
from hubscore.engine.reports.model_details import Breakdowns, build_breakdown_sections, build_model_stats
from hubscore.schemas.errors import NotFoundError
from hubscore.schemas.formatting import format_count


async def build_model_page(loader: PageDataLoader, hub: StoredHub, filters: ReportFilter, model: str) -> Page:
    view = await HubView.load(loader, hub, filters, model)
    refused_count = sum(name == model for name, _ in get_refused_rounds(await view.load_refusals()))
    has_forecasts = any(model in target.last_rounds for target in view.outline.targets.values())
    if not (has_forecasts or refused_count or model in view.outline.descriptions):
        raise NotFoundError(f"the hub has no model {model[:200]!r}")
    load, labels = loader.load_fragment, encode_labels(view.labels)
    results = await view.load_rankings(SKILL, IMPORTANCE)
    skill, importance = (result.ranking for result in results)

    by_skill: Breakdowns = {}
    if (scores_job := view.find_job("scores")) and skill:
        by_skill = await load(
            scores_job, fragments.compute_skill_by_dimension, scores_job.id, view.get_job_filters(scores_job)
        )
    by_importance: Breakdowns = {}
    extremes: list[Section] = []
    absence = ""
    if (job := view.find_job("importance")) and importance and importance.find_row(model):
        by_importance, extremes = await load(
            job, fragments.compute_model_effects, job.id, view.get_job_filters(job), model, labels
        )
    else:
        absence = await _explain_no_importance(view, model, results[1])
    additions = None
    if model not in (await view.load_roles()).members:
        additions = (await view.load_rankings(ADDITIONS))[0].ranking
    forecast_sections: list[Section] = []
    if view.target.output_types:
        output_type = scores_job.summary["output_type"] if scores_job else view.target.output_types[0]
        arguments = hub.id, hub.revision, model, output_type, replace(view.shown, scale=None), labels
        forecast_sections = await load(hub.revision, fragments.compute_forecast_sections, *arguments)

    metric = ranking.metric if (ranking := skill or importance) else None
    generator = build_breakdown_sections(model, by_skill, by_importance, metric, view.labels)
    breakdowns = await executor.run_in_thread(executor.COMPUTE_THREADS, lambda: list(generator))
    return view.build_page(
        [*forecast_sections[:1], *breakdowns, *extremes, *forecast_sections[1:]],
        results,
        title=model,
        subtitle=view.outline.descriptions.get(model, ""),
        algorithm=importance.algorithm if importance else "lomo",
        notices=[f"Refused: {format_count(refused_count, 'file')} of this model. The hub's Data page has the causes."]
        * bool(refused_count),
        stats=list(build_model_stats(model, skill, importance, additions, absence)),
        model=model,
        models=sorted({model, *view.target.last_rounds}, key=str.casefold),
    )


async def _explain_no_importance(view: HubView, model: str, importance: RankingResult) -> str:
    """Return the reason that `model` has no importance in the selected tasks."""
    roles, job = await view.load_roles(), view.find_job("importance")
    period = (
        "these rounds" if view.shown.is_narrowed or not view.shown.season_name else f"the season {view.shown.season}"
    )
    if roles.labels.get(model) == "ensemble":
        return "It is the hub's published ensemble, and only members have an importance."
    if model in roles.ineligible:
        return "It is never a member: it is one of the hub's own ensembles, or among the hub's non_members."
    if model not in roles.labels:
        designation = "It is designated as a member, but the" if model in view.outline.designated else "The"
        return f"{designation} hub has no forecast of this target from it in {period}."
    if model not in roles.members | roles.former_members:
        if model in view.outline.designated:
            return f"It is designated now, but the hub's ensemble did not include it in {period}."
        return f"It was not a member of the ensemble in {period}, and only members have an importance."
    if not job or importance.is_refused:
        return importance.cause
    reasons = await view.loader.load_fragment(
        job, fragments.compute_model_exclusions, job.id, view.get_job_filters(job), model
    )
    reasons = reasons or "It has none in the tasks that are shown and that the analysis selects."
    return f"It is a member, but has no scored forecast here. {reasons}"
