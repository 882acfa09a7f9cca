"""Timing ratios within one run on public hub data, each compared with its maximum."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import polars as pl

from benchmarks.inputs import LASOMO, LOMO, POOL, fetch_relative_skill
from benchmarks.measure import benchmark_job, measure_runs, print_measurement, run_benchmark, track_idle_processes
from tests.support.harness import ServiceTestClient

PAPER_LASOMO = LASOMO | {"subset_wt": "perm_based"}
HOSPITAL_FILTER = {"output_type": "quantile", "filter": {"target": ["wk inc flu hosp"]}}


def benchmark_goals(stack, hubs_directory):
    server, worker = stack.start_server(), stack.start_process("worker")
    api, workers = ServiceTestClient(server.url), track_idle_processes(worker)

    def load_hub(name):
        hub, rows = api.create_hub(), (hubs_directory / name / "model-output.parquet").read_bytes()
        upload = partial(api.request_json, "POST", f"{hub}/model-output", content=rows)
        run_benchmark("HTTP", f"{name}: upload", upload, repeats=1)
        oracle = (hubs_directory / name / "oracle-output.csv").read_bytes()
        api.request_json("PUT", f"{hub}/oracle-output", content=oracle)
        return hub

    def time_job(name, hub, request, repeats=5, **options):
        return benchmark_job(name, partial(api.run_job, hub, request), workers, repeats, **options)

    def print_goal(name, measured, reference, max_ratio):
        ratio = measured.seconds / reference.seconds
        verdict = f"{ratio:8.2f}x of at most {max_ratio}x: {'met' if ratio <= max_ratio else 'MISSED'}"
        print(f"goal    {name:52}{measured.seconds * 1000:10,.1f} ms{verdict}", flush=True)

    def get_aggregate(job):
        return get(job["links"]["importance/aggregate"])

    get, kim = api.fetch_url, load_hub("kim2026")
    paper, lomo = time_job("kim2026: LASOMO", kim, PAPER_LASOMO), time_job("kim2026: LOMO", kim, LOMO)
    ready, links = run_benchmark("HTTP", "GET /readyz", partial(get, "/readyz"), repeats=301), paper.value["links"]
    first = measure_runs(get_aggregate, prepare=lambda: (api.run_job(kim, PAPER_LASOMO),), repeats=5)
    print_goal("first aggregate / its job", first, paper, 0.25)
    print_goal("repeated aggregate / readyz", measure_runs(partial(get_aggregate, paper.value), repeats=101), ready, 5)
    counter = count()
    page = measure_runs(lambda: get(links["importance"], location=f"{15 + next(counter) % 28}", horizon=1), repeats=101)
    print_goal("filtered page / readyz", page, ready, 5)
    scored = measure_runs(partial(fetch_relative_skill, api, kim), repeats=5)
    print_goal("scores and relative skill / LOMO", scored, lomo, 2)
    _benchmark_concurrent_reads(api, links, partial(api.run_job, kim, PAPER_LASOMO))

    flusight = load_hub("flusight-season")
    time_job("flusight-season: LOMO, median", flusight, LOMO | HOSPITAL_FILTER | {"agg_fun": "median"})
    median = time_job("flusight-season: LASOMO, median", flusight, LASOMO | HOSPITAL_FILTER | {"agg_fun": "median"})
    mean = time_job("flusight-season: LASOMO, mean", flusight, LASOMO | HOSPITAL_FILTER)
    print_goal("sampled mean LASOMO / exact median", mean, median, 20)

    season = load_hub("metrocast-season")
    pool = time_job("metrocast-season: LOMO, linear pool", season, LOMO | POOL)
    print_goal("linear pool LOMO / mean LOMO", pool, time_job("metrocast-season: LOMO", season, LOMO), 100)
    week = api.get_frame(f"{season}/model-output", reference_date="2026-02-07")
    one_round_hub = api.create_hub(week, pl.read_csv(hubs_directory / "metrocast-season/oracle-output.csv"))
    print_goal("job on one round / readyz", time_job("metrocast, one round: LOMO", one_round_hub, LOMO, 31), ready, 50)

    def create_revision():
        api.request_json("PUT", one_round_hub, json={"non_members": [f"model-{next(counter)}"]})
        return ()

    time_job("the same, first on a new revision", one_round_hub, LOMO, 31, prepare=create_revision)


def _benchmark_concurrent_reads(api, links, run_job):
    stop = threading.Event()

    def read_until_stopped(index):
        client, statuses = api.with_token(api.token), []
        while not stop.is_set():
            name = "importance/aggregate" if len(statuses) % 2 else "importance"
            statuses.append(client.get(links[name], params={"location": f"{15 + index}"}).status_code)
        return statuses

    with ThreadPoolExecutor(32) as pool:
        readers = [pool.submit(read_until_stopped, index) for index in range(32)]
        try:
            measurement = measure_runs(run_job)
        finally:
            stop.set()
    statuses = [status for reader in readers for status in reader.result()]
    counts = {"reads": len(statuses), "errors": sum(status != 200 for status in statuses)}
    print_measurement("goal", "kim2026: LASOMO under 32 readers", measurement, json.dumps(counts))
