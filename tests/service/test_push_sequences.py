"""After any sequence of pushes, the service holds what `read_hub` gives, plus what the rules say is kept."""

import random
from collections import Counter

import polars as pl
import pytest

from hubscore.app.cli.client import ServiceClient
from hubscore.app.cli.push import PushOptions, push_hub
from hubscore.app.settings import Settings
from hubscore.engine import read_hub
from hubscore.engine.hub.observation_versions import select_latest_versions
from hubscore.engine.hub.packed import unpack_forecasts
from hubscore.schemas.errors import HubscoreError
from tests.support.checkouts import (
    SERIES_PATH,
    WEEKS,
    PushedCheckout,
    build_forecasts,
    build_task_grid,
    build_tasks_config,
    write_files,
)

MODELS, LOCATIONS = ("ant-a", "bee-b", "cat-c", "dog-d"), ("north", "south")
TASKS = build_task_grid(5, locations=LOCATIONS)
FORECAST_COLUMNS = ("model_id", "reference_date", "location", "output_type_id", "value")


class ChangingHub:
    """A checkout that changes at random, as careless and careful maintainers would change it."""

    def __init__(self, directory, seed):
        self.directory, self.rng = directory, random.Random(seed)
        self.is_versioned, self.step, self.files = seed % 2, 0, {}
        self.series = [(location, day, self.get_as_of(), 100.0) for location in LOCATIONS for day in WEEKS[1:5]]
        write_files(directory, {"hub-config/tasks.json": build_tasks_config(TASKS)})
        for model in MODELS[:3]:
            for round_ in WEEKS[:3]:
                self.write_submission(model, round_, "valid")

    def get_as_of(self):
        return f"2025-02-{self.step + 1:02}" if self.is_versioned else None

    def write_submission(self, model, round_, variant):
        rows = build_forecasts(TASKS.filter(reference_date=round_), self.rng.randrange(1, 500))
        content = {
            "valid": rows,
            "one location": rows.filter(location="north"),
            "extra column": rows.with_columns(notes=pl.lit("ok")),
            "missing column": rows.drop("location"),
            "crossing": rows.with_columns(pl.col("value").reverse()),
            "empty": "",
            "deleted": None,
        }[variant]
        path = f"model-output/{model}/{round_}-{model}.{self.rng.choice(['csv', 'csv', 'parquet'])}"
        write_files(
            self.directory, dict.fromkeys(filter(None, [self.files.pop((model, round_), None)])) | {path: content}
        )
        if variant != "deleted":
            self.files[model, round_] = path

    def change(self):
        rng, self.step = self.rng, self.step + 1
        variants = (
            "valid",
            "valid",
            "one location",
            "extra column",
            "missing column",
            "crossing",
            "empty",
            "deleted",
            "deleted",
        )
        for _ in range(rng.randrange(4)):
            self.write_submission(rng.choice(MODELS), rng.choice(WEEKS[:4]), rng.choice(variants))
        write_files(
            self.directory, {f"model-metadata/{rng.choice(MODELS)}.yml": {"designated_model": rng.random() < 0.5}}
        )
        key, action = (
            (rng.choice(LOCATIONS), rng.choice(WEEKS[1:6])),
            rng.choice(("revise", "revise", "delete", "revert", "drop")),
        )
        if action == "revise":
            earlier = [row for row in self.series if self.is_versioned or row[:2] != key]
            self.series = [*earlier, (*key, self.get_as_of(), float(rng.randrange(500)))]
        else:
            first_day = min(row[1] for row in self.series)
            is_removed = {
                "delete": lambda row: row[:2] == key,
                "revert": lambda row: row == self.series[-1],
                "drop": lambda row: row[1] == first_day,
            }[action]
            self.series = [row for row in self.series if not is_removed(row)] or self.series
        rows = pl.DataFrame(self.series, ["location", "target_end_date", "as_of", "observation"], orient="row")
        write_files(self.directory, {SERIES_PATH: rows.with_columns(target=pl.lit("flu"))})


def group_submissions(rows):
    rows = rows.select(FORECAST_COLUMNS).cast({"reference_date": pl.String, "output_type_id": pl.String})
    return {key: sorted(part.rows()) for key, part in rows.group_by("model_id", "reference_date")}


def index_observations(rows, *columns):
    return {tuple(map(str, row[:-1])): row[-1] for row in rows.select("location", "target_end_date", *columns).rows()}


def try_push(client, directory, policy):
    """Push, and return the error message, if any."""
    try:
        push_hub(client, directory, PushOptions(withdraw=policy, analyses=False))
    except HubscoreError as error:
        return error.detail
    return ""


@pytest.mark.parametrize("seed", range(6))
def test_service_matches_read_hub_after_each_push(api, tmp_path, seed):
    hub, checkout = ChangingHub(tmp_path, seed), PushedCheckout(api, tmp_path)
    client = ServiceClient(Settings(url=api.url, token=api.token), checkout.name, use_proxies=False)
    submissions, observations, versions, revision = {}, {}, {}, 0
    for _ in range(10):
        hub.change()
        policy = hub.rng.choice(["auto", "auto", "keep", "prune"])
        if "unobserved" in (error := try_push(client, tmp_path, policy)):
            assert checkout.get_info()["revision"] == revision
            error = try_push(client, tmp_path, policy := "prune")
        assert not error or "all other files were accepted" in error
        local, info = read_hub(tmp_path), checkout.get_info()
        assert info["revision"] - revision in (0, 1) and info["model_metadata"] == local.config.models
        revision = info["revision"]

        file_counts, stored_counts = (Counter(round_ for _, round_ in keys) for keys in (hub.files, submissions))
        for key in submissions.keys() - hub.files.keys():
            if policy == "prune" or (policy == "auto" and 2 * file_counts[key[1]] > stored_counts[key[1]]):
                del submissions[key]
        submissions |= group_submissions(unpack_forecasts(local.read_forecasts(local.inventory, [])))
        assert group_submissions(api.get_frame(f"{checkout.hub}/model-output")) == submissions

        first_day = min(row[1] for row in hub.series)
        observations = {key: value for key, value in observations.items() if key[1] < first_day}
        observations |= index_observations(select_latest_versions(local.observations.series), "oracle_value")
        assert index_observations(api.get_frame(f"{checkout.hub}/time-series"), "observation") == observations
        if hub.is_versioned:
            versions |= index_observations(local.observations.series, "as_of", "oracle_value")
            stored = api.get_frame(f"{checkout.hub}/time-series", versions="all")
            assert versions.items() <= index_observations(stored, "as_of", "observation").items()
