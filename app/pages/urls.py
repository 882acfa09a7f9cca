"""Conversion between report filters and page URLs."""

from collections.abc import Sequence
from urllib.parse import urlencode

from hubscore.engine.reports.filters import ReportFilter
from hubscore.schemas.errors import InvalidInputError
from hubscore.schemas.options import LATEST_SEASON

# The last path segment of each of a hub's pages, and its title.
TABS = frozendict(
    {"": "Overview", "leaderboard": "Leaderboard", "membership": "Membership", "ensemble": "Ensemble", "data": "Data"}
)
_MAX_VALUES, _MAX_LENGTH = 500, 500


def parse_filter(query: Sequence[tuple[str, str]]) -> ReportFilter:
    """Parse the filter parameters, sorted and deduplicated so that equivalent URLs share cache entries."""

    def get_values(name: str) -> tuple[str, ...]:
        distinct = sorted({value for key, value in query if key == name and value})
        if len(distinct) > _MAX_VALUES or any(len(value) > _MAX_LENGTH for value in distinct):
            raise InvalidInputError(
                f"{name}: expected at most {_MAX_VALUES} values of at most {_MAX_LENGTH} characters each"
            )
        return tuple(distinct)

    names = ("target", "from", "to", "place", "season", "scale")
    target, first, last, location, season, scale = (next(iter(get_values(name)), None) for name in names)
    season = None if season == LATEST_SEASON else season
    return ReportFilter(target, first, last, get_values("horizon"), get_values("location"), location, season, scale)


def get_query_parameters(filters: ReportFilter) -> list[tuple[str, str]]:
    """Return `filters` as query parameters."""
    parameters = [("target", filters.target), ("season", filters.season), ("scale", filters.scale)]
    parameters += [("from", filters.first_round), ("to", filters.last_round)]
    parameters += [*(("horizon", v) for v in filters.horizons), *(("location", v) for v in filters.locations)]
    return [(name, value) for name, value in (*parameters, ("place", filters.plot_location)) if value]


def build_hub_path(hub: str, filters: ReportFilter | None = None, tab: str = "") -> str:
    query = urlencode(get_query_parameters(filters or ReportFilter()))
    return f"/hubs/{hub}/{tab}".removesuffix("/") + f"?{query}".removesuffix("?")


def build_model_path(hub: str, model: str, filters: ReportFilter) -> str:
    """Return a model page's path. `model` is a query parameter because not every name is a valid path segment."""
    return f"/hubs/{hub}/model?{urlencode([*get_query_parameters(filters), ('model_id', model)])}"
