"""Parsing and validation of predevals-config.yml, and planning of each target's files.

The dashboard inserts names into URLs and HTML without escaping, so names are sanitized or rejected here.
"""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import yaml

from hubscore.engine.hub.columns import format_value
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.hub.rules import HubRules, TargetEntry
from hubscore.engine.scoring.metrics import find_metric, is_loss
from hubscore.schemas.errors import InvalidInputError, PayloadTooLargeError, build_field_issue
from hubscore.schemas.options import OutputType
from hubscore.schemas.predevals import EvalSetConfig, PredevalsConfig, TargetConfig, TransformConfig

OPTIONS_FILE, SCORES_DIRECTORY, SCORES_FILE = "predevals-options.json", "scores", "scores.csv"
TAG_START_PATTERN = r"<([A-Za-z/!?])"
_UNSAFE_PATTERN = re.compile(rf'[#?%\\"\x00-\x1f\x7f]|{TAG_START_PATTERN}')
_MAX_SEGMENT_BYTES = 200
_PATH_RULE = 'it must not contain # ? % \\ " or HTML, or a path segment that is blank, ., .. or over 200 bytes'


def sanitize_path(text: str) -> str:
    """Replace whatever is unsafe in a relative path or URL. Safe text is returned unchanged.

    A slash creates a subdirectory, which the dashboard accepts: `2024/25 season` is valid.
    """
    text = _UNSAFE_PATTERN.sub(lambda match: f"_{match[1] or ''}", text)
    text = text if html.unescape(text) == text else text.replace("&", "_")
    segments = (segment.encode()[:_MAX_SEGMENT_BYTES].decode(errors="ignore") for segment in text.split("/", 3))
    return "/".join(
        segment.replace("/", "_") if segment.strip(". ") and segment.casefold() != SCORES_FILE else "_"
        for segment in segments
    )


def escape_tags(text: str) -> str:
    """Insert a space after each `<` that would start an HTML tag."""
    return re.sub(TAG_START_PATTERN, r"< \1", text)


def get_scores_path(target: str, eval_set: str, by: str | None) -> str:
    return "/".join(filter(None, (SCORES_DIRECTORY, target, eval_set, by, SCORES_FILE)))


MAX_CONFIG_BYTES = 2**20
_MAX_CONFIG_VALUES = 500_000  # after alias expansion


class _TextLoader(yaml.SafeLoader):
    """Loads plain scalars as strings, so that the location 01 does not become 1, nor NO false."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_config(content: bytes) -> PredevalsConfig:
    """Parse a config. `plan_targets` validates it against the hub."""
    if len(content) > MAX_CONFIG_BYTES:
        raise PayloadTooLargeError(f"the config is over the limit of {MAX_CONFIG_BYTES:,} bytes")
    try:
        loader = _TextLoader(content)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise InvalidInputError(
                "the config must be YAML with the keys schema_version, rounds_idx, targets and eval_sets"
            )
        if _count_values(root, {}) > _MAX_CONFIG_VALUES:
            raise InvalidInputError(f"the config has over {_MAX_CONFIG_VALUES:,} values after expanding its aliases")
        fields = loader.construct_document(root)
    except InvalidInputError:
        raise
    except RecursionError:
        raise InvalidInputError("the config is nested too deeply or has a recursive alias") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # invalid !!tags raise the last three
        raise InvalidInputError(f"the config is not YAML: {' '.join(str(error).split())[:300]}") from None
    return PredevalsConfig.from_dict(fields)


def _count_values(node: yaml.Node, cache: dict[yaml.Node, int]) -> int:
    """Count a node's values after alias expansion. Also reject duplicate keys and remove keys with null values."""
    if node not in cache:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if (name := str(key.value) if isinstance(key, yaml.ScalarNode) else key) in seen:
                    raise InvalidInputError(f"{name}: the key is repeated in line {key.start_mark.line + 1}")
                seen.add(name)
            node.value = [(key, value) for key, value in node.value if not value.tag.endswith(":null")]
            children = [child for pair in node.value for child in pair]
        cache[node] = 1 + sum(_count_values(child, cache) for child in children)
    return cache[node]


_SCORED_TYPES: tuple[OutputType, ...] = ("quantile", "mean", "median", "pmf")
_MAX_FILES = 5000
_ConfigIssue = tuple[tuple[str | int, ...], str]  # key path and error message


