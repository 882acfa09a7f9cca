"""Validation of submissions and metadata: R's recorded verdicts, and inputs beyond them."""

import json
import random
import shutil
from datetime import datetime
from itertools import combinations, product
from pathlib import Path

import polars as pl
import pytest

from hubscore.app.cli.validate import print_verdicts
from hubscore.engine import validate_submission
from hubscore.engine.hub.rules import HubRules
from hubscore.engine.validation.validator import InputFile, Validator
from hubscore.schemas.errors import PayloadTooLargeError
from hubscore.schemas.validation import ValidationSettings
from tests.support.checkouts import (
    WEEKS,
    build_forecasts,
    build_round_entry,
    build_task_grid,
    build_tasks_config,
    write_files,
)

CORPUS = Path(__file__).parents[1] / "reference/validation"
CASES = json.loads((CORPUS / "verdicts.json").read_text())
# Where hubscore departs from R: its failed checks, by model.
DEPARTURES = {
    "demo-infinite_value": ["value_col_valid"],
    "demo-duplicate_key": ["rows_unique"],
    "demo-negative_fraction": ["value_col_valid"],
    "demo-crossing_optional_level": ["value_col_non_desc"],
    "demo-nested_directory": ["file_location"],
    "demo-timestamp_date": ["col_types"],
    "demo-optional_middle_level": [],
    "meta-single_keyword": [],
}
TASKS = build_task_grid(1, horizons=(1, 2))
NAME = f"{WEEKS[0]}-ant-a.csv"
FILE, METADATA = f"model-output/ant-a/{NAME}", "model-metadata/ant-a.yml"
CSV = build_forecasts(TASKS, 10).write_csv()


def list_failed_checks(verdict):
    return list(dict.fromkeys(failure.check for failure in verdict.failures))


def validate_in_hub(root, files=(), file=FILE, **options):
    defaults = {"hub-config/tasks.json": build_tasks_config(TASKS), FILE: CSV, METADATA: "model_id: ant-a\n"}
    write_files(root, {**defaults, "hub-config/model-metadata-schema.json": {}, **dict(files)})
    return validate_submission(root / file, root, **{"window": False, **options})


def validate_content(tasks, content, name=NAME, settings=None, **options):
    validator = Validator(HubRules(tasks), settings or ValidationSettings(), {"ant-a"}, **options)
    return validator.validate_file(InputFile(name, name, lambda: content))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['hub']}/{Path(case['file']).name}")
def test_verdict_matches_hubvalidations(case):
    hub = CORPUS / case["hub"]
    verdict = validate_submission(hub / case["file"], hub, window=case.get("check_submission_window", False))
    expected = next((checks for model, checks in DEPARTURES.items() if model in case["file"]), case["failed_checks"])
    assert (list_failed_checks(verdict), verdict.is_valid) == (expected, not expected)
    if verdict.is_valid and not case["is_valid"]:
        assert [warning.check for warning in verdict.warnings if "R's" in warning.detail] == case["failed_checks"]


def enumerate_is_complete(rows, required):
    """R's rule: each subset of a row's optional values occurs with every combination of the required values."""
    if all(required) and not rows >= set(product(*required)):
        return False
    for row in rows:
        optional = [index for index, value in enumerate(row) if value not in required[index]]
        for kept in (kept for size in range(len(optional) + 1) for kept in combinations(optional, size)):
            choices = [[value] if index in kept else required[index] for index, value in enumerate(row)]
            if not rows >= set(product(*choices)):
                return False
    return True


