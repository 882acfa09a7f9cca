"""Formatting of numbers and lists for messages, pages and the terminal."""

from collections.abc import Iterable, Sequence

from hubscore.schemas.errors import InvalidInputError


def format_value(value: object) -> str:
    """Format a table cell. Floats get four significant digits, or all integer digits if there are more."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e12 or value == 0 else f"{value:#.4g}".rstrip(".")
    return "" if value is None else str(value)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def join_names(names: Sequence[object], limit: int = 10) -> str:
    """Join the first `limit` names with commas, followed by a count of the rest."""
    return ", ".join(map(str, names[:limit])) + f" and {len(names) - limit:,} more" * (len(names) > limit)


def clean_location_names(pairs: Iterable[tuple[str | None, str | None]]) -> dict[str, str]:
    """Return display names by location code, omitting pairs that are incomplete or not printable."""
    printable = ((code, name) for code, name in pairs if code and name and (code + name).isprintable())
    return {code[:200]: " ".join(name.split())[:200] for code, name in printable}


def escape_unprintable(text: str, allowed: str = "") -> str:
    """Replace control characters, and the bytes of a file name that are not UTF-8, with backslash escapes."""
    return "".join(c if c.isprintable() or c in allowed else c.encode("unicode_escape").decode() for c in text)


def decode_text(content: bytes, subject: str) -> str:
    """Decode UTF-8, with or without a byte order mark. `subject` names the file in the error."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(f"{subject} is not UTF-8 text (line {line}): save it as UTF-8") from None
