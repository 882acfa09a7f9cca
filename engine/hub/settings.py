"""Application of an administrator's or a checkout's settings to a hub config."""

from collections.abc import Mapping
from dataclasses import replace

from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.members import apply_model_metadata
from hubscore.engine.hub.seasons import validate_seasons
from hubscore.schemas.hubs import HubUpdate


def apply_settings(config: HubConfig, change: HubUpdate, revision: int = 0) -> HubConfig:
    """Return the validated config with the fields set in `change`, in effect from `revision`."""
    dumped = change.model_dump(mode="json", exclude_none=True, exclude={"tasks", "target_data"})
    values = {name: getattr(change, name) for name in ("tasks", "target_data", "baseline")}
    values |= {name: dumped.get(name, {}) for name in ("ensemble", "labels", "evaluation")}
    values |= {"non_members": sorted(set(change.non_members)), "ignore": dumped.get("ignore", [])}
    values["validation"] = change.validation.model_dump(mode="json", exclude_defaults=True) if change.validation else {}
    config = replace(config, **{name: value for name, value in values.items() if name in change.model_fields_set})
    config.validate()
    if "evaluation" in change.model_fields_set:
        validate_seasons(config)
    if "models" not in change.model_fields_set:
        return config
    return apply_model_metadata(config, dumped.get("models", {}), revision)


def add_location_names(config: HubConfig, names: Mapping[str, str], overwrite: bool = False) -> HubConfig:
    """Return the config with `names` as the display names of locations that have none, or of all if `overwrite`."""
    existing = config.labels.get("location", {})
    merged = {**existing, **names} if overwrite else {**names, **existing}
    return config if merged == existing else replace(config, labels={**config.labels, "location": merged})