def test_required_values_agree_with_enumeration():
    rng, columns, outcomes = random.Random(0), ("location", "age", "output_type_id"), set()
    for _ in range(150):
        values = [["a", "b", "c"], ["x", "y"], ["0.25", "0.5"]]
        required = [listed[: rng.randint(index == 2, len(listed))] for index, listed in enumerate(values)]
        lists = [
            {"required": r or None, "optional": v[len(r) :] or None} for r, v in zip(required, values, strict=True)
        ]
        task = {
            "task_ids": dict(zip(columns[:2], lists, strict=False)),
            "output_type": {"quantile": {"output_type_id": lists[2]}},
        }
        density = rng.choice([0.5, 0.9, 0.95])
        rows = {row for row in product(*values) if rng.random() < density} or {("a", "x", "0.5")}
        frame = pl.DataFrame(sorted(rows), columns, orient="row").with_columns(output_type=pl.lit("quantile"), value=1)
        verdict = validate_content(
            {"rounds": [build_round_entry(task, name="r1")]}, frame.write_csv().encode(), "r1-ant-a.csv"
        )
        assert list_failed_checks(verdict) == ([] if enumerate_is_complete(rows, required) else ["req_vals"])
        outcomes.add(verdict.is_valid)
    assert outcomes == {True, False}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_line_numbers_count_empty_lines(tmp_path, newline):
    header, *rows = CSV.splitlines()
    lines = ["", header, rows[0], "", "", *rows[1:-1]]
    for last_row, check in ((rows[-1].replace("15.0", "-1"), "value_col_valid"), (rows[-1] + ",1", "file_read")):
        failure = validate_in_hub(tmp_path, {FILE: newline.join([*lines, last_row])}).failures[0]
        assert (failure.check, failure.line) == (check, 10)


def test_corrupted_bytes_give_a_verdict():
    rng, config = random.Random(1), build_tasks_config(TASKS)
    for _ in range(300):
        content = bytearray(CSV.encode())
        for _ in range(rng.randint(1, 3)):
            position = rng.randrange(len(content))
            content[position : position + rng.choice([0, 1, 40])] = rng.choice(
                [b"", b",", b'"', b"\n", b"\r", b"\xff", b"\0", b"NA"]
            )
        verdict = validate_content(config, bytes(content))
        assert verdict.is_valid == (not verdict.failures)


def test_failures_of_one_check_are_counted_past_the_first_ten():
    tasks = build_task_grid(1, locations=list("abcdefghij"))
    verdict = validate_content(
        build_tasks_config(tasks), build_forecasts(tasks, {"0.25": -3, "0.5": -2, "0.75": -1}).write_csv().encode()
    )
    assert [failure.detail for failure in verdict.failures[9:]] == [
        "line 11, column value: '-3.0' is below the minimum, 0",
        "and 20 more",
    ]


def test_row_limit_is_checked_before_parsing():
    with pytest.raises(PayloadTooLargeError):
        validate_content(build_tasks_config(TASKS), CSV.encode(), max_rows=5)


@pytest.mark.parametrize(
    ("moment", "is_valid"),
    [
        ("2024-10-27T03:59:59Z", False),
        ("2024-10-27T04:00Z", True),
        ("2024-10-31T03:59:59Z", True),
        ("2024-10-31T04:00Z", False),
    ],
)
def test_window_is_in_the_hubs_time_zone(moment, is_valid):
    config = build_tasks_config(TASKS)
    config["rounds"][0]["submissions_due"] = {"relative_to": "reference_date", "start": -6, "end": -3}
    settings = ValidationSettings(timezone="US/Eastern")
    assert (
        validate_content(config, CSV.encode(), NAME, settings, submitted_at=datetime.fromisoformat(moment)).is_valid
        == is_valid
    )


def test_undeclared_derived_task_id_is_explained_and_can_be_given(tmp_path):
    config = build_tasks_config(TASKS)
    config["rounds"][0]["model_tasks"][0]["task_ids"]["horizon"] = {"required": [1, 2]}
    assert "derived_task_ids" in validate_in_hub(tmp_path, {"hub-config/tasks.json": config}).failures[0].detail
    assert validate_in_hub(tmp_path, {"hub-config/tasks.json": config}, derived_task_ids=["target_end_date"]).is_valid


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("tasks.json", "{", "not JSON"),
        ("tasks.json", {"rounds": build_tasks_config(TASKS)["rounds"] * 2}, "is also in rounds[0]"),
        ("tasks.json", build_tasks_config(TASKS) | {"derived_task_ids": ["date"]}, "'date'"),
        ("admin.json", {"timezone": "Eastern"}, "time zone"),
        ("validations.yml", "default: [", "validations.yml"),
    ],
)
def test_invalid_config_fails_every_file(tmp_path, path, content, cause):
    (failure,) = validate_in_hub(tmp_path, {f"hub-config/{path}": content}).failures
    assert failure.check == "valid_config" and cause in failure.detail


