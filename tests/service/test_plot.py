"""The plot endpoint: forecasts, scored ensemble and observations of one series."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import score
from tests.support.datasets import LOMO, ORACLE, QUANTILES, ROWS
from tests.support.harness import encode_csv
from tests.support.predevals_cases import MODELS, ROUNDS, TARGET

TASK_COLUMNS = ["reference_date", "target", "horizon", "location", "target_end_date"]
LOCATIONS = sorted(QUANTILES["location"].unique())
ALL_ROUNDS = {"reference_date.min": ROUNDS[0]}
WEIGHTS = {MODELS[0]: 3, MODELS[1]: 1, MODELS[2]: 0.5, MODELS[3]: 0}


def get_plot(api, job, **params):
    return api.request_json("GET", job["links"]["plot"], params=params)


@pytest.mark.parametrize(
    ("options", "metric"),
    [
        (LOMO, "wis"),
        ({**LOMO, "agg_fun": "median", "exclude": {"model_id": [MODELS[0]]}}, "wis"),
        ({**LOMO, "agg_fun": "median", "weights": WEIGHTS}, "wis"),
        ({**LOMO, "ensemble_fun": "linear_pool", "weights": WEIGHTS}, "wis"),
        ({**LOMO, "transform": "sqrt"}, "wis"),
        ({**LOMO, "output_type": "mean", "agg_fun": "geometric_mean"}, "se_point"),
        ({**LOMO, "output_type": "pmf"}, "log_score"),
    ],
)
def test_plotted_ensemble_matches_the_importance_ensemble_score(api, toy, options, metric):
    job = api.run_job(toy, options)
    data = get_plot(api, job, location=LOCATIONS[1], **ALL_ROUNDS)
    rows = pl.DataFrame(data["ensemble"]).drop("date")
    actual = score(rows, ORACLE, transform=options.get("transform")).select(*TASK_COLUMNS, ensemble_score=metric)
    stored = api.get_table(job, "importance", location=LOCATIONS[1])
    assert_frame_equal(actual, stored.select(actual.columns).unique(), check_row_order=False, rel_tol=1e-9)
    members = {row["model_id"] for row in data["forecasts"] if row["member"]}
    assert members == set(stored.drop_nulls("importance")["model_id"]) == {row["model_id"] for row in data["weights"]}


def test_defaults_filters_and_invalid_parameters(api, lomo):
    data = get_plot(api, lomo)
    assert data["task"] == {"target": TARGET, "location": LOCATIONS[0]} and data["methods"] == {"ensemble": "mean"}
    assert data["choices"] == {"target": [TARGET], "location": LOCATIONS, "reference_date": ROUNDS}
    uploaded = QUANTILES.filter(location=LOCATIONS[0], reference_date=ROUNDS[-1])
    assert sorted(row["value"] for row in data["forecasts"]) == sorted(uploaded["value"].cast(float))
    assert all(row["date"] == row["target_end_date"] for row in data["forecasts"])
    observed = ORACLE.filter(location=LOCATIONS[0], output_type="quantile").sort("target_end_date")
    assert [(row["date"], row["value"]) for row in data["observed"]] == observed.select(
        "target_end_date", pl.col("oracle_value").cast(float)
    ).rows()
    single = get_plot(api, lomo, model_id=MODELS[0])
    assert {row["model_id"] for row in single["forecasts"]} == {MODELS[0]} and single["ensemble"] == data["ensemble"]
    url = lomo["links"]["plot"]
    assert api.get(url, headers={"If-None-Match": api.get(url).headers["etag"]}).status_code == 304
    api.assert_error_response(404, "GET", url, params={"location": "nowhere"})
    assert "one value" in api.assert_error_response(422, "GET", url, params={"location": LOCATIONS[:2]})
    assert "colour" in api.assert_error_response(422, "GET", url, params={"colour": "red"})


@pytest.mark.parametrize("options", [{"kind": "ensemble"}, {"kind": "subset", "min_n": 1}])
def test_stored_ensembles_are_returned_unchanged(api, toy, options):
    job = api.run_job(toy, {**options, "output_type": "quantile"})
    data = get_plot(api, job, location=LOCATIONS[1], reference_date=ROUNDS[1])
    stored = api.request_json(
        "GET", job["links"]["ensemble"], params={"location": LOCATIONS[1], "reference_date": ROUNDS[1]}
    )["rows"]
    assert_frame_equal(pl.DataFrame(data["ensemble"]).drop("date"), pl.DataFrame(stored), check_row_order=False)
    totals = dict(pl.DataFrame(data["weights"]).group_by("ensemble").agg(pl.sum("weight")).rows())
    assert totals == pytest.approx(dict.fromkeys(data["methods"], 1))


def test_samples_are_pooled_into_quantiles_and_scores_have_no_ensemble(api, toy):
    data = get_plot(api, api.run_job(toy, {**LOMO, "output_type": "sample"}), horizon=1)
    draws = sorted(row["value"] for row in data["forecasts"])
    median = next(row["value"] for row in data["ensemble"] if row["output_type_id"] == "0.5")
    assert median in draws[(len(draws) - 1) // 2 : len(draws) // 2 + 1]
    data = get_plot(
        api, api.run_job(toy, {**LOMO, "kind": "scores", "n_last": 1, "filter": {"horizon": [1]}}), **ALL_ROUNDS
    )
    assert data["ensemble"] == data["weights"] == [] and data["choices"]["reference_date"] == ROUNDS[-1:]
    assert {(row["horizon"], row["member"]) for row in data["forecasts"]} == {(1, False)}


def test_plot_uses_the_job_revision_and_time_series_before_the_oracle(api):
    hub = api.create_hub(ROWS, ORACLE)
    dates = ["2000-01-01", ORACLE["target_end_date"].min()]
    series = pl.DataFrame({"date": dates, "target": TARGET, "location": LOCATIONS[0], "observation": [7, 12345]})
    api.request_json("PUT", f"{hub}/time-series", content=encode_csv(series))
    job = api.run_job(hub, LOMO)
    api.request_json("DELETE", f"{hub}/model-output", params={"model_id": MODELS[0]})
    data = get_plot(api, job, reference_date=ROUNDS[0])
    assert MODELS[0] in {row["model_id"] for row in data["forecasts"]}
    assert data["observed"][0] == {"date": dates[0], "output_type_id": None, "value": 7}
    assert data["observed"][1]["date"] == dates[1] and data["observed"][1]["value"] != 12345


def test_a_hub_without_rounds_or_targets(api):
    rows = QUANTILES.filter(reference_date=ROUNDS[0]).drop("reference_date", "target", "horizon")
    oracle = ORACLE.filter(output_type="quantile").drop("target")
    hub = api.create_hub(rows.rename({"target_end_date": "date"}), oracle.rename({"target_end_date": "date"}))
    api.request_json("POST", f"{hub}/default-analyses")
    for name in ("scores", "importance", "ensemble"):
        info = api.request_json("GET", f"{hub}/analyses/{name}", params={"wait": 60})
        data = get_plot(api, info)
        assert data["task"] == {"location": LOCATIONS[0]} and data["observed"] and data["stale"] is False
        assert bool(data["ensemble"]) == (name != "scores")
        assert {row["round"] for row in api.request_json("GET", info["links"]["history"])["rows"]} == {None}
