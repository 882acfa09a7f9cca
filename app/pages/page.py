"""The page model that templates render, and the text that describes a page's scope."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hubscore.app.pages.urls import TABS
from hubscore.app.store.jobs import Job
from hubscore.engine.hub.columns import get_natural_sort_key
from hubscore.engine.jobs.scales import get_default_scale, list_scales
from hubscore.engine.reports.content import KeyStat, ReportTable, Section
from hubscore.engine.reports.descriptions import IMPORTANCE_DEFINITIONS, TERMS, capitalize, format_season
from hubscore.engine.reports.filters import ALL_SEASONS, FilterOptions, Labels, ReportFilter, get_display_names
from hubscore.schemas.formatting import join_names

MAX_NAMES = 120  # in a list of models


@dataclass(frozen=True)
class Page:
    hub: str
    title: str
    filters: ReportFilter  # as requested, with the displayed target; links to other pages carry them
    shown: ReportFilter  # with the displayed season and scale too
    options: FilterOptions
    labels: Labels
    sections: list[Section]
    subtitle: str = ""
    tab: str | None = None  # set on the hub's own pages
    scope: str = ""  # describes the tasks that the sections cover
    scale: str = ""  # display name of the scale of the scores
    algorithm: str = "lomo"  # of importance
    notices: Sequence[str] = ()  # warnings, such as stale results
    stats_title: str = "In brief"
    stats: Sequence[KeyStat] = ()
    about: Sequence[tuple[str, str]] = ()
    links: Mapping[str, str] = frozendict()  # link text -> path from the service root
    downloads: Mapping[str, str] = frozendict()  # table name -> path of the full table
    model: str | None = None  # set on a model page
    models: Sequence[str] = ()  # options of the model selector

    @property
    def context(self) -> dict[str, str]:
        """The display names of the target, season and scale that are shown."""
        season = format_season(self.shown.season_name) if self.shown.season else ""
        return {"target": get_target_name(self.labels, self.shown.target), "season": season, "scale": self.scale}

    @property
    def document_title(self) -> str:
        names = [TABS[self.tab] if self.tab else "", self.title, self.hub, *self.context.values()]
        return " · ".join(dict.fromkeys(filter(None, names)))

    def get_context(self, section: Section | None = None) -> list[str]:
        """Return the target, season and scale of a section, or of the page, for its heading."""
        return list(filter(None, {**self.context, **(section.context if section else {})}.values()))

    def build_file_name(self, section: Section, title: str) -> str:
        """Return the words that name a download from `section`. The target's id is shorter than its display name."""
        context = {**self.context, "target": self.shown.target, **section.context}
        return " ".join(filter(None, (self.hub, self.model, title, *context.values())))

    @property
    def season_options(self) -> dict[str, str]:
        """The season selector's texts by value. The empty value follows the latest season."""
        is_default = not (self.filters.season or self.filters.first_round or self.filters.last_round)
        options = {"": f"{self.shown.season} (default)" if is_default else "Default"}
        return options | {name: name for name in reversed(self.options.seasons)} | {ALL_SEASONS: "All seasons"}

    @property
    def scale_options(self) -> dict[str, str]:
        return {scale: capitalize(scale.replace("sqrt", "square root")) for scale in self.options.scales}

    @property
    def terms(self) -> dict[str, str]:
        """Definitions of the technical terms that occur on the page."""
        texts = [
            self.scope,
            self.scale,
            *(text for _, text in self.about),
            *(f"{s.name} {s.detail}" for s in self.stats),
        ]
        for section in self.sections:
            texts += [section.title, *section.notes]
            for block in section.blocks:
                texts += [block.title, block.caption]
                texts += [f"{c.group} {c.title}" for c in block.columns] if isinstance(block, ReportTable) else []
        text = " ".join(texts) + " relative skill" * any("Relative " in text for text in texts)
        terms = {**TERMS, "importance": IMPORTANCE_DEFINITIONS[self.algorithm]}
        return {term: definition for term, definition in terms.items() if re.search(rf"\b{term}s?\b", text, re.I)}


def encode_labels(labels: Labels) -> str:
    """Return `labels` as canonical JSON, which is hashable and so can be part of a fragment's cache key."""
    return json.dumps(labels, sort_keys=True)


def get_target_name(labels: Labels, target: str | None) -> str:
    return labels["target"].get(target or "", target or "")


def resolve_scale(job: Job, requested: str | None) -> str:
    """Return the `requested` scale if the job can be read on it, or else the job's default."""
    return (
        requested
        if requested and requested in list_scales(job.request)
        else get_default_scale(job.request, job.summary)
    )


def merge_filter_options(sources: Sequence[FilterOptions]) -> FilterOptions:
    """Return the union of the horizons and locations in `sources`."""
    horizons = {horizon for source in sources for horizon in source.horizons}
    locations = sorted({location for source in sources for location in source.locations})
    all_integers = all(re.fullmatch(r"-?\d+", horizon) for horizon in horizons)
    sorted_horizons = sorted(horizons, key=int if all_integers else get_natural_sort_key)
    excluded = frozenset(name for source in sources for name in source.excluded_columns)
    return FilterOptions(horizons=sorted_horizons, locations=locations, excluded_columns=excluded)


def describe_ignored_filters(requested: ReportFilter, page: Page) -> Iterator[str]:
    """Yield a notice for each `requested` value that the page lacks, as after a change of target or in an old link."""
    shown, options = page.shown, page.options
    if requested.first_round != shown.first_round:
        yield (
            f"The first round, {requested.first_round}, is after the last, {requested.last_round}, so they were "
            "swapped."
        )
    if requested.target and options.targets and requested.target not in options.targets:
        yield f"There is no target {requested.target} here."
    if requested.season_name and requested.season != shown.season:
        yield f"This target has no season {requested.season}, so this shows {format_season(shown.season_name)}."
    if requested.scale and page.scale and requested.scale != shown.scale:
        yield f"These scores have no {requested.scale} scale, so this shows the {page.scale}."
    selectors = (section.location_selector for section in page.sections if section.location_selector)
    drawn = [value for selector in selectors for value, _ in selector.options]
    values = {
        "round": ([requested.first_round, requested.last_round], options.rounds),
        "horizon": (requested.horizons, options.horizons),
        "location": (requested.locations, options.locations),
    }
    period = f" in the season {shown.season_name}" * bool(shown.season_name)
    for noun, (selected, known) in values.items():
        if known and (unknown := sorted(set(filter(None, selected)).difference(known))):
            names = get_display_names(page.labels, noun, unknown).values()
            yield f"This target's results have no {noun} {join_names(list(names), 5)}{period}."
    if drawn and requested.plot_location and requested.plot_location not in drawn:
        (name,) = get_display_names(page.labels, "location", [requested.plot_location]).values()
        yield f"There is no forecast to draw for the location {name}, so the largest is drawn."
