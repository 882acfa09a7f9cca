"""Incremental uploads of submissions and observations."""

from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import model_importance, synthetic_hub
from tests.support.datasets import IS_FIRST_ROW, LOMO, ORACLE, QUANTILES, ROWS, build_tasks_json, replace_values
from tests.support.harness import encode_csv, encode_parquet

ALDER = pl.col("model_id") == "alder-arima"
WEEK = QUANTILES.filter(ALDER, reference_date="2025-01-04")
FORECAST_COUNT = len(WEEK) // 7


def get_counts(response):
    return tuple(response[name] for name in ("revision", "added", "changed", "removed"))


def assert_model_output_equals(api, hub, rows, **params):
    actual = api.get_frame(f"{hub}/model-output", **params).with_columns(pl.exclude("value").cast(str))
    expected = rows.with_columns(pl.exclude("value").cast(str), pl.col("value").cast(float))
    assert_frame_equal(actual, expected, check_row_order=False, check_column_order=False, check_exact=True)


def join_warnings(response):
    return " ".join(issue["detail"] for issue in response["warnings"])


def test_hub_update_preserves_omitted_fields(api, hub):
    api.request_json("PUT", hub, json={"non_members": ["x"]})
    info = api.request_json("PUT", hub, json={"public": True})
    assert (info["public"], info["non_members"], info["revision"]) == (True, ["x"], 3)
    assert info["models"] == sorted(set(ROWS["model_id"])) and info["rounds"] == sorted(set(ROWS["reference_date"]))
    assert len(info["output_types"]) == 6 and api.request_json("PUT", hub) == api.request_json("GET", hub) == info
    assert "tasks.rounds" in api.assert_error_response(422, "PUT", hub, json={"tasks": {"rounds": 1}})


def test_identical_content_changes_nothing_in_any_format(api, hub):
    files = [
        ("file", (f"{date} -{model}.gz.parquet", encode_parquet(part.drop("model_id").reverse())))
        for (model, date), part in ROWS.group_by("model_id", "reference_date")
    ]
    downloaded = api.get(f"{hub}/model-output", params={"limit": 10_000}).content
    for body in ({"files": files}, {"content": encode_csv(ROWS, separator=";")}, {"content": downloaded}):
        assert get_counts(api.request_json("POST", f"{hub}/model-output", **body)) == (2, 0, 0, 0)
    assert get_counts(api.upload_rows(hub, WEEK, mode="merge")) == (2, 0, 0, 0)
    downloaded = api.get(f"{hub}/oracle-output", params={"format": "csv"}).content
    assert get_counts(api.request_json("PUT", f"{hub}/oracle-output", content=downloaded)) == (2, 0, 0, 0)


def test_replacement_is_counted_and_old_revisions_remain_readable(api):
    hub = api.create_hub(WEEK)
    new = pl.concat(
        [replace_values(WEEK, IS_FIRST_ROW, value="0").head(-7), WEEK.head(7).with_columns(location=pl.lit("77"))]
    )
    assert get_counts(api.upload_rows(hub, new)) == (2, 1, 1, 1)
    assert_model_output_equals(api, hub, new)
    assert_model_output_equals(api, hub, WEEK, revision=1)
    assert api.get_frame(f"{hub}/model-output", revision=0).is_empty()


def test_upload_that_would_delete_a_target_is_a_conflict(api):
    other = WEEK.with_columns(target=pl.lit("wk inc death"))
    hub, revised = api.create_hub(pl.concat([WEEK, other])), replace_values(WEEK, IS_FIRST_ROW, value="0")
    assert "wk inc death" in api.assert_error_response(409, "POST", f"{hub}/model-output", content=encode_csv(revised))
    assert get_counts(api.upload_rows(hub, revised, mode="merge")) == (2, 0, 1, 0)
    assert_model_output_equals(api, hub, pl.concat([revised, other]))
    assert get_counts(api.upload_rows(hub, revised, mode="replace")) == (3, 0, 0, FORECAST_COUNT)
    assert_model_output_equals(api, hub, revised)


def test_rejected_upload_lists_errors_of_all_files_and_stores_nothing(api):
    hub, rows = api.create_hub(), WEEK.drop("model_id")
    bodies = [
        encode_csv(rows),
        encode_csv(replace_values(rows, IS_FIRST_ROW, value="x")),
        encode_csv(rows.drop("value")),
        b"",
        encode_csv(rows),
        encode_csv(rows),
    ]
    names = [f"2025-01-04-team-{name}.csv" for name in "abcdee"]
    response = api.post(f"{hub}/model-output", files=[("file", part) for part in zip(names, bodies, strict=True)])
    assert response.status_code == 422 and {error["file"] for error in response.json()["errors"]} == set(names[1:])
    assert api.request_json("GET", hub)["revision"] == 0


