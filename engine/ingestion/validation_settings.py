"""Reading a checkout's validation settings: admin.json's rules, the metadata schema and validations.yml."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, override

import yaml
from pydantic import ValidationError

from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.formatting import decode_text
from hubscore.schemas.validation import DEFAULT_CHECKS_KEY, CheckStage, ValidationSettings
lazy from hubscore.engine.ingestion.file_formats import read_table

POPULATION_CHECK = "opt_check_tbl_counts_lt_popn"
MAX_YAML_BYTES, _MAX_YAML_NODES = 2**18, 100_000
_MAX_POPULATION_BYTES = 2**22
_PERIODS = {"days": ("days", 1), "weeks": ("days", 7), "months": ("months", 1), "years": ("months", 12)}


@dataclass(frozen=True)
class _RExpression:
    code: str


class _HubYamlLoader(yaml.SafeLoader):
    """Reads YAML as R does: dates stay text, `y` and `n` are booleans, and a repeated key is an error."""

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"duplicate key {key.value!r}", problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


_HubYamlLoader.bool_values = {**yaml.SafeLoader.bool_values, "y": True, "n": False}
_HubYamlLoader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("^[yYnN]$"), list("yYnN"))
_HubYamlLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_HubYamlLoader.add_constructor("!expr", lambda _, node: _RExpression(str(node.value)))


class YamlError(InvalidInputError):
    def __init__(self, detail: str, line: int | None = None) -> None:
        super().__init__(detail)
        self.line = line


def parse_yaml(content: bytes) -> tuple[Any, yaml.Node | None]:
    """Return a YAML document and its node tree, which has line numbers. Raise `YamlError` if it is invalid."""
    if len(content) > MAX_YAML_BYTES:
        raise YamlError(f"the file is over the limit of {MAX_YAML_BYTES:,} bytes")
    try:
        loader = _HubYamlLoader(decode_text(content, "the file"))
        root = loader.get_single_node()
        _check_expanded_size(root)
        return root and loader.construct_document(root), root
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise YamlError(f"the file is not YAML: {error.problem}", line) from None
    except RecursionError:
        raise YamlError("the file is nested too deeply") from None
    except (yaml.YAMLError, ValueError, KeyError) as error:
        raise YamlError(str(error).partition("\n")[0]) from None


def _check_expanded_size(root: yaml.Node | None) -> None:
    """Raise if aliases expand the document past the limit, or refer to themselves."""
    pending, node_count = [root], 0
    while pending:
        if isinstance(node := pending.pop(), yaml.CollectionNode):
            children = node.value if isinstance(node, yaml.SequenceNode) else [n for pair in node.value for n in pair]
            pending += children
            if (node_count := node_count + len(children)) > _MAX_YAML_NODES:
                raise ValueError(f"the file's aliases expand to over {_MAX_YAML_NODES:,} values")


def read_validation_settings(
    root: Path, admin: Mapping[str, Any], metadata_schema: dict[str, Any] | None
) -> ValidationSettings:
    """Return the settings of the checkout at `root`, or raise `InvalidInputError`. No R code is run."""
    fields = {name: admin[name] for name in ("file_format", "timezone") if admin.get(name)}
    if isinstance(fields.get("file_format"), str):
        fields["file_format"] = [fields["file_format"]]
    try:
        checks = _read_optional_checks(root)
        return ValidationSettings.model_validate({**fields, "metadata_schema": metadata_schema, "checks": checks})
    except ValidationError as error:
        raise InvalidInputError.from_pydantic(error, "hub-config") from None


def _read_optional_checks(root: Path) -> dict[str, Any]:
    path = root / "hub-config" / "validations.yml"
    if not path.is_file():
        return {}
    try:
        configs = _require_mapping(parse_yaml(path.read_bytes())[0], "the file")
        checks = {}
        for key in configs:
            config = _require_mapping(configs[key], key)
            inherited = config.get("inherits") or []
            for parent in (*(inherited if isinstance(inherited, list) else [inherited]), DEFAULT_CHECKS_KEY):
                config = _merge_mappings(_require_mapping(configs.get(str(parent)), str(parent)), config)
            stages = {stage: _require_mapping(config.get(stage), stage) for stage in get_args(CheckStage)}
            checks[key] = {
                stage: {name: _resolve_check(root, _require_mapping(entry, name)) for name, entry in entries.items()}
                for stage, entries in stages.items()
                if entries
            }
    except YamlError as error:
        location = f", line {error.line}" if error.line else ""
        raise InvalidInputError(f"hub-config/validations.yml{location}: {error.detail}") from None
    return checks


def _require_mapping(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise YamlError(f"{name} must be a mapping")
    return value or {}


def _merge_mappings(base: dict[str, Any], overlay: dict[str, Any]) -> dict[str, Any]:
    """Merge recursively, as R's config package merges a round's entry into `default`. A null deletes its key."""
    merged = dict(base)
    for key, value in overlay.items():
        is_nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge_mappings(base[key], value) if is_nested else value
    return {key: value for key, value in merged.items() if value is not None}


def _resolve_check(root: Path, entry: dict[str, Any]) -> dict[str, Any]:
    function = str(entry.get("fn", ""))
    if entry.get("source"):
        return {"fn": function, "skip_reason": f"{str(entry['source'])[:200]!r} is an R script, which is never run"}
    try:
        arguments = _evaluate_arguments(_require_mapping(entry.get("args"), "args"))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        return {"fn": function, "skip_reason": f"an argument cannot be evaluated without R: {str(error)[:200]!r}"}
    populations = _read_populations(root, arguments) if function == POPULATION_CHECK else None
    return {"fn": function, "args": arguments, "populations": populations}


def _evaluate_arguments(value: Any) -> Any:
    if isinstance(value, _RExpression):
        # Calls of constants have the same syntax in R and Python, apart from package prefixes and `1L`.
        pattern = r"""("[^"]*"|'[^']*')|\w+::|(?<=[0-9])L\b"""
        return _evaluate_r_node(ast.parse(re.sub(pattern, r"\1", value.code).strip(), mode="eval").body)
    if isinstance(value, dict):
        return {key: _evaluate_arguments(item) for key, item in value.items()}
    return list(map(_evaluate_arguments, value)) if isinstance(value, list) else value


