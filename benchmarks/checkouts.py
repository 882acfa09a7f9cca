"""Benchmarks of a hub's weekly workflow: push, observation versions, standing analyses, predevals and pages."""

import json
from functools import partial

import numpy as np
import polars as pl
import psutil
import yaml

from benchmarks.inputs import JOBS, SCORES, fetch_relative_skill
from benchmarks.measure import benchmark_read, measure_runs, print_measurement, run_benchmark, track_idle_processes
from hubscore.engine import read_hub
from tests.support.checkouts import build_tasks_config, write_files
from tests.support.harness import ServiceTestClient, encode_parquet

_TASK_COLUMNS = ["reference_date", "target", "horizon", "location", "target_end_date"]
_SCHEMA_BASE_URL = "https://raw.githubusercontent.com/hubverse-org/hubPredEvalsData/main/inst/schema"
PREDEVALS_CONFIG = {
    "schema_version": f"{_SCHEMA_BASE_URL}/v1.1.0/config_schema.json",
    "rounds_idx": 0,
    "targets": [
        {
            "target_id": "wk inc hosp",
            "metrics": ["wis", "ae_median", "interval_coverage_50", "interval_coverage_95"],
            "relative_metrics": ["wis", "ae_median"],
            "baseline": "hub-baseline",
            "disaggregate_by": ["location", "reference_date", "horizon", "target_end_date"],
        }
    ],
    "eval_sets": [
        {"eval_set_name": "All"},
        {"eval_set_name": "Last 4 weeks", "round_filters": {"n_last": 4}},
        {"eval_set_name": "Short range", "task_filters": {"horizon": [1, 2]}},
    ],
}


def build_weekly_versions(oracle):
    """Return a time series with 52 weekly snapshots, in each of which the last three weeks are under-reported."""
    snapshot_dates = oracle["target_end_date"].unique().sort().tail(52).alias("as_of").to_frame()
    rows = oracle.drop("output_type", "output_type_id").join(snapshot_dates, how="cross")
    age = (pl.col("as_of") - pl.col("target_end_date")).dt.total_days() // 7
    reported = (pl.col("oracle_value") * (0.85 + 0.05 * age.clip(0, 3))).round()
    return rows.filter(age >= 0).with_columns(observation=reported).drop("oracle_value")


def write_checkout(directory, rows, oracle):
    """Write the generated models, enough copies to reach 1,000 files per season, and their median ensemble."""
    model_ids = rows["model_id"].unique().sort()
    copies = rows.filter(pl.col("model_id").is_in(model_ids[:8].implode()))
    rows = pl.concat([rows, copies.with_columns(pl.col("model_id") + "2", pl.col("value") * 1.1)])
    median = rows.group_by(*_TASK_COLUMNS, "output_type", "output_type_id").agg(pl.median("value"))
    hub_models = {"hub-ensemble": median, "hub-baseline": rows.filter(model_id=model_ids[0])}
    files = {f"model-metadata/{model}.yml": {"designated_model": True} for model in rows["model_id"].unique()}
    files |= {f"model-metadata/{model}.yml": {"designated_model": False} for model in hub_models}
    hub_rows = (part.with_columns(model_id=pl.lit(name)) for name, part in hub_models.items())
    rows = pl.concat([rows, *hub_rows], how="diagonal")
    for (model, round_), part in rows.group_by("model_id", "reference_date"):
        files[f"model-output/{model}/{round_}-{model}.parquet"] = part.drop("model_id")
    levels = np.unique(rows["output_type_id"].unique().cast(float)).tolist()
    tasks = median.select(_TASK_COLUMNS).unique().sort(_TASK_COLUMNS).cast({pl.Date: str})
    output_type = {"quantile": {"output_type_id": {"required": levels}}}
    files["hub-config/tasks.json"] = build_tasks_config(tasks, output_type, target_type="continuous")
    files["target-data/time-series.parquet"] = build_weekly_versions(oracle)
    return write_files(directory, files | {"predevals-config.yml": PREDEVALS_CONFIG})


def benchmark_checkout(stack, workload):
    directory = write_checkout(stack.directory / f"checkout-{workload.size}", *workload.quantiles)
    server, name = stack.start_server(worker_count=2), f"pushed-{workload.size}"
    api, hub, server_processes = ServiceTestClient(server.url), f"/v1/hubs/{name}", track_idle_processes(server)

    def get_cli_processes():
        return [child for child in psutil.Process().children() if {"--hub", "--dir", "predevals"} & {*child.cmdline()}]

    def benchmark_command(label, *arguments, repeats=3, **options):
        run_benchmark("CLI", label, partial(api.run_cli, *arguments, check=True, **options), get_cli_processes, repeats)

    def benchmark_http(label, function, **options):
        return run_benchmark("HTTP", label, function, server_processes, **options)

    def wait_for_analyses():
        for kind in ("scores", "importance", "ensemble"):
            api.fetch_url(f"{hub}/analyses/{kind}", wait=300)

    file_count = len(list(directory.glob("model-output/*/*")))
    benchmark_command(f"push {file_count:,} files", "push", directory, "--hub", name, repeats=1)
    benchmark_http("then its standing analyses", wait_for_analyses, repeats=1)
    benchmark_command("push with nothing new", "push", directory, "--hub", name)
    model_path = f"/hubs/{name}/model?model_id={api.request_json('GET', hub)['members'][0]}"
    for label, path in (("the hub's page", f"/hubs/{name}"), ("a model's page", model_path)):
        benchmark_read(f"GET {label}", partial(api.fetch_url, path), server_processes, 5)

    series = pl.read_parquet(directory / "target-data/time-series.parquet")
    post = partial(api.request_json, "POST", content=encode_parquet(series))
    label = f"upload a time series of {len(series):,} rows"
    benchmark_http(label, post, prepare=lambda: (f"{api.create_hub()}/time-series",))
    benchmark_http("upload the same time series again", partial(post, f"{hub}/time-series"))
    if len(snapshot_dates := series["as_of"].unique().sort()) > 5:  # a hub of one round had nothing to score by then
        request = SCORES | {"as_of": str(snapshot_dates[-6])}
        benchmark_http("scores as of five weeks ago", partial(api.run_job, hub, request))
    scored = benchmark_http("scores with relative skill", partial(fetch_relative_skill, api, hub))
    eval_sets = ([*PREDEVALS_CONFIG["eval_sets"][1:], {"eval_set_name": f"All {n}"}] for n in range(9))
    configs = (yaml.safe_dump(PREDEVALS_CONFIG | {"eval_sets": sets}) for sets in eval_sets)
    put = partial(api.request_json, "PUT", f"{hub}/predevals", params={"wait": 300})
    bundle = measure_runs(lambda: put(content=next(configs)), server_processes)
    print_measurement("HTTP", "the predevals bundle", bundle, f"{bundle.seconds / scored.seconds:.1f}x the line above")

    for label in ("LOMO, mean", "scores", "ensemble and backtest"):
        benchmark_command(f"run: {label}", "run", "-", "--hub", name, input=json.dumps(JOBS["quantile"][label]))
    server.kill()
    benchmark_command("run --dir: LOMO", "run", "-", "--dir", directory, input='{"kind": "importance"}')
    flags = ("--config", directory / "predevals-config.yml", "--out", directory / "bundle")
    benchmark_command("predevals", "predevals", directory, *flags)
    run_benchmark("library", "read_hub", partial(read_hub, directory), [psutil.Process()].copy)
