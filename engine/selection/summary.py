"""Summary fields and warnings that every job reports about its hub and selection."""

from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from itertools import groupby
from typing import Any, NotRequired, TypedDict

import polars as pl

from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.hub.members import NO_METADATA_MESSAGE, describe_membership
from hubscore.engine.hub.seasons import Evaluation, get_season_rounds, get_seasons
from hubscore.engine.selection.evaluation import parse_exclude, resolve_evaluation
from hubscore.engine.selection.matching import detect_unit_mismatch
from hubscore.engine.selection.selection import build_setting_predicates, get_excluded_combinations, get_listed_models
from hubscore.engine.selection.unmatched_values import describe_unmatched_values
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.formatting import join_names
from hubscore.schemas.options import JobOptions, MemberOptions, OutputType

_REPORTED_COLUMNS = ("horizon", "location")  # the summary reports their values that are never observed
_REPORTING_DELAY = timedelta(days=14)  # a date is overdue after this delay, or once a later one is observed


type TaskValue = tuple[str | None, str | None, str | None]  # target, column, value


class JobSummary(TypedDict):
    """The summary fields of every job kind. Each kind's summary extends it."""

    output_type: OutputType
    models: list[str]
    n_tasks: int
    exclusions: dict[str, int]  # forecast counts by reason
    warnings: list[str]
    observed_values: NotRequired[list[TaskValue]]  # only in the summaries of parts
    # `finalize_summary` adds the remaining fields after the parts are merged.
    task_columns: NotRequired[list[str]]
    round_column: NotRequired[str | None]
    target_column: NotRequired[str | None]
    round_order: NotRequired[list[str] | None]  # None unless the rounds are strings
    targets: NotRequired[list[str]]
    evaluation: NotRequired[Evaluation]  # the hub's settings, with each season cut to the job's rounds
    membership: NotRequired[str]  # only for kinds that have members


def list_task_values(tasks: pl.DataFrame, config: HubConfig) -> list[TaskValue]:
    """Return the sorted distinct values of `tasks` by target and column. Column None holds the last target date."""
    target = pl.col(config.target_column or "") if config.target_column in tasks.columns else pl.lit(None)
    columns = [column for column in _REPORTED_COLUMNS if column in tasks.columns]
    values = pl.col(columns).drop_nulls().unique().sort().cast(pl.String)
    dated = tasks.with_columns(_date=config.get_target_dates(tasks))
    targets = dated.group_by(_target=target.cast(pl.String)).agg(pl.max("_date").cast(pl.String), values).rows()
    entries: list[TaskValue] = []
    for name, last_date, *value_lists in sorted(targets, key=lambda row: row[0] or ""):
        entries.append((name, None, last_date))
        for column, items in zip(columns, value_lists, strict=True):
            entries += [(name, column, value) for value in items]
    return entries


def detect_row_unit_mismatch(hub: Hub, row: Mapping[str, Any], output_type: OutputType) -> str | None:
    """Return `detect_unit_mismatch` for the target and round of a task's `row`."""
    target, round_ = (row.get(name or "") for name in (hub.config.target_column, hub.config.round_column))
    return detect_unit_mismatch(hub, target, hub.config.get_output_spec(target, round_, output_type), output_type)


def finalize_summary(
    hub: Hub, options: JobOptions, inventory: Inventory, exclusions: pl.DataFrame, summary: JobSummary
) -> dict[str, Any]:
    """Add the common fields and warnings to a job kind's `summary`, without reading forecasts.

    Only the task columns and `reason` of `exclusions` are used, so it may be deduplicated.
    """
    config, fields = hub.config, summary.copy()
    observed = fields.pop("observed_values", None)
    warnings = [*fields["warnings"], *hub.notes, *_iter_hub_warnings(hub, options, inventory)]
    reasons = set(exclusions["reason"].unique()) if len(exclusions) else set()
    if "out_of_bounds" in reasons:
        tasks = exclusions.filter(reason="out_of_bounds")
        first_rows = tasks.unique(config.target_column, keep="first") if config.target_column else tasks.head(1)
        for row in sorted(first_rows.iter_rows(named=True), key=str):
            warnings.append(detect_row_unit_mismatch(hub, row, inventory.output_type) or "")
    if "unobserved" in reasons and observed is not None:
        # Forecasts that were excluded for other reasons did have an observation.
        if other_reasons := list(reasons - {"ignored", "unobserved"}):
            observed = [*observed, *list_task_values(exclusions.filter(pl.col("reason").is_in(other_reasons)), config)]
        warnings += _iter_unobserved_warnings(hub, options, exclusions.filter(reason="unobserved"), observed)
    if isinstance(options, MemberOptions):
        fields["membership"] = _describe_job_membership(hub, options)
        if config.tasks and not config.non_members and fields["membership"] == NO_METADATA_MESSAGE:
            warnings.append(NO_METADATA_MESSAGE)
        if options.kind != "ensemble" and len(methods := inventory.count_published_methods()) > 1:
            names = " and the ".join(method.replace("_", " ") for method in methods)
            warnings.append(f"the hub used the {names} in these rounds, but a job has one method: filter by round")
    return {
        **fields,
        "task_columns": get_task_columns(config.columns),
        "round_column": config.round_column,
        "target_column": config.target_column,
        "round_order": inventory.rounds.to_list() if inventory.rounds.dtype == pl.String else None,
        "targets": inventory.targets,
        "evaluation": build_job_evaluation(hub, inventory),
        "warnings": list(dict.fromkeys([*warnings, *_iter_evaluation_warnings(hub, inventory)])),
    }


