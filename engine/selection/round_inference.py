"""Derivation of each round's members and method from the hub's published ensemble."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import get_args

import numpy as np
import polars as pl

from hubscore.engine.arrays import Bools
from hubscore.engine.categorical import build_frame_keys, factorize_column, find_run_starts
from hubscore.engine.hub.columns import get_task_columns
from hubscore.engine.hub.hub import Hub, Inventory
from hubscore.engine.hub.members import has_designation_flag, mark_designated_entries
from hubscore.engine.hub.output_spec import get_id_sort_key
from hubscore.engine.hub.packed import ID_SEPARATOR, flatten_values
from hubscore.engine.hub.round_fits import FitKey, RoundFit, StoredRound
from hubscore.engine.selection.member_search import PublishedRound, fit_members
from hubscore.schemas.options import EnsembleMethod, OutputType

_METHODS: tuple[EnsembleMethod, ...] = ("median", "mean", "geometric_mean", "linear_pool")
_OUTPUT_TYPES: tuple[OutputType, ...] = get_args(OutputType)
_CHUNK_VALUES = 2**20  # forecast values that are read at a time
_PRECEDENT_ROUNDS = 3  # published rounds that must agree before they override the metadata of a later round


@dataclass
class _Precedent:
    """What the explained rounds so far show about one target and output type."""

    method: EnsembleMethod | None = None
    overrides: dict[str, bool] = field(default_factory=dict)  # a model's last membership, if not as designated
    recent_fits: list[RoundFit] = field(default_factory=list)

    def record(self, fit: RoundFit, candidates: Mapping[str, bool]) -> None:
        self.method = fit.methods[0] if len(fit.methods) == 1 else self.method
        self.overrides = {model: value for model, value in self.overrides.items() if model not in candidates}
        self.overrides |= fit.overrides
        self.recent_fits = [*self.recent_fits, fit][-_PRECEDENT_ROUNDS:]

    def get_consistent_changes(self) -> tuple[set[str], set[str]]:
        """Return the models that all recent rounds added to the designated ones, and those that all removed."""
        if len(fits := self.recent_fits) < _PRECEDENT_ROUNDS:
            return set(), set()
        added, removed = (set(fit.added) for fit in fits), (set(fit.removed) for fit in fits)
        return set.intersection(*added), set.intersection(*removed)


@dataclass
class _RoundCandidates:
    """One round's inventory: by target and output type, whether each eligible model is designated."""

    designations: dict[FitKey, dict[str, bool]] = field(default_factory=lambda: defaultdict(dict))
    published_keys: set[FitKey] = field(default_factory=set)
    value_count: int = 0
    submission_ids: set[int | None] = field(default_factory=set)


def fit_rounds(hub: Hub, stored: Mapping[str, StoredRound] = frozendict()) -> dict[str, StoredRound]:
    """Return the fits of the rounds in `hub`, whose config names the published model, oldest first.

    A round in `stored` is reused if its inputs are unchanged. Those include what the earlier rounds showed, so the
    result does not depend on the order in which the rounds arrived.
    """
    results = {}
    with ThreadPoolExecutor(1) as loader:
        fitter = _RoundFitter(hub, loader, stored)
        for round_, candidates in fitter.rounds.items():
            digest = fitter.compute_digest(round_)
            if round_ in stored and stored[round_]["digest"] == digest:
                fits = [RoundFit(*row) for row in stored[round_]["fits"]]
            else:
                fits = list(fitter.fit_round(round_))
            for fit in fits:
                if fit.methods:
                    fitter.precedents[fit.key].record(fit, candidates.designations[fit.key])
            results[round_] = StoredRound(digest=digest, fits=[list(fit) for fit in fits])
    return results


