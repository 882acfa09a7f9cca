"""The short answer of an importance job: whom to drop, whom to add, and who duplicates whom."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.hub.columns import format_value
from hubscore.engine.ingestion.reserved_columns import get_result_task_columns
from hubscore.engine.jobs.aggregates import add_verdict, build_ranking_notes, get_default_interval
from hubscore.engine.jobs.evaluation import EvaluatedRows, describe_scope, select_evaluated_rows
from hubscore.engine.jobs.importance.aggregate import aggregate_importance, find_dominant_tasks
from hubscore.engine.jobs.importance.compute import ImportanceSummary
from hubscore.engine.jobs.importance.pairs import aggregate_evaluated_pairs
from hubscore.engine.jobs.kind import FinishedJob, HeadlineSection
from hubscore.schemas.aggregates import ImportanceAggregate

_PAIRS_PER_TARGET = 5


def build_headline(job: FinishedJob[ImportanceSummary]) -> list[HeadlineSection]:
    """Rank the members by relative importance, and state whether each clearly improves the ensemble."""
    rows, metric = job.load_table("importance"), job.summary["metric"]
    roles = ColumnRoles.from_summary(job.summary, rows.columns)
    evaluated = select_evaluated_rows(rows, roles)
    subject = "the ensemble's"
    if job.request.get("importance_algorithm") == "lasomo":
        subject = "on average, over subsets of the other members, their ensemble's"
    text = (
        f"Models by relative importance: how much each lowers {subject} {metric}, as a share of the "
        f"ensemble's. Above zero, the model helps. {describe_scope(evaluated, roles, job.request)}"
    )
    sections = list(_build_ranking_sections(text, evaluated.rows, roles, "hurts", "helps"))
    if job.request.get("additions"):
        rows = select_evaluated_rows(job.load_table("additions"), roles, evaluated.season).rows
        if rows["importance"].null_count() == len(rows):
            sections.append(HeadlineSection("No other model forecast these tasks, so there is no candidate to add."))
        else:
            text = (
                f"Non-members by how much each would lower the ensemble's {metric} if it alone were added, in the "
                "rounds in which it was not a member."
            )
            sections += _build_ranking_sections(text, rows, roles, "would hurt", "would help")
    if job.request.get("pairs"):
        sections += _build_pair_sections(job.load_table("pair_sums"), roles, evaluated)
    return sections


def describe_task(row: Mapping[str, Any], task_columns: Sequence[str]) -> str:
    """Name a task by the values of its columns in `row`."""
    return ", ".join(f"{name} {format_value(row[name])}" for name in task_columns if row.get(name) is not None)


def _build_ranking_sections(
    text: str, rows: pl.DataFrame, roles: ColumnRoles, below: str, above: str
) -> Iterator[HeadlineSection]:
    options = ImportanceAggregate(interval=get_default_interval(roles))
    ranking = aggregate_importance(rows, options, roles).filter(pl.col("n") > 0)
    ranking = add_verdict(ranking, "relative_importance", 0, below, above)
    keys = ranking.columns[1 : ranking.columns.index("importance")]
    relative_columns = ("relative_importance", "lower", "upper", "verdict", "max_task_share")
    table = ranking.select(*keys, "rank", "model_id", *relative_columns, "coverage", "importance", "score", "n")
    yield HeadlineSection(" ".join([text, *build_ranking_notes(ranking, options)]), table)
    task_columns = get_result_task_columns(rows.columns)
    for row in find_dominant_tasks(rows, roles).iter_rows(named=True):
        share, task = f"{row['max_task_share']:.0%}", describe_task(row, task_columns)
        yield HeadlineSection(f"One task gives {share} of the absolute importance of {row['model_id']}: {task}.")


def _build_pair_sections(sums: pl.DataFrame, roles: ColumnRoles, evaluated: EvaluatedRows) -> Iterator[HeadlineSection]:
    pairs = aggregate_evaluated_pairs(sums, roles, evaluated.season, get_default_interval(roles))
    targets = [name for name in [roles.target_column] if name and name in pairs.columns]
    within = targets or pl.lit(0)
    # A pair that shares few tasks can have any interaction by chance.
    pairs = pairs.filter(pl.col("n_tasks") >= ImportanceAggregate().min_coverage * pl.max("n_tasks").over(within))
    pairs = pairs.sort(*targets, -pl.col("relative_interaction"), nulls_last=True, maintain_order=True)
    if len(pairs := pairs.filter(pl.int_range(pl.len()).over(within) < _PAIRS_PER_TARGET)):
        text = (
            "Pairs of members with the largest interaction. Above zero, the two cover for each other: dropping both "
            "costs more than the sum of dropping each."
        )
        yield HeadlineSection(text, pairs)
