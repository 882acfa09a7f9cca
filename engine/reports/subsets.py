"""The report section on a subset job's choice: its score by ensemble size, and its members."""

import polars as pl

from hubscore.engine.jobs.scales import get_job_scale
from hubscore.engine.jobs.subset.summary import SubsetSummary
from hubscore.engine.reports.content import Chart, Column, ReportTable, Section
from hubscore.engine.reports.descriptions import describe_job_filters, format_metric, format_scale
from hubscore.engine.reports.figures import models, series
from hubscore.engine.reports.filters import JobView

_SCORE_LABELS = {"score": "selection", "holdout_score": "holdout"}
_LEFT_OUT_DESCRIPTIONS = {
    "no_draws": "has no draws",
    "no_likelihood": "has no finite likelihood",
    "no_weight": "has no base weight",
    "min_coverage": "forecast too few of the tasks",
    "available_in": "did not submit in the required round",
}


def build_size_section(view: JobView[SubsetSummary], notes: list[str]) -> Section:
    """Build the section from a subset job's `evaluation` and `members` tables, to which filters do not apply."""
    summary, evaluation, members = view.job.summary, view.job.load_table("evaluation"), view.job.load_table("members")
    # mae and wis scores are stored as negated losses; r2_bias is not a loss.
    is_loss = summary["objective"] != "r2_bias"
    scores = [name for name in _SCORE_LABELS if name in evaluation and evaluation[name].null_count() < len(evaluation)]
    evaluation = evaluation.with_columns(pl.col(scores).abs() if is_loss else pl.col(scores))
    loss_name = f"{format_metric(summary['objective'])} over the mean observation"
    name = loss_name if is_loss else "R² less a penalty for bias"
    direction = f"{'lower' if is_loss else 'higher'} is better"
    caption = f"The first N members' ensemble, on all the job's tasks; {direction}. The dash marks the chosen size."
    if not summary["in_sample"]:
        caption += " The holdout is other weeks, so compare its shape with the selection's, not its height."
    lines = {_SCORE_LABELS[score]: evaluation.select(x="n", y=score) for score in scores}
    blocks: list[Chart | ReportTable] = []
    if lines:
        figure = series.plot_score_by_size(lines, summary["optimal_n"], name)
        blocks.append(Chart("Score against size", caption, figure))
    selected = members.filter("selected")
    top = selected.head(models.MAX_MODELS // 2)
    caption = "Each chosen member's share of the ensemble." + f" The first {len(top)}." * (len(top) < len(selected))
    figure = models.plot_weights(top["model_id"].to_list(), {"weight": list(top["weight"])})
    blocks.append(Chart("Weights", caption, figure))
    columns = [
        Column("model_id", "Model", "text" if summary["output_type"] == "sample" else "model"),
        Column("rank", "Rank"),
        Column("selected", "Chosen", "text"),
        Column("weight", "Weight, %", "fine_percent"),
        Column("likelihood", "Log-likelihood"),
        Column("seed", "Seed"),
        Column("left_out", "Left out because it", "text"),
    ]
    if "left_out" in members:  # jobs of early releases lack it
        members = members.with_columns(pl.col("left_out").replace(_LEFT_OUT_DESCRIPTIONS))
    blocks.append(ReportTable.from_frame("Members", "In the order in which they join.", members, columns))
    columns = [Column("n", "Members"), *(Column(score, _SCORE_LABELS[score].capitalize()) for score in scores)]
    columns.append(Column("ess", "Effective size"))
    blocks.append(ReportTable.from_frame("Sizes", f"{name}; {direction}.", evaluation, columns))
    scope = "; ".join(["all tasks of the job, whatever is chosen above", *describe_job_filters(view.job.request)])
    context = {
        "target": "all targets of the job",
        "season": "all its rounds",
        "scale": format_scale(get_job_scale(view.job.request)),
    }
    return Section("Size and members", notes, blocks, context=context, scope=scope)
