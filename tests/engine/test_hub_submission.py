"""A hub's complete file: it passes validation, follows the published ensemble, and says what it omits."""

import random

import numpy as np
import polars as pl
import pytest
import yaml

from hubscore.engine import build_submission, read_hub, validate_submission
from hubscore.engine.jobs.submission.hub_file import StandingEnsemble, build_hub_submission
from hubscore.engine.jobs.submission.model_metadata import build_model_metadata
from hubscore.engine.jobs.submission.rounding import Rounding, infer_rounding
from hubscore.engine.library.jobs import resolve_hub
from hubscore.engine.validation.checkout_files import validate_files
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import EnsembleOptions, SubmissionOptions
from tests.support import ensemble_cases
from tests.support.checkouts import (
    QUARTILES,
    WEEKS,
    build_forecasts,
    build_hub_files,
    build_model_task,
    build_round_entry,
    build_submission_files,
    build_task_grid,
    write_files,
)
from tests.support.generated_hubs import write_random_hub

MEDIANS = {"ant-a": 90.3, "bee-b": 100.3, "cat-c": 120.3}
METADATA = {model: {"designated_model": True} for model in MEDIANS}
METADATA |= {f"hub-{name}": {"designated_model": False} for name in ("ensemble", "baseline")}
PROPORTION = {"type": "double", "minimum": 0, "maximum": 1}


def read_rows(file):
    return pl.read_csv(file.content, infer_schema=False).with_columns(pl.col("value").cast(pl.Float64))


def build_file(root, files, **options):
    return build_submission(read_hub(write_files(root, files)), **{"recipe": "equal", **options})


def build_member_files(build_rows):
    return {
        name: rows
        for model, median in MEDIANS.items()
        for name, rows in build_submission_files(model, build_rows(model, median)).items()
    }


def build_config(*model_tasks, **fields):
    return {"hub-config/tasks.json": {"rounds": [build_round_entry(*model_tasks)], **fields}}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_every_recipes_file_is_valid_for_generated_hubs(tmp_path, seed):
    rng = random.Random(seed)
    member_files = write_random_hub(rng, tmp_path)
    assert [verdict.failures for verdict in validate_files(member_files, tmp_path, False, ())] == [[]] * len(
        member_files
    )
    hub = read_hub(tmp_path)
    for recipe in ("equal", "top", "trained"):
        file = build_submission(hub, recipe=recipe, model_id="hub-ensemble", whole=rng.random() < 0.3)
        (path := tmp_path / "model-output/hub-ensemble" / file.name).parent.mkdir(exist_ok=True)
        path.write_bytes(file.content)
        verdict = validate_submission(path, tmp_path, window=False)
        assert (verdict.failures, verdict.warnings) == ([], [])
        assert not [warning for warning in file.warnings if "does not list" in warning]
        path.unlink()


def test_file_follows_the_published_ensemble(tmp_path):
    tasks = build_task_grid(3, targets=("flu", "rsv"), horizons=(0, 1))
    published = build_forecasts(
        tasks.filter(pl.col("reference_date") < WEEKS[2], target="flu", horizon=1),
        {"0.25": 50, "0.5": 101, "0.75": 151},
    )
    files = build_hub_files(MEDIANS, tasks, METADATA) | build_submission_files("hub-ensemble", published)
    file = build_file(tmp_path, files)
    assert file.round == WEEKS[2] and not file.warnings
    assert read_rows(file).select("target", "horizon", "value").rows() == [
        ("flu", "1", value) for value in (50, 101, 151)
    ]
    assert "leaves out rsv quantile, horizon 0" in file.notes[0] and "down below the median level" in file.notes[1]
    assert not build_file(tmp_path, {}, round=WEEKS[1]).warnings
    altered = build_submission_files("hub-ensemble", published.with_columns(pl.col("value").replace(50, 7)))
    assert "differs from hub-ensemble" in build_file(tmp_path, altered, round=WEEKS[1]).warnings[0]
    assert len(rows := read_rows(build_file(tmp_path, {}, layout="all"))) == 12 and 100.3 in rows["value"]


