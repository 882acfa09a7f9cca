"""Default standing analyses, created by the first push."""

import uuid

import polars as pl
import pytest

from tests.support.datasets import ORACLE, QUANTILES, ROWS
from tests.support.harness import encode_csv
from tests.support.predevals_cases import MODELS, write_checkout

KINDS = ["ensemble", "importance", "scores"]


@pytest.fixture
def hub_name():
    return f"pushed-{uuid.uuid4().hex[:8]}"


def push_checkout(api, checkout_directory, hub_name, *flags):
    process = api.run_cli("push", checkout_directory, "--hub", hub_name, *flags)
    assert process.returncode == 0, process.stderr
    return process.stdout


def list_analysis_names(api, hub):
    return [analysis["name"] for analysis in api.request_json("GET", f"{hub}/analyses")["analyses"]]


def get_outcomes(api, hub):
    """Return each analysis's error, or its output type if it succeeded."""
    runs = (api.request_json("GET", f"{hub}/analyses/{kind}", params={"wait": 60})["runs"][0] for kind in KINDS)
    return [run["error"] or api.request_json("GET", f"/v1/jobs/{run['id']}")["summary"]["output_type"] for run in runs]


def test_first_push_creates_defaults_and_later_pushes_preserve_edits(api, tmp_path, hub_name):
    hub = f"/v1/hubs/{hub_name}"
    assert "Standing analyses set up" in push_checkout(api, write_checkout(tmp_path, oracle=None), hub_name)
    ensemble_type, *errors = get_outcomes(api, hub)
    assert ensemble_type == "quantile" and all("no oracle output" in error for error in errors)
    api.request_json("DELETE", f"{hub}/analyses/ensemble")
    api.request_json("PUT", f"{hub}/analyses/scores", json={"kind": "scores", "n_last": 1})
    assert "Standing analyses" not in push_checkout(api, write_checkout(tmp_path), hub_name)
    assert [name for name in list_analysis_names(api, hub) if "-" not in name] == ["importance", "scores"]
    push_checkout(api, tmp_path, hub_name, "--analyses")
    assert get_outcomes(api, hub) == ["quantile"] * 3
    assert api.get_frame(f"{hub}/analyses/scores/scores")["reference_date"].n_unique() == 1


def test_no_analyses_flag_persists_across_pushes(api, tmp_path, hub_name):
    push_checkout(api, write_checkout(tmp_path, QUANTILES), hub_name, "--no-analyses")
    push_checkout(api, tmp_path, hub_name)
    assert list_analysis_names(api, f"/v1/hubs/{hub_name}") == []


def test_push_with_unchanged_files_still_creates_defaults(api, tmp_path, hub_name, shared):
    hub = f"/v1/hubs/{hub_name}"
    push_checkout(api, write_checkout(tmp_path, QUANTILES), hub_name, "--no-analyses")
    # Simulate a push that was interrupted after its uploads.
    shared.execute_sql("DELETE FROM first_pushes WHERE hub_id = (SELECT id FROM hubs WHERE name = %s)", hub_name)
    api.request_json("PUT", f"{hub}/analyses/scores", json={"kind": "scores", "metrics": ["bias"]})
    assert "set up: importance, ensemble." in push_checkout(api, tmp_path, hub_name)
    assert api.request_json("GET", f"{hub}/analyses/scores")["request"]["metrics"] == ["bias"]


@pytest.mark.parametrize(
    ("rows", "oracle", "expected_type"),
    [
        (ROWS.filter(pl.col("output_type") != "quantile"), ORACLE, "mean"),
        (ROWS.filter((pl.col("output_type") == "pmf") | (pl.col("model_id") == MODELS[0])), ORACLE, "pmf"),
        (ROWS, ORACLE.filter(output_type="pmf"), "pmf"),
        (ROWS.filter(output_type="sample"), ORACLE, "sample"),
    ],
)
def test_each_run_selects_main_output_type(api, rows, oracle, expected_type):
    hub = api.create_hub()
    api.request_json("POST", f"{hub}/default-analyses")
    assert all("no model output" in error for error in get_outcomes(api, hub))
    api.upload_rows(hub, rows)
    api.request_json("PUT", f"{hub}/oracle-output", content=encode_csv(oracle))
    assert get_outcomes(api, hub) == [expected_type] * 3


def test_defaults_cover_the_output_types_of_the_published_ensemble(api):
    published = ROWS.filter(pl.col("output_type").is_in(["quantile", "pmf"]), model_id=MODELS[0])
    rows = pl.concat([ROWS, published.with_columns(model_id=pl.lit("hub-ensemble"))])
    hub = api.create_hub(rows, ORACLE, ensemble={"model_id": "hub-ensemble"})
    api.request_json("POST", f"{hub}/default-analyses")
    assert sorted(list_analysis_names(api, hub)) == sorted([*KINDS, *(f"{kind}-pmf" for kind in KINDS)])
    for kind in KINDS:
        analysis = api.request_json("GET", f"{hub}/analyses/{kind}-pmf", params={"wait": 60})
        assert (analysis["request"]["output_type"], analysis["runs"][0]["status"]) == ("pmf", "succeeded")
