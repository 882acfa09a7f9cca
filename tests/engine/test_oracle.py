"""Reading and merging observations, and matching them to tasks."""

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from hubscore.engine import score
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.observation_versions import (
    count_observation_changes,
    merge_observations,
    select_latest_versions,
)
from hubscore.engine.ingestion.file_formats import read_table
from hubscore.engine.ingestion.observations import read_observations
from hubscore.schemas.errors import InvalidInputError
from tests.support.datasets import ORACLE, ROWS, replace_values

NUMERIC = ORACLE.filter(output_type="quantile")
UNTYPED = NUMERIC.drop("output_type", "output_type_id")


def parse_oracle(header, *lines):
    upload = read_observations(read_table("\n".join([header, *lines]).encode()), HubConfig())
    return merge_observations(pl.DataFrame(), upload.versions)


def test_newest_version_wins_even_if_it_retracts_the_value():
    versions = parse_oracle(
        "location,as_of,oracle_value",
        *("a,2025-02-01,2", "a,2025-01-01,1", "a,,0", "a,2025-02-01T09:00:00,3"),
        *("b,2025-01-01,1", "b,2025-02-01,NA"),
        *("c,,5", "c,,5"),
    )
    assert select_latest_versions(versions).select("location", "oracle_value").rows() == [("a", 3), ("c", 5)]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a,quantile,,1", "a,quantile,,2"], "conflicting observations: 2 here, 1 on line 2 .location a"),
        (["a,pmf,low,1", "a,pmf,high,1"], "conflicting observations"),
        (["a,pmf,low,0.4"], "must be 0 or 1"),
        (["a,quantile,,many"], "'many' is not a finite number"),
    ],
)
def test_invalid_observations_are_rejected(lines, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_oracle("location,output_type,output_type_id,oracle_value", *lines)


def test_add_mode_ignores_nulls_and_older_versions():
    header = "location,as_of,oracle_value"
    stored = parse_oracle(header, "a,2025-02-01,1", "b,2025-02-01,1", "c,2025-02-01,1", "d,2025-02-01,1")
    after = merge_observations(
        stored, parse_oracle(header, "a,2025-03-01,2", "b,2025-01-01,2", "c,2025-03-01,NA", "e,,2")
    )
    assert select_latest_versions(after)["oracle_value"].to_list() == [2, 1, 1, 1, 2]
    assert count_observation_changes(stored, after) == (1, 1, 0)


def test_upload_without_output_type_updates_every_numeric_type():
    stored = parse_oracle(
        "location,output_type,output_type_id,oracle_value", "a,mean,,1", "a,quantile,,1", "a,pmf,low,1"
    )
    after = merge_observations(stored, parse_oracle("location,oracle_value", "a,7"))
    assert after.select("output_type", "oracle_value").rows() == [("mean", 7), ("pmf", 1), ("quantile", 7)]
    with pytest.raises(InvalidInputError, match="PUT a whole file"):
        merge_observations(stored, parse_oracle("region,oracle_value", "a,7"))


def test_revised_category_replaces_the_old_one():
    header = "location,output_type,output_type_id,oracle_value"
    after = merge_observations(parse_oracle(header, "a,pmf,low,1", "b,pmf,low,1"), parse_oracle(header, "a,pmf,high,1"))
    assert after.filter(oracle_value=1).select("location", "output_type_id").rows() == [("a", "high"), ("b", "low")]


@pytest.mark.parametrize("output_type", ["quantile", "mean", "median", "sample"])
@pytest.mark.parametrize(
    "observations", [NUMERIC, UNTYPED, UNTYPED.drop("target"), UNTYPED.with_columns(note=pl.lit("x"))]
)
def test_any_numeric_observation_matches_any_numeric_output_type(output_type, observations):
    assert_frame_equal(score(ROWS, observations, output_type=output_type), score(ROWS, ORACLE, output_type=output_type))


def test_observation_of_the_same_output_type_is_preferred():
    other = replace_values(ORACLE, pl.col("output_type") == "quantile", oracle_value="0")
    assert_frame_equal(score(ROWS, other, output_type="mean"), score(ROWS, ORACLE, output_type="mean"))


def test_pmf_oracle_may_list_only_observed_categories():
    sparse = ORACLE.filter(pl.col("oracle_value").cast(pl.Float64) == 1)
    assert_frame_equal(score(ROWS, sparse, output_type="pmf"), score(ROWS, ORACLE, output_type="pmf"))


def test_null_task_values_match():
    peaks = ROWS.filter(horizon="1", reference_date="2025-01-04").with_columns(horizon=None, target_end_date=None)
    observed = UNTYPED.filter(target_end_date="2025-01-11").with_columns(target_end_date=None)
    expected = score(ROWS, ORACLE, output_type="mean", filter={"horizon": [1], "reference_date": ["2025-01-04"]})
    assert score(peaks, observed, output_type="mean")["se_point"].equals(expected["se_point"])


def test_oracle_with_ambiguous_tasks_is_rejected():
    two_targets = pl.concat([ROWS, ROWS.with_columns(target=pl.lit("deaths"))])
    with pytest.raises(InvalidInputError, match="no target column"):
        score(two_targets, UNTYPED.drop("target"), output_type="mean")
    with pytest.raises(InvalidInputError, match="differ by week"):
        score(ROWS, UNTYPED.rename({"target_end_date": "week"}), output_type="mean")