@pytest.mark.parametrize(
    ("round_values", "expected"),
    [
        (lambda values, levels: values, None),
        (lambda values, levels: np.round(values, 2), Rounding(2)),
        (lambda values, levels: np.floor(values), Rounding(0, "down", is_tolerant=False)),
        (
            lambda values, levels: np.where(levels <= 0.5, np.floor(values), np.ceil(values)),
            Rounding(0, "outward_median_down", is_tolerant=False),
        ),
        (
            lambda values, levels: np.array([float(f"{value:.3g}") for value in values]),
            Rounding(3, is_significant=True),
        ),
    ],
)
def test_rounding_is_inferred(round_values, expected):
    values, levels = np.random.default_rng(0).lognormal(4, 3, 300), np.tile([0.25, 0.5, 0.75], 100)
    assert infer_rounding(round_values(values, levels), values, levels, "quantile") == expected


def test_single_member_tasks_and_early_submissions_are_omitted(tmp_path):
    tasks = build_task_grid(3, locations=("north", "south"))
    common = tasks.filter(pl.col("reference_date") < WEEKS[2], location="north")
    files = build_hub_files({}, tasks, METADATA)
    files |= build_member_files(lambda model, median: build_forecasts(tasks if model == "ant-a" else common, median))
    file = build_file(tmp_path, files)
    assert (file.round, file.omitted_task_count, set(read_rows(file)["location"])) == (WEEKS[1], 1, {"north"})
    assert "1 task with fewer than 2 members" in file.warnings[0] and "'south'" in file.warnings[0]
    assert len(read_rows(build_file(tmp_path, {}, min_members=1, round=WEEKS[1]))) == 6
    with pytest.raises(InvalidInputError, match="fewer than 2 members"):
        build_file(tmp_path, {}, round=WEEKS[2])

    first = tasks.filter(reference_date=WEEKS[0])
    published = pl.concat([build_forecasts(first[:1], 100.3), build_forecasts(first[1:], 90.3)])
    file = build_file(tmp_path, build_submission_files("hub-ensemble", published))
    assert (file.round, len(read_rows(file))) == (WEEKS[1], 6) and "only one member" in file.warnings[0]


def test_invalid_file_is_not_built_and_the_error_names_the_check(tmp_path):
    tasks = build_task_grid(1, locations=("north", "south"))
    model_task = build_model_task(tasks)
    model_task["task_ids"] = {c.name: {"required": c.unique().to_list()} for c in tasks}
    files = build_member_files(lambda model, median: build_forecasts(tasks if model == "ant-a" else tasks[:1], median))
    with pytest.raises(InvalidInputError, match=r"fewer than 2 members.*req_vals"):
        build_file(tmp_path, files | build_config(model_task))
    with pytest.raises(InvalidInputError, match="file_name"):
        build_file(tmp_path, {}, min_members=1, model_id="hub-a+b")
    with pytest.raises(InvalidInputError, match="file_format"):
        build_file(tmp_path, {"hub-config/admin.json": {"file_format": ["csv"]}}, format="arrow")


@pytest.mark.parametrize("misdated_models", [["ant-a"], ["ant-a", "bee-b"]])
def test_misdated_rows_are_omitted(tmp_path, misdated_models):
    tasks = build_task_grid(3)
    misdated = tasks[1:2].with_columns(target_end_date=pl.lit(WEEKS[1]))
    files = build_hub_files({"dog-d": 100}, tasks) | build_member_files(
        lambda model, median: build_forecasts(misdated if model in misdated_models else tasks[1:2], median)
    )
    file = build_file(tmp_path, files, round=WEEKS[1], min_members=1)
    assert set(read_rows(file)["target_end_date"]) == {WEEKS[2]} and "target date" in file.warnings[0]


