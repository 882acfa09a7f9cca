"""Parsing of submission file names: `<round>-<team>-<model>[.<compression>].<format>`."""

import re
from collections.abc import Container
from dataclasses import dataclass

# The compression suffixes that hubValidations allows, and their aliases.
_COMPRESSIONS = "snappy|gzip|gz|brotli|br|zstd|zst|lz4|lz4_raw|lzo|bz2|uncompressed"
_FILE_NAME_PATTERN = re.compile(
    r"\s*(?P<round>(?P<dated>\d{4}-\d\d-\d\d)|\w+(?=\s*-[^-]+-))\s*-\s*(?P<model>.+?)\s*"
    rf"(\.({_COMPRESSIONS}))?\.(?P<format>csv|tsv|parquet|pqt|arrow|json)\s*",
    re.IGNORECASE,
)
MODEL_ID_PATTERN = re.compile(r"[A-Za-z0-9_+]{1,99}-[A-Za-z0-9_+]{1,99}")


@dataclass(frozen=True)
class SubmissionName:
    round: str
    model: str
    format: str
    has_date: bool  # any name with two hyphens matches a named round, so only a date is reliable

    @classmethod
    def from_path(cls, path: str) -> SubmissionName | None:
        match = _FILE_NAME_PATTERN.fullmatch(re.split(r"[/\\]", path)[-1][:300])
        return match and cls(match["round"], match["model"], match["format"].lower(), bool(match["dated"]))

    def has_plausible_round(self, round_ids: Container[str]) -> bool:
        """Return whether the round is a date, is in `round_ids`, or contains a digit, as in `round_9`."""
        return self.has_date or self.round in round_ids or bool(re.search("[0-9]", self.round))
