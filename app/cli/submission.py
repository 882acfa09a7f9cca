"""`hubscore submission`: write a hub's complete file for one round, from the service or from a checkout."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hubscore.app.cli.client import ServiceClient, create_progress_display, stderr, stdout
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.jobs import UNFINISHED_STATUSES
from hubscore.schemas.options import SubmissionOptions
lazy from hubscore.engine.hub.config import HubConfig
lazy from hubscore.engine.ingestion.validation_settings import YamlError, parse_yaml
lazy from hubscore.engine.jobs.submission.hub_file import build_hub_submission
lazy from hubscore.engine.jobs.submission.model_metadata import build_model_metadata
lazy from hubscore.engine.library.inputs import read_hub
lazy from hubscore.engine.runner import Runner

_BACKTEST_TIMEOUT_SECONDS, _POLL_SECONDS = 120, 0.5


def parse_metadata_fields(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse `NAME=VALUE` pairs. A value is text unless it is YAML's `true`, `false`, `[...]` or `{...}`."""
    fields = {}
    for name, separator, text in (assignment.partition("=") for assignment in assignments):
        if not (name and separator):
            raise InvalidInputError("--field takes NAME=VALUE, such as license=CC-BY-4.0")
        try:
            is_yaml = text in ("true", "false") or text.startswith(("[", "{"))
            fields[name] = parse_yaml(text.encode())[0] if is_yaml else text
        except YamlError as error:
            raise InvalidInputError(f"--field {name}: {error.detail}") from None
    return fields


def write_from_checkout(
    checkout: Path,
    read_options: Mapping[str, Any],
    options: SubmissionOptions,
    output_directory: Path,
    metadata_fields: Mapping[str, Any] | None,
) -> None:
    """Build the file in this process. `read_options` are arguments of `read_hub`."""
    with create_progress_display() as progress:
        bar = progress.add_task("Reading the hub", total=None)
        hub = read_hub(checkout, **read_options)
        progress.update(bar, description="Building the ensemble")
        file = build_hub_submission(hub, options, runner=Runner(), backtest=True)
    contents, warnings = {file.name: file.content}, [*hub.notes, *file.warnings]
    if metadata_fields is not None:
        content, metadata_warnings = build_model_metadata(hub.config, file.model_id, file.recipe, metadata_fields)
        contents[f"{file.model_id}.yml"] = content
        warnings += metadata_warnings
    _write_files(output_directory, contents, file.notes, warnings)


def write_from_service(
    client: ServiceClient, options: SubmissionOptions, output_directory: Path, metadata_fields: Mapping[str, Any] | None
) -> None:
    if options.recipe != "equal":
        _wait_for_first_backtest(client)
    query = options.model_dump(exclude_defaults=True)
    name, response = client.fetch_file(f"{client.hub_path}/submission", **query)
    contents, headers = {name: response.content}, response.headers
    notes, warnings = (json.loads(headers[f"X-Hubscore-{header}"]) for header in ("Notes", "Warnings"))
    if metadata_fields is not None:
        info, model_id = client.request_json("GET", client.hub_path), Path(headers["X-Hubscore-Model-Id"]).name
        config = HubConfig(validation=info["validation"], models=info["model_metadata"])
        content, metadata_warnings = build_model_metadata(
            config, model_id, headers["X-Hubscore-Recipe"], metadata_fields
        )
        contents[f"{model_id}.yml"] = content
        warnings += metadata_warnings
    _write_files(output_directory, contents, notes, warnings)


def _wait_for_first_backtest(client: ServiceClient) -> None:
    """Wait until each ensemble analysis has run once, since only its backtest shows whether `trained` has lost."""
    deadline = time.monotonic() + _BACKTEST_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        analyses = client.request_json("GET", f"{client.hub_path}/analyses")["analyses"]
        unserved = (item for item in analyses if item["request"]["kind"] == "ensemble" and not item["job_id"])
        if not any(run["status"] in UNFINISHED_STATUSES for item in unserved for run in item["runs"]):
            return
        time.sleep(_POLL_SECONDS)


def _write_files(directory: Path, contents: Mapping[str, bytes], notes: Iterable[str], warnings: Iterable[str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        # Use a temporary name so that a truncated file is not mistaken for a submission.
        (partial_path := directory / f".{name}.part").write_bytes(content)
        stdout.print(f"Wrote {partial_path.replace(directory / name).as_posix()}")
    for note in notes:
        stdout.print(f"note: {note}")
    for warning in warnings:
        stderr.print(f"warning: {warning}")
