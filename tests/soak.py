"""Soak test: uploads, jobs and pushes under fault injection, with no loss, duplication or hang. Run `make soak`."""

import argparse
import contextlib
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

import httpx
import polars as pl
import psutil
from polars.testing import assert_frame_equal

from hubscore.app.embedded_postgres import EmbeddedPostgres
from hubscore.engine import model_importance, synthetic_hub
from tests.support.checkouts import ORACLE_PATH, build_hub_files, build_observations, build_task_grid
from tests.support.git_repositories import commit_files, run_git
from tests.support.harness import ServiceStack, ServiceTestClient, encode_parquet, wait_until

JOB_OPTIONS = {"importance_algorithm": "lasomo", "method": "sampled", "n_subsets": 12_000}
PUSHED_TASKS = build_task_grid(4)
PART_SECONDS = (1e-6, 1e9)  # per API server: the finest partitioning, and none


class SoakRun:
    def __init__(self, cluster, stack, seed):
        self.cluster, self.stack, self.seed = cluster, stack, seed
        self.servers = [stack.start_server(part_seconds=seconds) for seconds in PART_SECONDS]
        self.apis = [ServiceTestClient(server.url) for server in self.servers]
        self.workers = [stack.start_process("worker") for _ in range(2)]
        self.counts, self.stop_event = Counter(), threading.Event()

    def request_with_retry(self, step, method, path, **options):
        """Retry a request, alternating between the API servers, until it is acknowledged."""
        for attempt in range(600):
            try:
                response = self.apis[(step + attempt) % 2].request(method, path, **options)
                if response.status_code != 503:
                    return response.raise_for_status().json()
            except httpx.TransportError:
                pass
            self.counts["retried requests"] += 1
            time.sleep(0.2)
        raise AssertionError(f"{method} {path}: service unavailable after 600 attempts")

    def inject_faults(self):
        rng = random.Random(self.seed)
        faults = [self.kill_worker] * 4 + [self.stop_worker, self.kill_api, self.kill_child] * 2
        faults += [self.pause_worker, self.kill_postgres]
        while True:
            for inject_fault in rng.sample(faults, len(faults)):
                if self.stop_event.wait(rng.uniform(0.5, 3)):
                    return
                inject_fault(rng.randrange(2))
                self.counts[inject_fault.__name__] += 1

    def kill_worker(self, slot):
        self.workers[slot].kill()
        self.workers[slot] = self.stack.start_process("worker")

    def kill_child(self, slot):
        for child in self.workers[slot].get_children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()

    def stop_worker(self, slot):
        self.workers[slot].send_signal(signal.SIGTERM)
        self.workers[slot].popen.wait(60)
        self.workers[slot] = self.stack.start_process("worker")

    def pause_worker(self, slot):
        self.workers[slot].send_signal(signal.SIGSTOP, group=True)
        time.sleep(1.5 * self.stack.settings["stall_seconds"])
        self.workers[slot].send_signal(signal.SIGCONT, group=True)

    def kill_api(self, slot):
        self.servers[slot].kill()
        self.servers[slot] = self.stack.start_server(part_seconds=PART_SECONDS[slot])
        self.apis[slot] = ServiceTestClient(self.servers[slot].url)

    def kill_postgres(self, _slot):
        ((backend,),) = self.stack.execute_sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'")
        postmaster = psutil.Process(backend).parent()
        for process in (postmaster, *postmaster.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(self.cluster.has_exited)
        self.cluster.start()

    def run_workload(self, count):
        rows, oracle = synthetic_hub(self.seed, models=8, locations=2, rounds=count // 3)
        parts = rows.sort("reference_date", maintain_order=True).partition_by("reference_date", "model_id")
        first, parts = pl.concat(parts[:16]), parts[16 : 16 + count]
        hub = self.apis[0].create_hub(first, oracle)
        self.apis[0].request_json("PUT", f"{hub}/analyses/all", json={"kind": "importance"})

        def upload_and_run(index):
            revision = self.request_with_retry(
                index, "POST", f"{hub}/model-output", content=encode_parquet(parts[index])
            )["revision"]
            request = {"kind": "importance", **JOB_OPTIONS, "n_last": 4, "seed": index, "revision": revision}
            job = self.request_with_retry(
                index, "POST", f"{hub}/jobs", json=request, headers={"Idempotency-Key": str(index)}
            )
            while not job["finished_at"]:
                job = self.request_with_retry(index, "GET", job["links"]["self"], params={"wait": 5})
            return job

        commit_count = 3 * max(1, count // 50)
        with ThreadPoolExecutor(6) as pool:
            injector, pusher = pool.submit(self.inject_faults), pool.submit(self.run_pushes, commit_count)
            try:
                jobs = list(pool.map(upload_and_run, range(count)))
                pusher.result()
            finally:
                self.stop_event.set()
            injector.result()
        self.verify_results(hub, pl.concat([first, *parts]), oracle, jobs)
        self.verify_pushes(commit_count)

    def run_pushes(self, commit_count):
        """Push commits three at a time, and kill some pushes. Each commit sets every value to its number."""
        rng, repository = random.Random(self.seed), self.stack.directory / "repository"
        for numbers in batched(range(1, commit_count + 1), 3, strict=True):
            for number in numbers:
                files = build_hub_files({f"team-{n}": number for n in range(150)}, PUSHED_TASKS)
                commit_files(repository, files | {ORACLE_PATH: build_observations(PUSHED_TASKS, number)})
                run_git(repository, "clone", ".", f"../clone-{number}")
            pushes = [self.start_push(number) for number in rng.sample(numbers, 3)]
            time.sleep(rng.uniform(1, 10))
            self.counts["killed pushes"] += pushes[0].popen.poll() is None
            pushes[0].kill()
            for push in pushes:
                push.popen.wait(300)
            wait_until(lambda newest=numbers[-1]: self.start_push(newest).popen.wait(300) == 0, 600)

    def start_push(self, number):
        self.counts["pushes"] += 1
        api, clone = self.apis[self.counts["pushes"] % 2], self.stack.directory / f"clone-{number}"
        return self.stack.start_process("push", clone, "--hub", "pushed", "--no-analyses", url=api.url, token=api.token)

    def verify_pushes(self, commit_count):
        """Every revision is exactly one commit, and the commits are in order."""
        api, hub, numbers = self.apis[0], "/v1/hubs/pushed", []
        for revision in range(1, api.request_json("GET", hub)["revision"] + 1):
            medians = api.get_frame(f"{hub}/model-output", revision=revision, output_type_id="0.5")["value"]
            observed = api.get_frame(f"{hub}/oracle-output", revision=revision)["oracle_value"]
            assert len(medians) == 150 * len(PUSHED_TASKS) and len({*medians, *observed}) == 1, "a push was partial"
            numbers.append(medians[0])
        assert numbers == sorted(set(numbers)) and numbers[-1] == commit_count, numbers

    def verify_results(self, hub, uploaded, oracle, jobs):
        api, stack = self.apis[0], self.stack
        wait_until(lambda: not stack.count_rows("jobs", "finished_at IS NULL") and not stack.count_rows("parts"), 120)
        assert_frame_equal(api.get_frame(f"{hub}/model-output"), uploaded, check_row_order=False, check_exact=True)
        assert api.request_json("GET", hub)["revision"] == 2 + len(jobs), "an upload was counted twice"
        assert stack.count_rows("jobs", "analysis_id IS NULL") == len(jobs) and stack.has_consistent_results()
        assert not stack.count_rows("result_tables t JOIN jobs j ON j.id = job_id", "status <> 'succeeded'")
        assert not stack.count_rows("jobs", "status = 'succeeded' AND n_parts > 1 AND parts_done <> n_parts")
        assert any(job["n_parts"] > 1 for job in jobs) and any(job["n_parts"] == 1 for job in jobs)
        assert_frame_equal(api.get_frame(f"{hub}/analyses/all/importance"), model_importance(uploaded, oracle))
        for index, job in enumerate(jobs):
            assert api.get_job(job) == job, "a job ended twice"
            partitioning = "one part" if job["n_parts"] == 1 else "several parts"
            self.counts[f"jobs of {partitioning} {job['status']} at attempt {job['attempts']}"] += 1
            if job["status"] == "succeeded":
                revision_rows = api.get_frame(f"{hub}/model-output", revision=job["revision"])
                expected = model_importance(revision_rows, oracle, **JOB_OPTIONS, n_last=4, seed=index)
                assert_frame_equal(api.get_table(job, "importance"), expected, check_exact=True)
            else:
                assert "died in each of 3 attempts" in job["error"], job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=500, help="number of uploads, and of jobs")
    arguments, start = parser.parse_args(), time.monotonic()
    with (
        tempfile.TemporaryDirectory() as scratch,
        EmbeddedPostgres(Path(scratch) / "cluster") as cluster,
        ServiceStack(cluster, Path(scratch), stall_seconds=4) as stack,
    ):
        soak = SoakRun(cluster, stack, arguments.seed)
        soak.run_workload(arguments.count)
    print(f"{arguments.count} uploads and jobs in {time.monotonic() - start:.0f} s: no loss, duplication or hang")
    for name, count in sorted(soak.counts.items()):
        print(f"{count:6}  {name}")


if __name__ == "__main__":
    main()
