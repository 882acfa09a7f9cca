"""Resolution of the levels, categories or thresholds on which the forecasts of a target and round are scored."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hubscore.engine.hub.output_spec import OutputSpec, get_id_sort_key
from hubscore.schemas.options import OutputType

OutputIds = tuple[str, ...]


@dataclass(frozen=True)
class OutputIdSet:
    ids: OutputIds = ()  # the columns of the arrays
    required: frozenset[str] = frozenset()  # a forecast without one is incomplete; other ids default to 0
    ordered: bool = False  # whether the hub defines the order of `ids`


def resolve_output_ids(
    id_counts: Mapping[OutputIds, int],
    spec: OutputSpec | None,
    output_type: OutputType,
    observed_categories: Collection[str] = (),
) -> OutputIdSet:
    """Return the ids to score on, from the number of forecasts that have each set of ids.

    They are the intersection over all forecasts that have the ids that tasks.json requires. If there is no such
    forecast, or no id is required, they are the most frequent set, the larger on a tie.
    """
    spec_ids = set(spec.required if spec else ())
    complete = [ids for ids in id_counts if spec_ids and spec_ids.issubset(ids)]
    if complete:
        required_ids = frozenset(complete[0]).intersection(*complete)
    else:
        required_ids = frozenset(min(id_counts, key=lambda ids: (-id_counts[ids], -len(ids), ids)))
    ids = set(required_ids)
    if output_type == "pmf":
        # A pmf sums to 1, so an omitted category has probability 0. Dropping that category from the other forecasts or
        # from the observation would change their scores.
        submitted = {id_ for id_set in id_counts if required_ids.issubset(id_set) for id_ in id_set}
        ids |= submitted.intersection(spec.allowed if spec else ()) | set(observed_categories)
    if spec and output_type != "quantile" and ids.issubset(spec.order):
        return OutputIdSet(tuple(id_ for id_ in spec.order if id_ in ids), required_ids, ordered=True)
    return OutputIdSet(tuple(sorted(ids, key=get_id_sort_key)), required_ids)