class _RoundFitter:
    def __init__(self, hub: Hub, loader: Executor, stored_rounds: Container[str]) -> None:
        """`loader` reads the next rounds that are not in `stored_rounds` while the current ones are searched."""
        self._hub, self._config, self._loader, self._stored_rounds = hub, hub.config, loader, stored_rounds
        self._loaded: dict[str, dict[FitKey, PublishedRound]] = {}
        self.precedents: dict[FitKey, _Precedent] = defaultdict(_Precedent)
        self._entries = mark_designated_entries(hub.inventory, include_published=True)
        order = hub.inventory.rounds.cast(pl.String).to_list() or [""]
        self.rounds = {round_: _RoundCandidates() for round_ in order}
        ids = self._entries.get_column("_id", default=pl.repeat(None, len(self._entries), eager=True))
        columns = self._entries.select("_round", "_target", "output_type", "model_id", "_designated", "_values", ids)
        for round_, target, output_type, model, is_designated, value_count, id_ in columns.iter_rows():
            if candidates := self.rounds.get(round_):
                candidates.value_count += value_count
                candidates.submission_ids.add(id_)
                if model != self._config.published_model:
                    candidates.designations[target, output_type][model] = is_designated
                elif output_type != "sample":  # a sample of a pool cannot be reproduced
                    candidates.published_keys.add((target, output_type))
        self._new_chunks = loader.map(self._load_chunk, self._iter_new_chunks(), buffersize=1)

    def compute_digest(self, round_: str) -> str:
        """Hash everything that the round's fits depend on. Only the store identifies submissions, by `_id`."""
        config, candidates = self._config, self.rounds[round_]
        parts = [config.ensemble, config.published_model, config.member_lists.get(round_)]
        for key in sorted({*candidates.designations, *candidates.published_keys}, key=str):
            designations, precedent = sorted(candidates.designations[key].items()), self.precedents[key]
            models = [(*item, precedent.overrides.get(item[0])) for item in designations]
            parts.append(str([key, models, precedent.method, self._get_default_changes(round_, key)]))
        parts.append(str(sorted(filter(None, candidates.submission_ids))))
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def _get_default_changes(self, round_: str, key: FitKey) -> tuple[list[str], list[str]]:
        """Return the models added to and removed from the designated ones, where no fit explains the round."""
        designations = self.rounds[round_].designations[key]
        if (listed := self._config.member_lists.get(round_)) is not None:
            added = {model for target, model in listed if model and target in (None, key[0])}
            removed = designations.keys() - added
        else:
            added, removed = self.precedents[key].get_consistent_changes()
            # A flag that is false may be a decision for the coming rounds, but a missing flag is not.
            added = {model for model in added if not has_designation_flag(self._config, model)}
        models = sorted(designations)
        return (
            [model for model in models if model in added and not designations[model]],
            [model for model in models if model in removed and designations[model]],
        )

    def fit_round(self, round_: str) -> Iterator[RoundFit]:
        candidates = self.rounds[round_]
        cases = self._get_published_cases(round_) if candidates.published_keys else {}
        keys = {*candidates.designations, *candidates.published_keys}
        for key in sorted(keys, key=lambda key: (key[0] or "", _OUTPUT_TYPES.index(key[1]))):
            default = RoundFit(*key, [], 0, 0, *self._get_default_changes(round_, key))
            if key in candidates.published_keys:
                yield self._fit_published(round_, default, cases[key])
            elif default.added or default.removed:
                yield default

    def _get_published_cases(self, round_: str) -> dict[FitKey, PublishedRound]:
        if round_ in self._stored_rounds:
            return self._loader.submit(self._load_chunk, [round_]).result()[round_]
        self._loaded = self._loaded or next(self._new_chunks)
        return self._loaded.pop(round_)

    def _iter_new_chunks(self) -> Iterator[list[str]]:
        chunk: list[str] = []
        for round_, candidates in self.rounds.items():
            if candidates.published_keys and round_ not in self._stored_rounds:
                chunk.append(round_)
                if sum(self.rounds[name].value_count for name in chunk) > _CHUNK_VALUES:
                    yield chunk
                    chunk = []
        if chunk:
            yield chunk

    def _load_chunk(self, rounds: list[str]) -> dict[str, dict[FitKey, PublishedRound]]:
        entries = self._entries.filter(pl.col("_round").is_in(rounds), pl.col("output_type") != "sample")
        return _load_published_rounds(self._hub, replace(self._hub.inventory, entries=entries))

    def _fit_published(self, round_: str, default: RoundFit, case: PublishedRound) -> RoundFit:
        designations, precedent = self.rounds[round_].designations[default.key], self.precedents[default.key]

        def build_mask(overrides: Mapping[str, bool]) -> Bools:
            return np.array([overrides.get(model, designations[model]) for model in case.models], bool)

        default_members = build_mask(default.overrides)
        designated, methods = build_mask({}), self._list_methods(case.output_type, precedent.method)
        if round_ in self._config.member_lists:
            fit = fit_members(case, methods, default_members, None)
        else:
            fit = fit_members(case, methods, designated, build_mask(precedent.overrides)) if len(designated) else None
        if not fit:
            match_count = int(case.find_matches(default_members, methods[0]).sum())
            return default._replace(value_count=case.value_count, match_count=match_count)
        changes = fit.members & ~designated, designated & ~fit.members
        added, removed = ([case.models[index] for index in np.flatnonzero(mask)] for mask in changes)
        return RoundFit(*default.key, fit.methods, case.value_count, fit.match_count, added, removed)

    def _list_methods(self, output_type: OutputType, preferred: EnsembleMethod | None) -> list[EnsembleMethod]:
        if configured := self._config.configured_method:
            return ["mean" if (configured, output_type) == ("linear_pool", "median") else configured]
        methods = _METHODS if output_type == "quantile" else _METHODS[:-1]
        return sorted(methods, key=lambda method: method != preferred)


