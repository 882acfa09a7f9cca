"""Random hub checkouts whose members' files are all valid."""

from datetime import date, timedelta
from itertools import product

import polars as pl

from hubscore.engine.hub.rules import HubRules
from hubscore.engine.validation.tables import get_column_types, parse_column
from tests.support.checkouts import SERIES_PATH, WEEKS, write_files

MODELS, ROUNDS = ("ant-a", "bee-b", "cat-c", "dog-d"), WEEKS[1:5]
_IDS = {
    "quantile": ([0.025, 0.25, 0.5, 0.75, 0.975], [0.1, 0.5, 0.9]),
    "pmf": (["-5% or less", "flat", "+5% or more"], ["+1", "0", "-1"]),
    "cdf": ([1, 10, 100], [0.00001, 0.5]),
}


def _add_weeks(day, weeks):
    return str(date.fromisoformat(day) + timedelta(weeks=weeks))


def _split_values(rng, values, min_required=0):
    count = max(min_required, rng.choice([0, 0, 1, len(values)]))
    return {"required": values[:count] or None, "optional": values[count:] or None}


def _generate_output(rng, output_type, is_required, is_v3, is_proportion):
    is_probability = is_proportion or output_type in ("pmf", "cdf")
    value_type = "double" if is_probability else rng.choice(["double", "integer"])
    output = {"value": {"type": value_type, "minimum": 0, **({"maximum": 1} if is_probability else {})}}
    flag = {"is_required": is_required}
    if output_type == "sample":
        counts = {"min_samples_per_task": rng.choice([2, 3]), "max_samples_per_task": rng.choice([3, 5, 50])}
        compound = rng.choice(
            [None, [], ["location"], ["target", "location", "dose"], ["target", "location", "dose", "horizon"]]
        )
        parameters = {"type": rng.choice(["integer", "character"]), **counts, "compound_taskid_set": compound}
        return output | (
            {"output_type_id_params": parameters | flag} if is_v3 else {"output_type_id_params": parameters, **flag}
        )
    ids = rng.choice(_IDS.get(output_type, [["NA"]]))
    if not is_v3:
        return output | flag | {"output_type_id": {"required": ids if output_type in _IDS else None}}
    if output_type == "quantile" and is_required:
        return output | {"output_type_id": {"required": ids[:-1], "optional": ids[-1:]}}
    return output | {"output_type_id": {"required" if is_required else "optional": ids}}


def _generate_model_task(rng, target, locations, is_v3):
    has_horizon, is_proportion = rng.random() < 0.8, target == "ed"
    output_types = rng.sample(["quantile", "quantile", "sample", "pmf", "cdf", "mean", "median"], rng.randint(1, 3))
    task_ids = {
        "reference_date": {"optional": ROUNDS},
        "target": _split_values(rng, [target]),
        "horizon": _split_values(rng, [0, 1, 2]) if has_horizon else {"required": None, "optional": None},
        "location": _split_values(rng, locations),
        "dose": _split_values(rng, [1.0, 2.5]),
        "target_end_date": {"optional": WEEKS if has_horizon else None},
    }
    return {
        "task_ids": task_ids,
        "output_type": {
            name: _generate_output(rng, name, name == output_types[0] or rng.random() < 0.2, is_v3, is_proportion)
            for name in output_types
        },
        "target_metadata": [{"target_id": target, "target_keys": {"target": target}, "time_unit": "week"}],
    }


def _generate_values(rng, output_type, output, count):
    values = [rng.random() * (1 if "maximum" in output["value"] else 30) + 1e-3 for _ in range(count)]
    if output_type == "pmf":
        return [value / sum(values) for value in values]
    return sorted(
        round(value) if output["value"]["type"] == "integer" else min(value, output["value"].get("maximum", 99))
        for value in values
    )


