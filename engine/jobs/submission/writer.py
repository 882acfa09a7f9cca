"""Assembly of one round's submission file from ensemble jobs, one for each output type."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import polars as pl

from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub
from hubscore.engine.hub.members import HUBSCORE_TEAM
from hubscore.engine.hub.model_tasks import RoundRules
from hubscore.engine.jobs.ensemble.build import EnsembleSummary
from hubscore.engine.jobs.ensemble.options import DEFAULT_RECIPES, EQUAL_RECIPE, TRAINED_RECIPE, get_round_labels
from hubscore.engine.jobs.kind import FinishedJob, HubFile
from hubscore.engine.jobs.submission import output_ids, task_selection
from hubscore.engine.jobs.submission.compositions import label_compositions, omit_partial_compositions
from hubscore.engine.jobs.submission.draft import MEMBER_COUNT, MODEL_TASK, Draft, format_tasks
from hubscore.engine.jobs.submission.encoding import encode_draft, select_format, validate_encoded_file
from hubscore.engine.jobs.submission.published_layout import PublishedLayout, read_published_layout
from hubscore.engine.jobs.submission.round_members import read_round_members
from hubscore.engine.jobs.submission.task_selection import DEFAULT_MIN_MEMBERS
from hubscore.engine.jobs.submission.values import conform_values
from hubscore.engine.selection.selection import NothingToScoreError, select_inventory
from hubscore.schemas.errors import InvalidInputError, NotFoundError
from hubscore.schemas.formatting import format_count, join_names
from hubscore.schemas.options import PROBABILITY_TYPES, EnsembleOptions, SubmissionOptions


@dataclass(frozen=True)
class EnsembleSource:
    """The ensembles of one output type."""

    options: EnsembleOptions  # with `output_type`
    load_round: Callable[[str], FinishedJob[EnsembleSummary]]  # its tables have at least that round


def build_job_submission(job: FinishedJob[EnsembleSummary], hub: Hub, options: SubmissionOptions) -> HubFile:
    """Build the file of one job's output type. `hub` is at the job's revision."""
    output_type, recipe = job.summary["output_type"], select_recipe(job.summary["recipes"], options.recipe)
    if options.whole and output_type in PROBABILITY_TYPES:
        raise InvalidInputError(f"whole cannot be used with output type {output_type}, whose values are probabilities")
    job_options = EnsembleOptions.model_validate({**job.request, "output_type": output_type})
    round_id = select_round(hub, [job_options], options)
    layout = read_published_layout(hub, round_id) if options.layout == "published" else None
    return assemble_file(hub, [EnsembleSource(job_options, lambda _: job)], recipe, round_id, layout, options)


def select_recipe(recipes: Sequence[str], requested: str | None) -> str:
    if requested is None and (len(recipes) == 1 or TRAINED_RECIPE in recipes):
        return TRAINED_RECIPE if TRAINED_RECIPE in recipes else recipes[0]
    if requested is None or requested not in recipes:
        raise InvalidInputError(f"recipe must be one of the job's recipes: {', '.join(recipes)}")
    return requested


def select_round(hub: Hub, jobs: Iterable[EnsembleOptions], options: SubmissionOptions) -> str:
    """Return the requested round, or else the latest in which some task has enough members."""
    if not hub.config.round_column:
        raise InvalidInputError("a submission is the file of one round, but the hub has no round column")
    rounds = get_round_labels(hub.inventory)
    if options.round:
        if options.round not in rounds:
            raise NotFoundError(f"the hub has no forecasts for the round {options.round}")
        return options.round
    selected: list[tuple[EnsembleOptions, set[str]]] = []
    for job in jobs:
        try:
            selected.append((job, set(get_round_labels(select_inventory(hub, job)))))
        except NothingToScoreError:
            continue
    candidates = [(round_id, job) for round_id in reversed(rounds) for job, labels in selected if round_id in labels]
    # Even where one member suffices for a task, one team's early submission does not start the next round.
    for round_id, job in candidates:
        members = read_round_members(hub, job, round_id)
        if members and (members.count_members()[MEMBER_COUNT] >= (options.min_members or DEFAULT_MIN_MEMBERS)).any():
            return round_id
    if not candidates:
        raise NotFoundError("no member has submitted a forecast")
    return candidates[0][0]


def get_default_model_id(recipe: str) -> str:
    return f"{HUBSCORE_TEAM}-{re.sub('[^A-Za-z0-9]', '_', recipe)}"


def assemble_file(
    hub: Hub,
    sources: Sequence[EnsembleSource],
    recipe: str,
    round_id: str,
    layout: PublishedLayout | None,
    options: SubmissionOptions,
) -> HubFile:
    """Build and validate the file. Raise `InvalidInputError`, naming the check, if the hub would refuse it."""
    config, rules = hub.config, _get_round_rules(hub.config, round_id)
    file_format = select_format(config, rules, options.format)
    parts = [part for source in sources if (part := _read_source(hub, source, recipe, round_id))]
    if not parts:
        raise NotFoundError(f"recipe {recipe} has no ensemble for the round {round_id}")
    rows = pl.concat(part.rows for part in parts)
    absent_columns = [name for name in (rules.task_columns if rules else ()) if name not in rows]
    draft = Draft(rows.with_columns(pl.lit(None, pl.String).alias(name) for name in absent_columns), config, round_id)
    _select_tasks(draft, rules, layout, options.min_members)
    if draft.rows.is_empty():
        raise InvalidInputError(f"no task of the round {round_id} remains: {'; '.join(draft.iter_omission_warnings())}")
    conform_values(draft, rules, layout, options.whole)
    if layout:
        draft.warnings += _compare_with_published(draft, layout, recipe, options)

    model_id, content = options.model_id or get_default_model_id(recipe), encode_draft(draft, rules, file_format)
    # The round label comes from the hub, so sanitize it against path traversal and header injection.
    name = f"{re.sub(r'[^A-Za-z0-9_+.-]', '_', round_id)}-{model_id}.{file_format}"
    if rules:
        validate_encoded_file(draft, rules, name, model_id, content)
    outliers = pl.concat(part.outliers for part in parts).join(draft.rows, draft.task_key, "semi", nulls_equal=True)
    warnings = [*draft.iter_omission_warnings(), *draft.warnings, *_describe_outliers(outliers, recipe)]
    warnings += [loss for part in parts for loss in part.trained_losses if recipe == TRAINED_RECIPE]
    return HubFile(
        name,
        content,
        round=round_id,
        recipe=recipe,
        model_id=model_id,
        omitted_task_count=draft.omitted_counts.total(),
        outlier_models=tuple(outliers["model_id"].unique().sort()),
        warnings=tuple(dict.fromkeys(warnings)),
        notes=tuple(dict.fromkeys(draft.notes)),
    )


def _get_round_rules(config: HubConfig, round_id: str) -> RoundRules | None:
    """Return the round's rules, or None without tasks.json. A target date beside a horizon counts as derived."""
    if not config.rules.rounds:
        return None
    if not (rules := config.rules.get_round_rules(round_id)):
        raise InvalidInputError(f"the file would fail round_id_valid: tasks.json does not list the round {round_id}")
    date_column = config.find_date_column(rules.key_columns)
    is_derived = date_column and all(
        task.allowed[date_column] == (None,) or task.allowed.get("horizon", (None,)) != (None,)
        for task in rules.model_tasks
    )
    if (
        date_column
        and is_derived
        and not any(task.required[date_column] not in ((), (None,)) for task in rules.model_tasks)
    ):
        return replace(rules, derived_columns=(*rules.derived_columns, date_column))
    return rules


