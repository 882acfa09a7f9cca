"""Print each feature's median time, and the peak memory of the process that ran it."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import interfaces
from benchmarks.checkouts import benchmark_checkout
from benchmarks.goals import benchmark_goals
from benchmarks.inputs import ROUND_COUNTS, BenchmarkWorkload
from benchmarks.pages import benchmark_pages
from hubscore.app.embedded_postgres import EmbeddedPostgres
from tests.support.harness import ServiceStack

PARTS = {
    "uploads": interfaces.benchmark_uploads,
    "jobs": interfaces.benchmark_jobs,
    "library": interfaces.benchmark_library,
    "checkout": benchmark_checkout,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sizes", nargs="*", choices=ROUND_COUNTS, default=list(ROUND_COUNTS))
parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
parser.add_argument("--jobs", default="", help="a regular expression, such as 'quantile: LOMO|calibration'")
parser.add_argument("--seed", type=int, default=1, help="random seed of the generated hubs")
parser.add_argument("--hubs", type=Path, help="a directory with kim2026, flusight-season and metrocast-season")
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as directory, EmbeddedPostgres(Path(directory) / "cluster") as cluster:
    with ServiceStack(cluster, Path(directory)) as stack:
        interfaces.benchmark_startup(stack)
        if arguments.hubs:
            benchmark_goals(stack, arguments.hubs)
    if arguments.hubs:
        with ServiceStack(cluster, Path(directory)) as stack:
            benchmark_pages(stack, arguments.hubs)
    for size in arguments.sizes:
        print(f"\n{size}")
        workload = BenchmarkWorkload(size, arguments.seed, arguments.jobs)
        for part in arguments.parts:
            with ServiceStack(cluster, Path(directory)) as stack:
                PARTS[part](stack, workload)
