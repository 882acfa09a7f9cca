"""Record a small database and this release's API responses for it: python -m tests.releases.record SCHEMA.

Run it once per release and commit the directory. `test_releases.py` checks every later release against it.
"""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl

from hubscore.app.embedded_postgres import EmbeddedPostgres, find_postgres_binaries
from tests.support.datasets import IS_FIRST_ROW, LOMO, ORACLE, QUANTILES, ROWS, build_tasks_json, replace_values
from tests.support.harness import ServiceStack, ServiceTestClient, encode_parquet
from tests.support.predevals_cases import MODELS, infer_tasks_json, make_config_yaml

RELEASES_DIRECTORY = Path(__file__).parent


def build_calibration():
    cells = pl.DataFrame({"target": ["cases"] * 3, "location": ["a", "b", "c"], "oracle_value": [10.0, 20.0, 40.0]})
    runs = pl.DataFrame([(f"set-{m}", d, (m * 7 + d * 3) % 11 / 10) for m in range(4) for d in range(3)], orient="row")
    rows = cells.join(runs, how="cross").select(
        "target",
        "location",
        model_id="column_0",
        output_type=pl.lit("sample"),
        output_type_id="column_1",
        value=pl.col("oracle_value") * (0.5 + pl.col("column_2")),
    )
    return rows, cells


def populate_hubs(api):
    """Create two hubs with revisions, a withdrawal, tokens, an analysis, and a job of each kind and status."""
    hub, calibration = "/v1/hubs/toy", "/v1/hubs/calibration"
    tasks = build_tasks_json("quantile", [0.25, 0.5, 0.75], location=["01", "02", "25"])
    api.request_json("PUT", hub, json={"tasks": tasks, "non_members": ["elm-renewal"], "public": True})
    api.upload_rows(hub, ROWS)
    api.request_json(
        "PUT", f"{hub}/oracle-output", content=encode_parquet(ORACLE.with_columns(as_of=pl.lit("2025-03-01")))
    )
    jobs = [api.run_job(hub, LOMO)]
    api.upload_rows(hub, replace_values(QUANTILES, IS_FIRST_ROW, value="0").head(7), mode="merge")
    revised = [ORACLE.filter(output_type="quantile").head(2).with_columns(oracle_value=pl.lit("77"))]
    revised.append(ORACLE.filter(output_type="pmf", oracle_value="0").head(1).with_columns(oracle_value=pl.lit("1")))
    api.request_json(
        "POST",
        f"{hub}/oracle-output",
        content=encode_parquet(pl.concat(revised).with_columns(as_of=pl.lit("2025-03-08"))),
    )
    api.request_json("DELETE", f"{hub}/model-output", params={"model_id": "alder-arima", "round_id": "2025-01-11"})
    api.request_json(
        "PUT", f"{hub}/analyses/weekly", json={**LOMO, "importance_algorithm": "lasomo"}, params={"wait": 60}
    )
    for kind, output_type in (("subset", "quantile"), ("scores", "quantile"), ("scores", "pmf")):
        jobs.append(api.run_job(hub, {"kind": kind, "output_type": output_type}))
    jobs.append(api.run_job(hub, {**LOMO, "filter": {"location": ["99"]}}, "failed"))

    rows, cells = build_calibration()
    api.request_json("PUT", calibration, json={})
    api.upload_rows(calibration, rows)
    api.request_json("PUT", f"{calibration}/oracle-output", content=encode_parquet(cells))
    likelihoods = {f"set-{m}": -m for m in range(4)}
    jobs.append(api.run_job(calibration, {"kind": "subset", "likelihoods": likelihoods, "min_n": 1}))
    return [hub, calibration], jobs, {scope: api.create_token(calibration, scope) for scope in ("read", "write")}