@dataclass(frozen=True)
class _SourceRows:
    rows: pl.DataFrame
    outliers: pl.DataFrame
    trained_losses: list[str]


def _read_source(hub: Hub, source: EnsembleSource, recipe: str, round_id: str) -> _SourceRows | None:
    if not (members := read_round_members(hub, source.options, round_id)):
        return None
    config, job = hub.config, source.load_round(round_id)
    is_in_round = pl.col(config.round_column or "").cast(pl.String) == round_id
    rows = job.load_table("ensemble").filter(is_in_round, model_id=recipe).drop("model_id")
    if rows.is_empty():
        return None
    weights = (source.options.recipes or DEFAULT_RECIPES)[recipe].weights
    weighted = {model for model, weight in weights.items() if weight} if isinstance(weights, dict) else None
    # Weights that name one model ask for that model's forecast.
    counts = members.count_members(weighted if weighted and len(weighted) > 1 else None)
    keys = [name for name in counts.columns if name != MEMBER_COUNT]
    rows = format_tasks(rows, config).join(counts, keys, "left", nulls_equal=True, maintain_order="left")
    rows = rows.select(*keys, pl.col("output_type_id").cast(pl.String), "value", pl.col(MEMBER_COUNT).fill_null(0))
    outliers = (
        job.load_table("outliers").filter(is_in_round).with_columns(output_type=pl.lit(job.summary["output_type"]))
    )
    outliers = format_tasks(outliers, config).select(*keys, pl.col("model_id", "left_out_of").cast(pl.String))
    return _SourceRows(rows, outliers, list(job.summary.get("trained_losses", {}).values()))


