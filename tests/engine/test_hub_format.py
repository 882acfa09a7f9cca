"""Rounds, names, tasks, categories and bounds, as defined by the hubverse schemas."""

import json
import math

import polars as pl
import pytest

from hubscore.engine import aggregate, read_hub, run_job, score
from hubscore.schemas.errors import InvalidInputError
from tests.support.checkouts import (
    ORACLE_PATH,
    WEEKS,
    build_forecasts,
    build_hub_files,
    build_model_task,
    build_observations,
    build_round_entry,
    build_submission_files,
    build_task_grid,
    build_tasks_config,
    concat_models,
    write_files,
)

BASE_TASK = pl.DataFrame({"target": ["flu"], "location": ["north"]})
ROUND_NAMES = ("round_9", "round_10", "round_11")


def build_named_round_files(with_rules):
    tasks = {
        name: BASE_TASK.with_columns(origin_date=pl.lit(WEEKS[0]), scenario=pl.lit(name[6:] + "x"))
        for name in ROUND_NAMES
    }
    files = {f"model-output/ant-a/{name}-ant-a.csv": build_forecasts(rows, 100) for name, rows in tasks.items()}
    config = {"rounds": [build_round_entry(build_model_task(tasks[name]), name=name) for name in reversed(ROUND_NAMES)]}
    return files | {
        ORACLE_PATH: build_observations(BASE_TASK, 100),
        "hub-config/tasks.json": config if with_rules else None,
    }


@pytest.mark.parametrize("with_rules", [True, False])
def test_named_rounds_with_the_same_date_are_distinct_and_ordered(tmp_path, with_rules):
    hub = read_hub(write_files(tmp_path, build_named_round_files(with_rules)))

    def get_rounds(**options):
        return tuple(score(hub, **options)["round_id"])

    assert get_rounds() == ROUND_NAMES and get_rounds(n_last=2) == ROUND_NAMES[1:] == get_rounds(
        filter={"round_id": {"min": "round_10"}}
    )
    assert get_rounds(exclude={"round_id": {"max": "round_10"}}) == ROUND_NAMES[2:]


def test_named_round_is_inferred_from_task_ids():
    files = build_named_round_files(True)
    rows, config = concat_models(ant_a=pl.concat(list(files.values())[:3])), files["hub-config/tasks.json"]
    assert tuple(score(rows, files[ORACLE_PATH], tasks=config)["round_id"]) == ROUND_NAMES
    with pytest.raises(InvalidInputError, match="cannot infer the round"):
        score(rows.with_columns(pl.col("scenario") + "?"), files[ORACLE_PATH], tasks=config)


def test_named_rounds_without_numbers_use_tasks_json_order():
    tasks = {name: BASE_TASK.with_columns(season=pl.lit(name)) for name in ("spring", "autumn")}
    config = {"rounds": [build_round_entry(build_model_task(rows), name=name) for name, rows in tasks.items()]}
    rows = concat_models(ant_a=build_forecasts(pl.concat(tasks.values()), 100))
    assert score(rows, build_observations(BASE_TASK, 100), tasks=config)["round_id"].to_list() == ["spring", "autumn"]


def test_hub_with_several_round_columns(tmp_path):
    old, new = build_task_grid(1).rename({"reference_date": "origin_date"}), build_task_grid(2)[1:]
    config = {
        "rounds": [build_round_entry(build_model_task(old), by="origin_date"), build_round_entry(build_model_task(new))]
    }
    files = build_submission_files("ant-a", build_forecasts(old, 100), "origin_date") | build_submission_files(
        "ant-a", build_forecasts(new, 50)
    )
    hub = read_hub(
        write_files(
            tmp_path, files | {"hub-config/tasks.json": config, ORACLE_PATH: build_observations(build_task_grid(), 100)}
        )
    )
    assert not hub.notes and score(hub)["ae_median"].to_list() == [0, 50]
    assert score(hub, n_last=1)["round_id"].to_list() == [WEEKS[1]]


