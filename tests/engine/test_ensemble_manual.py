"""The examples in docs/ensemble.md run, and its figures match the code's results."""

import json

import polars as pl
import pytest

from hubscore.engine import build_ensemble, run_job
from hubscore.engine.jobs.ensemble.coefficients import SHIFT_COEFFICIENTS, STRETCH_COEFFICIENTS
from scripts import fit_calibration
from tests.support.datasets import ROOT, require_real_hub
from tests.support.documents import read_code_block
from tests.support.ensemble_cases import generate_season

PAGE = "docs/ensemble.md"


def test_example_job_runs():
    result = run_job(json.loads(read_code_block(PAGE, "Options", "json")), *generate_season(rounds=3))
    assert result.summary["recipes"] == ["best_five", "pooled", "trained"]


@pytest.mark.slow
def test_python_example_writes_a_file(tmp_path, monkeypatch):
    script = read_code_block(PAGE, "This week's file", "python").replace("path/to/hub", str(require_real_hub("covid")))
    monkeypatch.chdir(tmp_path)
    exec(script, {})
    assert [file.name for file in tmp_path.iterdir()] == ["2026-01-17-hubscore-trained.csv"]


@pytest.mark.slow
def test_documented_results_and_released_coefficients_are_those_of_the_fitting_script():
    all_series = [fit_calibration.read_series(path) for path in sorted(require_real_hub("backtests").iterdir())]
    values = fit_calibration.fit_coefficients(all_series)
    assert values == pytest.approx([*SHIFT_COEFFICIENTS.values(), *STRETCH_COEFFICIENTS.values()], abs=2e-3)
    left_out = fit_calibration.cross_validate(all_series, fit_calibration.Series.get_hub)
    for series, figures in zip(all_series, left_out, strict=True):
        assert read_documented_ratios(series.name, 0) == pytest.approx(figures[:2], abs=2e-3)


@pytest.mark.slow
def test_job_gives_the_documented_ratios():
    directory = require_real_hub("backtests/respicast-covid-2024")
    hub = json.loads((directory / "hub.json").read_text())
    result = build_ensemble(
        pl.read_parquet(directory / "model-output.parquet"),
        pl.read_parquet(directory / "time-series.parquet").rename({"observation": "oracle_value"}),
        recipes={"trained": "trained"},
        benchmark=hub["published"],
        exclude={"model_id": hub["non_members"]},
    )
    actual = result.tables["backtest"].select("ratio", "log_ratio").row(0)
    assert actual == pytest.approx(read_documented_ratios(directory.name, 2), abs=1e-3)


def read_documented_ratios(series_name, column_index):
    (line,) = (line for line in (ROOT / PAGE).read_text().splitlines() if line.startswith(f"| {series_name} |"))
    return [float(figure) for figure in line.split("|")[2 + column_index].split(",")[0].split("/")]