@dataclass(frozen=True)
class ScoreColumn:
    """A score column in a target's files."""

    metric: str
    output_type: OutputType
    label: str | None = None  # the transform's label, if the column is on the transformed scale
    is_relative: bool = False

    @property
    def name(self) -> str:
        return self.metric + "_scaled_relative_skill" * self.is_relative + (f"__{self.label}" if self.label else "")

    @property
    def absolute_name(self) -> str:
        """Name of the non-relative column of the same metric and scale."""
        return replace(self, is_relative=False).name


@dataclass(frozen=True)
class TargetPlan:
    config: TargetConfig
    entry: TargetEntry
    directory: str
    by: list[str]  # never empty, because the dashboard would fail to start
    transform: TransformConfig | None
    columns: list[ScoreColumn]  # in config order

    @property
    def output_types(self) -> list[OutputType]:
        return list(dict.fromkeys(column.output_type for column in self.columns))


def plan_targets(config: PredevalsConfig, inventory: Inventory) -> list[TargetPlan]:
    """Plan each target's files without loading forecasts. Raise `InvalidInputError` listing the invalid keys."""
    rules = inventory.config.rules
    if not rules.rounds:
        raise InvalidInputError("predevals needs the hub's tasks.json: push the hub's checkout, or set its tasks")
    if config.rounds_idx >= len(rules.rounds):
        raise InvalidInputError(
            f"rounds_idx: must be less than {len(rules.rounds)}, the number of rounds entries in tasks.json"
        )
    if not rules.rounds[config.rounds_idx].round_id_from_variable:
        raise InvalidInputError("rounds_idx: that entry of tasks.json's rounds must have round_id_from_variable: true")
    issues: list[_ConfigIssue] = []
    for index, target in enumerate(config.targets):
        issues += [(("targets", index, key), text) for key, text in _iter_target_issues(target, config, inventory)]
    for index, eval_set in enumerate(config.eval_sets):
        issues += [(("eval_sets", index, *path), text) for path, text in _iter_eval_set_issues(eval_set, rules)]
    issues += [
        (("task_id_text", name), _format_unknown_column(rules))
        for name in config.task_id_text
        if name not in rules.allowed_values
    ]
    _raise_if_issues(issues)
    plans = [_plan_target(target, config, rules) for target in config.targets]
    _raise_if_issues(list(_iter_path_issues(plans, config))[:1])
    return plans


def validate_labels(config: PredevalsConfig, rules: HubRules) -> None:
    """Reject a `task_id_text` that lacks a value listed in tasks.json."""
    missing = {
        name: rules.allowed_values.get(name, set()) - labels.keys() for name, labels in config.task_id_text.items()
    }
    _raise_if_issues(
        [
            (("task_id_text", name), f"no label for {_format_values(values)}")
            for name, values in missing.items()
            if values
        ]
    )


def _raise_if_issues(issues: list[_ConfigIssue]) -> None:
    if issues:
        raise InvalidInputError.from_issues([build_field_issue(*issue) for issue in issues])


def _format_values(values: set[str]) -> str:
    return ", ".join(map(repr, sorted(values)[:10])) + " and more" * (len(values) > 10)


def _format_unknown_column(rules: HubRules) -> str:
    return f"not a task column; tasks.json has {', '.join(rules.allowed_values)}"


def _find_target_entries(target: TargetConfig, config: PredevalsConfig, rules: HubRules) -> list[TargetEntry]:
    return [e for e in rules.targets if (e.round_index, e.metadata.target_id) == (config.rounds_idx, target.target_id)]


def _find_output_type(metric: str, entries: list[TargetEntry]) -> OutputType | None:
    available = (kind for kind in _SCORED_TYPES if any(kind in entry.task.output_type for entry in entries))
    return next((kind for kind in available if find_metric(kind, metric)), None)