def populate_pushed_hub(api):
    """Create a hub with pushed settings, two rounds of standing analyses and a bundle. Also return their paths."""
    hub, last = "/v1/hubs/pushed", QUANTILES["reference_date"].max()
    models = {model: {"designated_model": model != MODELS[0]} for model in MODELS}
    settings = {"baseline": MODELS[0], "ignore": [{"location": ["25"], "horizon": [1]}]}
    api.request_json(
        "PUT", hub, json={"tasks": infer_tasks_json(ROWS), "models": models, "labels": {"location": {"02": "Alaska"}}}
    )
    api.request_json("PUT", hub, json=settings)
    series = ORACLE.filter(output_type="quantile").select("target", "location", "target_end_date", "oracle_value")
    for day, rows in (("2025-03-01", series), ("2025-03-08", replace_values(series, IS_FIRST_ROW, oracle_value="7"))):
        rows = rows.rename({"oracle_value": "observation"}).with_columns(as_of=pl.lit(day))
        api.request_json("POST", f"{hub}/time-series", content=encode_parquet(rows))
    api.upload_rows(hub, QUANTILES.filter(pl.col("reference_date") != last))
    api.request_json("POST", f"{hub}/default-analyses")
    api.request_json("PUT", f"{hub}/predevals", content=make_config_yaml())
    analyses = [f"{hub}/analyses/{name}" for name in ("scores", "importance", "ensemble")]
    for path in analyses:
        api.request_json("GET", path, params={"wait": 60})
    api.upload_rows(hub, QUANTILES.filter(reference_date=last))
    api.request_json(
        "PUT", f"{hub}/members", content="round,model_id\n" + "".join(f"{last},{m}\n" for m in MODELS[1:-1])
    )
    api.request_json(
        "POST", f"{hub}/pushes", json={"refusals": [{"path": "x.csv", "sha256": "0", "causes": ["no value"]}]}
    )
    api.request_json("POST", f"{hub}/tokens", json={"expires_at": "2100-01-01T00:00:00Z"})
    for path in (*analyses, f"{hub}/predevals"):
        api.request_json("GET", path, params={"wait": 60})
    resources = ("time-series", "members", "revisions", "refusals", "predevals")
    paths = [*(f"{hub}/{name}" for name in resources), *analyses, *(f"{path}/history" for path in analyses)]
    return hub, api.run_job(hub, {"kind": "ensemble", "n_last": 1}), paths


def record_responses(api, hubs, jobs, paths):
    paths = [*paths, f"{hubs[0]}/analyses/weekly/importance", f"{hubs[0]}/analyses/weekly"]
    for hub in hubs:
        revisions = range(api.request_json("GET", hub)["revision"] + 1)
        tables = ("model-output", "oracle-output", "submissions")
        paths += [hub, f"{hub}/tokens", *(f"{hub}/{t}?limit=100000&revision={r}" for t in tables for r in revisions)]
    for job in jobs:
        paths += [job["links"]["self"]]
        paths += [
            v
            for k, v in job["links"].items()
            if k not in ("self", "headline", "report", "plot", "submission") and job["status"] == "succeeded"
        ]
    return {path: api.request_json("GET", path) for path in paths}


def main(schema):
    with (
        tempfile.TemporaryDirectory() as scratch,
        EmbeddedPostgres(Path(scratch)) as cluster,
        ServiceStack(cluster, Path(scratch), part_seconds=1e-6) as stack,
    ):
        api, worker = ServiceTestClient(stack.start_server().url), stack.start_process("worker")
        hubs, jobs, tokens = populate_hubs(api)
        pushed, ensemble, paths = populate_pushed_hub(api)
        worker.kill()
        responses = record_responses(api, [*hubs, pushed], [*jobs, ensemble], paths)
        record = {"answers": responses, "tokens": tokens, "queued": api.submit_job(hubs[0], LOMO)}
        command = [
            find_postgres_binaries() / "pg_dump",
            "--no-owner",
            "--no-privileges",
            "--inserts",
            stack.database_url,
        ]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines(keepends=True)
    # Lines that start with a backslash are psql commands, and the test restores through the driver.
    dump = b"".join(line for line in lines if not line.startswith(b"\\"))
    (RELEASES_DIRECTORY / schema).mkdir(exist_ok=True)
    (RELEASES_DIRECTORY / schema / "database.sql.gz").write_bytes(gzip.compress(dump, mtime=0))
    (RELEASES_DIRECTORY / schema / "answers.json.gz").write_bytes(gzip.compress(json.dumps(record).encode(), mtime=0))


if __name__ == "__main__":
    main(sys.argv[1])