def _select_tasks(
    draft: Draft, rules: RoundRules | None, layout: PublishedLayout | None, min_members: int | None
) -> None:
    if layout:
        task_selection.follow_published_tasks(draft, layout, rules)
    task_selection.omit_misdated_tasks(draft, rules)
    label_compositions(draft)
    task_selection.omit_sparse_tasks(draft, min_members, layout)
    if not rules:
        draft.rows = draft.rows.with_columns(pl.lit(0).alias(MODEL_TASK))
        return
    task_selection.assign_model_tasks(draft, rules)
    output_ids.conform_ids(draft, rules)
    previous_row_count = None
    while len(draft.rows) != previous_row_count:  # each omission can cause others
        previous_row_count = len(draft.rows)
        omit_partial_compositions(draft)
        task_selection.omit_incomplete_tasks(draft, rules)
        if len(draft.rows) == previous_row_count:
            output_ids.omit_uneven_samples(draft, rules)
    output_ids.renumber_samples(draft, rules)


def _compare_with_published(
    draft: Draft, layout: PublishedLayout, recipe: str, options: SubmissionOptions
) -> Iterable[str]:
    single_count = draft.rows.filter(pl.col(MEMBER_COUNT) == 1).n_unique(draft.task_key)
    if single_count and not options.min_members:
        yield (
            f"the file has {format_count(single_count, 'task')} with only one member, since {layout.description} has "
            "such tasks; min_members=2 omits them"
        )
    if recipe == EQUAL_RECIPE and layout.round == draft.round and not options.whole:
        is_comparable = pl.col("output_type") != "sample"
        pairs = draft.rows.filter(is_comparable).join(
            layout.rows, [*draft.task_key, "output_type_id"], nulls_equal=True
        )
        if count := len(pairs.filter(~pl.col("value").is_close(pl.col("value_right"), rel_tol=1e-6, abs_tol=1e-9))):
            yield f"the file differs from {layout.description} in {count:,} of the {len(pairs):,} values that both have"


def _describe_outliers(outliers: pl.DataFrame, recipe: str) -> Iterable[str]:
    is_excluded = pl.col("left_out_of").str.split(", ").list.contains(recipe).fill_null(False)
    for (excluded,), rows in outliers.group_by(is_excluded):
        models, treatment = (
            join_names(rows["model_id"].unique().sort().to_list()),
            "excludes" if excluded else "includes",
        )
        yield f"the file {treatment} {format_count(len(rows), 'outlying forecast')} of {models}: see the table outliers"