def test_whole_and_the_population_check_apply_only_to_counts(tmp_path):
    tasks = build_task_grid(1, targets=("flu", "ed"))
    files = build_hub_files({}, tasks) | build_member_files(
        lambda _, median: pl.concat([build_forecasts(tasks[:1], median), build_forecasts(tasks[1:], median / 1000)])
    )
    check = {"fn": "opt_check_tbl_counts_lt_popn", "args": {"targets": {"target": "flu"}}}
    files["hub-config/validations.yml"] = {"default": {"validate_model_data": {"counts": check}}}
    files["auxiliary-data/locations.csv"] = "location,population\nnorth,120\n"
    rows = read_rows(build_file(tmp_path, files, whole=True))
    assert rows.filter(target="flu")["value"].to_list() == [52, 104, 119]
    assert rows.filter(target="ed")["value"][1] == pytest.approx(0.10363333)


def test_composition_is_omitted_whole(tmp_path):
    tasks = build_task_grid(1, locations=("north", "south")).join(pl.DataFrame({"clade": ["24A", "25B"]}), how="cross")
    model_task = build_model_task(tasks, {"mean": {"value": PROPORTION}}, target_type="compositional")
    partial = tasks.filter((pl.col("location") == "north") | (pl.col("clade") == "24A"))
    files = build_member_files(
        lambda model, _: build_forecasts(tasks if model == "ant-a" else partial, {"NA": 0.5}, "mean")
    )
    rows = read_rows(build_file(tmp_path, files | build_config(model_task), whole=True))
    assert rows.select("location", "value").rows() == [("north", 0.5)] * 2


def test_optional_level_that_r_would_refuse_is_omitted(tmp_path):
    tasks, output = build_task_grid(1), {"quantile": {"output_type_id": {"required": [0.25, 0.75], "optional": [0.5]}}}
    config = build_config(build_model_task(tasks, output), schema_version="https://example.org/v3.0.1/tasks.json")
    assert read_rows(build_file(tmp_path, build_hub_files(MEDIANS, tasks) | config))["output_type_id"].to_list() == [
        "0.25",
        "0.75",
    ]


def test_undeclared_derived_task_id_gives_a_warning(tmp_path):
    model_task = build_model_task(tasks := build_task_grid(1, horizons=(0, 1)), QUARTILES)
    model_task["task_ids"]["horizon"] = {"required": [0, 1]}
    file = build_file(tmp_path, build_hub_files(MEDIANS, tasks) | build_config(model_task))
    assert len(read_rows(file)) == 6 and "derived_task_ids (target_end_date)" in file.warnings[0]


def test_arrow_file_has_the_hubs_types(tmp_path):
    file = build_file(tmp_path, build_hub_files(MEDIANS), format="arrow")
    assert pl.read_ipc(file.content).dtypes == [
        pl.Date,
        pl.String,
        pl.Int32,
        pl.String,
        pl.Date,
        pl.String,
        pl.Float64,
        pl.Float64,
    ]


def test_metadata_has_the_schemas_fields_and_names_those_that_are_missing(tmp_path):
    names = ("team_abbr", "model_abbr", "designated_model", "license")
    schema = {"properties": {name: {} for name in names}, "required": names, "additionalProperties": False}
    config = read_hub(
        write_files(tmp_path, build_hub_files(MEDIANS) | {"hub-config/model-metadata-schema.json": schema})
    ).config
    with pytest.raises(InvalidInputError, match='"license" is a required property'):
        build_model_metadata(config, "hub-y", "equal", {})
    content, warnings = build_model_metadata(config, "hub-y", "equal", {"license": "MIT"})
    assert (yaml.safe_load(content), warnings) == (dict(zip(names, ("hub", "y", False, "MIT"), strict=True)), [])


def test_backtest_of_a_checkout_reports_that_trained_has_lost():
    tasks = ensemble_cases.build_tasks()
    hub = resolve_hub(
        ensemble_cases.build_forecasts(tasks, a=100, b=200), ensemble_cases.build_oracle(tasks, pl.lit(150)), None
    )
    analysis = StandingEnsemble(EnsembleOptions(recipes={"trained": {"weights": {"a": 1}}}))
    assert (
        "clearly lost to equal"
        in build_hub_submission(hub, SubmissionOptions(), [analysis], backtest=True).warnings[-1]
    )
    assert "no backtest" in build_hub_submission(hub, SubmissionOptions(), [analysis]).notes[-1]