@pytest.mark.parametrize("suffix", ["snappy", "gzip", "gz", "brotli", "zstd", "lz4", "lzo", "bz2"])
def test_compression_suffixes_are_accepted(tmp_path, suffix):
    files = build_hub_files({}) | {
        f"model-output/ant-a/{WEEKS[0]}-ant-a.{suffix}.parquet": build_forecasts(build_task_grid(1), 100)
    }
    assert read_hub(write_files(tmp_path, files)).inventory.models == ["ant-a"]


def test_valid_team_names_are_accepted(tmp_path):
    models = sorted(["_ant-a", "+bee-b", "cat+dog-c_d", "2024-5", "gz-csv", "NA-NA"])
    hub = read_hub(write_files(tmp_path, build_hub_files(dict.fromkeys(models, 100))))
    assert hub.inventory.models == models and not hub.notes


@pytest.mark.parametrize(
    ("keys", "column", "targets"),
    [(["outcome"], "outcome", ["cases", "deaths"]), (["outcome", "kind"], "target", ["cases/new", "deaths/new"])],
)
def test_target_keys_determine_the_target_column(keys, column, targets):
    tasks = build_task_grid(targets=("cases", "deaths")).rename({"target": "outcome"}).with_columns(kind=pl.lit("new"))
    options = {"kind": "scores", "metrics": ["wis"]}
    result = run_job(
        options,
        concat_models(ant_a=build_forecasts(tasks, 90)),
        build_observations(tasks, 100),
        tasks=build_tasks_config(tasks, keys=keys),
    )
    assert result.summary["target_column"] == column and not result.summary["warnings"]
    assert result.tables["scores"][column].unique().sort().to_list() == targets
    assert aggregate(result)[column].to_list() == targets


def test_logical_and_decimal_task_ids_are_normalized():
    listed = pl.concat(
        [build_task_grid(1).with_columns(masks=masks, dose=dose) for masks, dose in ((True, 0.5), (False, 10.0))]
    )
    variants = listed.with_columns(masks=pl.Series(["TRUE", "F"]), dose=pl.Series(["0.50", "1e1"]))
    rows = concat_models(
        ant_a=build_forecasts(variants, 90), bee_b=build_forecasts(listed.cast({"masks": str, "dose": str}), 80)
    )
    result = run_job(
        {"kind": "importance", "filter": {"dose": {"min": 2}, "masks": [False]}},
        rows,
        build_observations(listed, 100),
        tasks=build_tasks_config(listed),
    )
    assert result.tables["importance"].select("masks", "dose").rows() == [(False, 10.0)] * 2
    assert not [warning for warning in result.summary["warnings"] if "list" in warning.replace("lists it", "")]


def test_all_null_column_preserves_the_integer_type(tmp_path):
    with_age, without_age = build_task_grid().with_columns(age=65), build_task_grid().with_columns(age=None)
    for first, second in ((with_age, without_age), (without_age, with_age)):
        files = build_submission_files("ant-a", build_forecasts(first, 1)) | build_submission_files(
            "bee-b", build_forecasts(second, 1)
        )
        assert read_hub(write_files(tmp_path, files)).config.columns["age"] == "integer"


def test_files_that_lack_a_listed_column_are_rejected_alone(tmp_path):
    without_age = BASE_TASK.with_columns(origin_date=pl.lit(WEEKS[0]))
    with_age = without_age.with_columns(age=pl.lit("adult"))
    tasks_by_model = {"ant-a": without_age, "bee-b": with_age, "cat-c": without_age}
    files = {f"model-output/{m}/round_1-{m}.csv": build_forecasts(tasks, 1) for m, tasks in tasks_by_model.items()}
    files["hub-config/tasks.json"] = {"rounds": [build_round_entry(build_model_task(with_age), name="round_1")]}
    hub = read_hub(write_files(tmp_path, files))
    assert hub.inventory.models == ["bee-b"] and len(hub.notes) == 1
    assert "ant-a.csv, " in hub.notes[0] and "cat-c.csv was refused: missing column age" in hub.notes[0]
    assert all("was refused: missing column age" in note for note in hub.notes)


def build_output_rules(output_type, required, optional=None):
    return {output_type: {"output_type_id": {"required": required, "optional": optional}}}


