"""Rules belong to a model task of tasks.json, not to a target."""

from datetime import date

import polars as pl
import pytest

from hubscore.engine import build_ensemble, score
from hubscore.engine.hub.rules import HubRules
from hubscore.engine.hub.spreadsheet_text import escape_formulas
from hubscore.schemas.errors import InvalidInputError
from tests.support.checkouts import (
    WEEKS,
    build_forecasts,
    build_model_task,
    build_observations,
    build_round_entry,
    build_task_grid,
    build_tasks_config,
    concat_models,
)

ROUND = "2026-01-03"


def build_rules(*model_tasks, target_type="continuous"):
    metadata = [{"target_keys": {"target": "hosp"}, "target_type": target_type}]
    definitions = [
        {
            "task_ids": {
                name: {"optional": values}
                for name, values in {"reference_date": [ROUND], "target": ["hosp"], **task_ids}.items()
            },
            "output_type": output_type,
            "target_metadata": metadata,
        }
        for task_ids, output_type in model_tasks
    ]
    return HubRules(
        {"rounds": [{"round_id_from_variable": True, "round_id": "reference_date", "model_tasks": definitions}]}
    )


def build_quantile_type(levels, value_type="double"):
    return {"quantile": {"output_type_id": {"required": levels}, "value": {"type": value_type}}}


def test_each_task_gets_the_spec_of_its_model_task():
    rules = build_rules(
        ({"dose": [1.0]}, build_quantile_type([0.1, 0.5, 0.9], "integer")),
        ({"dose": [2.5]}, build_quantile_type([0.5])),
    )
    rounds = [ROUND, ROUND, ROUND, "2020-01-04"]
    tasks = pl.DataFrame({"reference_date": rounds, "target": "hosp", "dose": [2.5, 1.0, 7.0, 1.0]})
    numbers = rules.find_model_tasks(tasks, "quantile")
    assert numbers.tolist() == [2, 1, 0, 1]
    specs = [rules.get_output_spec("hosp", ROUND, "quantile", number) for number in (0, 1, 2)]
    assert [(len(spec.required), spec.integer) for spec in specs] == [(1, False), (3, True), (1, False)]


def test_model_tasks_with_equal_rules_are_not_distinguished():
    rules = build_rules(*(({"location": [location]}, build_quantile_type([0.5])) for location in ("01", "02")))
    tasks = pl.DataFrame({"reference_date": ROUND, "target": "hosp", "location": ["01", "02"]})
    assert rules.find_model_tasks(tasks, "quantile").tolist() == [0, 0]


def test_composition_columns_are_ordered_by_likelihood():
    task_ids = {"location": ["MA", "NY"], "age": ["0-17", "18+"], "clade": ["24A", "25B"], "horizon": [0, 1]}
    task_ids["target_date"] = [ROUND, "2026-01-04"]
    sample = {"sample": {"output_type_id_params": {"compound_taskid_set": ["location", "age"]}}}

    def find_columns(output_type, target_type="compositional"):
        return build_rules((task_ids, output_type), target_type=target_type).find_composition_columns("hosp", ROUND)

    assert find_columns({"mean": {}}) == ("clade", "age", "location")
    assert find_columns(sample) == ("clade",)
    assert find_columns({"pmf": {}}) == find_columns({"mean": {}}, "continuous") == ()


def test_jobs_apply_each_model_tasks_levels_and_bounds():
    first, second = (build_task_grid(locations=[location]) for location in ("north", "south"))
    bounded = {"quantile": {"output_type_id": {"required": [0.5]}, "value": {"maximum": 1}}}
    config = {"rounds": [build_round_entry(build_model_task(first), build_model_task(second, bounded))]}

    def build_rows(median, proportion):
        return pl.concat([build_forecasts(first, median), build_forecasts(second, {"0.5": proportion})])

    rows = concat_models(ant_a=build_rows(100, 0.25), bee_b=build_rows(120, 0.75))
    oracle = pl.concat([build_observations(first, 100), build_observations(second, 0.5)])
    scores = score(rows, oracle, tasks=config).filter(model_id="ant-a", reference_date=date.fromisoformat(WEEKS[0]))
    assert scores.sort("location")["wis"].to_list() == pytest.approx([50 / 3, 0.25])

    tables = build_ensemble(rows, oracle, tasks=config, recipes={"equal": "equal", "skill": "skill"}).tables
    assert tables["ensemble"].filter(model_id="equal").group_by("location").len().sort("location")["len"].to_list() == [
        6,
        2,
    ]
    assert tables["weights"].filter(recipe="equal")["weight"].to_list() == [0.5] * 4
    assert tables["backtest"].select("n_rounds", "n_tasks").rows() == [(2, 4)] * 2
    with pytest.raises(InvalidInputError, match="maximum of 1"):
        score(concat_models(ant_a=build_rows(100, 2)), oracle, tasks=config)


def test_only_listed_labels_may_look_like_formulas():
    tasks, probabilities = build_task_grid(1, locations=["-north"]), {"-5% or less": 0.25, "+5% or more": 0.75}
    config = build_tasks_config(tasks, {"pmf": {"output_type_id": {"required": list(probabilities)}}})
    rows = concat_models(ant_a=build_forecasts(tasks, probabilities, "pmf"))
    downloaded = escape_formulas(rows)
    assert downloaded.select("location", "output_type_id").row(0) == ("'-north", "'-5% or less")
    for uploaded in (rows, downloaded):
        ensemble = build_ensemble(uploaded, tasks=config, recipes={"equal": "equal"}).tables["ensemble"]
        assert ensemble.select("location", "output_type_id").rows() == [("-north", id_) for id_ in probabilities]
    with pytest.raises(InvalidInputError, match="formula"):
        build_ensemble(rows.with_columns(location=pl.lit("-south")), tasks=config)
