"""Measurement of wall time and peak memory."""

import statistics
import threading
import time
from dataclasses import dataclass

import psutil


@dataclass
class Measurement:
    seconds: float
    peak_mib: float
    value: object  # return value of the median run


def track_process_tree(process):
    """Return a callable for `measure_runs` that lists a service process and its descendants."""
    parent = psutil.Process(process.popen.pid)
    return lambda: [parent, *parent.children(recursive=True)]


def track_idle_processes(process):
    """Wait until a service process and its descendants have finished starting, and then track them."""
    get_processes = track_process_tree(process)
    while True:
        before = sum(member.cpu_times().user for member in get_processes())
        time.sleep(0.3)
        if sum(member.cpu_times().user for member in get_processes()) - before < 0.05:
            return get_processes


def _get_max_rss(processes):
    try:
        return max((process.memory_info().rss for process in processes()), default=0)
    except psutil.Error:  # a process has just exited
        return 0


def measure_runs(function, processes=list, repeats=3, prepare=tuple, max_seconds=4.0):
    """Return the median of `repeats` runs, stopping early once their total time reaches `max_seconds`.

    `prepare` returns each run's arguments and is not timed. Memory is the peak RSS of the largest of `processes()`.
    """
    runs, peak, stop = [], 0, threading.Event()

    def sample_memory():
        nonlocal peak
        while not stop.wait(0.02):
            peak = max(peak, _get_max_rss(processes))

    threading.Thread(target=sample_memory, daemon=True).start()
    while len(runs) < repeats and sum(seconds for seconds, _ in runs) < max_seconds:
        arguments = prepare()
        start = time.perf_counter()
        value = function(*arguments)
        runs.append((time.perf_counter() - start, value))
    stop.set()
    seconds = statistics.median_low(seconds for seconds, _ in runs)
    return Measurement(seconds, max(peak, _get_max_rss(processes)) / 2**20, next(v for s, v in runs if s == seconds))


def print_measurement(interface, name, measurement, note=""):
    memory = f"{measurement.peak_mib:,.0f} MiB" if measurement.peak_mib else ""
    print(f"{interface:8}{name:52}{measurement.seconds * 1000:10,.1f} ms{memory:>12}  {note}", flush=True)


def run_benchmark(interface, name, *arguments, **options):
    """Call `measure_runs` with `arguments` and `options`, and print and return the measurement."""
    print_measurement(interface, name, measurement := measure_runs(*arguments, **options))
    return measurement


def benchmark_read(name, get, processes, repeats):
    """Print the time of the first call of `get`, and the median time of `repeats` further (cached) calls."""
    first, repeated = measure_runs(get, processes, 1), measure_runs(get, processes, repeats, max_seconds=1)
    print_measurement("HTTP", name, first, f"again {repeated.seconds * 1000:.1f} ms")


def benchmark_job(name, run_job, processes, repeats=3, **options):
    """Print the median time of `run_job` with the job's stage timings, and return the measurement."""
    measurement = measure_runs(run_job, processes, repeats, **options)
    timings, stages = measurement.value["timings"], ("queue", "load", "align", "kernel", "store")
    print_measurement("HTTP", name, measurement, "  ".join(f"{s} {timings.get(s, 0) * 1000:.0f}" for s in stages))
    return measurement
