"""Ensemble jobs in the service: tables, the submission file, and pushing that file back to the hub."""

import json

import polars as pl
import pytest
import yaml
from polars.testing import assert_frame_equal

from hubscore.engine.library.jobs import build_ensemble
from tests.support import checkouts
from tests.support.datasets import require_real_hub
from tests.support.ensemble_cases import (
    IS_MEDIAN,
    LEVELS,
    build_forecasts,
    build_oracle,
    build_tasks,
    build_tasks_json,
    generate_season,
    get_date,
)
from tests.support.harness import ServiceTestClient, encode_parquet

ENSEMBLE_JOB = {"kind": "ensemble"}
TASKS = build_tasks(4)


def write_checkout(directory, rows, designated=None):
    """Create or extend a hub checkout. `designated` maps model IDs to their `designated_model` metadata."""
    spec = {"output_type_id": {"required": list(LEVELS)}, "value": {"type": "double", "minimum": 0}}
    files = {"hub-config/tasks.json": json.dumps(build_tasks_json(TASKS, "quantile", spec))}
    files["target-data/oracle-output.csv"] = build_oracle(TASKS).write_csv()
    for (model, round_), submission in rows.group_by("model_id", "reference_date"):
        files[f"model-output/{model}/{round_}-{model}.csv"] = submission.drop("model_id").write_csv()
    for model, flag in (designated or {}).items():
        files[f"model-metadata/{model}.yml"] = f"designated_model: {str(flag).lower()}\n"
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def push_checkout(api, directory, hub):
    process = api.run_cli("push", directory, "--hub", hub.rsplit("/", 1)[1])
    assert process.returncode == 0, process.stdout + process.stderr


def test_service_matches_library(api):
    rows, oracle = generate_season(rounds=8, targets=("hosp", "visits"))
    hub, expected = api.create_hub(rows, oracle), build_ensemble(rows, oracle)
    job = api.run_job(hub, ENSEMBLE_JOB)
    for name, table in expected.tables.items():
        assert_frame_equal(api.get_table(job, name), table)
    assert set(api.get_table(job, "scores/aggregate", relative="wis")["model_id"]) == {"equal", "top", "trained"}
    response = api.fetch_url(
        job["links"]["submission"], recipe="top", round="2025-11-08", model_id="Hub-top", whole=True
    )
    file = expected.submission(recipe="top", round=get_date(1), model_id="Hub-top", whole=True)
    assert (response.content, response.headers["content-disposition"]) == (
        file.content,
        f'attachment; filename="{file.name}"',
    )
    assert api.get(response.url, headers={"If-None-Match": response.headers["etag"]}).status_code == 304
    backtest, weights, _ = api.request_json("GET", job["links"]["headline"])["passages"]
    assert {"ratio", "lower", "log_upper", "interval_coverage_95"} <= backtest["rows"][0].keys()
    assert "2025-12-20" in weights["text"] and {"model_id", "top", "trained"} <= weights["rows"][0].keys()


def test_an_analysis_serves_its_latest_file_even_with_no_observations(api):
    url = f"{api.create_hub(build_forecasts(TASKS, a=100, b=110))}/analyses/weekly"
    analysis = api.request_json("PUT", url, json={**ENSEMBLE_JOB, "n_last": 1}, params={"wait": 60})
    response = api.fetch_url(analysis["links"]["submission"])
    assert "2025-11-22-hubscore-trained.csv" in response.headers["content-disposition"]
    assert response.headers["x-hubscore-stale"] == "false" and len(pl.read_csv(response.content)) == 6 * 7
    assert "no backtest yet" in api.request_json("GET", f"{url}/headline")["passages"][0]["text"]


def test_invalid_submission_requests_are_rejected(api, lomo):
    url = api.run_job(api.create_hub(build_forecasts(TASKS, a=100, b=110)), ENSEMBLE_JOB)["links"]["submission"]
    assert "equal, top, trained" in api.assert_error_response(422, "GET", url, params={"recipe": "best"})
    assert "model_id" in api.assert_error_response(422, "GET", url, params={"model_id": "../x"})
    api.assert_error_response(404, "GET", url, params={"round": "tomorrow"})
    assert api.with_token(None).get(url).status_code in (401, 404)
    assert "submission" not in lomo["links"]
    assert "must be ensemble" in api.assert_error_response(404, "GET", f"{lomo['links']['self']}/submission")


