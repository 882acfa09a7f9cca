"""Discovery of a hub checkout's settings, submissions and observation files, shared by `push` and `read_hub`.

It imports neither polars nor numpy: they are slow to load, and a push without changes needs neither.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from hubscore.engine.ingestion.submission_names import SubmissionName
from hubscore.engine.ingestion.validation_settings import read_validation_settings
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.formatting import decode_text, escape_unprintable
from hubscore.schemas.hubs import HubUpdate, ModelMetadata
from hubscore.schemas.tasks import RoundDefinition, TasksFile
from hubscore.schemas.validation import ValidationSettings

_DOCUMENT_SUFFIXES = (".md", ".txt", ".yml", ".yaml", ".rmd", ".crc")
_DATA_SUFFIXES = (".csv", ".parquet", ".arrow")
_MAX_LOCATION_BYTES, _MAX_LOCATION_TABLES = 2**22, 10
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_MIN_FILE_BYTES = 2**16  # bounds the number of files in a batch


def parse_config_json(text: str) -> Any:
    """Parse JSON that may have comments, as R's jsonlite does. Errors keep their line numbers."""
    return json.loads(_STRING_OR_COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text))


def _get_prefix(directory: Path) -> str:
    """Return the text with which paths in `directory` start. Slicing it off is much faster than `Path.relative_to`."""
    return (directory / "_").as_posix()[:-1]


def batch_files(paths: Iterable[Path], max_bytes: int) -> Iterator[list[Path]]:
    """Group consecutive files into batches of at most `max_bytes` of CSV or its equivalent, or of one file."""
    batch: list[Path] = []
    total = 0
    for path in paths:
        size = max(path.stat().st_size * (1 if path.suffix == ".csv" else 10), _MIN_FILE_BYTES)
        if batch and total + size > max_bytes:
            yield batch
            batch, total = [], 0
        batch.append(path)
        total += size
    if batch:
        yield batch


@dataclass
class SubmissionListing:
    """The classified files of a hub's model output directory."""

    submissions: list[Path] = field(default_factory=list)
    rejected: dict[Path, str] = field(default_factory=dict)  # reason by path
    skipped: dict[Path, str] = field(default_factory=dict)