def test_invalid_skip_merges_the_valid_forecasts(api):
    hub = api.create_hub(WEEK)
    doubled = WEEK.with_columns((pl.col("value").cast(float) * 2).cast(str))
    response = api.upload_rows(hub, replace_values(doubled, IS_FIRST_ROW, value="9999"), invalid="skip")
    assert (response["changed"], response["n_skipped"]) == (FORECAST_COUNT - 1, 1) and "decreasing" in response[
        "skipped"
    ][0]["detail"]
    assert_model_output_equals(api, hub, pl.concat([WEEK.head(7), doubled[7:]]))


def test_missing_leading_zero_is_restored_with_a_warning(api):
    stripped = pl.col("location").str.strip_chars_start("0")
    hub = api.create_hub(QUANTILES.filter(~ALDER))
    for response in (
        api.upload_rows(hub, QUANTILES.filter(ALDER).with_columns(stripped)),
        api.request_json("PUT", f"{hub}/oracle-output", content=encode_csv(ORACLE.with_columns(stripped))),
    ):
        assert "'2' lost its leading zero" in join_warnings(response) and "'02'" in join_warnings(response)
    assert_frame_equal(api.get_table(api.run_job(hub, LOMO), "importance"), model_importance(QUANTILES, ORACLE))
    stripped_hub = api.create_hub(WEEK.with_columns(stripped))
    assert "'02' and '2' both occur" in join_warnings(
        api.request_json("PUT", f"{stripped_hub}/oracle-output", content=encode_csv(ORACLE))
    )


@pytest.mark.parametrize("together", [False, True])
def test_horizon_that_disagrees_with_the_dates_is_reported(api, together):
    shifted = WEEK.with_columns((pl.col("horizon").cast(int) - 1).cast(str))
    others = QUANTILES.filter(~ALDER)
    response = (
        api.upload_rows(api.create_hub(), pl.concat([others, shifted]))
        if together
        else api.upload_rows(api.create_hub(others), shifted)
    )
    assert "alder-arima: horizon 0 disagrees with 2025-01-04 and 2025-01-11" in join_warnings(response)
    assert "birch" not in join_warnings(response) and not api.upload_rows(api.create_hub(others), WEEK)["warnings"]


def test_model_that_differs_only_in_case_is_reported(api):
    response = api.upload_rows(api.create_hub(WEEK), WEEK.with_columns(pl.col("model_id").str.to_uppercase()))
    assert "'ALDER-ARIMA' and 'alder-arima'" in join_warnings(response) and response["added"] == FORECAST_COUNT


def test_tasks_json_names_the_round_and_reports_unlisted_values(api):
    listed = {name: sorted(set(WEEK[name])) for name in ("reference_date", "target", "target_end_date")}
    tasks = build_tasks_json("quantile", [0.5], location=["02"], horizon=[1, 2], **listed)
    hub = api.create_hub(tasks=tasks)
    assert "missing column reference_date" in api.assert_error_response(
        422, "POST", f"{hub}/model-output", content=encode_csv(WEEK.drop("reference_date"))
    )
    assert "does not list '25'" in join_warnings(api.upload_rows(hub, WEEK))
    tasks["rounds"][0]["round_id"] = "origin_date"
    assert "cannot change" in api.assert_error_response(409, "PUT", hub, json={"tasks": tasks})


def test_columns_are_fixed_until_the_hub_is_empty_again(api):
    hub, renamed = api.create_hub(WEEK), WEEK.rename({"reference_date": "origin_date"})
    for rows, message in ((renamed, "cannot change"), (WEEK.drop("horizon"), "missing column horizon")):
        assert message in api.assert_error_response(422, "POST", f"{hub}/model-output", content=encode_csv(rows))
    api.request_json("DELETE", f"{hub}/model-output", params={"model_id": "alder-arima"})
    api.upload_rows(hub, renamed)
    assert_model_output_equals(api, hub, renamed)
    assert_model_output_equals(api, hub, WEEK, revision=1)


def test_integer_column_widens_to_text(api):
    hub = api.create_hub(WEEK.with_columns(age=65))
    api.upload_rows(hub, WEEK.with_columns(age=pl.lit("all"), model_id=pl.lit("b")))
    assert [set(api.get_frame(f"{hub}/model-output", revision=r)["age"]) for r in (1, 2)] == [{65}, {"65", "all"}]


