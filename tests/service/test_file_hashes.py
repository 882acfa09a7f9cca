"""The client's cache of file hashes saves reading, and never hides a change."""

import hashlib
import os

import pytest

from hubscore.app.cli import file_hashes


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_hashes, "_MIN_CACHED_BYTES", 0)
    (tmp_path / "a.csv").write_bytes(b"old")
    return tmp_path / "a.csv"


def assert_hash(path, content):
    assert file_hashes.hash_files(path.parent, [path]) == [hashlib.sha256(content).hexdigest()]


def test_unchanged_file_is_not_read_again(path, monkeypatch):
    monkeypatch.setattr(file_hashes, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    assert_hash(path, b"old")
    monkeypatch.setattr(file_hashes, "hash_file", None)
    assert_hash(path, b"old")


def test_recent_file_is_not_cached(path):
    assert_hash(path, b"old")
    assert [file.read_text() for file in path.with_name("cache").rglob("*.json")] == ["{}"]


def test_replacement_with_equal_size_and_time_is_noticed(path, monkeypatch):
    monkeypatch.setattr(file_hashes, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    assert_hash(path, b"old")
    stat, replacement = path.stat(), path.with_name("new")
    replacement.write_bytes(b"new")
    os.utime(replacement, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    replacement.replace(path)
    assert_hash(path, b"new")


def test_damaged_cache_is_ignored(path):
    assert_hash(path, b"old")
    next(path.with_name("cache").rglob("*.json")).write_text('{"trunc')
    assert_hash(path, b"old")
