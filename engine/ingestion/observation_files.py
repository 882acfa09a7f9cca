"""Discovery of the files that have a checkout's observations. Finding and hashing them loads no data frame library."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from hubscore.engine.ingestion.checkout import Checkout
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.hubs import ObservationSource
lazy from hubscore.engine.ingestion.observation_tables import read_column_names


@dataclass(frozen=True)
class ObservationFiles:
    """The files of the oracle output or the time series."""

    source: ObservationSource
    base_path: Path  # the first file, or the directory of partitions
    paths: Sequence[Path]
    renames: Mapping[str, str] = frozendict()
    is_inferred: bool = False  # whether they are merely the tables in target-data, which need not be observations

    def compute_digest(self, *context: object) -> str:
        """Hash the file contents, relative paths, column renames and `context` (other inputs that affect parsing)."""
        digest = hashlib.sha256(json.dumps([dict(self.renames), context], sort_keys=True).encode())
        for path in self.paths:
            digest.update("/".join([*self.get_partitions(path), path.name]).encode(errors="replace"))
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def is_dated_standard_csv(self) -> bool:
        """Return whether this is one CSV file that needs neither inferred columns nor versions from git history."""
        if self.renames or self.is_inferred or list(self.paths) != [self.base_path]:
            return False
        with self.base_path.open("rb") as file:
            names = {name.strip(b'"\r\n') for name in file.readline(4096).split(b",")}
        value_column = b"oracle_value" if self.source == "oracle-output" else b"observation"
        return {b"as_of", b"target_end_date", value_column} <= names

    def get_partitions(self, path: Path) -> tuple[str, ...]:
        """Return the names of the directories between `base_path` and one of the files."""
        return path.parent.relative_to(self.base_path).parts if self.base_path in path.parents else ()


def find_observation_files(
    checkout: Checkout, override_paths: Sequence[Path] = (), renames: Mapping[str, str] = frozendict()
) -> list[ObservationFiles]:
    """Return the checkout's observation files. `override_paths` replace the checkout's files of the same source.

    `renames` apply to `override_paths` or, if there are none, to the time series.
    """
    directory, tables = checkout.root / "target-data", checkout.list_target_data()
    by_source: dict[ObservationSource, ObservationFiles] = {}
    for source in get_args(ObservationSource):
        base = directory / source
        top_level = [path for path in tables if path.with_suffix("") == base]
        partitions = [path for path in tables if base in path.parents and not path.name.startswith("_")]
        if paths := top_level + partitions:
            is_renamed = source == "time-series" and not override_paths
            base_path = paths[0] if paths == top_level[:1] else base
            by_source[source] = ObservationFiles(source, base_path, paths, renames if is_renamed else {})
    if override_paths:
        return list((by_source | _group_by_source(override_paths, renames)).values())
    others = [
        path
        for path in tables
        if path.parent == directory and not path.name.lower().startswith(("oracle-output", "location"))
    ]
    if others and "time-series" not in by_source:
        by_source["time-series"] = ObservationFiles("time-series", others[0], others, renames, is_inferred=True)
    if renames and "time-series" not in by_source:
        raise InvalidInputError("columns are renamed in a file of observations: name that file too")
    return list(by_source.values())


def _group_by_source(paths: Sequence[Path], renames: Mapping[str, str]) -> dict[ObservationSource, ObservationFiles]:
    headers = {path: read_column_names(path.read_bytes(), path.name, renames) for path in paths}
    if missing := sorted(renames.keys() - {name for names in headers.values() for name in names}):
        present = ", ".join(headers[paths[0]])
        raise InvalidInputError(f"{paths[0].name} has no column {missing[0]}; it has {present}")
    by_source: dict[ObservationSource, list[Path]] = {}
    for path, names in headers.items():
        is_oracle = "oracle_value" in (renames.get(name, name) for name in names)
        by_source.setdefault("oracle-output" if is_oracle else "time-series", []).append(path)
    return {
        source: ObservationFiles(
            source, group[0], group, {old: new for old, new in renames.items() if any(old in headers[p] for p in group)}
        )
        for source, group in by_source.items()
    }
