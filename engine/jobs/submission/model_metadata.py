"""The metadata file that a hub requires beside a model's submissions."""

from collections.abc import Mapping
from typing import Any, override

import yaml

from hubscore.engine.hub.config import HubConfig
from hubscore.engine.validation.validator import InputFile, Validator
from hubscore.schemas.errors import InvalidInputError, ValidationIssue

_METHODS = {
    "equal": "An equally weighted ensemble of the hub's members.",
    "top": "An equally weighted ensemble of the hub's members with the best recent scores.",
    "trained": "An ensemble of the hub's members, weighted by recent skill, with calibrated quantiles.",
}
_GENERIC_FIELDS = (
    "team_abbr",
    "model_abbr",
    "designated_model",
    "ensemble_of_models",
    "ensemble_of_hub_models",
    "methods",
)


class _Dumper(yaml.SafeDumper):
    @override
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        # R reads these as booleans, which PyYAML does not know.
        return super().represent_scalar(tag, value, '"' if value in ("y", "Y", "n", "N") else style)


def build_model_metadata(
    config: HubConfig, model_id: str, recipe: str, fields: Mapping[str, Any]
) -> tuple[bytes, list[str]]:
    """Return the content of `<model_id>.yml`, and warnings. Raise `InvalidInputError` if the hub would refuse it.

    `fields` supply what only the team knows, such as contributors and a license, and override the other values.
    """
    team, _, model = model_id.partition("-")
    methods = _METHODS.get(recipe, f"An ensemble of the hub's members by hubscore's recipe {recipe}.")
    known = {
        **{"model_id": model_id, "team_name": team, "team_abbr": team, "model_name": model, "model_abbr": model},
        # An ensemble of the members must not become one of them.
        **{"designated_model": False, "team_model_designation": "other"},
        **{"ensemble_of_models": True, "ensemble_of_hub_models": True},
        "data_inputs": "The forecasts of the hub's members, and its target data.",
        "methods": methods,
        "methods_long": f"{methods} It is built with hubscore, from the data available by each round's deadline.",
    }
    schema = config.validation_settings.metadata_schema
    properties = (schema or {}).get("properties")
    names = [name for name in properties if name in known] if isinstance(properties, dict) else _GENERIC_FIELDS
    document = {**{name: known[name] for name in names}, **fields}
    content = yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True).encode()
    if schema is None:
        return content, ["the hub has no model-metadata-schema.json, so the metadata file was not validated"]
    name = f"{model_id}.yml"
    validator = Validator(config.rules, config.validation_settings, config.models)
    verdict = validator.validate_file(InputFile(name, name, lambda: content, is_metadata=True, directories=()))
    if not verdict.is_valid:
        issues = [ValidationIssue(detail=f"{name} would fail {item.check}: {item.detail}") for item in verdict.failures]
        raise InvalidInputError(f"{issues[0].detail}. Give such fields with --field NAME=VALUE", issues)
    return content, [f"{name}: {warning.detail}" for warning in verdict.warnings]