def test_withdrawal(api, hub):
    url = f"{hub}/model-output"
    api.assert_error_response(422, "DELETE", url)
    api.assert_error_response(422, "DELETE", url, params={"model_id": "alder-arima", "location": "02"})
    api.assert_error_response(404, "DELETE", url, params={"model_id": "oak"})
    response = api.request_json("DELETE", url, params={"model_id": "alder-arima", "reference_date": "2025-01-04"})
    assert get_counts(response) == (3, 0, 0, 6 * FORECAST_COUNT)
    api.request_json("DELETE", url, params={"round_id": "2025-01-11"})
    date = pl.col("reference_date")
    assert_model_output_equals(api, hub, ROWS.filter(~(ALDER & (date == "2025-01-04")), date != "2025-01-11"))
    assert_model_output_equals(api, hub, ROWS, revision=2)


def test_revised_observation_affects_new_jobs_only(api, hub, lomo):
    where = (pl.col("target_end_date") == "2025-01-11") & (pl.col("location") == "02")
    revised = replace_values(ORACLE.filter(output_type="quantile"), where, oracle_value="99")
    assert get_counts(api.request_json("POST", f"{hub}/oracle-output", content=encode_csv(revised.filter(where)))) == (
        3,
        0,
        1,
        0,
    )
    api.request_json("PUT", hub, json={"non_members": ["elm-renewal"]})
    assert_frame_equal(
        api.get_table(api.run_job(hub, {**LOMO, "revision": 3}), "importance"), model_importance(QUANTILES, revised)
    )
    assert_frame_equal(
        api.get_table(api.run_job(hub, {**LOMO, "revision": 2}), "importance"), api.get_table(lomo, "importance")
    )
    assert get_counts(api.request_json("PUT", f"{hub}/oracle-output", content=encode_csv(revised))) == (
        5,
        0,
        0,
        len(ORACLE) - len(revised),
    )
    assert len(api.get_frame(f"{hub}/oracle-output", revision=2)) == len(ORACLE)


def test_concurrent_uploads_lose_no_data(api):
    rows, _ = synthetic_hub(models=20, locations=3, rounds=1, seed=8)
    # Each pair of uploads merges into the same submission.
    rows = rows.filter(pl.col("model_id").is_in(rows["model_id"].unique().sort().head(10).implode()))
    parts = rows.with_columns(half=pl.col("horizon") % 2).partition_by("model_id", "half")
    hub = api.create_hub()
    with ThreadPoolExecutor(20) as pool:
        responses = list(pool.map(lambda part: api.upload_rows(hub, part.drop("half"), mode="merge"), parts))
    assert sorted(response["revision"] for response in responses) == list(range(1, 21))
    assert_model_output_equals(api, hub, rows)


def test_truncated_multipart_body_is_rejected(api):
    hub = api.create_hub()
    files = [("file", (f"{index}.csv", encode_csv(part))) for index, part in enumerate(ROWS.partition_by("model_id"))]
    request = api.build_request("POST", f"{hub}/model-output", files=files)
    headers = {"Content-Type": request.headers["content-type"]}
    assert "truncated" in api.assert_error_response(
        422, "POST", f"{hub}/model-output", content=request.read()[:-500], headers=headers
    )


def test_oracle_with_nothing_observed_yet(api):
    hub = api.create_hub(QUANTILES, ORACLE.with_columns(oracle_value=None))
    assert (
        api.get_frame(f"{hub}/oracle-output").is_empty() and "unobserved" in api.run_job(hub, LOMO, "failed")["error"]
    )
    assert api.request_json("POST", f"{hub}/oracle-output", content=encode_csv(ORACLE))["added"] == len(ORACLE)


def test_adding_a_week_of_observations_rewrites_one_month(api, shared):
    _, oracle = synthetic_hub(locations=2, rounds=100)
    last = pl.col("target_end_date") == oracle["target_end_date"].max()
    hub = api.create_hub(oracle=oracle.filter(~last))
    assert get_counts(api.request_json("POST", f"{hub}/oracle-output", content=encode_csv(oracle.filter(last)))) == (
        2,
        2,
        0,
        0,
    )
    condition = "added_in = 2 AND hub_id = (SELECT id FROM hubs WHERE name = %s)"
    assert shared.count_rows("oracle_parts", condition, hub.split("/")[-1]) == 1
    assert_frame_equal(api.get_frame(f"{hub}/oracle-output"), oracle, check_row_order=False, check_column_order=False)
    later = oracle.filter(last).with_columns(target_end_date=pl.date(2040, 1, 1)).drop("target")
    assert "task columns" in api.assert_error_response(422, "POST", f"{hub}/oracle-output", content=encode_csv(later))
