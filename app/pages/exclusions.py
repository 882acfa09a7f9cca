"""The page section that lists refused files and excluded forecasts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import polars as pl

from hubscore.app.service.job_results import get_table_definitions
from hubscore.app.store.jobs import Job
from hubscore.engine.reports.content import Column, ReportTable, Section
from hubscore.engine.reports.descriptions import EXCLUSION_DESCRIPTIONS
from hubscore.schemas.hubs import RejectedFile

_MAX_WARNINGS = 30


def build_exclusions_section(
    title: str, jobs: Mapping[str, Job], refusals: Sequence[RejectedFile] | None = None
) -> Section:
    """Build the section. `jobs` is keyed by display name."""
    counts = [
        (name, count, EXCLUSION_DESCRIPTIONS.get(reason, reason))
        for name, job in jobs.items()
        for reason, count in job.summary["exclusions"].items()
        if count
    ]
    notes = ["No file has been refused."] if refusals is not None and not refusals else []
    notes += ["No selected forecast was excluded."] if jobs and not counts else []
    warnings = dict.fromkeys(warning for job in jobs.values() for warning in job.summary["warnings"])
    notes += [f"Note: {warning.rstrip('.')}." for warning in list(warnings)[:_MAX_WARNINGS]]
    blocks = [_build_refusal_table(refusals)] if refusals else []
    if counts:
        columns = [Column("job", "Analysis", "text")] * (refusals is not None)
        columns += [Column("why", "Left out because they", "text"), Column("count", "Forecasts")]
        frame = pl.DataFrame(counts, ["job", "count", "why"], orient="row")
        blocks.append(ReportTable.from_frame("Forecasts left out", "", frame, columns))
    links = {
        f"Each forecast left out of {name} (CSV)": f"/v1/jobs/{job.id}/exclusions?format=csv"
        for name, job in jobs.items()
        if any(job.summary["exclusions"].values())
    }
    for job in jobs.values():
        for table in get_table_definitions(job.kind):
            if any(f"the table {table}" in warning for warning in job.summary["warnings"]):
                links[f"The table {table} (CSV)"] = f"/v1/jobs/{job.id}/{table}?format=csv"
    context = {"target": "all targets", "season": "all seasons", "scale": ""}
    return Section(title, notes, blocks, links=links, context=context)


def _build_refusal_table(refusals: Sequence[RejectedFile]) -> ReportTable:
    rows = [
        (file.path, "; ".join(file.causes)[:600], "all" if file.whole else "part", f"{file.reported_at:%Y-%m-%d}")
        for file in refusals
    ]
    names = ["File", "Why", "Refused", "Since"]
    frame = pl.DataFrame(rows, names, orient="row").sort("Since", descending=True, maintain_order=True)
    table = ReportTable.from_frame("Refused files", "", frame, [Column(name, name, "text") for name in names])
    return replace(table, wide=True)
