"""Checks of an upload against the conventions of the hub's existing data."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import polars as pl

from hubscore.engine.hub.columns import ROUND_ID, cast_task_columns, get_task_columns
from hubscore.engine.hub.config import HubConfig
from hubscore.engine.hub.observation_versions import Observations
from hubscore.engine.hub.packed import ID_SEPARATOR
from hubscore.schemas.errors import ValidationIssue
from hubscore.schemas.formatting import join_names

# Uploads are compared with a bounded sample, so their cost is independent of the hub's size.
RECENT_SUBMISSIONS, RECENT_MONTHS = 30, 3
_MIN_RULE_SHARE = 0.75  # share of forecasts that must follow a rule before exceptions are reported


def _fold_label(text: str) -> str:
    return text.lstrip("0") if text.isdigit() else text.casefold()


type TextValues = dict[str, set[str]]  # by column


def get_text_values(frame: pl.DataFrame) -> TextValues:
    """Return the distinct values of the text task columns of forecasts or observations, and their pmf categories."""
    names = get_task_columns(frame.drop("oracle_value", "as_of", strict=False).columns)
    values = {name: set(frame[name].unique().drop_nulls() if frame[name].dtype == pl.String else ()) for name in names}
    id_sets = frame["output_type_id"].filter(frame["output_type"] == "pmf").unique().drop_nulls()
    return values | {"output_type_id": {id_ for ids in id_sets for id_ in ids.split(ID_SEPARATOR)}}


@dataclass(frozen=True)
class HubConventions:
    known_values: Mapping[str, set[str]] = frozendict()  # values in use, by column
    allowed_values: Mapping[str, set[str]] = frozendict()  # the subset that tasks.json lists
    forecasts: pl.DataFrame = field(default_factory=pl.DataFrame)  # a sample of the hub's forecasts, packed and typed

    @classmethod
    def from_data(
        cls,
        config: HubConfig,
        forecasts: pl.DataFrame,
        observations: Observations,
        more_values: Iterable[TextValues] = (),
    ) -> HubConventions:
        known_values: dict[str, set[str]] = {}
        frames = (frame for frame in (forecasts, observations.oracle, observations.series) if frame.columns)
        for values in (*map(get_text_values, frames), *more_values):
            for name, texts in values.items():
                known_values.setdefault(name, set()).update(texts)
        allowed_values = {**config.rules.allowed_values, "output_type_id": config.rules.categories}
        for name, allowed in allowed_values.items():
            # tasks.json takes precedence over a stored misspelling.
            folded = set(map(_fold_label, allowed))
            known_values[name] = allowed | {v for v in known_values.get(name, ()) if _fold_label(v) not in folded}
        return cls(known_values, allowed_values, forecasts)

    def find_corrections(self, column: str, labels: Iterable[str | None]) -> tuple[dict[str, str], list[str]]:
        """Map labels that differ from the hub's only in case or lost leading zeros; also return near-match warnings."""
        known, uploaded = self.known_values.get(column, set()), {label for label in labels if label}
        variants: dict[str, list[str]] = {}
        for text in sorted(known | uploaded):
            variants.setdefault(_fold_label(text), []).append(text)
        corrections, warnings = {}, []
        for text in sorted(uploaded - self.allowed_values.get(column, set())):
            others = [other for other in variants[_fold_label(text)] if other != text]
            matches = [other for other in others if other in known]
            if text not in known and len(matches) == 1 and len(matches[0]) >= len(text):
                corrections[text] = matches[0]
                difference = "lost its leading zero" if text.isdigit() else "differs in letter case"
                warnings.append(f"{text!r} {difference}, and was read as the hub's {matches[0]!r}")
            elif others := [other for other in others if text not in known or other in uploaded & known]:
                pair = " and ".join(map(repr, sorted([text, others[0]])))
                warnings.append(f"{pair} both occur and count as different: check for a typo")
        return corrections, list(dict.fromkeys(warnings))


