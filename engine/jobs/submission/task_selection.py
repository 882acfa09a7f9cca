"""Which tasks a submission file has. Each function removes tasks from a `Draft`, which records why."""

import polars as pl

from hubscore.engine.hub.columns import parse_series
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.model_tasks import ModelTaskRules, RoundRules, is_listed
from hubscore.engine.jobs.submission.draft import MEMBER_COUNT, MODEL_TASK, SERIES_KEY, TARGET, Draft
from hubscore.engine.jobs.submission.published_layout import PublishedLayout
from hubscore.engine.validation.optional_checks import find_misdated_lines
from hubscore.engine.validation.report import LINE
from hubscore.engine.validation.required_values import find_gaps, list_absent_outputs
from hubscore.engine.validation.rows import OutputRows
from hubscore.schemas.formatting import join_names

DEFAULT_MIN_MEMBERS = 2


def list_mandatory_types(task: ModelTaskRules, config: HubConfig) -> list[str]:
    """Return the output types that `task` requires, unless its targets are optional."""
    has_required_target = all(task.required[name] for name in config.rules.target_keys if name in task.required)
    return [name for name, spec in task.outputs.items() if spec.is_required and has_required_target]


def follow_published_tasks(draft: Draft, layout: PublishedLayout, rules: RoundRules | None) -> None:
    """Keep the published ensemble's targets, output types and horizons, and whatever tasks.json requires."""

    def is_published(*columns: str) -> pl.Expr:
        published = layout.rows.select(columns).unique().with_columns(_found=True)
        found = draft.rows.join(published, list(columns), "left", nulls_equal=True, maintain_order="left")["_found"]
        return pl.lit(found.is_not_null())

    rows = draft.rows
    if not rows.select(is_published(*SERIES_KEY).any()).item():
        return  # as for a job of another output type, or a season with new targets
    has_series = is_published(*SERIES_KEY)
    has_horizon = is_published(*SERIES_KEY, "horizon") | ~has_series if "horizon" in rows else pl.lit(True)
    for task in rules.model_tasks if rules else ():
        matches = task.build_predicate(rules.key_columns if rules else ())
        has_series |= matches & is_listed("output_type", list_mandatory_types(task, draft.config))
        if "horizon" in rows:
            has_horizon |= matches & is_listed("horizon", task.required.get("horizon", ()))
    draft.rows = rows.filter(has_series & has_horizon)
    omitted = rows.filter(~has_series).select(pl.concat_str(SERIES_KEY, separator=" ").str.strip_chars())
    horizons = rows.filter(has_series & ~has_horizon).get_column("horizon", default=pl.Series([], dtype=pl.String))
    names = [*omitted.to_series().unique().sort(), *(f"horizon {h}" for h in horizons.unique().sort())]
    if names:
        draft.notes.append(f"like {layout.description}, the file leaves out {join_names(names, 5)}")


