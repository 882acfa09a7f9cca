"""`hubscore run`: submit a job, wait for it, and print its result."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from rich import box
from rich.table import Column, Table

from hubscore.app.cli.client import ServiceClient, create_progress_display, stderr, stdout
from hubscore.schemas.errors import HubscoreError
from hubscore.schemas.formatting import format_value
from hubscore.schemas.jobs import UNFINISHED_STATUSES
from hubscore.schemas.responses import HeadlineResponse


def run_job(client: ServiceClient, body: bytes, output_directory: Path | None = None) -> None:
    job = client.request_json("POST", f"{client.hub_path}/jobs", content=body, headers={"Idempotency-Key": uuid4().hex})
    job = wait_for_job(client, job)
    print_result(client, job)
    if output_directory:
        download_results(client, job, output_directory)


def download_results(client: ServiceClient, job: Any, output_directory: Path) -> None:
    """Download the same files that `run --dir` writes."""
    write_job_file(output_directory, job["request"], job["summary"])
    links = {name: client.resolve_link(link) for name, link in job["links"].items() if "/" not in name}
    tables = [name for name in links if name not in ("self", "headline", "report", "submission", "plot")]
    names = [client.download_file(links[name], output_directory, f"{name}.csv", format="csv") for name in tables]
    for recipe in job["summary"]["recipes"] if "submission" in links else ():
        try:
            name, response = client.fetch_file(links["submission"], recipe=recipe)
        except HubscoreError as error:
            if error.status not in (404, 422):
                raise
            stderr.print(f"warning: recipe {recipe} has no submission file: {error.detail}")
            continue
        (output_directory / name).write_bytes(response.content)
        names.append(name)
        for warning in json.loads(response.headers["X-Hubscore-Warnings"]):
            stderr.print(f"warning: {name}: {warning}")
    print_written_files(names, output_directory)


def write_job_file(output_directory: Path, request: Mapping[str, Any], summary: Mapping[str, Any]) -> None:
    """Write `job.json`, creating `output_directory` if necessary."""
    output_directory.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"request": request, "summary": summary}, indent=1)
    (output_directory / "job.json").write_text(text, encoding="utf-8", newline="\n")


def print_written_files(names: list[str], output_directory: Path) -> None:
    stdout.print(f"Wrote to {output_directory.as_posix()}: job.json, {', '.join(names)}")


def wait_for_job(client: ServiceClient, job: Any) -> Any:
    """Show progress until the job finishes, and return it if it succeeded. Ctrl-C cancels the job."""
    try:
        with create_progress_display() as progress:
            bar, printed_decile = progress.add_task(job["status"], total=1), 0
            while job["status"] in UNFINISHED_STATUSES:
                job = client.request_json("GET", client.resolve_link(job["links"]["self"]), params={"wait": 0.5})
                progress.update(bar, completed=job["progress"], description=job["status"])
                if not stderr.is_terminal and not job["finished_at"] and int(job["progress"] * 10) > printed_decile:
                    printed_decile = int(job["progress"] * 10)
                    stderr.print(f"running: {printed_decile}0%")
    except KeyboardInterrupt:
        job = client.request_json("POST", f"/v1/jobs/{job['id']}/cancel")
    if job["status"] != "succeeded":
        raise HubscoreError(f"job {job['id']} {job['status']}" + (f": {job['error']}" if job["error"] else ""))
    return job


def print_result(client: ServiceClient, job: Any) -> None:
    print_headline(HeadlineResponse(**client.request_json("GET", client.resolve_link(job["links"]["headline"]))))
    stdout.print(f"Report: {client.resolve_link(job['links']['report'])}")


def print_headline(headline: HeadlineResponse) -> None:
    for section in headline.passages:
        stdout.print(section.text)
        if section.rows:
            _print_table(section.rows)
        if omitted_count := section.total - len(section.rows):
            stdout.print(f"... and {omitted_count} more rows")
    for warning in headline.warnings:
        stderr.print(f"warning: {warning}")


def _print_table(rows: Sequence[dict[str, Any]]) -> None:
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    columns = (Column(name, justify="left" if isinstance(rows[0][name], str) else "right") for name in names)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(format_value(row[name]) for name in names))
    # Use the full width: a long line is better than a truncated number.
    table.width = stdout.measure(table, options=stdout.options.update_width(10_000)).maximum
    stdout.print(table, crop=False)
