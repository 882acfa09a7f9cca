"""Canonical `output_type_id` text, and the tasks.json constraints on one output type."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hubscore.engine.arrays import Bools, Floats
from hubscore.engine.hub.columns import format_value
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.tasks import ListedValue, OutputRules, TargetMetadata

NUMBER_PATTERN = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_UNORDERED_TYPES = ("nominal", "compositional")  # values of `target_type`
_BOUND_TOLERANCE = 1e-9  # relative; allows rounding error, such as a cdf that ends at 1.0000000000000002


def format_level(level: float) -> str:
    """Format a quantile level. Levels that agree to six significant digits are equal."""
    return f"{level:.6g}"


def format_listed_value(value: object) -> str:
    """Return the text of a value of tasks.json in a submission file. Like Arrow, it writes 0.00001 in full."""
    if isinstance(value, float) and 1e-6 <= abs(value) < 1e-4:
        return np.format_float_positional(value)
    return format_value(value)


def canonicalize_id(output_type: str, text: str | None) -> str:
    """Return the canonical text of an id ('' for mean and median), or raise ValueError."""
    if output_type in ("mean", "median"):
        return ""
    if text is None:
        raise ValueError(f"a {output_type} row needs an output_type_id")
    number = float(text) if NUMBER_PATTERN.fullmatch(text) else None
    if output_type == "quantile":
        if number is None or not 0 <= (level := float(format_level(number))) <= 1:
            raise ValueError(f"{text!r} is not a quantile level from 0 to 1")
        return format_level(abs(level))
    if output_type == "sample":
        return text.removesuffix(".0") if number is not None else text
    return text if number is None or re.match(r"0[0-9]", text) else format_value(float(f"{number:.12g}"))


def get_id_sort_key(text: str | None) -> tuple[bool, float, str]:
    """Return a sort key that orders numeric ids by value, followed by all others as text."""
    if text and NUMBER_PATTERN.fullmatch(text):
        return False, float(text), text
    return True, 0.0, text or ""


@dataclass(frozen=True)
class OutputSpec:
    """The tasks.json constraints on one output type, in one model task or in all that have a target in a round."""

    required: tuple[str, ...]
    allowed: tuple[str, ...]  # required and optional
    order: tuple[str, ...]  # of categories or thresholds; empty if tasks.json defines none
    minimum: float | None
    maximum: float | None
    integer: bool
    min_samples: int | None
    max_samples: int | None
    compound_taskid_set: tuple[str, ...] | None
    is_required: bool
    listed_ids: Mapping[str, str]  # each allowed id's text in a submission file, in the order of tasks.json
    max_id_length: int | None  # of sample ids

    @classmethod
    def from_rules(cls, output_type: str, declarations: Sequence[tuple[OutputRules, TargetMetadata]]) -> OutputSpec:
        """Build the union of what `declarations` allow: a target may appear in several model tasks of a round."""
        rules = [rule for rule, _ in declarations]
        required = [_canonicalize_ids(output_type, rule.output_type_id.required_values) for rule in rules]
        allowed = [_canonicalize_ids(output_type, rule.output_type_id.all_values) for rule in rules]
        # A list split into required and optional ids does not define their relative order.
        unsplit = [ids for ids, subset in zip(allowed, required, strict=True) if len(subset) in (0, len(ids))]
        ordered = output_type == "cdf" or all(meta.target_type not in _UNORDERED_TYPES for _, meta in declarations)
        lows, highs = [rule.value.minimum for rule in rules], [rule.value.maximum for rule in rules]
        sample_rules = rules[-1].output_type_id_params
        listed = [format_listed_value(value) for rule in rules for value in rule.output_type_id.all_values]
        compound_ids = sample_rules.compound_taskid_set
        return cls(
            required=tuple(id_ for id_ in required[0] if all(id_ in ids for ids in required[1:])),
            allowed=tuple(dict.fromkeys(id_ for ids in allowed for id_ in ids)),
            order=max(unsplit, key=len, default=()) if ordered else (),
            minimum=None if None in lows else min(low for low in lows if low is not None),
            maximum=None if None in highs else max(high for high in highs if high is not None),
            integer=all(rule.value.type == "integer" for rule in rules),
            min_samples=sample_rules.min_samples_per_task,
            max_samples=sample_rules.max_samples_per_task,
            compound_taskid_set=None if compound_ids is None else tuple(compound_ids),
            is_required=all(map(_is_required, rules)),
            listed_ids=frozendict({canonicalize_id(output_type, text): text for text in listed}),
            max_id_length=sample_rules.max_length,
        )

    @property
    def bounds(self) -> tuple[float, float]:
        """The minimum and maximum valid value, including the tolerance."""
        low = -np.inf if self.minimum is None else self.minimum - _BOUND_TOLERANCE * abs(self.minimum)
        return low, np.inf if self.maximum is None else self.maximum + _BOUND_TOLERANCE * abs(self.maximum)

    def is_out_of_bounds(self, values: Floats) -> Bools:
        return (values < self.bounds[0]) | (values > self.bounds[1])

    def describe_violated_bound(self, value: float) -> str:
        """Describe the bound that an out-of-bounds `value` violates."""
        if value < self.bounds[0]:
            return f"below tasks.json's minimum of {self.minimum:g}"
        return f"above tasks.json's maximum of {self.maximum:g}"


def _is_required(rules: OutputRules) -> bool:
    flags = (rules.is_required, rules.output_type_id_params.is_required)
    return next((flag for flag in flags if flag is not None), bool(rules.output_type_id.required))


def _canonicalize_ids(output_type: str, values: Sequence[ListedValue]) -> tuple[str, ...]:
    if output_type not in ("quantile", "pmf", "cdf"):
        return ()
    try:
        ids = tuple(dict.fromkeys(canonicalize_id(output_type, format_value(value)) for value in values))
    except ValueError as error:
        raise InvalidInputError(f"tasks: {error}") from None
    return tuple(sorted(ids, key=float)) if output_type == "quantile" else ids