def test_round_entry_of_validations_yml_is_merged_into_the_default(tmp_path):
    config = f"""
default:
  validate_model_data:
    dates: {{fn: opt_check_tbl_horizon_timediff, args: {{t0_colname: reference_date, t1_colname: target_end_date}}}}
    counts:
      fn: opt_check_tbl_counts_lt_popn
      args:
        targets: !expr list(list(target = 'flu'))
    script: {{fn: check_sums, source: src/check.R}}
    code:
      fn: opt_check_tbl_col_timediff
      args:
        timediff: !expr system('touch {tmp_path}/ran')
{WEEKS[0]}:
  validate_model_data:
    dates:
      args:
        timediff: !expr lubridate::days(1L)
"""
    files = {"hub-config/validations.yml": config, "auxiliary-data/locations.csv": "location,population\nnorth,15\n"}
    verdict = validate_in_hub(tmp_path, files)
    assert list_failed_checks(verdict) == ["dates", "counts"] and "must be 2024-11-03" in verdict.failures[0].detail
    assert [message.check for message in verdict.skipped] == ["script", "code"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("model_id: ant-a\nmodel_id: ant-a\n", "duplicate key"),
        ("model_id: ant-a\nloop: &loop [*loop]\n", "aliases expand"),
        ("model_id: ant-a\nx: " + "[" * 5000, "nested too deeply"),
        ("model_id: ant-a\nversion: y\n", "is not of type"),
        ("model_id: ant-a\nversion: !expr 1\n", "JSON cannot represent"),
        ("", "mapping"),
    ],
)
def test_metadata_that_r_cannot_read_is_refused(tmp_path, content, cause):
    schema = {"properties": {"version": {"type": "string"}}}
    files = {"hub-config/model-metadata-schema.json": schema, METADATA: content}
    (failure,) = validate_in_hub(tmp_path, files, METADATA).failures
    assert failure.check == "metadata_matches_schema" and cause in failure.detail


def test_metadata_dates_are_text(tmp_path):
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema",
        "properties": {"version": {"type": "string", "format": "date"}},
    }
    files = {"hub-config/model-metadata-schema.json": schema, METADATA: "model_id: ant-a\nversion: 2024-11-02\n"}
    assert validate_in_hub(tmp_path, files, METADATA).is_valid


def test_schema_references_to_other_files_are_not_read(tmp_path):
    write_files(tmp_path, {"other.json": {}})
    files = {"hub-config/model-metadata-schema.json": {"$ref": (tmp_path / "other.json").as_uri()}}
    assert "schema is invalid" in validate_in_hub(tmp_path, files, METADATA).failures[0].detail


def test_file_outside_the_hub_skips_only_its_location(tmp_path):
    validate_in_hub(hub := tmp_path / "hub")
    verdict = validate_submission(shutil.copy(hub / FILE, tmp_path), hub, window=False)
    assert verdict.is_valid and [message.check for message in verdict.skipped] == ["file_location"]
    assert list_failed_checks(validate_submission(shutil.copy(hub / FILE, hub), hub, window=False)) == ["file_location"]
    assert validate_submission(f"ant-a/{NAME}", hub, window=False).is_valid


def test_link_out_of_the_hub_is_not_read(tmp_path):
    validate_in_hub(hub := tmp_path / "hub")
    (hub / FILE).rename(tmp_path / NAME)
    (hub / FILE).symlink_to(tmp_path / NAME)
    assert list_failed_checks(validate_submission(hub / FILE, hub, window=False)) == ["file_exists"]


def test_github_annotations_escape_the_files_text(tmp_path, monkeypatch, capsys):
    validate_in_hub(tmp_path, {FILE: CSV.replace("north", "5%##[error]", 1)})
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    assert not print_verdicts([tmp_path / FILE], tmp_path, False, (), as_json=False)
    detail = "line 2, column location: tasks.json does not list '5%25## [error]'"
    expected = f"::error file={FILE},line=2,title=valid_vals::{detail}"
    assert capsys.readouterr().out.splitlines()[1].startswith(expected)
    print_verdicts([tmp_path / FILE], tmp_path, False, (), as_json=True)
    output = capsys.readouterr()
    assert json.loads(output.out)[0]["failures"][0]["check"] == "valid_vals" and output.err.startswith(expected)
