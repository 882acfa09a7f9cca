"""Analysis history, run retention and the revision log."""

import gzip
from datetime import UTC, datetime
from types import SimpleNamespace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.app.store import analyses, history, hubs
from hubscore.app.store.db import Database
from tests.support.datasets import IS_FIRST_ROW, LOMO, ORACLE, QUANTILES, ROOT, ROWS, replace_values
from tests.support.harness import ServiceTestClient, encode_csv

ROUNDS = sorted(QUANTILES["reference_date"].unique())
WEEKS = [QUANTILES.filter(reference_date=round_) for round_ in ROUNDS]


def wait_for_analysis(api, url):
    return api.request_json("GET", url, params={"wait": 60})


def assert_entry_equals(api, url, round_, aggregate):
    entry = api.get_frame(f"{url}/history", round=round_).select(aggregate.columns)
    assert_frame_equal(entry, aggregate, check_row_order=False)


@pytest.mark.parametrize(
    ("kind", "table"), [("scores", "scores"), ("importance", "importance"), ("ensemble", "scores")]
)
def test_history_has_last_aggregate_per_round_regardless_of_keep(api, kind, table):
    hub, expected = api.create_hub(oracle=ORACLE), {}
    url = f"{hub}/analyses/a"
    api.request_json("PUT", url, json={"kind": kind, "keep": 1})
    assert api.request_json("GET", f"{url}/history")["rows"] == []
    for round_, week in zip(ROUNDS, WEEKS, strict=True):
        for rows in (replace_values(week, IS_FIRST_ROW, value="0"), week):
            api.upload_rows(hub, rows)
            info = wait_for_analysis(api, url)
        expected[round_] = api.get_frame(f"{url}/{table}/aggregate")
    for round_, aggregate in expected.items():
        assert_entry_equals(api, url, round_, aggregate)
    rows = api.request_json("GET", info["links"]["history"], params={"sort": "-round"})["rows"]
    assert (rows[0]["round"], rows[0]["revision"], rows[0]["job_id"]) == (ROUNDS[-1], info["revision"], info["job_id"])
    assert rows[0]["rank"] == 1 and len(info["runs"]) == 1


def test_history_of_partitioned_run_includes_models_absent_from_a_part(stack):
    api = ServiceTestClient(stack.start_server(worker_count=1, part_bytes=1).url)
    is_omitted = (pl.col("model_id") == QUANTILES["model_id"][0]) & (pl.col("reference_date") == ROUNDS[0])
    url = f"{api.create_hub(QUANTILES.filter(~is_omitted), ORACLE)}/analyses/a"
    job = api.request_json("PUT", url, json=LOMO, params={"wait": 60})["job_id"]
    assert api.request_json("GET", f"/v1/jobs/{job}")["n_parts"] > 1
    assert_entry_equals(api, url, ROUNDS[-1], api.get_frame(f"{url}/importance/aggregate"))


def test_history_preserves_infinite_scores_and_survives_request_change(api):
    pmf = ROWS.filter(output_type="pmf")
    is_first = pl.col("output_type_id") == pmf["output_type_id"][0]
    point_mass = pmf.with_columns(value=is_first.cast(pl.Int8).cast(pl.String))
    hub = api.create_hub(point_mass.filter(pl.col("reference_date") < ROUNDS[-1]), ORACLE)
    url = f"{hub}/analyses/a"
    api.request_json("PUT", url, json={"kind": "scores", "output_type": "pmf"}, params={"wait": 60})
    page = api.get(f"{url}/history")
    assert "Infinity" in [row["log_score"] for row in page.json()["rows"]]
    assert api.get(page.url, headers={"If-None-Match": page.headers["etag"]}).status_code == 304
    api.request_json("PUT", url, json=LOMO)
    wait_for_analysis(api, url)
    api.upload_rows(hub, WEEKS[-1])
    wait_for_analysis(api, url)
    rows = api.get_frame(f"{url}/history")
    assert rows.select("round", "version").unique(maintain_order=True).rows() == [(ROUNDS[-2], 1), (ROUNDS[-1], 2)]
    assert rows.filter(version=2)["log_score"].is_null().all() and rows.filter(version=1)["importance"].is_null().all()
    api.request_json("PUT", url, json={"kind": "subset", "output_type": "quantile", "min_n": 1})
    assert "no history" in api.assert_error_response(404, "GET", f"{url}/history")


def test_uploads_do_not_displace_previous_rounds_run(api):
    hub = api.create_hub(pl.concat(WEEKS[:-1]), ORACLE)
    url = f"{hub}/analyses/a"
    last_week = api.request_json("PUT", url, json={**LOMO, "keep": 3}, params={"wait": 60})
    for (_,), submission in WEEKS[-1].group_by("model_id"):
        latest = api.upload_rows(hub, submission)["revision"]
        runs = wait_for_analysis(api, url)["runs"]
    assert [run["revision"] for run in runs] == [latest, latest - 1, last_week["revision"]]


