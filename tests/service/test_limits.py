"""Each limit is configurable, and input that exceeds it is rejected."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet

from hubscore.engine import synthetic_hub
from tests.support.datasets import LOMO, ORACLE, QUANTILES
from tests.support.harness import ServiceTestClient, encode_csv, encode_parquet, wait_until, write_to_bytes


def get_peak_rss(server):
    """Return the highest peak resident bytes among the API process and its running children."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in (server.popen, *server.get_children()))
    return 1024 * max(int(kib) for status in statuses for kib in re.findall(r"VmHWM:\s*(\d+)", status))


def test_body_and_row_limits(stack):
    api = ServiceTestClient(stack.start_server(max_body_bytes=100_000, max_upload_rows=600).url)
    hub = api.create_hub(QUANTILES)
    url, oversized = f"{hub}/model-output", b"x" * 100_001
    for body in (
        {"content": oversized},
        {"content": iter([oversized[:60_000], oversized[60_000:]])},
        {"files": {"file": oversized}},
    ):
        assert "100,000 bytes" in api.assert_error_response(413, "POST", url, **body)
    bomb = encode_parquet(pl.select(value=pl.repeat(1.0, 5_000_000)))
    for body in ({"content": bomb}, {"files": [("file", encode_csv(QUANTILES))] * 2}):
        assert "600 rows" in api.assert_error_response(413, "POST", url, **body)
    api.assert_error_response(413, "PUT", f"{hub}/oracle-output", content=bomb)
    api.assert_error_response(413, "POST", f"{hub}/jobs", content=b" " * (8 * 2**20 + 1))
    assert api.request_json("GET", hub)["revision"] == 1


def test_file_over_the_default_row_limit_is_rejected_without_decompression(stack, tmp_path):
    server, block = stack.start_server(), pa.table({name: pa.repeat(1.0, 10**6) for name in QUANTILES.columns})
    with pyarrow.parquet.ParquetWriter(tmp_path / "small.parquet", block.schema) as writer:
        for _ in range(51):
            writer.write_table(block)
    api = ServiceTestClient(server.url)
    body = (tmp_path / "small.parquet").read_bytes()
    assert "50,000,000 rows" in api.assert_error_response(413, "POST", f"{api.create_hub()}/model-output", content=body)
    assert get_peak_rss(server) < 500 * 2**20  # 3.4 GiB when decompressed


def test_decompression_memory_is_limited_by_row_count(stack):
    server = stack.start_server(request_bytes=2**26)
    api = ServiceTestClient(server.url)
    url = f"{api.create_hub()}/model-output"
    texts = pa.table({"value": ["1" * 100_000] * 1000})
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "write_statistics": False}
    with pyarrow.parquet.ParquetWriter(file := io.BytesIO(), texts.schema, compression="zstd", **delta) as writer:
        for _ in range(10):
            writer.write_table(texts)
    arrow = write_to_bytes(pl.DataFrame({"value": ["1" * 3 * 10**8]}).write_ipc, compression="zstd")
    for body in ({"content": file.getvalue()}, {"files": {"file": arrow}}):
        assert "MiB of memory" in api.assert_error_response(413, "POST", url, **body)
    assert "cannot be read" in api.assert_error_response(422, "POST", url, content=b"[" * 30_000)
    assert get_peak_rss(server) < 500 * 2**20
    compressible = synthetic_hub(models=20, locations=30)[0].with_columns(value=0.0)
    assert len(encode_parquet(compressible)) < len(compressible) / 4
    assert api.request_json("POST", url, content=encode_parquet(compressible))["revision"] == 1


def test_table_over_the_memory_or_time_limit_is_rejected(stack):
    api = ServiceTestClient(stack.start_server(worker_count=1).url)
    job = api.run_job(hub := api.create_hub(*synthetic_hub(models=20, locations=30)), LOMO)
    low_memory = ServiceTestClient(stack.start_server(request_bytes=2**20, max_job_bytes=2**20).url)
    assert "1 MiB of memory" in low_memory.assert_error_response(422, "GET", job["links"]["importance/aggregate"])
    page = low_memory.get(job["links"]["report"], headers={"Accept": "text/html"}).text
    assert "1 MiB of memory" in page and page.count("<!doctype html>") == 1
    assert "filter by round" in low_memory.assert_error_response(422, "GET", f"{hub}/model-output")
    short_timeout = ServiceTestClient(stack.start_server(max_request_seconds=0.001).url)
    assert "0.001 seconds" in short_timeout.assert_error_response(422, "GET", f"{hub}/model-output?sort=value")
    assert (
        low_memory.get_frame(f"{hub}/model-output").shape == api.get_frame(f"{hub}/model-output").shape
    )  # streamed, so it fits


def test_queued_job_limit(stack):
    api = ServiceTestClient(stack.start_server(max_queued_jobs=2).url)
    hub, request = api.create_hub(*synthetic_hub(locations=5, rounds=20)), {**LOMO, "n_last": 1}
    queued = [api.submit_job(hub, request) for _ in range(2)]
    assert "2 queued jobs" in api.assert_error_response(422, "POST", f"{hub}/jobs", json=request)
    api.submit_job(api.create_hub(), LOMO)
    api.request_json("POST", f"{queued[0]['links']['self']}/cancel")
    api.submit_job(hub, request)


def test_long_polling_occupies_no_connection_or_thread(stack):
    api = ServiceTestClient(stack.start_server().url)
    job = api.submit_job(api.create_hub(QUANTILES, ORACLE), LOMO)
    with ThreadPoolExecutor(80) as pool:
        futures = [pool.submit(api.get_job, job, wait=300) for _ in range(80)]
        wait_until(lambda: len(api._transport._pool.connections) >= 80)
        api.upload_rows(api.create_hub(), QUANTILES)
        assert stack.count_rows("pg_stat_activity", "datname = current_database()") <= 18
        assert not any(future.done() for future in futures)
        stack.start_process("worker")
        assert {future.result()["status"] for future in futures} == {"succeeded"}
