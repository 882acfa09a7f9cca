"""Builders of tasks.json, predevals configs and checkouts for the toy hub."""

import io
import json

import polars as pl
import yaml

from tests.support.datasets import ORACLE, ROWS

SCHEMA_VERSION = (
    "https://raw.githubusercontent.com/hubverse-org/hubPredEvalsData/main/inst/schema/v1.1.0/config_schema.json"
)
MODELS = sorted(ROWS["model_id"].unique())
ROUNDS = sorted(ROWS["reference_date"].unique())
NUMERIC_ROWS = ROWS.filter(pl.col("output_type").is_in(["quantile", "mean", "median"]))
TARGET = NUMERIC_ROWS["target"][0]


def infer_tasks_json(rows, target_id=None, rounds=(), target_type="continuous", column="target"):
    """Build a tasks.json that lists the values in `rows`, plus the additional `rounds`."""
    model_tasks = []
    for (target,), group in rows.group_by(column, maintain_order=True):
        columns = group.drop("model_id", "output_type", "output_type_id", "value")
        listed = {c.name: c.unique(maintain_order=True).drop_nulls().to_list() for c in columns}
        listed["horizon"] = [int(horizon) for horizon in listed["horizon"]]
        listed["reference_date"] = sorted({*listed["reference_date"], *rounds})
        ids = {
            kind: part["output_type_id"].unique(maintain_order=True).drop_nulls().to_list()
            for (kind,), part in group.group_by("output_type")
        }
        metadata = {"target_id": target_id or target, "target_name": "Cases", "target_units": "count"}
        model_tasks.append(
            {
                "task_ids": {name: {"required": None, "optional": values} for name, values in listed.items()},
                "output_type": {kind: {"output_type_id": {"required": group or None}} for kind, group in ids.items()},
                "target_metadata": [{**metadata, "target_keys": {column: target}, "target_type": target_type}],
            }
        )
    return {"rounds": [{"round_id_from_variable": True, "round_id": "reference_date", "model_tasks": model_tasks}]}


def make_config_yaml(target=(), sets=({"eval_set_name": "All"},), **overrides):
    defaults = {"target_id": TARGET, "metrics": ["wis", "bias"], "disaggregate_by": ["location", "horizon"]}
    defaults |= {"relative_metrics": "wis", "baseline": MODELS[0]}
    fields = {
        "schema_version": SCHEMA_VERSION,
        "rounds_idx": 0,
        "targets": [defaults | dict(target)],
        "eval_sets": list(sets),
    }
    return yaml.safe_dump(fields | overrides, sort_keys=False).encode()


def read_scores(content):
    return pl.read_csv(io.BytesIO(content), null_values="NA", schema_overrides={"location": pl.String})


def write_checkout(directory, rows=ROWS, oracle=ORACLE):
    """Write a checkout with `rows` as forecasts, a tasks.json for the whole toy hub, and no model metadata."""
    (directory / "hub-config").mkdir(parents=True, exist_ok=True)
    (directory / "hub-config/tasks.json").write_text(json.dumps(infer_tasks_json(ROWS)))
    (directory / "model-output").mkdir(exist_ok=True)
    for (model, round_), submission in rows.group_by("model_id", "reference_date"):
        (directory / "model-output" / model).mkdir(exist_ok=True)
        submission.drop("model_id").write_csv(directory / f"model-output/{model}/{round_}-{model}.csv")
    if oracle is not None:
        (directory / "target-data").mkdir(exist_ok=True)
        oracle.write_csv(directory / "target-data/oracle-output.csv")
    return directory