def build_job_evaluation(hub: Hub, inventory: Inventory) -> Evaluation:
    """Return the hub's evaluation settings for a job that read `inventory`, so that its tables can be read alone."""
    evaluation = resolve_evaluation(hub)
    rounds = get_season_rounds(inventory, evaluation["seasons"])
    return evaluation | {"seasons": {name: {"from": items[0], "to": items[-1]} for name, items in rounds.items()}}


def _iter_evaluation_warnings(hub: Hub, inventory: Inventory) -> Iterator[str]:
    configured = hub.config.evaluation
    if configured.get("seasons") and len(inventory.rounds):
        last_round = inventory.rounds.cast(pl.String)[-1]
        if not any(
            last_round in rounds for rounds in get_season_rounds(inventory, get_seasons(hub.inventory)).values()
        ):
            yield f"round {last_round} is in none of the hub's evaluation.seasons, so no season's ranking includes it"
    exclude, setting = configured.get("exclude", []), "the hub's evaluation.exclude"
    try:
        build_setting_predicates(hub, exclude, setting)
        yield from describe_unmatched_values(hub, parse_exclude(exclude), setting)
    except InvalidInputError as error:  # it was set before the hub had its present columns
        yield f"a condition of the hub's evaluation.exclude is not applied. {error.detail}"


def _describe_job_membership(hub: Hub, options: MemberOptions) -> str:
    if get_listed_models(options.filter.get("model_id")):
        return "Members are the models that the job's filter lists."
    if options.members == "all":
        return "Members are all models but the hub's own ensembles and its non_members."
    return describe_membership(hub.config)


def _iter_hub_warnings(hub: Hub, options: JobOptions, inventory: Inventory) -> Iterator[str]:
    scope, rounds = hub.inventory, inventory.rounds
    scope = scope.filter_entries(pl.col(rounds.name).is_in(rounds.implode())) if len(rounds) else scope
    yield from describe_unmatched_values(hub, [options.filter], "filter", scope)
    yield from describe_unmatched_values(hub, get_excluded_combinations(options), "exclude", scope)
    yield from describe_unmatched_values(hub, parse_exclude(hub.config.ignore), "the hub's ignore")
    for source, versions in (("oracle", hub.observations.oracle), ("time series", hub.observations.series)):
        if len(versions) and "location" in hub.config.columns and "location" not in versions.columns:
            yield f"the {source} has no location column, so all locations share each observation"


def _iter_unobserved_warnings(
    hub: Hub, options: JobOptions, tasks: pl.DataFrame, observed: list[TaskValue]
) -> Iterator[str]:
    """Yield a warning for each target, and each horizon and location of one, that has no overdue task observed."""
    config = hub.config
    observed_keys = {tuple(row) for row in observed}  # JSON converts the tuples to lists
    cutoffs = [(options.as_of or date.today()) - _REPORTING_DELAY]
    cutoffs += [date.fromisoformat(value) for _, column, value in observed_keys if column is None and value]
    if not (is_past := config.get_target_dates(tasks) <= max(cutoffs)).any():
        return
    unobserved = (row for row in list_task_values(tasks.filter(is_past), config) if row not in observed_keys)
    targets = {row[0] for row in observed_keys}
    for (name, column), rows in groupby(unobserved, lambda row: row[:2]):
        if name not in targets and not column:
            yield f"target {name!r} is never observed, though its dates are past" if name else "nothing is observed"
        elif name in targets and column:
            listed = join_names([row[2] for row in rows])
            yield f"{column} {listed}{f' of {name!r}' if name else ''} is never observed, though its dates are past"