def test_previous_entry_is_latest_round_with_different_scores(api, shared):
    days = sorted(ORACLE["target_end_date"].unique())
    hub = api.create_hub(WEEKS[0], ORACLE.filter(pl.col("target_end_date") <= WEEKS[0]["target_end_date"].min()))
    url, db = f"{hub}/analyses/a", Database(shared.database_url)

    def get_previous_round():
        wait_for_analysis(api, url)
        with db.connect() as connection:
            analysis = analyses.get_analysis(connection, hubs.find_hub(connection, hub.split("/")[-1]), "a")
            return (history.find_previous_entry(connection, analysis) or SimpleNamespace(round=None)).round

    api.request_json("PUT", url, json=LOMO)
    assert get_previous_round() is None
    api.upload_rows(hub, WEEKS[1])
    assert get_previous_round() == ROUNDS[0]
    api.request_json(
        "PUT",
        f"{hub}/oracle-output",
        content=encode_csv(ORACLE.filter(pl.col("target_end_date") < WEEKS[2]["target_end_date"].min())),
    )
    wait_for_analysis(api, url)
    api.upload_rows(hub, WEEKS[2])
    assert get_previous_round() == ROUNDS[0]
    api.request_json(
        "PUT", f"{hub}/oracle-output", content=encode_csv(ORACLE.filter(pl.col("target_end_date") <= days[-1]))
    )
    assert get_previous_round() == ROUNDS[1]
    db.engine.dispose()


def test_revisions_list_timestamps_and_changes(api):
    start_time, model = f"{datetime.now(UTC):%FT%TZ}", WEEKS[0]["model_id"][0]
    hub, oracle = api.create_hub(QUANTILES), ORACLE.filter(output_type="quantile")
    api.request_json("PUT", f"{hub}/oracle-output", content=encode_csv(oracle))
    api.upload_rows(hub, replace_values(WEEKS[0], IS_FIRST_ROW, value="0"))
    api.request_json(
        "POST", f"{hub}/oracle-output", content=encode_csv(replace_values(oracle, IS_FIRST_ROW, oracle_value="999"))
    )
    api.request_json("DELETE", f"{hub}/model-output", params={"model_id": model, "reference_date": ROUNDS[1]})
    api.request_json("PUT", hub, json={"non_members": [model], "baseline": model})
    rows = api.get_frame(f"{hub}/revisions")
    assert (
        rows["revision"].to_list() == [1, 2, 3, 4, 5, 6]
        and rows["made_at"].is_sorted()
        and rows["made_at"][0] >= start_time
    )
    assert rows["description"].to_list() == [
        f"submissions: {QUANTILES.n_unique(['model_id', 'reference_date'])} added",
        f"oracle-output: {len(oracle)} added",
        "submissions: 1 changed",
        "oracle-output: 1 changed",
        "submissions: 1 removed",
        "settings: non_members, baseline",
    ]
    assert rows.select("models", "rounds").rows()[2:5] == [(model, ROUNDS[0]), (None, None), (model, ROUNDS[1])]
    assert rows["n_observations"].to_list() == [0, *[len(oracle)] * 5] and rows["observations_changed"].sum() == 1
    assert_frame_equal(api.get_frame(f"{hub}/revisions", revision=3), rows[:3])
    assert_frame_equal(api.get_frame(f"{hub}/revisions", **{"revision.min": 5}), rows[4:])
    assert api.request_json("GET", f"{api.create_hub()}/revisions")["rows"] == []


def test_legacy_hub_derives_revisions_from_data_and_gets_no_default_analyses(stack):
    stack.execute_sql(gzip.decompress((ROOT / "tests/releases/0003/database.sql.gz").read_bytes()).decode())
    api, hub = ServiceTestClient(stack.start_server().url), "/v1/hubs/toy"
    rows = api.get_frame(f"{hub}/revisions")
    assert len(rows) == api.request_json("GET", hub)["revision"] and rows["made_at"].is_null().all()
    assert not rows["description"].str.contains("no recorded changes").any()
    submission_counts = (rows["submissions_added"] - rows["submissions_removed"]).cum_sum()
    for revision, submissions, observations in zip(
        rows["revision"], submission_counts, rows["n_observations"], strict=True
    ):
        totals = [
            api.request_json("GET", f"{hub}/{name}", params={"revision": revision})["total"]
            for name in ("submissions", "oracle-output")
        ]
        assert totals == [submissions, observations]
    assert api.request_json("POST", f"{hub}/default-analyses") == {"created": []}
    for (job_id,) in stack.execute_sql("SELECT id FROM jobs WHERE status = 'succeeded'"):
        assert api.request_json("GET", f"/v1/jobs/{job_id}/plot")["observed"]
    for view in ("ensemble", "subset_members", "exclusions"):
        assert (
            stack.count_rows(f"dashboard.{view}", "model_id IS NOT NULL") == stack.count_rows(f"dashboard.{view}") > 0
        )
