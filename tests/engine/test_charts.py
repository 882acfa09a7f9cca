"""Report charts and tables, without the service."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from hubscore.engine import aggregate, charts, model_importance, run_job, score, synthetic_hub
from hubscore.engine.hub.column_roles import ColumnRoles
from hubscore.engine.library.jobs import resolve_hub
from hubscore.engine.library.synthetic import build_demo_hub
from hubscore.engine.reports.figures.layout import split_at_gaps
from hubscore.engine.reports.filters import ReportFilter, get_display_names
from hubscore.engine.reports.forecasts import compute_calibration_curve
from hubscore.schemas.errors import InvalidInputError
from tests.support.documents import read_code_block

ROWS, ORACLE = synthetic_hub(models=5, locations=3, rounds=9)
HUB = resolve_hub(ROWS, ORACLE, None)


def test_ranking_chart_shows_the_aggregate():
    rows = model_importance(HUB)
    figure = charts(rows, horizons=[1, 2])["Importance"]
    expected = aggregate(rows.filter(pl.col("horizon") <= 2))
    assert list(figure.layout.yaxis.ticktext) == expected["model_id"].to_list()
    assert figure.data[-1].x == pytest.approx(expected["relative_importance"].to_list(), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "titles"),
    [
        ("scores", {"Skill", "Skill by round", "Skill by location"}),
        ("importance", {"Importance", "Importance by horizon"}),
        ("ensemble", {"02", "Weights", "Round by round"}),
        ("subset", {"02", "Weights", "Score against size"}),
    ],
)
def test_every_kind_has_charts_that_plotly_accepts(kind, titles):
    assert titles <= charts(run_job({"kind": kind}, HUB), HUB, place="02").keys()


def test_subset_losses_are_positive():
    result = run_job({"kind": "subset"}, HUB)
    plotted = charts(result)["Score against size"].data[0].y
    assert min(plotted) > 0 and plotted == pytest.approx((-result.tables["evaluation"]["score"]).to_list(), rel=1e-5)


def test_model_is_plotted_against_matching_observations():
    figures = charts(score(HUB), HUB, model_id="aspen-arima", horizons=[1], place="02")
    line, observed = figures["02"].data[-2:]
    medians = ROWS.filter(model_id="aspen-arima", horizon=1, location="02", output_type_id="0.5")
    assert [y for y in line.y if y is not None] == pytest.approx(medians["value"].to_list())
    assert list(observed.y) == ORACLE.filter(location="02")["oracle_value"].to_list()
    assert "Stated against observed" in figures


def test_no_line_or_band_crosses_a_gap_of_months():
    def insert_gap(frame):
        dates = pl.selectors.date()
        is_late = pl.col(frame.select(dates).columns[0]) >= date(2025, 11, 15)
        return pl.concat([frame.filter(~is_late), frame.filter(is_late).with_columns(dates + timedelta(weeks=20))])

    hub = resolve_hub(insert_gap(ROWS.filter(horizon=1)), insert_gap(ORACLE), None)
    figures = charts(score(hub), hub, model_id="aspen-arima", place="01", season="all")
    for trace in (*figures["01"].data, *figures["Skill by round"].data):
        days = np.array(trace.x, "datetime64[D]")
        steps = np.diff(days)
        assert np.isnat(days).any() and np.abs(steps[~np.isnat(steps)]).max() <= np.timedelta64(7, "D")
    assert len(split_at_gaps([date(2025, 1, 4), date(2025, 9, 6)])) == 2
    assert len(split_at_gaps([date(2025, month, 1) for month in (1, 2, 3, 4)])) == 1


def test_charts_show_the_latest_season_and_say_so():
    hub = build_demo_hub(date(2026, 4, 11))
    rows = score(hub.model_output.filter(location="01"), hub.oracle_output)
    for season, name, round_count in ((None, "2025/26", 25), ("2025", "2025", 18)):
        figure = charts(rows, season=season)["Skill by round"]
        assert figure.layout.title.text == f"Skill by round · wk inc hosp · season {name}"
        assert len(figure.data[0].x) == round_count
    with pytest.raises(InvalidInputError, match="no season '1999'"):
        charts(rows, season="1999")


def test_calibration_curve_counts_observations_below_each_quantile():
    model_rows = ROWS.filter(model_id="beech-seir")
    joined = model_rows.filter(output_type_id="0.25").join(ORACLE, ["location", "target_end_date"])
    frequency = (
        (joined["oracle_value"] < joined["value"]).sum() + (joined["oracle_value"] == joined["value"]).sum() / 2
    ) / len(joined)
    assert compute_calibration_curve(model_rows, HUB).filter(x=0.25).row(0) == pytest.approx(
        (0.25, frequency, len(joined))
    )


def test_named_rounds_are_filtered_in_hub_order():
    rows = pl.DataFrame({"round_id": ["autumn", "spring", "summer", "winter"]})
    axes = ColumnRoles("round_id", None, ("winter", "spring", "summer", "autumn"))
    filtered = ReportFilter(first_round="spring").filter_rows(rows, axes)
    assert filtered["round_id"].to_list() == ["autumn", "spring", "summer"]


def test_duplicate_location_names_are_disambiguated():
    labels = {"location": {"1": "Kent", "2": "Kent", "3": "Avon"}}
    assert list(get_display_names(labels, "location", "1234").values()) == ["Kent (1)", "Kent (2)", "Avon", "4"]


def test_charts_rejects_empty_or_invalid_input():
    with pytest.raises(InvalidInputError, match="nothing to draw"):
        charts(score(HUB), locations=["nowhere"])
    with pytest.raises(InvalidInputError, match="importance or scores table"):
        charts(ROWS)


def test_docs_example_runs():
    exec(read_code_block("docs/pages.md", "In a notebook", "python"), names := {})
    assert len(names["figures"]["Importance"].layout.yaxis.ticktext) == 10
