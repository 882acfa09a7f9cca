"""The headline of an ensemble job: its backtest, and the latest round's weights and methods."""

from collections.abc import Iterator

import polars as pl

from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.jobs.ensemble.backtest import FLATTERED_NOTICE
from hubscore.engine.jobs.ensemble.build import EnsembleSummary
from hubscore.engine.jobs.ensemble.options import TRAINED_RECIPE
from hubscore.engine.jobs.evaluation import select_evaluated_rows
from hubscore.engine.jobs.kind import FinishedJob, HeadlineSection
from hubscore.engine.scoring.intervals import compute_ratio_interval
from hubscore.engine.scoring.relative_skill import cap_scores


def build_headline(job: FinishedJob[EnsembleSummary]) -> list[HeadlineSection]:
    """Return the backtest, and the latest round's weights and methods."""
    summary, rows = job.summary, job.load_table("weights")
    latest_round, target_columns = summary["latest_round"], [name for name in [summary["target_column"]] if name]
    if latest_round is not None and (round_column := summary["round_column"]):
        rows = rows.filter(pl.col(round_column).cast(pl.String) == latest_round)
    # A recipe's name can collide with another column's.
    keys = [*target_columns, "model_id"]
    names = {name: f"{name} weight" if name in keys else name for name in summary["recipes"]}
    renamed = rows.with_columns(pl.col("recipe").replace(names))
    weights = renamed.pivot("recipe", index=keys, values="weight", sort_columns=True)
    weights = weights.sort(*target_columns, -pl.col(names.get(TRAINED_RECIPE) or weights.columns[-1]), "model_id")
    methods = rows.select("recipe", *target_columns, "method", "scale", "spread", "n_training_tasks")
    methods = methods.unique(maintain_order=True)
    return [
        *_iter_season_sections(job),
        _build_backtest_section(job),
        HeadlineSection(f"Weights for the round {latest_round}:" if latest_round else "Weights:", weights),
        HeadlineSection(
            "How the members are combined, and the factors by which calibration changed level and width:", methods
        ),
    ]


def _build_backtest_section(job: FinishedJob[EnsembleSummary]) -> HeadlineSection:
    rows = job.load_table("backtest").filter(pl.col("n_tasks") > 0)
    if rows.is_empty():
        return HeadlineSection("There is no backtest yet: no task that the benchmark forecast too has been observed.")
    table = rows.drop("log_offset", "n_tasks", pl.selectors.ends_with("_90"), pl.selectors.starts_with("benchmark_"))
    table = table.select(column for column in table if column.null_count() < len(table))
    text = (
        f"Each recipe as it would have been built at the time: its {job.summary['main_metric']} over the benchmark's, "
        "where under 1 is better. This covers all of the job's rounds and tasks."
    )
    if job.summary.get("flattered"):
        text += f" {FLATTERED_NOTICE}"
    if "lower" in table.columns:
        text += " The intervals are of 95%."
    for row in rows.sort("n_tasks", descending=True).head(1).drop_nulls("benchmark_interval_coverage_95").to_dicts():
        target = f" for {row[column]}" if (column := job.summary["target_column"]) else ""
        text += f" The benchmark's own 95% intervals{target} held {row['benchmark_interval_coverage_95']:.0%}."
    for sentence in job.summary.get("trained_losses", {}).values():
        text += f" The {sentence}."
    return HeadlineSection(text, table)


def _iter_season_sections(job: FinishedJob[EnsembleSummary]) -> Iterator[HeadlineSection]:
    """Yield the backtest of the latest season under the hub's `exclude`, unless that is the job's whole backtest."""
    summary, scores = job.summary, job.load_table("scores")
    roles, metric = ColumnRoles.from_summary(summary, scores.columns), summary["main_metric"]
    if scores.is_empty() or not metric or not roles.round_column:
        return
    evaluated = select_evaluated_rows(scores, roles)
    if len(evaluated.rows) == len(scores):
        return
    tasks, targets = summary["task_columns"], [name for name in [summary["target_column"]] if name]
    rows = evaluated.rows.select("model_id", *tasks, _score=cap_scores(metric, evaluated.rows[metric].to_numpy()))
    benchmarks = rows.rename({"model_id": "benchmark", "_score": "_benchmark"})
    pairs = job.load_table("backtest").select("recipe", *targets, "benchmark")
    paired = pairs.join(rows.rename({"model_id": "recipe"}), ["recipe", *targets], nulls_equal=True)
    paired = paired.join(benchmarks, ["benchmark", *tasks], nulls_equal=True)
    paired = paired.cast({roles.round_column: pl.String})
    rounds = roles.sort_rounds(paired[roles.round_column].unique().drop_nulls())
    sums = paired.group_by(*pairs.columns, roles.round_column).agg(pl.sum("_score", "_benchmark"))
    sums = rounds.to_frame(roles.round_column).join(sums, roles.round_column, maintain_order="left")
    results = []
    for labels, group in sums.partition_by(pairs.columns, as_dict=True).items():
        interval = compute_ratio_interval(group["_score"].to_numpy(), group["_benchmark"].to_numpy(), losses=True)
        results.append((*labels, len(group), *interval))
    if results:
        table = pl.DataFrame(results, [*pairs.columns, "n_rounds", "ratio", "lower", "upper"], orient="row")
        text = f"Each recipe's {metric} over the benchmark's, where under 1 is better. {evaluated.describe()}"
        text += f" {FLATTERED_NOTICE}" * summary.get("flattered", False)
        yield HeadlineSection(text, table.fill_nan(None).sort(*targets, "ratio", "recipe", nulls_last=True))