def _iter_target_issues(
    target: TargetConfig, config: PredevalsConfig, inventory: Inventory
) -> Iterator[tuple[str, str]]:
    rules = inventory.config.rules
    entries = _find_target_entries(target, config, rules)
    if not entries:
        known = {format_value(e.metadata.target_id) for e in rules.targets if e.round_index == config.rounds_idx}
        yield (
            "target_id",
            f"tasks.json has no {target.target_id!r} at this rounds_idx; it has {_format_values(known - {'None'})}",
        )
        return
    types = {metric: _find_output_type(metric, entries) for metric in target.metrics}
    available = ", ".join(dict.fromkeys(kind for entry in entries for kind in entry.task.output_type))
    for metric, output_type in types.items():
        if metric == "importance":
            yield "metrics", "omit importance: every file already has it as an additional column"
        elif not output_type:
            yield "metrics", f"{metric} does not fit the target's output types ({available})"
        elif metric == "rps" and not _is_ordinal(entries[0], rules):
            yield "metrics", "rps needs an ordinal target whose categories tasks.json lists in order"
    for metric in target.relative_metrics:
        if metric not in types:
            yield "relative_metrics", f"{metric} is not among the target's metrics"
        elif (output_type := types[metric]) and not is_loss(metric, output_type):
            yield "relative_metrics", f"{metric} is not a loss with a minimum of zero, so its ratios are undefined"
    if target.relative_metrics and not target.baseline:
        yield "baseline", "required when relative_metrics is set"
    if (
        target.baseline
        and inventory.hub_models
        and target.baseline not in {*inventory.hub_models, *inventory.config.models}
    ):
        yield "baseline", f"the hub has no model {target.baseline!r}"
    for name in target.disaggregate_by:
        if name not in rules.allowed_values:
            yield "disaggregate_by", f"{name} is {_format_unknown_column(rules)}"
        elif sanitize_path(name) != name:
            yield "disaggregate_by", f"{name} is used as a directory name, so {_PATH_RULE}"
    if target.transform and not any(
        {"quantile", "mean", "median"} & entry.task.output_type.keys() for entry in entries
    ):
        yield "transform", f"it applies to quantiles, means and medians, and the target has {available}"


def _is_ordinal(entry: TargetEntry, rules: HubRules) -> bool:
    round_ = next((name for name, index in rules.round_indices.items() if index == entry.round_index), None)
    spec = rules.get_output_spec(entry.name, round_, "pmf")
    return entry.metadata.target_type == "ordinal" and bool(spec and spec.order)


def _iter_eval_set_issues(eval_set: EvalSetConfig, rules: HubRules) -> Iterator[_ConfigIssue]:
    if sanitize_path(eval_set.eval_set_name) != eval_set.eval_set_name:
        yield ("eval_set_name",), f"it is used unescaped as a directory name and in URLs, so {_PATH_RULE}"
    if (min_round := eval_set.round_filters.min) and min_round not in rules.round_indices:
        yield ("round_filters", "min"), f"{min_round!r} is not a round of tasks.json"
    for name, values in eval_set.task_filters.items():
        if name not in rules.allowed_values:
            yield ("task_filters", name), _format_unknown_column(rules)
        elif unknown := set(values) - rules.allowed_values[name]:
            yield ("task_filters", name), f"tasks.json does not list {_format_values(unknown)}"


def _plan_target(target: TargetConfig, config: PredevalsConfig, rules: HubRules) -> TargetPlan:
    entries, columns = _find_target_entries(target, config, rules), []
    transform = target.transform if "transform" in target.model_fields_set else config.transform_defaults
    for metric in dict.fromkeys(target.metrics):
        output_type = _find_output_type(metric, entries)
        assert output_type
        labels: list[str | None] = [None]
        # Bias and coverage are invariant under transforms, and probabilities are never transformed.
        if transform and output_type != "pmf" and is_loss(metric, output_type):
            labels = [None, transform.suffix] if transform.append else [transform.suffix]
        variants = (True, False) if metric in target.relative_metrics else (False,)
        columns += [ScoreColumn(metric, output_type, label, relative) for relative in variants for label in labels]
    by = list(dict.fromkeys(target.disaggregate_by)) or [rules.rounds[config.rounds_idx].round_id]
    used_transform = transform if any(column.label for column in columns) else None
    return TargetPlan(target, entries[0], sanitize_path(target.target_id), by, used_transform, columns)


def _iter_path_issues(plans: list[TargetPlan], config: PredevalsConfig) -> Iterator[_ConfigIssue]:
    """Yield issues for case-insensitive path collisions, an unsafe round column name, and too many files."""
    directories, paths = set(), set()
    for target_index, plan in enumerate(plans):
        if plan.directory.casefold() in directories:
            yield ("targets", target_index, "target_id"), "an earlier target has the same directory"
        if sanitize_path(plan.by[0]) != plan.by[0]:
            yield (
                ("targets", target_index, "disaggregate_by"),
                f"required, because the round column is not a valid directory name: {_PATH_RULE}",
            )
        directories.add(plan.directory.casefold())
        for set_index, eval_set in enumerate(config.eval_sets):
            for by in (None, *plan.by):
                if (path := get_scores_path(plan.directory, eval_set.eval_set_name, by).casefold()) in paths:
                    yield ("eval_sets", set_index, "eval_set_name"), "an earlier set has the same directory"
                paths.add(path)
        if len(paths) > _MAX_FILES:
            yield ("eval_sets",), f"targets, eval_sets and disaggregate_by produce over {_MAX_FILES:,} files"
