"""Formats, filters, paging, aggregates, caching headers and SQL views."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.app.api.table_responses import negotiate_format
from hubscore.app.service.job_results import get_table_definitions
from hubscore.app.service.table_rows import sort_frame
from hubscore.engine import aggregate, model_importance, synthetic_hub
from hubscore.engine.hub.column_roles import ColumnRoles
from tests.support.datasets import LOMO, ORACLE, QUANTILES, ROWS, replace_values


def fetch_all_pages(api, url, **params):
    page = api.request_json("GET", url, params=params)
    rows = page["rows"]
    while page["next"]:
        page = api.request_json("GET", page["next"])
        rows += page["rows"]
    assert len(rows) == page["total"]
    return rows


def to_json_rows(frame):
    return frame.with_columns(pl.col(pl.Date).cast(str)).to_dicts()


def test_formats_agree_and_keep_types(api, lomo):
    url, table = lomo["links"]["importance"], api.get_table(lomo, "importance")
    assert [table.schema[name] for name in ("location", "horizon", "reference_date")] == [pl.String, pl.Int64, pl.Date]
    assert fetch_all_pages(api, url, limit=7) == to_json_rows(table)
    response = api.get(url, headers={"Accept": "application/json;q=0.5, text/csv"})
    assert_frame_equal(pl.read_csv(response.content, schema=table.schema), table, check_exact=True)


@pytest.mark.parametrize(
    ("params", "predicate"),
    [
        ({"location": "02", "horizon": 2}, (pl.col("location") == "02") & (pl.col("horizon") == 2)),
        ({"model_id": ["birch-seir", "cedar-gbm"]}, pl.col("model_id").is_in(["birch-seir", "cedar-gbm"])),
        ({"horizon": [1, 7]}, pl.col("horizon") == 1),
        ({"reference_date.min": "2025-01-11"}, pl.col("reference_date") >= pl.date(2025, 1, 11)),
        ({"importance.min": 0, "importance.max": 1}, pl.col("importance").is_between(0, 1)),
        ({"importance": ""}, pl.col("importance").is_null()),
        ({"model_id": "nobody"}, pl.lit(False)),
    ],
)
def test_filters(api, lomo, params, predicate):
    table = api.get_table(lomo, "importance")
    expected = table.filter(predicate)
    assert len(expected) < len(table) and expected.is_empty() == ("nobody" in params.values())
    assert_frame_equal(api.get_table(lomo, "importance", **params), expected)
    assert [row["score"] for row in fetch_all_pages(api, lomo["links"]["importance"], limit=9, **params)] == list(
        expected["score"]
    )


@pytest.mark.parametrize(
    ("table", "params", "message"),
    [
        ("importance", {"state": "02"}, "unknown column 'state'"),
        ("importance", {"by": "model_id"}, "unknown column 'by'"),
        ("importance", {"horizon": "one"}, "not an integer"),
        ("importance", {"format": "csv", "limit": 5}, "always whole"),
        ("importance", {"sort": "-state"}, "sort: unknown column 'state'"),
        ("importance/aggregate", {"sort": "location"}, "sort: unknown column 'location'"),
        ("importance", {"format": "xlsx"}, "format"),
        ("importance/aggregate", {"by": "state"}, "unknown column 'state'"),
        ("importance/aggregate", {"fun": "quantile"}, "prob"),
        ("importance/aggregate", {"na_action": ["drop", "zero"]}, "one value"),
        ("importance/summary", {"fun": "max"}, "unknown column 'fun'"),
        ("self", {"wiat": 1}, "unknown parameter 'wiat'"),
        ("self", {"wait": 301}, "300 seconds"),
    ],
)
def test_invalid_parameter_is_rejected(api, lomo, table, params, message):
    assert message in api.assert_error_response(422, "GET", lomo["links"][table], params=params)


def test_table_of_another_kind_is_not_found(api, lomo):
    assert "importance/winners" in api.assert_error_response(404, "GET", f"{lomo['links']['self']}/members")


def test_aggregate_fills_before_it_filters_on_models(api, lomo):
    options = {"by": ["model_id", "horizon"], "na_action": "worst", "interval": 0.8}
    table = aggregate(api.get_table(lomo, "importance"), **options)
    filtered = api.get_table(lomo, "importance/aggregate", model_id="elm-renewal", **options)
    assert_frame_equal(filtered, table.filter(model_id="elm-renewal"))
    assert_frame_equal(
        api.get_table(lomo, "importance/aggregate", **options, **{"n.min": 6}), table.filter(pl.col("n") >= 6)
    )
    winners = api.get_table(lomo, "importance/winners")
    winner = winners["model_id"][0]
    assert_frame_equal(api.get_table(lomo, "importance/winners", model_id=winner), winners.filter(model_id=winner))


@pytest.mark.parametrize(
    ("kind", "table", "params"),
    [
        ("importance", "importance/aggregate", {"interval": 0.9, "na_action": "worst", "fun": "median"}),
        ("importance", "importance/winners", {}),
        ("scores", "scores/aggregate", {"relative": "wis", "baseline": "birch-seir"}),
    ],
)
def test_aggregate_of_no_rows_is_empty(api, toy, kind, table, params):
    job = api.run_job(toy, {**LOMO, "kind": kind})
    assert_frame_equal(api.get_table(job, table, location="99", **params), api.get_table(job, table, **params).clear())


def test_model_filter_does_not_change_relative_skill(api, toy):
    job = api.run_job(toy, {**LOMO, "kind": "scores"})
    options = {"relative": "wis", "baseline": "birch-seir", "location": "02"}
    filtered = api.get_table(job, "scores/aggregate", model_id="cedar-gbm", **options)
    assert_frame_equal(filtered, api.get_table(job, "scores/aggregate", **options).filter(model_id="cedar-gbm"))


def test_row_order_is_independent_of_heap_order(api, shared):
    frames = synthetic_hub(models=3, locations=40, rounds=20)
    job = api.run_job(api.create_hub(*frames), LOMO)
    condition = "table_id IN (SELECT id FROM result_tables WHERE job_id = %s) AND mod(position, 3) = 0"
    shared.execute_sql(
        f"UPDATE result_rows SET items = items WHERE {condition}", job["id"]
    )  # moves the rows to the end of the heap
    assert_frame_equal(api.get_table(job, "importance"), model_importance(*frames), check_exact=True)


def test_infinite_score_is_not_served_as_missing(api):
    certain = ROWS.filter(output_type="pmf").with_columns(value=pl.lit("0"))
    hub = api.create_hub(replace_values(certain, pl.col("output_type_id") == "low", value="1"), ORACLE)
    rows = api.request_json("GET", api.run_job(hub, {"kind": "scores"})["links"]["scores"])["rows"]
    assert {row["log_score"] for row in rows} == {0, "Infinity"}


def test_etag_and_gzip(api, lomo):
    url = lomo["links"]["importance"]
    first = api.get(url)
    assert first.headers["content-encoding"] == "gzip" and "private" in first.headers["cache-control"]
    conditional = {"If-None-Match": first.headers["etag"]}
    assert api.get(url, headers=conditional).status_code == 304
    assert api.get(url, headers=conditional, params={"horizon": 1}).status_code == 200
    assert api.get(url, headers={**conditional, "Accept": "text/csv"}).status_code == 200
    assert api.with_token(None).get(url, headers=conditional).status_code == 401


def test_cors_is_for_public_hubs_only(api, hub):
    url, anonymous = api.run_job(hub, LOMO)["links"]["importance"], api.with_token(None)
    origin = {"Origin": "https://dashboard.example"}
    preflight = {**origin, "Access-Control-Request-Method": "GET"}
    for public in (False, True, False):
        api.request_json("PUT", hub, json={"public": public})
        for response in (
            api.get(url, headers=origin),
            anonymous.get(hub, headers=origin),
            anonymous.options(url, headers=preflight),
        ):
            assert response.headers.get("access-control-allow-origin") == ("*" if public else None)


@pytest.mark.parametrize("filters", [{}, {"output_type_id": "0.5"}, {"location": "02", "value.min": 5}])
def test_download_pages_match_the_full_table(api, toy, filters):
    streamed = api.get_frame(f"{toy}/model-output", **filters)
    assert len(streamed) and fetch_all_pages(api, f"{toy}/model-output", limit=97, **filters) == to_json_rows(streamed)
    assert_frame_equal(api.get_frame(f"{toy}/model-output", **filters), streamed)  # now from the cache


def test_large_tables_are_complete_in_every_format(api):
    rows, oracle = synthetic_hub(models=12, locations=20, rounds=14)
    hub = api.create_hub(rows, oracle)
    job = api.run_job(hub, LOMO)
    for url, filters, expected in (
        (f"{hub}/model-output", {}, rows),
        (f"{hub}/model-output", {"horizon": 2, "value.min": 9}, rows.filter(pl.col("value") >= 9, horizon=2)),
        (f"{hub}/model-output", {"location": "nowhere"}, rows.clear()),
        (job["links"]["importance"], {}, model_importance(rows, oracle)),
    ):
        table = api.get_frame(url, **filters)
        assert_frame_equal(table, expected, check_row_order=False, check_column_order=False)
        assert_frame_equal(pl.read_csv(api.fetch_url(url, format="csv", **filters).content, schema=table.schema), table)
        page = api.request_json("GET", url, params={"offset": 11, "limit": 12_000, **filters})
        assert page["total"] == len(table) and page["rows"] == to_json_rows(table.slice(11, 12_000))
    assert "not an integer" in api.assert_error_response(422, "GET", f"{hub}/model-output?format=csv&horizon=one")


def test_every_table_sorts_by_every_column(api):
    hub = api.create_hub(QUANTILES, ORACLE, non_members=[QUANTILES["model_id"].max()])
    urls = [f"{hub}/{name}" for name in ("model-output", "oracle-output", "submissions")]
    for kind in ("importance", "scores", "subset"):
        job = api.run_job(hub, {"kind": kind} | ({"additions": True, "pairs": True} if kind == "importance" else {}))
        urls += [f"{job['links']['self']}/{name}" for name in get_table_definitions(kind)]
    for url in urls:
        table = api.get_frame(url)
        for index, name in enumerate(table.columns):
            descending = bool(index % 2)
            expected = table.sort(name, descending=descending, nulls_last=True, maintain_order=True)
            assert_frame_equal(api.get_frame(url, sort="-" * descending + name), expected)


def test_sort_combines_with_filters_paging_and_multiple_keys(api, lomo):
    url, params = lomo["links"]["importance"], {"sort": ["-location", "importance"], "horizon": 1}
    table = api.get_table(lomo, "importance").filter(horizon=1)
    expected = table.sort("location", "importance", descending=[True, False], nulls_last=True, maintain_order=True)
    assert fetch_all_pages(api, url, limit=4, **params) == to_json_rows(expected)
    assert api.get(url, params={"sort": "score"}).headers["etag"] != api.get(url).headers["etag"]


def test_ids_sort_numerically_and_rounds_in_hub_order():
    frame = pl.DataFrame({"output_type_id": ["10", "low", None, "9", "-1"], "round": ["b", "c", "a", "b", "a"]})
    axes = ColumnRoles("round", rounds=("c", "a", "b"))
    assert list(sort_frame(frame, ["output_type_id"], axes)["output_type_id"]) == ["-1", "9", "10", "low", None]
    assert list(sort_frame(frame, ["-round"], axes)["round"]) == ["b", "b", "a", "a", "c"]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("text/csv, application/json;q=1.0", "csv"),
        ("application/json, text/csv;q=1.0", "json"),
        ("text/csv;q=0.50, application/json;q=0.5", "csv"),
        ("text/csv;charset=utf-8;q=0.9, application/json;q=0.85", "csv"),
        ("TEXT/CSV, */*", "csv"),
        ("application/x-parquet", "parquet"),
        ("text/csv;q=0", "json"),
        ("application/json, text/plain, */*", "json"),
        ("text/html,application/xml;q=0.9,*/*;q=0.8", "json"),
        ("*/*", "json"),
        ("nonsense", "json"),
        ("", "json"),
    ],
)
def test_accept_header_selects_the_format(header, expected):
    assert negotiate_format(header) == expected


def test_views_match_api_tables(api, shared, toy, lomo):
    def assert_view(name, job, table, columns):
        actual = shared.execute_sql(f"SELECT {', '.join(columns)} FROM dashboard.{name} WHERE job_id = %s", job["id"])
        assert sorted(actual, key=str) == sorted(table.select(columns).rows(), key=str)

    task = ["model_id", "reference_date", "target", "horizon", "location", "target_end_date"]
    assert_view("importance", lomo, api.get_table(lomo, "importance"), [*task, "output_type", "importance", "score"])
    scores = api.run_job(toy, {"kind": "scores", "output_type": "sample"})
    assert_view(
        "scores",
        scores,
        api.get_table(scores, "scores").unpivot(index=task, variable_name="metric"),
        [*task, "metric", "value"],
    )
    subset = api.run_job(toy, {**LOMO, "kind": "subset", "min_n": 1})
    assert_view("subset_evaluation", subset, api.get_table(subset, "evaluation"), ["n", "score", "ess"])
    ((fields,),) = shared.execute_sql(
        "SELECT fields FROM dashboard.subset_evaluation WHERE job_id = %s AND n = 1", subset["id"]
    )
    assert fields == pytest.approx(api.get_table(subset, "evaluation").row(0, named=True))