@pytest.mark.parametrize(
    ("designated", "model_id"), [(None, None), ({"ash-a": True, "birch-b": True}, "Anyone-ensemble")]
)
def test_pushed_submission_file_is_a_non_member(api, tmp_path, designated, model_id):
    hub, directory = (
        api.create_hub(),
        write_checkout(tmp_path, build_forecasts(TASKS, **{"ash-a": 90, "birch-b": 150}), designated),
    )
    push_checkout(api, directory, hub)
    before = api.run_job(hub, ENSEMBLE_JOB)
    file = api.fetch_url(before["links"]["submission"], **({"model_id": model_id} if model_id else {})).content
    model = model_id or "hubscore-trained"
    (directory / "model-output" / model).mkdir()
    (directory / "model-output" / model / f"{get_date(3)}-{model}.csv").write_bytes(file)
    push_checkout(api, directory, hub)
    after = api.run_job(hub, {**ENSEMBLE_JOB, "benchmark": model})
    assert_frame_equal(api.get_table(after, "ensemble"), api.get_table(before, "ensemble"))
    assert api.get_table(after, "backtest", recipe="trained")["ratio"].item() == pytest.approx(1)


def test_a_later_designation_changes_no_earlier_round(api, tmp_path):
    rows, last = (
        build_forecasts(TASKS, **{"ash-a": 90, "birch-b": 110, "cedar-c": 160}),
        pl.col("reference_date") == get_date(3),
    )
    hub = api.create_hub()
    push_checkout(
        api, write_checkout(tmp_path, rows.filter(~last), {"ash-a": True, "birch-b": True, "cedar-c": False}), hub
    )
    before = api.get_table(api.run_job(hub, ENSEMBLE_JOB), "ensemble")
    push_checkout(api, write_checkout(tmp_path, rows, {"ash-a": False, "birch-b": True, "cedar-c": True}), hub)
    after = api.get_table(api.run_job(hub, ENSEMBLE_JOB), "ensemble")
    assert_frame_equal(after.filter(~last), before, check_exact=True)
    assert after.filter(last, IS_MEDIAN, model_id="equal")["value"].to_numpy() == pytest.approx(135)


def test_later_versions_of_a_time_series_change_no_earlier_round(api):
    rows, oracle = generate_season(rounds=8)
    series, hub = oracle.rename({"oracle_value": "observation"}), api.create_hub(rows)
    known, early = pl.col("as_of") <= get_date(5), pl.col("reference_date") <= get_date(5)
    api.request_json("POST", f"{hub}/time-series", content=encode_parquet(series.filter(known)))
    before = api.get_table(api.run_job(hub, ENSEMBLE_JOB), "ensemble")
    api.request_json("POST", f"{hub}/time-series", content=encode_parquet(series.filter(~known)))
    after = api.get_table(api.run_job(hub, ENSEMBLE_JOB), "ensemble")
    assert_frame_equal(after.filter(early), before.filter(early), check_exact=True)
    assert not after.equals(before)


def test_equal_recipe_matches_a_real_hubs_published_file(api):
    directory, hub, name = require_real_hub("covid"), api.create_hub(), "2026-01-10-CovidHub-ensemble.csv"
    push_checkout(api, directory, hub)
    job = api.run_job(hub, {**ENSEMBLE_JOB, "filter": {"target": ["wk inc covid hosp"]}})
    assert set(api.get_table(job, "backtest")["benchmark"]) == {"CovidHub-ensemble"}
    actual, expected = (
        pl.read_csv(source, schema_overrides={"location": pl.String}).filter(target="wk inc covid hosp")
        for source in (
            api.fetch_url(job["links"]["submission"], recipe="equal", round="2026-01-10").content,
            directory / "model-output/CovidHub-ensemble" / name,
        )
    )
    assert_frame_equal(actual, expected, check_row_order=False, check_column_order=False)