def check_unlisted_values(
    labels: Mapping[str, Iterable[str | None]], config: HubConfig, file: str | None
) -> list[ValidationIssue]:
    """Return a warning for each task column, or its values, that tasks.json does not list."""
    rules, issues = config.rules, []
    for name in get_task_columns(labels) if rules.allowed_values else ():
        if name not in rules.allowed_values:
            if name not in (ROUND_ID, *rules.derived_columns):
                issues.append(ValidationIssue(detail="tasks.json does not list this column", file=file, column=name))
        elif unlisted := sorted(set(filter(None, labels[name])) - rules.allowed_values[name]):
            detail = f"tasks.json does not list {join_names([repr(value) for value in unlisted])}"
            issues.append(ValidationIssue(detail=detail, file=file, column=name))
    return issues


def check_forecasts(forecasts: pl.DataFrame, conventions: HubConventions, config: HubConfig) -> list[ValidationIssue]:
    """Return warnings about the model ids and horizons of packed forecasts with text columns."""
    typed = cast_task_columns(forecasts, config.columns)
    return _check_model_id_case(forecasts, conventions) + _check_horizons(typed, conventions, config)


def _check_model_id_case(forecasts: pl.DataFrame, conventions: HubConventions) -> list[ValidationIssue]:
    """Warn of model ids that differ only in case. Correcting them could overwrite another team's submission."""
    uploaded = set(forecasts["model_id"].unique())
    stored = set(conventions.forecasts["model_id"].unique()) if conventions.forecasts.columns else set()
    first_by_folded: dict[str, str] = {}
    issues = []
    for model in (*sorted(stored), *sorted(uploaded - stored)):
        if (other := first_by_folded.setdefault(model.casefold(), model)) != model and model in uploaded:
            detail = f"{model!r} and {other!r} differ only in letter case, and count as two models"
            issues.append(ValidationIssue(detail=detail, column="model_id"))
    return issues


def _count_lags(forecasts: pl.DataFrame, config: HubConfig) -> pl.DataFrame | None:
    """Count forecasts by model, target, horizon and the days from round date to target date."""
    start, end, schema = config.round_column, config.find_date_column(forecasts.columns), forecasts.schema
    if not (start and end and schema.get(start) == schema[end] == pl.Date and schema.get("horizon") == pl.Int64):
        return None
    target = pl.col(config.target_column or "") if config.target_column in schema else pl.repeat("", pl.len())
    days = (pl.col(end) - pl.col(start)).dt.total_days()
    lags = forecasts.select("model_id", "horizon", target=target, days=days, start=start, end=end).drop_nulls()
    keys = ["model_id", "target", "horizon", "days"]
    return lags.group_by(keys).agg(pl.len(), pl.col("start", "end").first()).sort(keys)


def _check_horizons(forecasts: pl.DataFrame, conventions: HubConventions, config: HubConfig) -> list[ValidationIssue]:
    """Warn of horizons that are inconsistent with the round and target dates, given the hub's majority rule."""
    uploaded, stored = _count_lags(forecasts, config), _count_lags(conventions.forecasts, config)
    issues = []
    for (target,), lags in uploaded.group_by("target", maintain_order=True) if uploaded is not None else ():
        stored_lags = lags.clear() if stored is None else stored.filter(target=target)
        rule = _infer_horizon_rule(stored_lags) or _infer_horizon_rule(pl.concat([stored_lags, lags]))
        for model, _, horizon, days, count, start, end in lags.iter_rows() if rule else ():
            if rule and days != (expected := rule[0] * horizon + rule[1]):
                detail = (
                    f"{model}: horizon {horizon} disagrees with {start} and {end}, which are {days} days apart "
                    f"where the hub's other forecasts have {expected} ({count} forecasts)"
                )
                issues.append(ValidationIssue(detail=detail, column="horizon"))
    return issues


def _infer_horizon_rule(lags: pl.DataFrame) -> tuple[int, int] | None:
    """Return the (step, offset) for which most forecasts have `days = step * horizon + offset`, if any."""
    votes: Counter[tuple[int, int]] = Counter()
    for horizon, days, count in lags.select("horizon", "days", "len").iter_rows():
        for step in (7, 1):
            votes[step, days - step * horizon] += count
    best = max(votes, key=lambda rule: (votes[rule], -abs(rule[1]), rule[0]), default=None)
    return best if best and votes[best] >= _MIN_RULE_SHARE * int(lags["len"].sum()) else None