def _evaluate_r_node(node: ast.expr) -> Any:
    """Evaluate a constant, `list(...)`, `c(...)` or a lubridate period."""
    match node:
        case ast.Name("NULL"):
            return None
        case ast.Call(ast.Name("list" | "c"), [], keywords) if keywords:
            return {keyword.arg: _evaluate_r_node(keyword.value) for keyword in keywords}
        case ast.Call(ast.Name("list" | "c"), items, []):
            return list(map(_evaluate_r_node, items))
        case ast.Call(ast.Name(name), items, keywords) if name in _PERIODS:
            count_node = next(iter([*items, *(keyword.value for keyword in keywords)]), ast.Constant(1))
            if isinstance(count := ast.literal_eval(count_node), int):
                return {_PERIODS[name][0]: _PERIODS[name][1] * count}
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
    raise ValueError(ast.unparse(node))


def _read_populations(root: Path, arguments: Mapping[str, Any]) -> dict[str, float] | None:
    """Return the population of each location, or None if the file or its columns cannot be read."""
    path = root / str(arguments.get("popn_file_path", "auxiliary-data/locations.csv"))
    names = [str(arguments.get("location_col", "location")), str(arguments.get("popn_col", "population"))]
    try:
        if not path.resolve().is_relative_to(root.resolve()) or path.stat().st_size > _MAX_POPULATION_BYTES:
            return None
        locations, counts = (column.to_pylist() for column in read_table(path.read_bytes()).table.select(names))
        pairs = zip(locations, counts, strict=True)
        return {str(location): float(count) for location, count in pairs if count not in (None, "", "NA")}
    except OSError, KeyError, ValueError, TypeError:
        return None
