"""Conversion of pydantic's validation errors to sentences that name only what the user wrote."""

import re
from collections.abc import Iterator, Sequence

from pydantic_core import ErrorDetails

type FieldPath = tuple[int | str, ...]

_MAX_ERRORS = 5000  # that are converted; a large body can have millions
# pydantic puts the name of each alternative of a union in an error's path.
_ALTERNATIVE = re.compile(r"[\w-]*\[.*\]|(constrained-)?(str|int|float|bool)")
_SUBSTITUTIONS = (
    (r"^Value error, ", ""),
    (r"^Extra inputs are not permitted", "unknown option"),
    (r"^Field required", "is required"),
    (r"^(Input|String|List|Dictionary|Tuple) should", "must"),
    (r"^must be a valid dictionary.*|^must be a dictionary.*|^must be an object.*", "must be an object"),
    (r"^must be a valid (list|array|tuple).*", "must be a list"),
    (r"^must be a valid boolean.*", "must be true or false"),
    (r"^must be a valid integer.*", "must be an integer"),
    (r"^must be a valid (number|string).*", r"must be a \1"),
    (r"^must be a valid date\b.*", "must be a date such as 2025-01-31"),
    (r" after validation", ""),
    (r"^must match pattern '\^\[\^\\x00-\\x1f\]\*\$'", "must not contain control characters"),
    (
        r"^must match pattern '\^\[A-Za-z0-9\]\[A-Za-z0-9_\+\.-\]\*\$'",
        "must start with a letter or digit, and contain only those and the characters _ + . -",
    ),
    (r"^Unable to extract tag using discriminator '(\w+)'", r"\1 is required"),
    (r"^Input tag (.*) found using '(\w+)' does not match any of the expected tags:", r"\2: \1 is not one of"),
)


def reword_message(message: str) -> str:
    """Reword one of pydantic's messages as the predicate of a sentence about the field."""
    for pattern, replacement in _SUBSTITUTIONS:
        message = re.sub(pattern, replacement, message, flags=re.DOTALL)
    return message


def describe_errors(errors: Sequence[ErrorDetails]) -> Iterator[tuple[FieldPath, str]]:
    """Yield one message for each invalid field, where pydantic has one for each alternative of a union."""
    messages: dict[FieldPath, dict[str, None]] = {}
    for error in errors[:_MAX_ERRORS]:
        # The last part of these errors' paths is a key of the input, whatever it looks like.
        keep = len(error["loc"]) - 1 if error["type"] in ("extra_forbidden", "missing") else None
        parts = (part for i, part in enumerate(error["loc"]) if i == keep or not _ALTERNATIVE.fullmatch(str(part)))
        messages.setdefault(tuple(parts), {})[reword_message(error["msg"])] = None
    # An alternative that has an error further inside is the one that was meant.
    parents = {path[:length] for path in messages for length in range(len(path))}
    for path, texts in messages.items():
        specific = [text for text in texts if not text.startswith("must be ")]
        if path not in parents or specific:
            alternatives = ", or ".join(text.removeprefix("must be ") for text in texts)
            yield path, specific[0] if specific else f"must be {alternatives}"
