"""Views of a job that read only part of a table."""

from dataclasses import replace

import pytest
from polars.testing import assert_frame_equal

from hubscore.app.cache import Cache
from hubscore.app.pages.job_views import create_job_view
from hubscore.app.service.context import Service
from hubscore.app.service.job_tables import JobTables
from hubscore.app.settings import Settings
from hubscore.app.store.db import Database
from hubscore.engine import synthetic_hub
from hubscore.engine.reports.ensembles import build_round_sections
from hubscore.engine.reports.filters import ReportFilter
from hubscore.engine.reports.rankings import rank_by_importance
from tests.support.page_cases import OLD_SEASON, SEASONS_HUB, get_seasons_hub

ROWS, ORACLE = synthetic_hub(models=4, locations=3, rounds=6)
ROUNDS = ROWS["reference_date"].unique().sort().cast(str).to_list()
DROPPED_LOCATION = ROWS["location"].max()  # absent from the last two rounds


@pytest.fixture(scope="module")
def service(shared):
    db = Database(shared.database_url)
    yield Service(Settings(), db, Cache(2**26))
    db.engine.dispose()


@pytest.fixture(scope="module")
def ensemble_job_id(api):
    rows = ROWS.filter((ROWS["location"] != DROPPED_LOCATION) | (ROWS["reference_date"].cast(str) < ROUNDS[-2]))
    return api.run_job(api.create_hub(rows, ORACLE), {"kind": "ensemble"})["id"]


@pytest.mark.parametrize(
    ("filters", "round_"),
    [
        (ReportFilter(), ROUNDS[-1]),
        (ReportFilter(horizons=("1",), last_round=ROUNDS[2]), ROUNDS[2]),
        (ReportFilter(locations=(DROPPED_LOCATION,)), ROUNDS[-3]),
        (ReportFilter(last_round=ROUNDS[0]), ROUNDS[0]),
        (ReportFilter(locations=("nowhere",)), None),
    ],
)
def test_reading_one_round_matches_reading_the_whole_table(service, ensemble_job_id, filters, round_):
    view = create_job_view(service, ensemble_job_id, filters)
    whole = replace(view, job=JobTables(service, ensemble_job_id).finished_job)
    assert view.job.load_table("ensemble")["reference_date"].n_unique() == 1
    assert build_round_sections(view, None) == build_round_sections(whole, None)
    assert build_round_sections(view, None)[0] == round_


@pytest.mark.parametrize("table", ["importance", "additions"])
def test_reading_one_season_matches_reading_the_whole_table(api, service, table):
    job_id = api.request_json("GET", f"/v1{get_seasons_hub(api)}/analyses/importance")["job_id"]
    view = create_job_view(service, job_id, ReportFilter("wk inc hosp", season=OLD_SEASON))
    whole = replace(view, job=JobTables(service, job_id).finished_job)
    assert set(view.job.load_table(table)["reference_date"].cast(str)) <= set(SEASONS_HUB.rounds[:18])
    actual, expected = (rank_by_importance(item, name=table).table for item in (view, whole))
    assert_frame_equal(
        *(frame.select("model_id", "value", "lower", "coverage", "rank") for frame in (actual, expected))
    )
