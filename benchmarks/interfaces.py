"""Benchmarks of each feature through every interface that offers it."""

import io
import subprocess
import sys
from functools import partial

import polars as pl
import psutil

from benchmarks.inputs import LOMO
from benchmarks.measure import benchmark_job, benchmark_read, run_benchmark, track_idle_processes, track_process_tree
from hubscore.engine import aggregate, run_job
from hubscore.schemas.options import JOB_REQUEST_ADAPTER
from tests.support.harness import (
    HUBSCORE_EXECUTABLE,
    ServiceTestClient,
    encode_csv,
    encode_parquet,
    wait_until,
    write_to_bytes,
)

READS_BY_JOB = {
    "LOMO, mean": [
        *(f"importance?{query}" for query in ("location=25", "format=csv", "format=parquet")),
        *(f"importance/aggregate{query}" for query in ("", "?na_action=worst", "?interval=0.95")),
        "importance/aggregate?fun=median&interval=0.95",
        "importance/summary",
        "importance/winners",
        "exclusions",
        "importance/aggregate?by=model_id&by=location&by=horizon&interval=0.95",
        "report",
    ],
    "scores": ["scores", "scores/aggregate?relative=wis", "scores/aggregate?relative=wis&interval=0.95", "report"],
    "subset, top N": ["evaluation", "members", "ensemble?format=csv", "draws", "report"],
    "ensemble and backtest": ["backtest", "submission", "report"],
}


def benchmark_uploads(stack, workload):
    rows, oracle = workload.quantiles
    formats = {"Parquet": encode_parquet, "Arrow": lambda frame: write_to_bytes(frame.write_ipc, compression="zstd")}
    if len(rows) < 5_000_000:  # above this, text formats exceed the request body limit
        formats |= {"CSV": encode_csv, "JSON": lambda frame: write_to_bytes(frame.write_json)}
    for name, encode in formats.items():
        server, body = stack.start_server(), encode(rows)
        api, server_processes = ServiceTestClient(server.url), track_idle_processes(server)
        label, post = f"upload {len(rows):,} rows as {name}", partial(_post_stream, api, body)
        run_benchmark("HTTP", label, post, server_processes, prepare=lambda api=api: (api.create_hub(),))
        if name == "Parquet":
            _benchmark_weekly_updates(api, server_processes, rows, oracle)
        server.kill()


def _post_stream(api, body, hub):
    """POST `body` as a stream. With bytes, httpx copies the remainder after each send, which dominates the time."""
    return api.request_json("POST", f"{hub}/model-output", content=io.BytesIO(body))


def _benchmark_weekly_updates(api, processes, rows, oracle):
    hub, last = api.create_hub(rows, oracle), rows.filter(pl.col("reference_date") == pl.max("reference_date"))

    def benchmark_post(label, route, bodies):
        post = partial(api.request_json, "POST", f"{hub}/{route}")
        run_benchmark("HTTP", label, lambda body: post(content=body), processes, 7, lambda: (next(bodies),))

    shifts = (pl.col("reference_date", "target_end_date") + pl.duration(weeks=week) for week in range(1, 9))
    benchmark_post("add one more round", "model-output", (encode_parquet(last.with_columns(shift)) for shift in shifts))
    revisions = (encode_csv(oracle.tail(50).with_columns(oracle_value=value)) for value in range(9))
    benchmark_post("revise 50 observations", "oracle-output", revisions)
    download = partial(api.fetch_url, f"{hub}/model-output?format=parquet")
    run_benchmark("HTTP", "download all model output as Parquet", download, processes, 1)


def benchmark_jobs(stack, workload):
    for hub_name, frames, requests in workload.iterate_suites():
        server = stack.start_server()
        api = ServiceTestClient(server.url)
        hub = api.create_hub(*frames)
        for name, request in requests.items():
            worker = stack.start_process("worker")  # a new process, so that its peak memory is this job's
            worker.wait_for_output("worker started")
            run = partial(api.run_job, hub, request)
            links = benchmark_job(f"{hub_name}: {name}", run, track_idle_processes(worker)).value["links"]
            worker.kill()
            for read in READS_BY_JOB.get(name, ()) if hub_name == "quantile" else ():
                path, _, query = read.partition("?")
                get = partial(api.fetch_url, f"{links[path]}?{query}")
                benchmark_read(f"  GET {read}", get, track_process_tree(server), 9)
        api.request_json("DELETE", hub)
        server.kill()


def benchmark_library(_stack, workload):
    get_processes = [psutil.Process()].copy
    for hub_name, frames, requests in workload.iterate_suites():
        for name, request in requests.items():
            run = partial(run_job, JOB_REQUEST_ADAPTER.validate_python(request), *frames)
            result = run_benchmark("library", f"{hub_name}: {name}", run, get_processes, max_seconds=2).value
            if hub_name == "quantile" and request == LOMO:
                run_benchmark("library", "  aggregate", partial(aggregate, result.tables["importance"]), get_processes)


def benchmark_startup(stack):
    def serve_until_ready():
        server = stack.start_server()
        wait_until(lambda: ServiceTestClient(server.url).get("/readyz").is_success, poll_interval=0.01)
        server.kill()

    run = partial(subprocess.run, check=True, capture_output=True)
    run_benchmark("CLI", "serve, until ready", serve_until_ready)
    run_benchmark("CLI", "--help", partial(run, [HUBSCORE_EXECUTABLE, "--help"]))
    import_command = [sys.executable, "-c", "from hubscore.engine import model_importance"]
    run_benchmark("library", "import", partial(run, import_command))
