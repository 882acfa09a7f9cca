"""Migration of stored forecasts after tasks.json is added or changed."""

from contextlib import suppress

import polars as pl

from hubscore.engine.hub.columns import ROUND_ID, ColumnType, get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.ingestion.value_parsing import VALUE_PARSERS
from hubscore.schemas.errors import ConflictError


def apply_column_rules(config: HubConfig) -> HubConfig:
    """Return the config with the round column, target column and column types that its tasks.json requires."""
    rules, columns = config.rules, dict(config.columns)
    if not columns or not rules.rounds:
        return config
    round_column = rules.round_column
    if round_column != ROUND_ID and round_column not in columns:
        raise ConflictError(
            f"tasks.json names the round column {round_column}, but the hub's forecasts have "
            f"{config.round_column or 'none'}; it cannot change once the hub holds data"
        )
    if config.round_column == ROUND_ID:
        round_column = ROUND_ID
    columns.update({name: "text" for name in rules.derived_columns if name not in columns})
    for name in columns:
        if (declared := rules.get_declared_type(name)) in ("logical", "decimal"):
            columns[name] = declared
    return config.with_columns(columns, round_column)


def migrate_forecasts(forecasts: pl.DataFrame, old: HubConfig, new: HubConfig) -> pl.DataFrame:
    """Convert packed forecasts with text columns to the form they would have if read under config `new`."""
    forecasts = forecasts.drop(old.columns.keys() - new.columns.keys(), strict=False)
    rules, names = new.rules, get_task_columns(forecasts.columns)
    for name in names:
        if new.columns[name] != old.columns[name]:
            forecasts = forecasts.with_columns(_convert_column(forecasts[name], new.columns[name]))
    if new.round_column == ROUND_ID and ROUND_ID not in names:
        old_round = pl.col(old.round_column) if old.round_column else pl.lit(None, pl.String)
        forecasts = forecasts.with_columns(round_id=pl.coalesce(rules.build_round_expr(names), old_round))
    if rules.target_column in rules.derived_columns:
        forecasts = forecasts.with_columns(rules.build_target_expr(names).alias(rules.target_column))
    if new.round_column and (new.round_column not in forecasts or forecasts[new.round_column].has_nulls()):
        raise ConflictError("tasks.json does not determine the round of some stored forecasts: withdraw them first")
    return forecasts


def _convert_column(column: pl.Series, type_: ColumnType) -> pl.Series:
    with suppress(ValueError):
        return column.replace({text: VALUE_PARSERS[type_](text) for text in column.unique().drop_nulls()})
    raise ConflictError(f"tasks.json makes {column.name} {type_}, but the hub's forecasts have other values in it")