def build_pmf_oracle(tasks, category):
    return build_observations(tasks, 1, output_type="pmf", output_type_id=category)


PROBABILITIES = {"low": 0.2, "mid": 0.7, "high": 0.1}


def test_target_type_and_category_order_are_per_target():
    tasks = build_task_grid(1, targets=("level", "variant"))
    config = build_tasks_config(tasks, build_output_rules("pmf", list(PROBABILITIES)), target_type="ordinal")
    config["rounds"][0]["model_tasks"][0]["target_metadata"][1]["target_type"] = "nominal"
    with pytest.warns(UserWarning, match="rps is null for tasks of variant"):
        scores = score(
            concat_models(ant_a=build_forecasts(tasks, PROBABILITIES, "pmf")),
            build_pmf_oracle(tasks, "low"),
            tasks=config,
        )
    assert scores["rps"].to_list() == [pytest.approx(0.8**2 + 0.1**2), None]


@pytest.mark.parametrize(
    ("required", "optional", "ordered"), [(["mid"], ["low", "high"], False), (None, list(PROBABILITIES), True)]
)
def test_categories_split_into_required_and_optional_are_unordered(required, optional, ordered):
    config = build_tasks_config(build_task_grid(), build_output_rules("pmf", required, optional))
    scores = score(
        concat_models(ant_a=build_forecasts(build_task_grid(), PROBABILITIES, "pmf")),
        build_pmf_oracle(build_task_grid(), "low"),
        tasks=config,
    )
    assert ("rps" in scores.columns) == ordered


@pytest.mark.parametrize("ids", [["51", "52", "1"], ["Nov", "Dec", "Jan"]])
def test_tasks_json_defines_the_threshold_order(ids):
    config = build_tasks_config(build_task_grid(1), build_output_rules("cdf", ids))
    oracle = pl.concat(
        [
            build_observations(build_task_grid(1), observed, output_type="cdf", output_type_id=id_)
            for id_, observed in zip(ids, (0, 1, 1), strict=True)
        ]
    )

    def score_cdf(values):
        return score(
            concat_models(ant_a=build_forecasts(build_task_grid(1), dict(zip(ids, values, strict=True)), "cdf")),
            oracle,
            tasks=config,
        )

    assert score_cdf([0.1, 0.6, 1])["rps"][0] == pytest.approx(0.01 + 0.16)
    with pytest.raises(InvalidInputError, match="decreasing cdf"):
        score_cdf([0.6, 1, 0.1])


def test_category_omitted_by_one_model_does_not_affect_other_scores():
    rows = concat_models(
        ant_a=build_forecasts(build_task_grid(), PROBABILITIES, "pmf"),
        bee_b=build_forecasts(build_task_grid(), {"low": 0.5, "mid": 0.5}, "pmf"),
    )
    oracle = build_pmf_oracle(build_task_grid(), "high")
    assert score(rows, oracle).select("model_id", "log_score").unique().rows() == [
        ("ant-a", pytest.approx(math.log(10)))
    ]
    optional = build_tasks_config(build_task_grid(), build_output_rules("pmf", ["low", "mid"], ["high"]))
    assert score(rows, oracle, tasks=optional)["log_score"].to_list() == [pytest.approx(math.log(10)), math.inf] * 2


def test_observed_category_absent_from_all_forecasts_is_scored():
    result = run_job(
        {"kind": "scores"},
        concat_models(ant_a=build_forecasts(build_task_grid(), PROBABILITIES, "pmf")),
        build_pmf_oracle(build_task_grid(), "hgih"),
    )
    assert (
        result.tables["scores"]["log_score"].to_list() == [math.inf] * 2 and "'hgih'" in result.summary["warnings"][0]
    )


UNIT_INTERVAL_OUTPUT = {"quantile": {"output_type_id": {"required": [0.5]}, "value": {"minimum": 0, "maximum": 1}}}