def omit_misdated_tasks(draft: Draft, rules: RoundRules | None) -> None:
    """Omit tasks whose target date is not their horizon's, by validations.yml or else by the members' majority."""
    config, reason = draft.config, "whose target date disagrees with their horizon"
    checks = config.validation_settings.get_checks(draft.round, "validate_model_data").values()
    for check in checks if rules else ():
        lines = find_misdated_lines(check, draft.rows.with_row_index(LINE))
        draft.omit_tasks(pl.int_range(pl.len(), dtype=pl.UInt32).is_in(lines.implode()), reason)
    column = config.find_date_column(name for name in config.columns if name != config.round_column)
    if not column or config.columns.get("horizon") != "integer" or config.columns[column] != "date":
        return
    tasks = draft.rows.unique(draft.task_key, keep="first", maintain_order=True).drop_nulls(["horizon", column])
    dates = tasks.group_by(TARGET, "horizon", column).agg(pl.sum(MEMBER_COUNT))
    if not dates.select(TARGET, "horizon").is_duplicated().any():
        return
    # On a tie, take the date that is nearest to the round's date plus the horizon.
    undated = dates.select(pl.col("horizon").cast(pl.Int64), pl.col(TARGET).alias(config.target_column or TARGET))
    undated = undated.with_columns(pl.lit(config.get_round_date(draft.round), pl.Date).alias("origin_date"))
    distance = (parse_series(dates[column], pl.Date()) - config.get_target_dates(undated)).abs()
    ranked = dates.with_columns(_distance=distance).sort(-pl.col(MEMBER_COUNT), "_distance", column)
    usual = ranked.unique([TARGET, "horizon"], keep="first").select(TARGET, "horizon", _usual_date=column)
    is_usual = pl.col(column) == pl.col("_usual_date")
    # A location may have its own calendar: then all of its members agree on another date.
    others = [name for name in draft.task_key if name != column]
    has_own_date = (pl.col(column).n_unique().over(others) == 1) & (pl.col(MEMBER_COUNT) > 1)
    rows = draft.rows.join(usual, [TARGET, "horizon"], "left", maintain_order="left")
    draft.omit_tasks(rows.select(~is_usual & ~has_own_date).to_series(), reason)


def omit_sparse_tasks(draft: Draft, min_members: int | None, layout: PublishedLayout | None) -> None:
    """Omit tasks with under `min_members` members: by default 2, or 1 where the published ensemble has such tasks."""
    is_sparse = pl.col(MEMBER_COUNT) < (min_members or DEFAULT_MIN_MEMBERS)
    if layout and not min_members and draft.rows.select(is_sparse.any()).item():
        series = [{TARGET: target, "output_type": output_type} for target, output_type in layout.single_member_series]
        is_allowed = pl.struct(SERIES_KEY).is_in(series) if series else pl.lit(False)
        is_sparse &= ~is_allowed
    draft.omit_tasks(is_sparse, f"with fewer than {min_members or DEFAULT_MIN_MEMBERS} members (min_members)")


def assign_model_tasks(draft: Draft, rules: RoundRules) -> None:
    """Add the column `MODEL_TASK`, and omit the tasks that no model task of the round lists."""
    indices = (
        pl.when(task.build_predicate(rules.key_columns), is_listed("output_type", task.outputs)).then(task.index)
        for task in rules.model_tasks
    )
    draft.rows = draft.rows.with_columns(pl.coalesce(indices).alias(MODEL_TASK))
    has_unlisted = [~is_listed(name, rules.get_allowed_values(name)) for name in rules.derived_columns]
    foreign_columns = draft.config.rules.allowed_values.keys() - {*rules.task_columns}
    has_unlisted += [pl.col(name).is_not_null() for name in foreign_columns if name in draft.rows]
    draft.omit_tasks(pl.any_horizontal(pl.col(MODEL_TASK).is_null(), *has_unlisted), "that tasks.json does not list")


def omit_incomplete_tasks(draft: Draft, rules: RoundRules) -> None:
    """Omit the tasks that `req_vals` accepts only beside others that the file lacks."""
    rows = draft.rows.with_row_index(LINE)
    outputs = []
    for task in rules.model_tasks:
        task_rows = rows.filter(task.build_predicate(rules.key_columns))
        outputs += [OutputRows(task, name, task_rows.filter(output_type=name)) for name in task.outputs]
    lines = [rows[LINE].clear(), *(gap.groups["_lines"].explode() for gap in find_gaps(outputs, rules))]
    is_incomplete = rows[LINE].is_in(pl.concat(lines).implode())
    # An optional output type becomes required in every model task once the file has it.
    required_types = {output.output_type for output in outputs if output.spec.is_required}
    absent_types = {output.output_type for output in list_absent_outputs(outputs, rules)} - required_types
    reason = "that tasks.json accepts only together with tasks that the file lacks (req_vals)"
    draft.omit_tasks(is_incomplete | rows["output_type"].is_in(list(absent_types)), reason)
