"""Jobs on compound tasks, whose tables have fewer task columns than their hub."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import aggregate, run_job
from tests.engine.test_joint import JOINT, ORACLE, ROWS


@pytest.mark.parametrize("kind", ["scores", "importance"])
def test_service_matches_library(api, kind):
    rows = ROWS.filter((pl.col("model_id") != "a") | (pl.col("horizon") > 0) | (pl.col("location") == "01"))
    request = {"kind": kind, **JOINT}
    job, expected = api.run_job(api.create_hub(rows, ORACLE), request), run_job(request, rows, ORACLE)
    assert job["summary"]["exclusions"] == expected.summary["exclusions"] and len(expected.tables["exclusions"]) == 4
    for name, table in {**expected.tables, f"{kind}/aggregate": aggregate(expected)}.items():
        assert_frame_equal(api.get_table(job, name), table)
    assert api.request_json("GET", job["links"]["headline"])["passages"][0]["total"] == 4
    assert api.fetch_url(job["links"]["report"]).is_success
