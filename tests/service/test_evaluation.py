"""Seasons, exclusions and scales through the API and the command line."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.app.service.job_planning import plan_default_analysis, plan_job
from hubscore.app.settings import Settings
from hubscore.engine import aggregate, run_job
from hubscore.schemas.options import ImportanceOptions
from tests.support.evaluation_cases import (
    BIASES,
    IS_EVALUATED,
    IS_NEW,
    ORACLE,
    ROWS,
    SEASONS,
    build_hub,
    build_two_season_frames,
)
from tests.support.harness import ServiceTestClient

KINDS = ("scores", "importance")


@pytest.fixture(scope="module")
def two_seasons(api):
    return api.create_hub(ROWS, ORACLE, baseline="birch-b")


@pytest.fixture(scope="module")
def jobs(api, two_seasons):
    return {kind: api.run_job(two_seasons, {"kind": kind}) for kind in KINDS}


def test_settings_are_inferred_overridden_and_cleared(api):
    hub = api.create_hub(ROWS, ORACLE)
    inferred = {"seasons": SEASONS, "exclude": {"horizon": {"max": -1}, "location": ["US"]}, "scale": "natural"}
    assert api.request_json("GET", hub)["evaluation"] == inferred
    for change in (
        {"scale": "log", "exclude": []},
        {"seasons": {"all": {"from": "2020-01-01", "to": None}}},
        inferred,
        None,
    ):
        assert api.request_json("PUT", hub, json={"evaluation": change})["evaluation"] == inferred | (change or {})
    assert api.get_frame(f"{hub}/revisions")["settings"][-1] == "evaluation"
    response = api.put(hub, json={"evaluation": {"exclude": {"state": ["US"]}}})
    assert response.status_code == 422 and "evaluation.exclude: unknown column 'state'" in response.text


@pytest.mark.parametrize("kind", KINDS)
def test_reader_switches_season_and_scale(api, two_seasons, jobs, kind):
    reader = api.with_token(api.create_token(two_seasons, "read"))
    for scale, transform in (("log", "log1p"), ("natural", None)):
        expected = run_job({"kind": kind, "transform": transform}, ROWS, ORACLE)
        assert_frame_equal(reader.get_table(jobs[kind], kind, scale=scale), expected.tables[kind])
        for season in ("latest", "2024/25"):
            options = {"season": season, "evaluation": True, "interval": 0.95}
            actual = reader.get_table(jobs[kind], f"{kind}/aggregate", scale=scale, **options)
            assert_frame_equal(actual, aggregate(expected, **options))


def test_stored_table_takes_season_and_negated_filters(api, jobs):
    job = jobs["scores"]
    expected = api.get_table(job, "scores").filter(IS_NEW, ~pl.col("location").is_in(["US", "01"]))
    query = {"season": "2025/26", "location.not": ["US", "01"]}
    assert_frame_equal(api.get_table(job, "scores", **query), expected)
    assert api.request_json("GET", job["links"]["scores"], params=query)["total"] == len(expected)
    assert api.get_table(job, "exclusions", season="latest").is_empty()
    for params, message in (
        ({"season": "2030"}, "its seasons are 2024/25, 2025/26"),
        ({"scale": "x"}, "natural and log"),
    ):
        response = api.get(job["links"]["scores"], params=params)
        assert response.status_code == 422 and message in response.json()["detail"]


def test_hub_tables_take_a_season(api, two_seasons):
    assert len(api.get_frame(f"{two_seasons}/model-output", season="latest")) == len(ROWS.filter(IS_NEW))
    for name in ("members", "submissions"):
        rounds = api.get_frame(f"{two_seasons}/{name}", season="2024/25")["round"].cast(str)
        assert {"from": rounds.min(), "to": rounds.max()} == SEASONS["2024/25"]


def test_file_name_states_target_season_and_scale(api, jobs):
    for params, expected in (
        ({}, "scores-aggregate_flu_2-seasons_natural.csv"),
        ({"season": "latest", "scale": "log"}, "scores-aggregate_flu_2025-26_log.csv"),
        ({"target": 'a"é b'}, "scores-aggregate_a-b_2-seasons_natural.csv"),
    ):
        response = api.get(jobs["scores"]["links"]["scores/aggregate"], params={**params, "format": "csv"})
        assert response.headers["content-disposition"] == f'attachment; filename="{expected}"'


def test_headline_and_history_follow_the_settings(api):
    hub = api.create_hub(ROWS, ORACLE, evaluation={"scale": "log"})
    api.request_json("PUT", f"{hub}/analyses/mine", json={"kind": "scores"}, params={"wait": 60})
    api.request_json("POST", f"{hub}/default-analyses")
    expected = run_job({"kind": "scores", "transform": "log1p"}, ROWS.filter(IS_NEW, IS_EVALUATED), ORACLE)
    for name in ("mine", "scores"):
        path = f"{hub}/analyses/{name}"
        api.request_json("GET", path, params={"wait": 60})
        history, section = (
            api.get_frame(f"{path}/history", season="latest"),
            api.request_json("GET", f"{path}/headline")["passages"][0],
        )
        assert set(history.select("season", "scale").rows()) == {("2025/26", "log")}
        assert "Season 2025/26, target flu, on the scale log(x + 1), without" in section["text"]
        for table in (history, pl.DataFrame(section["rows"])):
            assert_frame_equal(table["model_id", "wis"], aggregate(expected, relative="wis")["model_id", "wis"])
    natural = aggregate(run_job({"kind": "scores"}, ROWS, ORACLE))
    assert_frame_equal(api.get_frame(f"{hub}/analyses/mine/scores/aggregate"), natural)


def test_run_prints_skill_relative_to_the_baseline(api, two_seasons, tmp_path):
    (tmp_path / "job.json").write_text('{"kind": "scores", "season": "2024/25"}')
    process = api.run_cli("run", "--hub", two_seasons.rpartition("/")[2], tmp_path / "job.json")
    text = " ".join(process.stdout.split())
    assert "1 is the baseline, birch-b" in text and "Season 2024/25" in text, process.stderr
    assert "wis_scaled_relative_skill" in text and "elm-new" not in text


def test_additions_and_pairs_do_not_depend_on_parts(stack):
    api = ServiceTestClient(stack.start_server(worker_count=1, part_bytes=100_000).url)
    rows, oracle = build_two_season_frames(BIASES | {"fir-f": (0.9, 0.8)})
    hub = api.create_hub(rows, oracle, non_members=["elm-new"])
    request = {"kind": "importance", "additions": True, "pairs": True}
    job, library_hub = api.run_job(hub, request), build_hub(rows, oracle, non_members=["elm-new"])
    url = job["links"]["self"]
    assert job["n_parts"] > 2
    for name, table in run_job(request, library_hub).tables.items():
        assert_frame_equal(api.get_table(job, name), table, check_exact=True)
    log = run_job(request | {"transform": "log1p"}, library_hub)
    options = {"season": "latest", "evaluation": True, "interval": 0.95}
    for name, path in (("additions", "additions/aggregate"), ("pairs", "pairs")):
        assert_frame_equal(
            api.get_frame(f"{url}/{path}", scale="log", **options), aggregate(log, table=name, **options)
        )
    assert api.get_frame(f"{url}/additions/aggregate", season="2024/25").is_empty()


def test_utf16_body_names_its_encoding(api, two_seasons):
    response = api.post(f"{two_seasons}/jobs", content='{"kind": "scores"}'.encode("utf-16"))
    assert response.status_code == 422 and "not UTF-8" in response.json()["detail"]


def test_job_without_the_option_has_no_such_table(api, jobs):
    job = jobs["importance"]
    assert not {"additions", "additions/aggregate", "pairs", "pair_sums"} & job["links"].keys()
    response = api.get(f"/v1/jobs/{job['id']}/pairs")
    assert response.status_code == 404 and "with the option pairs set to true" in response.text


def test_default_analysis_drops_pairs_before_it_exceeds_a_limit():
    hub = build_hub(*build_two_season_frames({f"team-{i}": (1, 1) for i in range(12)}, {"01": 100}))
    options = ImportanceOptions(additions=True, pairs=True, ensemble_fun="linear_pool")
    assert plan_default_analysis(hub, options, Settings()).options.pairs
    unlimited = plan_job(hub, options.model_copy(update={"pairs": False}), Settings())
    planned = plan_default_analysis(hub, options, Settings(max_job_seconds=1.1 * unlimited.cost.seconds)).options
    assert (planned.additions, planned.pairs) == (True, False)
