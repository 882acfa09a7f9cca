"""Test data and external programs. A test that needs a missing hub or program is skipped, or fails in CI."""

import os
import shutil
from pathlib import Path

import polars as pl
import pytest

ROOT = Path(__file__).resolve().parents[2]
REFERENCE_DIRECTORY = ROOT / "tests/reference"
TOY_DIRECTORY = REFERENCE_DIRECTORY / "toy"


def require_real_hub(name):
    """Return the directory of a public hub's data, which is not in the repository."""
    directory = ROOT.parent / "shared/hubs" / name
    if not directory.exists() and os.environ.get("WITHOUT_HUB_DATA"):
        pytest.skip("run without public hub data")
    return directory if directory.exists() else _skip_or_fail(directory)


def require_program(*names):
    """Return the path of the first of `names` that is installed."""
    search_path = os.pathsep.join([str(ROOT / ".venv/tools/bin"), os.environ["PATH"]])
    executable = next(filter(None, (shutil.which(name, path=search_path) for name in names)), None)
    return executable or _skip_or_fail(names[0])


def _skip_or_fail(resource):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{resource} is missing")


def read_csv_as_text(path):
    return pl.read_csv(path, infer_schema=False, null_values="NA")


ROWS, ORACLE = (
    read_csv_as_text(TOY_DIRECTORY / "model-output.csv"),
    read_csv_as_text(TOY_DIRECTORY / "oracle-output.csv"),
)
QUANTILES = ROWS.filter(output_type="quantile")
IS_FIRST_ROW = pl.int_range(pl.len()) == 0
LOMO = {"kind": "importance", "output_type": "quantile"}


def replace_values(frame, where, **values):
    return frame.with_columns(
        pl.when(where).then(pl.lit(value)).otherwise(name).alias(name) for name, value in values.items()
    )


def build_tasks_json(output_type, ids, **task_ids):
    """Return a minimal tasks.json with one output type and the values in `task_ids`."""
    task_id_specs = {name: {"required": None, "optional": values} for name, values in task_ids.items()}
    task = {"task_ids": task_id_specs, "output_type": {output_type: {"output_type_id": {"required": ids}}}}
    return {"rounds": [{"round_id_from_variable": True, "round_id": "reference_date", "model_tasks": [task]}]}
