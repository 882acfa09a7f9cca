"""`hubscore push`: post a checkout's manifest, and upload the files that the service lacks until it is applied.

The service keeps what was uploaded and decides what changes, so any client can resume a push.
"""

import os
from base64 import b64encode
from collections.abc import Mapping, Sequence
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from hubscore.app.cli.client import ServiceClient, create_progress_display, stderr, stdout
from hubscore.app.cli.file_hashes import hash_file, hash_files
from hubscore.app.cli.overview import create_default_analyses, print_overview
from hubscore.engine.ingestion.checkout import Checkout, batch_files
from hubscore.engine.ingestion.git_state import read_git_state
from hubscore.engine.ingestion.observation_files import ObservationFiles, find_observation_files
from hubscore.engine.ingestion.warning_collector import WarningCollector, group_refusals
from hubscore.schemas.errors import HubscoreError, InvalidInputError, PayloadTooLargeError
from hubscore.schemas.formatting import join_names
from hubscore.schemas.hubs import HubInfo, RejectedFile, describe_refusal
from hubscore.schemas.pushes import (
    MAX_BATCH_BYTES,
    MissingFiles,
    PushManifest,
    PushReport,
    PushResponse,
    WithdrawalPolicy,
)
lazy from hubscore.engine.hub.config import HubConfig
lazy from hubscore.engine.hub.settings import apply_settings
lazy from hubscore.engine.ingestion.observation_history import read_observation_history
lazy from hubscore.engine.ingestion.observation_tables import combine_tables

_CONCURRENT_UPLOADS = 3  # the service receives one batch while it reads two others
_MAX_ATTEMPTS = 10  # a concurrent push can replace a file that the service had when the manifest was posted
_MULTIPART_BYTES = 4096  # an upper bound on the framing of one file
_SOURCE_NAMES = {"oracle-output": "Oracle", "time-series": "Time series"}

type _Parts = list[tuple[str, tuple[str, bytes]]]  # of a multipart body: field name, file name and content


@dataclass(frozen=True)
class PushOptions:
    mode: Literal["replace", "merge"] = "replace"
    withdraw: WithdrawalPolicy = "auto"
    force: bool = False
    observations: Sequence[Path] = ()
    renames: Mapping[str, str] = frozendict()
    analyses: bool | None = None  # None creates the default analyses on a hub's first push


def push_hub(client: ServiceClient, checkout_directory: Path, options: PushOptions) -> None:
    """Apply a checkout to the hub and print the outcome. Raise if a file was newly refused, or nothing was stored."""
    push = _Push(client, Checkout(checkout_directory), options)
    response = push.send_until_applied()
    if not (report := response.report):
        stdout.print(f"Nothing was changed: the hub has the newer commit {response.newer_commit}. --force overrides.")
        return
    push.print_report(report)
    if not report.failure:
        create_default_analyses(client, options.analyses)
        print_overview(client, HubInfo(**client.request_json("GET", client.hub_path)))
    for paths, causes in group_refusals({refusal.path: refusal.causes for refusal in report.new_refusals}):
        stderr.print("\n  ".join([f"refused: {paths}", *causes]))
    if known := [refusal.path for refusal in report.known_refusals]:
        stderr.print(f"warning: still refused, as reported before: {join_names(known, 3)}")
    if report.failure or report.new_refusals:
        raise HubscoreError(report.failure or f"{len(report.new_refusals)} refused; all other files were accepted")


