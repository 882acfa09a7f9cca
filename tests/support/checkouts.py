"""Builders for minimal hubs, as frames and as checkouts on disk."""

import json
import uuid
from datetime import date, timedelta

import polars as pl
import yaml

WEEKS = [str(date(2024, 11, 2) + timedelta(weeks=week)) for week in range(8)]
QUARTILE_FACTORS = {"0.25": 0.5, "0.5": 1.0, "0.75": 1.5}
QUARTILES = {"quantile": {"output_type_id": {"required": [0.25, 0.5, 0.75]}, "value": {"minimum": 0}}}
ORACLE_PATH, SERIES_PATH = "target-data/oracle-output.csv", "target-data/time-series.csv"


def build_task_grid(weeks=2, targets=("flu",), locations=("north",), horizons=(1,)):
    """Return the cross product of rounds, targets, horizons and locations, with each target date."""
    rows = [
        (WEEKS[w], t, h, loc, WEEKS[w + h])
        for w in range(weeks)
        for t in targets
        for h in horizons
        for loc in locations
    ]
    return pl.DataFrame(rows, ["reference_date", "target", "horizon", "location", "target_end_date"], orient="row")


def build_forecasts(tasks, values, output_type="quantile"):
    """Repeat one forecast for each task. `values` is a dict by output id, or a median to build quartiles around."""
    values = values if isinstance(values, dict) else {level: values * k for level, k in QUARTILE_FACTORS.items()}
    rows = pl.DataFrame(
        {"output_type": output_type, "output_type_id": list(values), "value": map(float, values.values())}
    )
    return tasks.join(rows, how="cross", maintain_order="left_right")


def concat_models(**rows):
    return pl.concat([frame.with_columns(model_id=pl.lit(name.replace("_", "-"))) for name, frame in rows.items()])


def build_observations(tasks, value, column="oracle_value", **constants):
    rows = tasks.drop("reference_date", "horizon", strict=False).unique(maintain_order=True)
    return rows.with_columns(pl.lit(value, pl.Float64).alias(column), **{k: pl.lit(v) for k, v in constants.items()})


def build_model_task(tasks, output_type=QUARTILES, keys=("target",), **metadata):
    targets = tasks.select(keys).unique(maintain_order=True).to_dicts()
    return {
        "task_ids": {c.name: {"required": None, "optional": c.unique(maintain_order=True).to_list()} for c in tasks},
        "output_type": output_type,
        "target_metadata": [
            {"target_id": "/".join(target.values()), "target_keys": target, "time_unit": "week", **metadata}
            for target in targets
        ],
    }


def build_round_entry(*model_tasks, by="reference_date", name=None):
    return {"round_id_from_variable": name is None, "round_id": name or by, "model_tasks": list(model_tasks)}


def build_tasks_config(tasks, *arguments, **options):
    """Return a tasks.json with one model task."""
    return {"rounds": [build_round_entry(build_model_task(tasks, *arguments, **options))]}


def build_submission_files(model, rows, by="reference_date"):
    return {f"model-output/{model}/{key}-{model}.csv": part for (key,), part in rows.group_by(by)}


def write_files(root, files):
    """Write `files` under `root`. Each value is a frame, text, YAML or JSON data, or None to delete the file."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink(missing_ok=True)
        elif isinstance(content, pl.DataFrame):
            (content.write_parquet if path.suffix == ".parquet" else content.write_csv)(path)
        else:
            dump = json.dumps if path.suffix == ".json" else yaml.safe_dump
            path.write_text(content if isinstance(content, str) else dump(content), encoding="utf-8", newline="\n")
    return root


def build_hub_files(medians, tasks=None, metadata=None):
    """Return the files of a complete hub, with the median of each model in `medians` and all observations 100."""
    tasks = build_task_grid() if tasks is None else tasks
    files = {"hub-config/tasks.json": build_tasks_config(tasks), ORACLE_PATH: build_observations(tasks, 100)}
    for model, median in medians.items():
        files |= build_submission_files(model, build_forecasts(tasks, median))
    return files | {f"model-metadata/{model}.yml": fields for model, fields in (metadata or {}).items()}


class PushedCheckout:
    """A checkout, and the hub that it is pushed to."""

    def __init__(self, api, directory, name=None):
        self.api, self.directory, self.name = api, directory, name or f"pushed-{uuid.uuid4().hex[:8]}"
        self.hub = f"/v1/hubs/{self.name}"

    def push(self, files=None, *flags, code=0):
        process = self.api.run_cli("push", write_files(self.directory, files or {}), "--hub", self.name, *flags)
        assert process.returncode == code, process.stdout + process.stderr
        return process.stdout + process.stderr

    def get_info(self):
        return self.api.request_json("GET", self.hub)

    def get_submission_keys(self):
        return self.api.get_frame(f"{self.hub}/submissions").select("model_id", "round").rows()

    def get_observations(self, source="oracle-output"):
        return self.api.get_frame(f"{self.hub}/{source}")[:, -1].to_list()
