"""The report section and the key statistic on how well the published ensemble is reproduced, round by round."""

import polars as pl

from hubscore.engine.reports.content import UNSCALED, Chart, Column, KeyStat, ReportTable, Section
from hubscore.engine.reports.descriptions import format_method
from hubscore.engine.reports.figures.series import plot_agreement_by_round
from hubscore.schemas.formatting import format_count, join_names

_TITLE = "Agreement with the published ensemble"
_EXACT_AGREEMENT = 0.99
_AGREEMENT = (pl.col("agreement") * pl.col("n_values")).sum() / pl.sum("n_values")


def _sum_by_round(rows: pl.DataFrame) -> pl.DataFrame:
    rounds = rows.group_by(x="round", maintain_order=True).agg(y=_AGREEMENT)
    return rounds.with_columns(is_exact=pl.col("y") >= _EXACT_AGREEMENT)


def summarize_agreement(rows: pl.DataFrame) -> KeyStat:
    """Summarize rows of the hub's agreement table, which are sorted by round."""
    if rows.is_empty():
        return KeyStat("Agreement", "none", "The hub has published no ensemble of these tasks.", tab="ensemble")
    rounds = _sum_by_round(rows)
    detail = (
        "Of the published ensemble's values are reproduced. "
        f"{rounds['is_exact'].sum()} of {format_count(len(rounds), 'round')} reach {_EXACT_AGREEMENT:.0%}."
    )
    agreement = rows.select(_AGREEMENT).item()
    return KeyStat("Agreement", f"{agreement:.1%}", detail, "bad" if agreement < 0.9 else None, "ensemble")


def build_agreement_section(rows: pl.DataFrame, with_table: bool = True) -> Section:
    """Build the section from rows of the hub's agreement table, which are sorted by round."""
    if rows.is_empty():
        return Section(_TITLE, ["The hub has published no ensemble of these tasks."], context=UNSCALED)
    rounds = _sum_by_round(rows)
    note = (
        f"The members and method inferred for each round reproduce {rows.select(_AGREEMENT).item():.1%} of the "
        "published values."
    )
    if misses := rounds.filter(~pl.col("is_exact"))["x"].drop_nulls().to_list():
        note += (
            f" Under {_EXACT_AGREEMENT:.0%} in {join_names(misses, 5)}: there, importance is that of a somewhat "
            "different ensemble."
        )
    blocks: list[Chart | ReportTable] = []
    if len(rounds) > 1:
        caption = f"Orange rounds are under {_EXACT_AGREEMENT:.0%}."
        blocks.append(Chart("Agreement by round", caption, plot_agreement_by_round(rounds), wide=True))
    if with_table:
        methods = [
            format_method(*method) if any(method) else "not explained"
            for method in rows["ensemble_fun", "agg_fun"].rows()
        ]
        tone = pl.when(pl.col("agreement") < _EXACT_AGREEMENT).then(pl.lit("bad"))
        rows = rows.with_columns(pl.col("added", "removed").replace("", None), method=pl.Series(methods), tone=tone)
        columns = [
            Column("round", "Round", "text"),
            Column("output_type", "Output type", "text"),
            Column("method", "Method", "text"),
        ]
        columns += [
            Column("agreement", "Agreement, %", "fine_percent", tone_column="tone"),
            Column("n_values", "Values"),
        ]
        columns += [
            Column("added", "Members though not designated", "text"),
            Column("removed", "Designated but left out", "text"),
        ]
        blocks.append(ReportTable.from_frame("Rounds", "The latest first.", rows.reverse(), columns))
    return Section(_TITLE, [note], blocks, context=UNSCALED)