class _Push:
    def __init__(self, client: ServiceClient, checkout: Checkout, options: PushOptions) -> None:
        self._client, self._checkout, self._options = client, checkout, options
        self._listing, self._git = checkout.list_submissions(), read_git_state(checkout.root)
        sources = find_observation_files(checkout, options.observations, options.renames)
        self._sources = {files.source: files for files in sources}
        context = checkout.settings.target_data, self._git.has_history
        self._digests = {files.source: files.compute_digest(*context) for files in sources}
        self._refusals: list[RejectedFile] = []
        self._sent: set[str] = set()
        hashes = zip(self._listing.submissions, hash_files(checkout.root, self._listing.submissions), strict=True)
        self._files = {checkout.format_path(path): (path, sha256) for path, sha256 in hashes}
        for path, cause in self._listing.rejected.items():
            self._refuse(path, hash_file(path) if os.access(path, os.R_OK) else "", InvalidInputError(cause))
        self._file_count = len(self._files)

    def _refuse(self, path: Path, sha256: str, error: HubscoreError) -> None:
        text = self._checkout.format_path(path)
        self._refusals.append(RejectedFile(path=text, sha256=sha256, causes=describe_refusal(error)))

    def _build_manifest(self) -> PushManifest:
        checkout, options = self._checkout, self._options
        tables = [{"path": path, "content": b64encode(content)} for path, content in checkout.read_location_tables()]
        unread = (*self._listing.skipped, *checkout.unread_paths, *self._git.omitted_paths)
        observations = {
            source: {"path": checkout.format_path(files.base_path), "sha256": self._digests[source]}
            for source, files in self._sources.items()
        }
        return PushManifest.from_dict(
            {
                "settings": checkout.settings,
                "repository": checkout.repository,
                "commit": self._git.commit,
                "submissions": [{"path": path, "sha256": sha256} for path, (_, sha256) in self._files.items()],
                "observations": observations,
                "location_tables": tables,
                "unread": list(dict.fromkeys(map(checkout.format_path, unread))),
                "refusals": self._refusals,
                "mode": options.mode,
                "withdraw": options.withdraw,
                "force": options.force,
            }
        )

    def send_until_applied(self) -> PushResponse:
        for _ in range(_MAX_ATTEMPTS):
            response = self._post_manifest(self._build_manifest().model_dump_json(exclude_unset=True))
            if not response.missing:
                return response
            # Observations go first, since they show how the hub spells its values.
            try:
                self._upload_observations(response.missing)
                self._upload_submissions(response.missing)
            except HubscoreError as error:
                if error.status != 404:  # the push has expired, and posting its manifest opens it again
                    raise
        raise HubscoreError("nothing was changed: the checkout or the hub kept changing during the push")

    def _post_manifest(self, manifest: str) -> PushResponse:
        client = self._client

        def send_request() -> PushResponse:
            return PushResponse(**client.request_json("POST", f"{client.hub_path}/pushes", content=manifest))

        try:
            return send_request()
        except HubscoreError as error:
            if error.status != 404:
                raise
        client.request_json("PUT", client.hub_path, json={})
        return send_request()

    def _upload_observations(self, missing: MissingFiles) -> None:
        for source in missing.observations:
            files, query = self._sources[source], {"sha256": self._digests[source]}
            try:
                if files.is_dated_standard_csv():  # saves loading polars, which takes a second
                    parts = [("file", (files.base_path.name, files.base_path.read_bytes()))]
                else:
                    parts = self._build_observation_parts(files, missing.history_commits.get(source), query)
                if parts:
                    self._upload_parts("PUT", f"observations/{source}", parts, missing, params=query)
                else:
                    del self._sources[source]
            except HubscoreError as error:
                if error.status not in (413, 422):
                    raise
                self._refuse(self._sources.pop(source).base_path, query["sha256"], error)

    def _build_observation_parts(self, files: ObservationFiles, since: str | None, query: dict[str, str]) -> _Parts:
        """Return the combined table, if there is one, and its history. Add the history's commit to `query`."""
        config = apply_settings(HubConfig(), self._checkout.settings)
        table = combine_tables(files, {path: path.read_bytes() for path in files.paths}, config)
        self._checkout.warnings += table.notes
        if table.content is None:
            return []
        parts = [("file", (table.name, table.content))]
        if history := read_observation_history(self._checkout.root, files, table, config, since):
            parts.append(("file", ("history.parquet", history.encode_file(files.source))))
            query["history_commit"] = history.commit
        return parts

    def _upload_submissions(self, missing: MissingFiles) -> None:
        def upload_batch(batch: list[Path]) -> int:
            names = list(map(self._checkout.format_path, batch))
            contents = [path.read_bytes() for path in batch]
            if len(batch) > 1:  # a lone file may be large, and the service sizes its memory limit by the body
                contents = [zstd.compress(content, level=1) for content in contents]
            parts = [("file", (quote(name), content)) for name, content in zip(names, contents, strict=True)]
            try:
                self._upload_parts("POST", "submissions", parts, missing)
                self._sent.update(names)
            except HubscoreError as error:
                if error.status != 413 or len(batch) > 1:  # a file that is too large is a batch of its own
                    raise
                self._refuse(*self._files.pop(names[0]), error)
            return len(batch)

        paths = [self._files[name][0] for name in missing.submissions]
        batches = list(batch_files(paths, min(MAX_BATCH_BYTES, missing.max_body_bytes // 2)))
        with create_progress_display() as progress, ThreadPoolExecutor(_CONCURRENT_UPLOADS) as pool:
            bar = progress.add_task("Sending submissions", total=len(paths))
            for file_count in pool.map(upload_batch, batches, buffersize=_CONCURRENT_UPLOADS):
                progress.advance(bar, file_count)
                if not stderr.is_terminal and len(batches) > 1:
                    stderr.print(f"{progress.tasks[0].completed:.0f} of {len(paths)} files")

    def _upload_parts(self, method: str, route: str, parts: _Parts, missing: MissingFiles, **options: object) -> None:
        # The service would close the connection on such a body, which would look like an outage.
        if sum(len(content) for _, (_, content) in parts) + _MULTIPART_BYTES > missing.max_body_bytes:
            raise PayloadTooLargeError(f"it is over the limit of {missing.max_body_bytes:,} bytes: use Parquet")
        path = f"{self._client.hub_path}/pushes/{missing.push_id}/{route}"
        self._client.request_json(method, path, files=parts, **options)

    def print_report(self, report: PushReport) -> None:
        checkout, collector = self._checkout, WarningCollector()
        collector.add_skipped_files({checkout.format_path(path): why for path, why in self._listing.skipped.items()})
        for line in (*dict.fromkeys(checkout.warnings), *collector.format_lines(), *report.warnings):
            stderr.print(f"warning: {line}")
        changes = "{added} forecasts added, {changed} changed, {removed} removed".format(**dict(report.forecasts))
        stdout.print(f"{len(self._sent)} of {self._file_count} files sent: {changes}.")
        for source, counts in report.observations.items():
            changes = f"{counts.added} observations added, {counts.changed} revised, {counts.removed} retracted"
            stdout.print(f"{_SOURCE_NAMES[source]}: {changes}.")
        if report.withdrawn:
            stdout.print(f"Withdrawn because their files are missing: {join_names(report.withdrawn, 5)}.")
        if report.retained:
            names = join_names(report.retained, 5)
            stdout.print(f"Kept, though the checkout has no file for them (--prune withdraws them): {names}.")