class Checkout:
    def __init__(self, root: Path) -> None:
        self.root, self._root_prefix = root, _get_prefix(root)
        self.warnings: list[str] = []  # about files that could not be read
        self.unread_paths: list[Path] = []
        self._admin = self._read_config("admin.json") or {}
        self._model_output = root / str(self._admin.get("model_output_dir", "model-output"))
        if not self._model_output.is_dir() and not (root / "hub-config").is_dir():
            raise InvalidInputError(f"{root} is not a hub: it has neither hub-config nor model-output")

    def format_path(self, path: Path) -> str:
        """Return `path` relative to the checkout root if it is inside it, for messages."""
        text = path.as_posix().removeprefix(self._root_prefix)
        return (text if text.isprintable() else escape_unprintable(text))[-500:]

    @property
    def repository(self) -> str | None:
        """The repository that admin.json names, as `owner/name`. Schemas before v4 have a URL, or other keys."""
        fields = self._admin.get("repository")
        if isinstance(fields, dict):
            fields = f"{fields.get('owner', '')}/{fields.get('name') or fields.get('repository', '')}"
        names = re.split("[/:]", str(fields or self._admin.get("repository_url", "")).strip("/").removesuffix(".git"))
        return escape_unprintable("/".join(names[-2:]).casefold())[:500] or None

    def warn_unread(self, path: Path, reason: str) -> None:
        self.unread_paths.append(path)
        self.warnings.append(f"{self.format_path(path)} was not read: {reason}")

    def _read_config(self, name: str) -> dict[str, Any] | None:
        path = self.root / "hub-config" / name
        try:
            content = parse_config_json(decode_text(path.read_bytes(), str(path))) if path.exists() else None
        except json.JSONDecodeError as error:
            raise InvalidInputError(f"{path} is not JSON: {error}") from None
        if not isinstance(content, dict | None):
            raise InvalidInputError(f"{path} is not a JSON object")
        return content

    @cached_property
    def settings(self) -> HubUpdate:
        """The hub settings that the checkout defines."""
        configs = {"tasks": self._read_config("tasks.json"), "target_data": self._read_config("target-data.json")}
        fields = {**configs, "models": self._read_model_metadata()}
        try:
            fields["validation"] = self.read_validation_settings().model_dump(exclude_defaults=True)
        except InvalidInputError as error:
            self.warnings.append(f"the rules for validation were not read: {error.detail}")
        return HubUpdate.from_dict({name: value for name, value in fields.items() if value})

    @property
    def model_output_directory(self) -> Path:
        return self._model_output

    def read_tasks(self) -> dict[str, Any] | None:
        return self._read_config("tasks.json")

    def read_validation_settings(self) -> ValidationSettings:
        return read_validation_settings(self.root, self._admin, self._read_config("model-metadata-schema.json"))

    def read_location_tables(self) -> list[tuple[str, bytes]]:
        """Return the path and content of each `locations*.csv`, a convention that the hubverse does not specify."""
        tables = []
        for directory in ("auxiliary-data", "target-data"):
            for path in self._iter_files(self.root / directory, "[Ll]ocations*.csv"):
                if path.stat().st_size > _MAX_LOCATION_BYTES:
                    self.warn_unread(path, f"it is over the limit of {_MAX_LOCATION_BYTES:,} bytes")
                else:
                    tables.append((self.format_path(path), path.read_bytes()))
        return tables[:_MAX_LOCATION_TABLES]

    def _read_model_metadata(self) -> dict[str, ModelMetadata]:
        models = {}
        for path in self._iter_files(self.root / "model-metadata"):
            if path.suffix.lower() in (".yml", ".yaml"):
                try:
                    fields = yaml.load(
                        decode_text(path.read_bytes(), "it"), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
                    )
                    models[escape_unprintable(path.stem.strip())] = ModelMetadata.model_validate(fields)
                except ValidationError as error:
                    self.warn_unread(path, InvalidInputError.from_pydantic(error).detail)
                except yaml.MarkedYAMLError as error:
                    line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
                    self.warn_unread(path, f"it is not YAML: {line}{error.problem}")
                except (yaml.YAMLError, ValueError, OSError) as error:
                    self.warn_unread(path, str(error).partition("\n")[0])
        return models

    def _iter_files(self, directory: Path, pattern: str = "*") -> Iterator[Path]:
        """Yield files recursively, except hidden files and symlinks out of the hub, which a pull request could add."""
        allowed_roots = self.root.resolve(), self._model_output.resolve()
        start = len(_get_prefix(directory))
        entries = ((path.as_posix()[start:].split("/"), path) for path in directory.rglob(pattern, case_sensitive=True))
        # Windows would otherwise match and sort paths case-insensitively.
        for parts, path in sorted(entries, key=lambda entry: entry[0]):
            if path.info.is_dir() or any(part.startswith(".") for part in parts):
                continue
            if not path.info.is_file():
                self.warn_unread(path, "it is a broken link, or not a regular file")
            elif path.info.is_symlink() and not any(map(path.resolve().is_relative_to, allowed_roots)):
                self.warn_unread(path, "it is a link to a file outside the hub")
            else:
                yield path

    def list_submissions(self) -> SubmissionListing:
        """Classify the files of the model output directory. Submissions are sorted by round, then model."""
        listing, files_by_key = SubmissionListing(), defaultdict(list)
        names = {path: SubmissionName.from_path(path.name) for path in self._iter_files(self._model_output)}
        formats = self._get_accepted_formats({name.format for name in names.values() if name})
        start = len(_get_prefix(self._model_output))
        for path, name in names.items():
            parents = [part.removeprefix("model_id=") for part in path.as_posix()[start:].split("/")[:-1]]
            if not name or (reason := self._get_skip_reason(name, parents, formats)):
                if path.suffix.lower() not in _DOCUMENT_SUFFIXES:
                    listing.skipped[path] = reason if name else "not named <round>-<model>.csv, .parquet or .arrow"
            elif not os.access(path, os.R_OK):
                listing.rejected[path] = "it cannot be read: permission denied"
            elif not path.name.isprintable():
                listing.rejected[path] = "its name is not UTF-8, or has a control character"
            elif parents and parents[-1].strip() != name.model:
                listing.rejected[path] = f"it is named for model {name.model}, but is in directory {parents[-1]}"
            else:
                files_by_key[name.round, name.model].append(path)
        for _, paths in sorted(files_by_key.items()):
            if len(paths) == 1:
                listing.submissions += paths
            else:
                listing.rejected |= dict.fromkeys(paths, "another file is named for the same round and model")
        return listing

    def _get_accepted_formats(self, present: set[str]) -> set[str]:
        """The hubverse's cloud copy of a hub has only Parquet files, whatever admin.json accepts."""
        if not (listed := self._admin.get("file_format")) or present == {"parquet"}:
            return present
        formats = set(map(str, listed if isinstance(listed, list) else [listed]))
        return formats.union(*(round_.file_format or () for round_ in self._rounds))

    def _get_skip_reason(self, name: SubmissionName, parents: list[str], formats: set[str]) -> str:
        if not name.has_plausible_round([round_.round_id for round_ in self._rounds]):
            return "not named for a round"
        if name.format not in formats:
            return f"not in a format that the hub accepts ({', '.join(sorted(formats))})"
        return "in a subdirectory of its model" if name.model in parents[:-1] and name.model != parents[-1] else ""

    @cached_property
    def _rounds(self) -> list[RoundDefinition]:
        try:
            return TasksFile.model_validate(self.settings.tasks).rounds
        except ValidationError:
            return []  # reported when the settings are applied

    def list_target_data(self) -> list[Path]:
        """Return the tables in `target-data` and its subdirectories."""
        return [path for path in self._iter_files(self.root / "target-data") if path.suffix.lower() in _DATA_SUFFIXES]