def build_two_type_files(medians):
    quantile_tasks, pmf_tasks = (checkouts.build_task_grid(targets=[target]) for target in ("flu", "change"))
    pmf = {"pmf": {"output_type_id": {"required": ["down", "up"]}}}
    model_tasks = checkouts.build_model_task(quantile_tasks), checkouts.build_model_task(pmf_tasks, pmf)
    files = {"hub-config/tasks.json": {"rounds": [checkouts.build_round_entry(*model_tasks)]}}
    for model, median in medians.items():
        probabilities = checkouts.build_forecasts(pmf_tasks, {"down": median / 200, "up": 1 - median / 200}, "pmf")
        rows = pl.concat([checkouts.build_forecasts(quantile_tasks, median), probabilities])
        files |= checkouts.build_submission_files(model, rows)
    return files


def test_hub_file_is_complete_and_never_stale(stack, tmp_path):
    api, worker = ServiceTestClient(stack.start_server().url), stack.start_process("worker")
    checkout = checkouts.PushedCheckout(api, tmp_path / "hub")
    assert "ensemble, ensemble-pmf." in checkout.push(build_two_type_files({"ant-a": 90, "bee-b": 110}))
    first = api.fetch_url(f"{checkout.hub}/submission", recipe="equal", wait=60)
    assert pl.read_csv(first.content)["value"].to_list() == [50, 100, 150, 0.5, 0.5]
    assert api.get(first.url, headers={"If-None-Match": first.headers["etag"]}).status_code == 304

    worker.kill()
    checkout.push(build_two_type_files({"cat-c": 160}))
    assert api.request_json("GET", f"{checkout.hub}/analyses/ensemble")["stale"]
    second = api.get(f"{checkout.hub}/submission?recipe=equal", headers={"If-None-Match": first.headers["etag"]})
    assert pl.read_csv(second.content)["value"].to_list() == pytest.approx([60, 120, 180, 0.6, 0.4])

    outputs = []
    for source in (("--hub", checkout.name), ("--dir", checkout.directory)):
        output_directory = tmp_path / source[0].lstrip("-") / "out"
        process = api.run_cli(
            "submission", *source, "--out", output_directory, "--format", "parquet", "--field", "a=1.0"
        )
        assert process.returncode == 0 and "was not validated" in process.stderr, process.stderr
        outputs.append({path.name: path.read_bytes() for path in output_directory.iterdir()})
    assert outputs[0] == outputs[1] and yaml.safe_load(outputs[0]["hubscore-trained.yml"])["a"] == "1.0"


def test_recipes_of_the_main_analysis_apply_to_every_output_type(api, tmp_path):
    checkout = checkouts.PushedCheckout(api, tmp_path)
    checkout.push(build_two_type_files({"ant-a": 80, "bee-b": 120}))
    body = {**ENSEMBLE_JOB, "output_type": "quantile", "recipes": {"a+b": {"weights": {"ant-a": 3, "bee-b": 1}}}}
    api.request_json("PUT", f"{checkout.hub}/analyses/ensemble", json=body)
    response = api.fetch_url(f"{checkout.hub}/submission", wait=60)
    assert pl.read_csv(response.content)["value"].to_list() == pytest.approx([45, 90, 135, 0.45, 0.55])
    assert "-hubscore-a_b.csv" in response.headers["content-disposition"]


def test_command_says_when_trained_has_lost(api, shared, tmp_path):
    checkout = checkouts.PushedCheckout(api, tmp_path)
    checkout.push(checkouts.build_hub_files({"ant-a": 90, "bee-b": 110}))
    job_id = api.request_json("GET", f"{checkout.hub}/analyses/ensemble", params={"wait": 60})["job_id"]
    losses = json.dumps({"trained_losses": {"flu": "recipe trained has clearly lost to equal for flu"}})
    shared.execute_sql("UPDATE jobs SET summary = (summary::jsonb || %s::jsonb)::json WHERE id = %s", losses, job_id)
    for recipe in ("trained", "equal"):
        process = api.run_cli("submission", "--hub", checkout.name, "--recipe", recipe, "--out", tmp_path / "out")
        assert (process.returncode, "clearly lost" in process.stderr) == (0, recipe == "trained")
