"""Export of an ensemble job's submission file."""

import polars as pl
import pytest

from hubscore.engine.library.jobs import build_ensemble
from hubscore.schemas.errors import InvalidInputError, NotFoundError
from tests.support.ensemble_cases import (
    LEVELS,
    TASK_COLUMNS,
    build_forecasts,
    build_oracle,
    build_probability_forecasts,
    build_tasks,
    build_tasks_json,
    get_date,
    run_recipe,
)

TASKS = build_tasks(3)
ROWS = build_forecasts(TASKS, a=100, b=111)


def read_submission(file):
    return pl.read_csv(file.content, infer_schema=False)


def test_default_is_latest_round_of_trained_recipe():
    result = build_ensemble(ROWS, build_oracle(TASKS))
    file = result.submission()
    assert file.name == "2025-11-15-hubscore-trained.csv"
    assert read_submission(file).columns == [*TASK_COLUMNS, "output_type", "output_type_id", "value"]
    expected = result.tables["ensemble"].filter(model_id="trained", reference_date=get_date(2)).drop("model_id")
    assert pl.read_csv(file.content, schema=expected.schema).equals(expected)
    assert result.submission(recipe="equal", round=get_date(0), model_id="Hub-mean").name == "2025-11-01-Hub-mean.csv"


def test_values_are_integers_if_hub_or_caller_requires():
    spec = {"output_type_id": {"required": list(LEVELS)}, "value": {"type": "integer", "minimum": 0}}
    rows = ROWS.with_columns(pl.col("value").round())
    by_hub = read_submission(run_recipe(rows, tasks=build_tasks_json(TASKS, "quantile", spec)).submission())
    by_caller = read_submission(run_recipe(rows).submission(whole=True))
    assert by_hub.equals(by_caller.select(by_hub.columns))
    assert by_hub["value"].str.contains(r"^\d+$").all() and by_hub["value"][3] == "106"


def test_rounding_stays_within_bounds():
    spec = {"output_type_id": {"required": None}, "value": {"type": "double", "minimum": 0.2, "maximum": 9.9}}
    centre = pl.when(pl.col("location") == "01").then(0.3).otherwise(9.8)
    result = run_recipe(build_forecasts(TASKS, "mean", a=centre, b=centre), tasks=build_tasks_json(TASKS, "mean", spec))
    file = result.submission(whole=True)
    assert set(read_submission(file)["value"]) == {"1", "9"} and set(read_submission(file)["output_type_id"]) == {"NA"}


def test_unlisted_levels_are_omitted():
    spec = {"output_type_id": {"required": [0.25, 0.5, 0.75]}, "value": {"type": "double"}}
    file = run_recipe(ROWS, tasks=build_tasks_json(TASKS, "quantile", spec)).submission()
    assert set(read_submission(file)["output_type_id"]) == {"0.25", "0.5", "0.75"}


def test_unlisted_tasks_are_omitted():
    spec = {"output_type_id": {"required": list(LEVELS)}, "value": {"type": "double"}}
    result = run_recipe(ROWS, tasks=build_tasks_json(TASKS.filter(pl.col("horizon") == 0), "quantile", spec))
    assert set(result.tables["ensemble"]["horizon"]) == {0, 1}
    assert set(read_submission(result.submission())["horizon"]) == {"0"}


def test_invalid_submission_requests_are_rejected():
    result = build_ensemble(ROWS, recipes={"a1": "equal", "a2": "skill"})
    for options, message in (
        ({}, "a1, a2"),
        ({"recipe": "x"}, "a1, a2"),
        ({"model_id": 'x"\r\n/'}, "must start with a letter or digit"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            result.submission(**options)
    with pytest.raises(NotFoundError, match="2020-01-04"):
        result.submission(recipe="a1", round="2020-01-04")
    with pytest.raises(InvalidInputError, match="probabilities"):
        run_recipe(build_probability_forecasts(TASKS, "pmf", ["x", "y"], a=(0.5, 0.5))).submission(whole=True)
    with pytest.raises(InvalidInputError, match="no round column"):
        run_recipe(build_forecasts(build_tasks(1), a=1).drop("reference_date")).submission()