@pytest.mark.parametrize(
    ("centre", "message"), [(2, "above tasks.json's maximum of 1"), (-1e-3, "below tasks.json's minimum")]
)
def test_out_of_bounds_forecasts_are_rejected(centre, message):
    with pytest.raises(InvalidInputError, match=message):
        score(
            concat_models(ant_a=build_forecasts(build_task_grid(), {"0.5": centre})),
            build_observations(build_task_grid(), 0.5),
            tasks=build_tasks_config(build_task_grid(), UNIT_INTERVAL_OUTPUT),
        )


def test_checkout_file_drops_only_out_of_bounds_forecasts(tmp_path):
    tasks = build_task_grid(1, locations=("north", "south"))
    rows = pl.concat([build_forecasts(tasks[0], 0.5), build_forecasts(tasks[1], 30)])
    files = (
        build_hub_files({"bee-b": 30}, tasks)
        | build_submission_files("ant-a", rows)
        | {"hub-config/tasks.json": build_tasks_config(tasks, UNIT_INTERVAL_OUTPUT)}
    )
    hub = read_hub(write_files(tmp_path, files | {ORACLE_PATH: build_observations(tasks, 0.4)}))
    assert run_job({"kind": "scores"}, hub).tables["scores"].select("model_id", "location").rows() == [
        ("ant-a", "north")
    ]
    assert "bee-b.csv was refused" in hub.notes[0] and "left out (1 in all)" in hub.notes[1]


def test_target_with_observations_in_other_units_is_not_scored():
    tasks = build_task_grid(3, targets=("flu", "rsv"))
    rows, config = concat_models(ant_a=build_forecasts(tasks, 0.5)), build_tasks_config(tasks, UNIT_INTERVAL_OUTPUT)
    oracle = build_observations(tasks, 0).with_columns(oracle_value=pl.Series([0.4, 30, 0.4, 0, 7, 0]))
    result = run_job({"kind": "scores", "metrics": ["wis"]}, rows, oracle, tasks=config)
    assert result.tables["scores"]["target"].to_list() == ["flu"] * 3  # one outlier does not exclude a target
    assert result.summary["exclusions"]["out_of_bounds"] == 3 and "rsv is not scored" in result.summary["warnings"][0]
    with pytest.raises(InvalidInputError, match=r"such as 30, are above tasks.json's maximum"):
        score(rows, oracle, tasks=config, filter={"target": ["rsv"]})


def test_config_is_read_as_leniently_as_r_reads_it(tmp_path):
    files = build_hub_files({"ant-a": 90})
    round_ = files["hub-config/tasks.json"]["rounds"][0] | {"submissions_due": None, "file_format": "csv"}
    task = round_["model_tasks"][0]
    task["task_ids"]["location"] = {"required": "north"}
    task["target_metadata"][0] |= {"target_keys": {"target": ["flu"]}, "target_name": "See http://a/*b*/"}
    text = f'/* two\nlines */ {{"rounds": [ // "weekly"\n{json.dumps(round_)}]}}'
    hub = read_hub(write_files(tmp_path, files | {"hub-config/tasks.json": text}))
    assert (hub.notes, hub.config.rules.get_target_metadata("flu").target_name) == ([], "See http://a/*b*/")
    task["task_ids"]["location"] = {"required": [{"name": "north"}]}
    with pytest.raises(InvalidInputError, match=r"^[^\n]*task_ids.location.required.0: it must be a string[^(\n]*$"):
        read_hub(write_files(tmp_path, {"hub-config/tasks.json": {"rounds": [round_]}}))


def test_warnings_and_refusals_with_one_cause_are_given_once(tmp_path):
    tasks = build_task_grid(6)
    files = build_hub_files({"ant-a": 90}, tasks)
    unlisted = build_forecasts(tasks.with_columns(location="place " + pl.col("reference_date")), 90)
    misplaced = build_submission_files("cat-c", build_forecasts(tasks, 90))
    files |= build_submission_files("bee-b", unlisted) | {
        k.replace("cat-c/", "ant-a/"): v for k, v in misplaced.items()
    }
    refusal, warning = read_hub(write_files(tmp_path, files)).notes
    assert "and 3 more was refused" in refusal and warning.endswith("(and 5 like it)")
