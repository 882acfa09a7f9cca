"""The page sections that link submission files, each with what a reader must know before submitting it."""

from collections.abc import Sequence
from urllib.parse import urlencode

from anyio import to_thread

from hubscore.app.pages.data_loader import PageDataLoader
from hubscore.app.service.cached_calls import CachedCall
from hubscore.app.service.job_results import build_result_call, build_submission_file
from hubscore.app.service.submissions import build_hub_file_call
from hubscore.app.store.hubs import StoredHub
from hubscore.app.store.jobs import Job
from hubscore.engine.jobs.kind import HubFile
from hubscore.engine.reports.content import FileLink, Section
from hubscore.engine.reports.descriptions import format_sentence
from hubscore.engine.reports.ensembles import get_recipe_colors
from hubscore.schemas.errors import HubscoreError
from hubscore.schemas.options import SubmissionOptions

type _FileNotes = tuple[str | None, Sequence[str]]  # a name and warnings, or None and the reason that there is no file

_MAX_RECIPES = 6  # each file is built and validated to find its warnings


def list_recipes(job: Job) -> list[str]:
    """Return the recipes of an ensemble job, the primary one first."""
    return list(get_recipe_colors(job.summary))[:_MAX_RECIPES]


async def _load_notes(loader: PageDataLoader, call: CachedCall[HubFile]) -> _FileNotes:
    """Build a file with the same call as its download, which then comes from the cache."""
    try:
        file = await loader.executor.run_read(call)
    except HubscoreError as error:
        if error.status >= 500:
            raise
        return None, [error.detail]
    return file.name, file.warnings


def _build_section(
    title: str, note: str, round_: str | None, path: str, job: Job, notes: dict[str, _FileNotes], warnings: list[str]
) -> Section:
    """Build a section from each recipe's `notes`. A warning that all files share is given once."""
    shared = [text for text in next(iter(notes.values()))[1] if all(text in texts for _, texts in notes.values())]
    files = []
    for recipe, (name, texts) in notes.items():
        own = [format_sentence(text) for text in texts if text not in shared]
        query = urlencode({"recipe": recipe} | ({"round": round_} if round_ else {}))
        link = FileLink(f"File of {recipe}: {name}", f"{path}/submission?{query}", own)
        files.append(link if name else FileLink(f"There is no file of {recipe}.", None, own))
    links = {"The table outliers (CSV)": f"/v1/jobs/{job.id}/outliers?format=csv"} if job.summary["outliers"] else {}
    context = {"target": "", "season": f"round {round_}" if round_ else "", "scale": ""}
    return Section(
        title, [note], links=links, context=context, warnings=[*warnings, *map(format_sentence, shared)], files=files
    )


async def load_hub_files(
    loader: PageDataLoader,
    hub: StoredHub,
    job: Job,
    round_: str | None,
    latest_round: str | None,
) -> Section:
    """Link the hub's complete files of `round_`, as of its current revision. `job` is the run that the page shows."""
    notes = {}
    for recipe in list_recipes(job):
        options = SubmissionOptions(recipe=recipe, round=round_)
        _, call = await to_thread.run_sync(build_hub_file_call, loader.executor.service, hub, options)
        notes[recipe] = await _load_notes(loader, call)
    warnings = []
    if job.revision != hub.revision:
        warnings.append(
            f"The files are of the hub's current revision, {hub.revision}. "
            f"The charts below are of revision {job.revision}, so they may differ."
        )
    if round_ != latest_round:
        warnings.append(f"This is not the hub's latest round, which is {latest_round}.")
    note = (
        "Each file has every target and output type of the round, whatever is chosen above, and passes the hub's "
        "checks."
    )
    return _build_section(
        "Latest file" if round_ == latest_round else "File of this round",
        note,
        round_,
        f"/v1/hubs/{hub.name}",
        job,
        notes,
        warnings,
    )


async def load_job_files(loader: PageDataLoader, job: Job, round_: str | None, is_current: bool) -> Section:
    """Link an ensemble job's own files of `round_`. `is_current` is whether the hub is still at the job's revision."""
    notes = {}
    for recipe in list_recipes(job):
        options = SubmissionOptions(recipe=recipe, round=round_)
        notes[recipe] = await _load_notes(
            loader, build_result_call(loader.executor.service, job, build_submission_file, options)
        )
    warnings = (
        []
        if is_current
        else ["These files are superseded: the hub has changed since this run. The hub's page has the current ones."]
    )
    note = (
        f"Each file has this run's {job.summary['output_type']} forecasts of the round. "
        "The hub's page has the complete file, with every output type."
    )
    return _build_section("This run's file", note, round_, f"/v1/jobs/{job.id}", job, notes, warnings)
