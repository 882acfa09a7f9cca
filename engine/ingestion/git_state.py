"""What git knows about a checkout: its commit, the files that a sparse checkout omits, and files' history."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from hubscore.schemas.pushes import MAX_ANCESTORS, Commit

_MAX_FILE_VERSIONS = 1000


@dataclass(frozen=True)
class GitState:
    commit: Commit | None = None
    omitted_paths: tuple[Path, ...] = ()
    has_history: bool = False


@dataclass(frozen=True)
class FileVersion:
    """The state of some files at the end of a day."""

    commit: str
    day: str  # the committer's local date
    blobs: dict[Path, str]  # the object id of each file that existed


def read_git_state(root: Path) -> GitState:
    """Return the state of the repository that tracks `root`; empty for a plain directory, or if git is missing."""
    entries = _run_git(root, "ls-files", "-t", "-z").split("\0")[:-1]
    log = _run_git(root, "log", "--no-show-signature", f"--max-count={MAX_ANCESTORS + 1}", "--format=%H %ct").split()
    if not entries or not log:
        return GitState()
    commit = Commit(id=log[0], time=datetime.fromtimestamp(int(log[1]), UTC), ancestors=log[2::2])
    skipped = (root / entry[2:] for entry in entries if entry.startswith("S "))  # the skip-worktree bit
    return GitState(commit, tuple(path for path in skipped if not path.exists()), has_full_history(root))


def has_full_history(root: Path) -> bool:
    """A shallow clone would date every file by its oldest commit."""
    return _run_git(root, "rev-parse", "--is-shallow-repository").strip() == "false"


def list_file_versions(root: Path, paths: Sequence[Path], since: str | None = None) -> list[FileVersion]:
    """Return the versions of `paths` as they reached the checked-out branch, oldest first and one for each day.

    They start at commit `since`, if it is among them. The list is empty unless git has the history of all the files.
    """
    absolute_root = root.resolve()
    absolute = {path.parent.resolve() / path.name: path for path in paths}
    if not (all(path.is_relative_to(absolute_root) for path in absolute) and has_full_history(root)):
        return []
    by_name = {path.relative_to(absolute_root).as_posix(): original for path, original in absolute.items()}
    options = [
        "--first-parent",
        "-m",
        "--reverse",
        "--raw",
        "--root",
        "--no-abbrev",
        "--no-renames",
        "--relative",
        "-z",
    ]
    log = _run_git(
        root, "log", "--no-show-signature", *options, "--format=%x01%H %cs", "--", os.path.commonpath(by_name) or "."
    )
    blobs: dict[Path, str] = {}
    versions: dict[str, FileVersion] = {}
    day = ""
    for entry in log.split("\x01")[1:]:
        header, *fields = entry.split("\0")
        changes = {
            by_name[name]: status.split()[3]
            for status, name in zip(fields[::2], fields[1::2], strict=False)
            if name in by_name
        }
        if changes:
            commit, commit_day = header.split()
            blobs = {path: blob for path, blob in (blobs | changes).items() if blob.strip("0")}
            versions, day = {} if commit == since else versions, max(day, commit_day)
            versions[day] = FileVersion(commit, day, {path: blobs[path] for path in paths if path in blobs})
    return [version for version in versions.values() if version.blobs][-_MAX_FILE_VERSIONS:]


def read_blob(root: Path, object_id: str) -> bytes:
    return _read_git_output(root, "cat-file", "blob", object_id)


def _run_git(root: Path, *arguments: str) -> str:
    return os.fsdecode(_read_git_output(root, *arguments))


def _read_git_output(root: Path, *arguments: str) -> bytes:
    # A checkout's own config can name a file system monitor, which git would execute.
    command = ["git", "-C", str(root), "-c", "core.fsmonitor=false", "--literal-pathspecs", *arguments]
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except OSError, subprocess.CalledProcessError:
        return b""
