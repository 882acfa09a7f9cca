"""Convert the rows of earlier releases to the current format, so that readers need no fallbacks.

`submissions.pushed` and `revisions.made_at` were not recorded and cannot be derived: null means unknown.
"""

import hashlib
import json
from contextlib import suppress
from itertools import groupby
from math import isclose
from typing import Any

import polars as pl
import pyarrow as pa
import sqlalchemy as sa
from alembic import op

from hubscore.schemas.errors import HubscoreError

# Only `_convert_hub_columns` uses application code, because its result must match how the running release reads
# tasks.json. None of these functions accesses the database, so later schemas do not affect them.
lazy from hubscore.app.store.submissions import split_forecasts
lazy from hubscore.engine.hub.config import HubConfig
lazy from hubscore.engine.ingestion.column_migration import apply_column_rules, migrate_forecasts

revision = "0009"
down_revision = "0008"

_LEADING_COLUMNS = ["reference_date", "origin_date", "forecast_date", "round_id", "nowcast_date"]
_LEADING_COLUMNS += ["target", "horizon", "location", "target_end_date", "target_date"]
_QUANTILE_METRICS = ["wis", "overprediction", "underprediction", "dispersion", "bias", "ae_median"]
_QUANTILE_METRICS += ["interval_coverage_50", "interval_coverage_90", "interval_coverage_95"]
_SAMPLE_METRICS = ["crps", *_QUANTILE_METRICS[1:5], "dss", "mad", "ae_median", "se_mean"]
_OTHER_METRICS = [["se_point"], ["ae_point"], ["rps"], ["log_score"], ["log_score", "rps"]]
# The values that schema 0003 stored for omitted options, besides null and {}.
_DEFAULTS: dict[str, list[object]] = {"metrics": [_QUANTILE_METRICS, _SAMPLE_METRICS, *_OTHER_METRICS]}
_DEFAULTS |= {"importance_algorithm": ["lomo"], "subset_wt": ["equal"], "method": ["auto"], "min_log_score": [-10]}
_DEFAULTS |= {"ensemble_fun": ["simple_ensemble"], "agg_fun": ["mean"], "n_subsets": [2000], "seed": [0], "stride": [1]}
_DEFAULTS |= {"min_n": [4, 30], "objective": ["wis", "mae"], "weighting": ["equal", "saturated"], "search": ["top_n"]}
_DEFAULTS |= {"central_method": ["median"], "ess_method": ["kish"], "min_coverage": [0.5]}
_DEFAULTS |= {"envelope_quantiles": [[0.025, 0.25, 0.75, 0.975]]}
_JOIN_CONFIG = """JOIN LATERAL (
    SELECT * FROM hub_configs WHERE hub_id = {} AND revision <= {} ORDER BY revision DESC LIMIT 1) c ON true"""


def upgrade() -> None:
    op.drop_column("hubs", "oracle_sha256")
    _complete_inventories()
    _complete_jobs()
    _count_observation_changes()
    _convert_hub_columns()


def _execute(statement: str, **values: object) -> sa.CursorResult[*tuple[Any, ...]]:
    return op.get_bind().execute(sa.text(statement), values)


def _load_blobs(query: str, **values: object) -> list[pl.DataFrame]:
    blobs = _execute(query, **values).scalars()
    streams = (pa.decompress(blob[8:], int.from_bytes(blob[:8], "little"), "lz4") for blob in blobs)
    return [pl.DataFrame(pa.ipc.open_stream(stream).read_all()) for stream in streams]


def _load_forecasts(submission_id: int) -> pl.DataFrame:
    return _load_blobs("SELECT forecasts FROM submissions WHERE id = :id", id=submission_id)[0]


