"""SHA-256 hashes of a checkout's files. Like git's index, a cache skips the files whose metadata has not changed."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

_MIN_CACHED_BYTES = 2**26  # a smaller checkout hashes in a few hundredths of a second, so it leaves no cache file
_TIMESTAMP_RESOLUTION_SECONDS = 3  # a file written this recently could change again without a new timestamp


def hash_file(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(root: Path, paths: Sequence[Path]) -> list[str]:
    """Return the hash of each file. The cache is optional: a missing or damaged one only costs time."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "hubscore")
    cache_path = cache_directory / f"{hashlib.sha256(bytes(root.resolve())).hexdigest()}.json"
    cached: dict[str, str] = {}
    with suppress(OSError, RuntimeError, ValueError, TypeError):  # RuntimeError: there is no home directory
        cached = dict(json.loads(cache_path.expanduser().read_bytes()))
    cutoff, stats = time.time() - _TIMESTAMP_RESOLUTION_SECONDS, [path.stat() for path in paths]
    keys = [f"{s.st_ino} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {p}" for p, s in zip(paths, stats, strict=True)]
    unknown = {key: path for key, path in zip(keys, paths, strict=True) if key not in cached}
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        cached.update(zip(unknown, pool.map(hash_file, unknown.values()), strict=True))
    if unknown and sum(stat.st_size for stat in stats) >= _MIN_CACHED_BYTES:
        settled = (key for key, stat in zip(keys, stats, strict=True) if max(stat.st_mtime, stat.st_ctime) < cutoff)
        with suppress(OSError, RuntimeError):
            cache_directory.expanduser().mkdir(parents=True, exist_ok=True)
            cache_path.expanduser().write_bytes(json.dumps({key: cached[key] for key in settled}).encode())
    return [cached[key] for key in keys]