def _generate_submission(rng, model_tasks, round_id, is_complete):
    """Return valid rows: in each model task, the product of its required values and some optional ones."""
    rows, sample_ids = [], {}
    omitted_type = None if is_complete else rng.choice(["sample", "pmf", "mean"])
    outputs = [(name, output) for task in model_tasks for name, output in task["output_type"].items()]
    if any(_is_required(output) for name, output in outputs if name == omitted_type):
        omitted_type = None
    for index, task in enumerate(model_tasks):
        values = {}
        for name in ("target", "horizon", "location", "dose"):
            required, optional = (task["task_ids"][name][key] or [] for key in ("required", "optional"))
            kept = [value for value in optional if is_complete or rng.random() < 0.7]
            values[name] = required + kept or optional[:1] or [None]
        for combination, (output_type, output) in product(product(*values.values()), task["output_type"].items()):
            if output_type == omitted_type:
                continue
            labels = dict(zip(values, combination, strict=True))
            lists = output.get("output_type_id", {})
            ids = [*(lists.get("required") or ()), *(lists.get("optional") or ())] or ["NA"]
            if output_type == "sample":
                compound = output["output_type_id_params"]["compound_taskid_set"]
                key = (index, *(labels[name] for name in (["location", "dose"] if compound is None else compound)))
                ids = [3 * sample_ids.setdefault(key, len(sample_ids)) + draw for draw in range(3)]
            end_date = None if labels["horizon"] is None else _add_weeks(round_id, labels["horizon"])
            for id_, value in zip(ids, _generate_values(rng, output_type, output, len(ids)), strict=True):
                row = {"reference_date": round_id, **labels, "target_end_date": end_date, "output_type": output_type}
                rows.append(
                    {name: _format_cell(cell) for name, cell in {**row, "output_type_id": id_, "value": value}.items()}
                )
    return pl.DataFrame(rows, dict.fromkeys(rows[0], pl.String))


def _is_required(output):
    parameters = output.get("output_type_id_params", {})
    return output.get("is_required", parameters.get("is_required", output.get("output_type_id", {}).get("required")))


def _format_cell(cell):
    return None if cell in (None, "NA") else {1: "1", 1e-5: "0.00001"}.get(cell, str(cell))


def write_random_hub(rng, root):
    """Write a checkout with random model tasks, schema version and file format. Return the members' files."""
    is_v3, file_format = rng.random() < 0.3, rng.choice(["csv", "csv", "parquet"])
    scopes = rng.sample([("hosp", ["01", "02"]), ("hosp", ["US"]), ("ed", ["01", "US"])], rng.randint(1, 3))
    model_tasks = [_generate_model_task(rng, target, locations, is_v3) for target, locations in scopes]
    tasks = {
        "schema_version": f"https://example.org/v{3 if is_v3 else 6}.0.0/tasks-schema.json",
        "rounds": [{"round_id_from_variable": True, "round_id": "reference_date", "model_tasks": model_tasks}],
        "derived_task_ids": ["target_end_date"],
    }
    types, submissions = get_column_types(HubRules(tasks)), {}
    for (index, model), round_id in product(enumerate(MODELS), ROUNDS):
        rows = _generate_submission(rng, model_tasks, round_id, is_complete=index == 0)
        if index == 1:  # so that some task has two members
            rows = _generate_submission(rng, model_tasks, round_id, is_complete=round_id != ROUNDS[-1])
        if file_format == "parquet":
            rows = rows.with_columns(parse_column(rows[name], types[name]) for name in rows.columns if name in types)
        submissions[f"model-output/{model}/{round_id}-{model}.{file_format}"] = rows
    series = [
        {"target": target, "location": location, "target_end_date": day, "observation": rng.random() * scale}
        for (target, scale), location, day in product((("hosp", 30), ("ed", 1)), ("01", "02", "US"), WEEKS)
    ]
    config = {"hub-config/tasks.json": tasks, "hub-config/admin.json": {"file_format": [file_format]}}
    metadata = {
        f"model-metadata/{model}.yml": {"designated_model": model in MODELS} for model in (*MODELS, "hub-ensemble")
    }
    write_files(root, {**config, **submissions, **metadata, SERIES_PATH: pl.DataFrame(series)})
    return [root / name for name in submissions]