def _load_published_rounds(hub: Hub, requested: Inventory) -> dict[str, dict[FitKey, PublishedRound]]:
    """Read forecasts as dense arrays over the published tasks, by round, target and output type."""
    config, rounds = hub.config, requested.rounds
    forecasts = hub.read_forecasts(requested, [pl.col(rounds.name).is_in(rounds.implode())] if len(rounds) else [])
    group_columns = [*filter(None, (config.round_column, config.target_column)), "output_type"]
    task_columns = dict.fromkeys([*group_columns, *get_task_columns(config.columns)])
    task_keys, group_keys = build_frame_keys(forecasts, task_columns), build_frame_keys(forecasts, group_columns)
    (model_codes, models), (id_codes, id_sets) = map(factorize_column, forecasts["model_id", "output_type_id"])
    model_names, set_ids = models.to_list(), id_sets.str.split(ID_SEPARATOR).to_list()
    is_published = model_codes == model_names.index(config.published_model)
    (flat_values, offsets), order = flatten_values(forecasts), np.argsort(group_keys, kind="stable")
    cases: dict[str, dict[FitKey, PublishedRound]] = defaultdict(dict)
    for start, stop in pairwise([*find_run_starts(group_keys[order]), len(order)]):
        rows = order[start:stop]
        if not len(published_rows := rows[is_published[rows]]):
            continue
        tasks = np.sort(task_keys[published_rows])
        ids = sorted({id_ for code in set(id_codes[published_rows]) for id_ in set_ids[code]}, key=get_id_sort_key)
        codes = np.unique(model_codes[rows[~is_published[rows]]])
        task = np.minimum(np.searchsorted(tasks, task_keys[rows]), len(tasks) - 1)
        column = np.where(is_published[rows], len(codes), np.searchsorted(codes, model_codes[rows]))
        is_shared, row_sets = tasks[task] == task_keys[rows], id_codes[rows]
        dense = np.full((len(tasks), len(codes) + 1, len(ids)), np.nan)
        for code in np.unique(row_sets):
            positions = {id_: position for position, id_ in enumerate(set_ids[code])}
            source, selected = np.array([positions.get(id_, -1) for id_ in ids]), is_shared & (row_sets == code)
            values = flat_values.take(offsets[rows[selected], None] + source)
            values[:, source < 0] = np.nan
            dense[task[selected], column[selected]] = values
        labels = forecasts[int(rows[0]), group_columns].cast(pl.String).row(0, named=True)
        output_type, names = labels["output_type"], [model_names[code] for code in codes]
        levels = np.array(ids, np.float64) if output_type == "quantile" else None
        case = PublishedRound(output_type, names, dense[:, :-1], dense[:, -1], levels)
        cases[labels.get(config.round_column or "") or ""][labels.get(config.target_column or ""), output_type] = case
    return cases