def _complete_inventories() -> None:
    """Add the maximum forecast width and the task set hash to the four-element entries of schema 0003."""
    for id_, contents in _execute("SELECT id, contents FROM submissions").all():
        if len(contents[0]) == 4:
            forecasts, size = _load_forecasts(id_), pl.col("value").list.len()
            target = pl.col("target") if "target" in forecasts else pl.lit(None, pl.String)
            tasks = pl.struct(forecasts.drop("model_id", "output_type_id", "value").columns)
            groups = forecasts.group_by(target.alias("_target"), "output_type", maintain_order=True)
            entries = groups.agg(pl.len(), _sum=size.sum(), _max=size.max(), _hash=tasks.hash().bitwise_xor() // 2)
            _execute("UPDATE submissions SET contents = :new WHERE id = :id", id=id_, new=json.dumps(entries.rows()))


def _complete_jobs() -> None:
    jobs = _execute(f"""SELECT j.*, task_columns FROM jobs j {_JOIN_CONFIG.format("j.hub_id", "j.revision")}""")
    for job in jobs.all():
        if job.request_sha256 is None and job.analysis_id is None:
            # The submitted request was not stored, so assume that it omitted `revision` and all default values.
            options = {k: v for k, v in job.request.items() if v not in [None, {}, *_DEFAULTS.get(k, ())]}
            options.pop("revision", None)
            sha256 = hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()
            _execute("UPDATE jobs SET request_sha256 = :new WHERE id = :id", id=job.id, new=sha256)
        if job.summary and job.kind != "predevals":
            summary = json.dumps(_complete_summary(job.kind, job.summary, set(job.task_columns)))
            _execute("UPDATE jobs SET summary = :new WHERE id = :id", id=job.id, new=summary)


def _complete_summary(kind: str, summary: dict[str, Any], columns: set[str]) -> dict[str, Any]:
    task_columns = [name for name in _LEADING_COLUMNS if name in columns] + sorted(columns.difference(_LEADING_COLUMNS))
    target_column = "target" if "target" in columns else None
    defaults: dict[str, Any] = {"task_columns": task_columns, "target_column": target_column, "round_order": None}
    if kind == "subset":
        defaults |= {"left_out": {}, "validation": _build_validation(summary)}
    exclusions = {"ignored": 0, "out_of_bounds": 0} | summary["exclusions"]
    return summary | {key: summary.get(key, value) for key, value in defaults.items()} | {"exclusions": exclusions}


def _build_validation(summary: dict[str, Any]) -> dict[str, Any] | None:
    """Derive the gain from the holdout scores. Its interval, rounds and splits were not recorded."""
    selected, full = summary.get("optimal_holdout_score"), summary.get("diagnostics_holdout_score")
    if selected is None or full is None:
        return None
    gain = selected - full if summary["objective"] == "r2_bias" else 1 - selected / full if full else None
    gain = 0.0 if isclose(selected, full, rel_tol=1e-13) else gain
    return None if gain is None else {"gain": gain, "lower": None, "upper": None, "n_rounds": None, "splits": []}


def _count_observation_changes() -> None:
    """Derive the counts of the revisions of schema 0003, each of which replaced the oracle's changed months."""
    for row in _execute("SELECT hub_id, revision FROM revisions WHERE observations_added IS NULL").mappings().all():
        query = "SELECT observations FROM oracle_parts WHERE hub_id = :hub_id AND {}_in = :revision"
        old, new = (_index_values(_load_blobs(query.format(event), **row)) for event in ("removed", "added"))
        changed = sum(old[key] != new[key] for key in old.keys() & new.keys())
        update = """UPDATE revisions SET observations_added = :added, observations_changed = :changed,
                    observations_removed = :removed WHERE hub_id = :hub_id AND revision = :revision"""
        _execute(update, added=len(new.keys() - old), changed=changed, removed=len(old.keys() - new), **row)
    for change in ("added", "changed", "removed"):
        op.alter_column("revisions", f"observations_{change}", nullable=False)


def _index_values(months: list[pl.DataFrame]) -> dict[str, float]:
    key = pl.struct(pl.exclude("as_of", "oracle_value")).struct.json_encode()
    return dict(row for month in months for row in month.drop_nulls("oracle_value").select(key, "oracle_value").rows())


def _convert_hub_columns() -> None:
    """Rewrite, in a new revision, the submissions of each hub whose tasks.json now implies other columns."""
    hubs = f"""SELECT c.*, h.revision + 1 AS next FROM hubs h {_JOIN_CONFIG.format("h.id", "h.revision")}"""
    for hub in _execute(f"{hubs} WHERE tasks IS NOT NULL").all():
        # A hub whose forecasts contradict its tasks.json keeps its columns. Setting `tasks` reports the conflict.
        with suppress(HubscoreError), op.get_bind().begin_nested():
            roles = {"round_column": hub.round_column, "named_target_column": hub.named_target_column}
            old = HubConfig(tasks=hub.tasks, columns=hub.task_columns, **roles)
            if (new := apply_column_rules(old)) != old:
                _rewrite_hub(hub._asdict(), old, new)


def _rewrite_hub(config: dict[str, Any], old: HubConfig, new: HubConfig) -> None:
    key = {"hub_id": config["hub_id"], "revision": config.pop("next")}
    reflected = sa.MetaData()
    submissions, configs = (sa.Table(n, reflected, autoload_with=op.get_bind()) for n in ("submissions", "hub_configs"))
    withdraw = """UPDATE submissions SET removed_in = :revision WHERE hub_id = :hub_id AND removed_in IS NULL
                  RETURNING model_id, round, id, hub_id, file_sha256, pushed, arrived_in"""
    for _, group in groupby(sorted(_execute(withdraw, **key)), lambda row: row.model_id):
        rows = list(group)
        frames = [_load_forecasts(row.id).with_columns(_file=pl.lit(index)) for index, row in enumerate(rows)]
        for item in split_forecasts(migrate_forecasts(pl.concat(frames, how="diagonal"), old, new), new):
            values = rows[item.file_index or 0]._asdict() | {"round": item.round, "added_in": key["revision"]}
            values |= {"digest": item.digest, "contents": item.contents, "forecasts": item.blob}
            del values["id"]
            op.get_bind().execute(submissions.insert(), values)
    config |= {"task_columns": new.columns, "round_column": new.round_column}
    config |= {"named_target_column": new.named_target_column, **key}
    op.get_bind().execute(configs.insert(), {name: value for name, value in config.items() if value is not None})
    _execute("UPDATE hubs SET revision = :revision WHERE id = :hub_id", **key)
    _execute("INSERT INTO revisions VALUES (:hub_id, :revision, now(), 0, 0, 0)", **key)
