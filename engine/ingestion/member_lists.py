"""Reading of a member list file, with the columns `round`, `model_id` and optionally `target`."""

import polars as pl

from hubscore.engine.hub.config import MemberLists
from hubscore.engine.hub.hub import Inventory
from hubscore.engine.hub.members import get_ineligible_models
from hubscore.engine.ingestion.file_formats import RawTable
from hubscore.engine.ingestion.table_validator import extract_columns
from hubscore.engine.ingestion.value_parsing import DateParser, parse_text_column, validate_text
from hubscore.schemas.errors import InvalidInputError, ValidationIssue

MAX_MEMBER_LIST_ROWS = 200_000


def read_member_lists(raw: RawTable, inventory: Inventory) -> tuple[MemberLists, list[ValidationIssue]]:
    """Return `[target, model_id]` pairs by round (a null target means all), and warnings about likely mistakes."""
    config = inventory.config
    if len(raw.table) > MAX_MEMBER_LIST_ROWS:
        raise InvalidInputError(f"a list of members has at most {MAX_MEMBER_LIST_ROWS:,} rows")
    aliases = {config.round_column or "round": "round", config.target_column or "target": "target"}
    columns = {aliases.get(name, name): column for name, column in extract_columns(raw, ["round", *aliases]).items()}
    columns.pop("source", None)  # so that the downloaded table can be edited and uploaded
    if columns.keys() - {"target"} != {"round", "model_id"}:
        present = ", ".join(columns) or "none"
        raise InvalidInputError(f"the columns must be round, model_id and optionally target, not {present}")
    try:
        rows = pl.DataFrame([parse_text_column(column).to_series(name) for name, column in columns.items()])
        rows = rows.filter(pl.any_horizontal(pl.all().is_not_null()))
        target_column = pl.col("target") if "target" in rows else pl.lit(None, pl.String).alias("target")
        rows = rows.select("round", target_column, "model_id")
        if rows.is_empty() or rows["model_id"].has_nulls() or (config.round_column and rows["round"].has_nulls()):
            raise ValueError("every row needs a round and a model_id")
        rounds = rows["round"].unique().drop_nulls()
        parse = DateParser(rounds) if config.get_column_type(config.round_column or "") == "date" else validate_text
        rows = rows.with_columns(pl.col("round").replace({text: parse(text) for text in rounds}).fill_null(""))
    except ValueError as error:
        raise InvalidInputError.from_details([str(error)], raw.file) from None
    lists: MemberLists = {}
    for round_, target, model in rows.unique().sort(rows.columns).iter_rows():
        lists.setdefault(round_, []).append([target, model])
    models, targets = set(rows["model_id"]), set(rows["target"].drop_nulls())
    suspects = {
        "the hub has no forecasts of model": models - inventory.hub_models,
        "the hub has no forecasts of target": targets - set(inventory.targets),
        "the hub team's ensembles and non_members are never members:": models & get_ineligible_models(config, models),
    }
    details = (f"{message} {', '.join(sorted(names)[:10])}" for message, names in suspects.items() if names)
    return lists, [ValidationIssue(detail=detail, file=raw.file) for detail in details]
