"""Table definitions. A test checks that the migrations match them."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

metadata = sa.MetaData()
JSON = sa.JSON(none_as_null=True)
TIMESTAMP = sa.DateTime(timezone=True)
_MAPPING_SETTINGS = (
    "models",
    "ensemble",
    "designations",
    "member_lists",
    "labels",
    "found",
    "evaluation",
    "validation",
)
_UNSTARTED = "started_at IS NULL AND finished_at IS NULL"


def define_id() -> sa.Column[int]:
    return sa.Column("id", sa.Integer, sa.Identity(), primary_key=True)


def define_hub_id(primary_key: bool = False) -> sa.Column[int]:
    return sa.Column("hub_id", sa.ForeignKey("hubs.id", ondelete="CASCADE"), nullable=False, primary_key=primary_key)


def define_required(name: str, column_type: Any, default: Any = None) -> sa.Column[Any]:
    return sa.Column(name, column_type, nullable=False, server_default=default)


def _build_json_default(json: str) -> sa.TextClause:
    """Build a default in Postgres's canonical form, because Alembic compares JSON defaults as text."""
    return sa.text(f"'{json}'::json")


def is_in_revision(table: sa.Table) -> sa.ColumnElement[bool]:
    """Match the submissions or oracle parts of hub `:hub` that exist at revision `:at`."""
    at, row = sa.bindparam("at", type_=sa.Integer), table.c
    is_not_removed = row.removed_in.is_(None) | (row.removed_in > at)
    return (row.hub_id == sa.bindparam("hub")) & (row.added_in <= at) & is_not_removed


hubs = sa.Table(
    "hubs",
    metadata,
    define_id(),
    sa.Column("name", sa.Text, nullable=False, unique=True),
    define_required("public", sa.Boolean, sa.false()),
    define_required("revision", sa.Integer, "0"),
    define_required("first_revision", sa.Integer, "0"),  # earlier revisions were erased
    define_required("created_at", TIMESTAMP, sa.func.now()),
    # By observation source, so that `push` can skip unchanged files.
    define_required("pushed_digests", JSON, _build_json_default("{}")),
)

# A row applies from its revision until the next row's.
hub_configs = sa.Table(
    "hub_configs",
    metadata,
    define_hub_id(primary_key=True),
    sa.Column("revision", sa.Integer, primary_key=True),
    sa.Column("tasks", JSON),
    define_required("non_members", ARRAY(sa.Text)),
    define_required("task_columns", JSON),
    sa.Column("round_column", sa.Text),
    sa.Column("named_target_column", sa.Text),
    sa.Column("target_data", JSON),
    sa.Column("baseline", sa.Text),
    define_required("ignore", JSON, _build_json_default("[]")),
    *(define_required(name, JSON, _build_json_default("{}")) for name in _MAPPING_SETTINGS),
)

submissions = sa.Table(
    "submissions",
    metadata,
    define_id(),
    define_hub_id(),
    define_required("model_id", sa.Text),
    define_required("round", sa.Text),  # '' where the hub has no round column
    define_required("added_in", sa.Integer),
    sa.Column("removed_in", sa.Integer),
    define_required("digest", sa.Text),  # of the content, independent of file format
    sa.Column("file_sha256", sa.Text),  # of the last uploaded file
    define_required("contents", JSON),  # a list of `submissions.ContentEntry`
    define_required("forecasts", sa.LargeBinary),
    define_required("arrived_in", sa.Integer),  # the first revision with this model and round
    sa.Column("pushed", sa.Boolean),  # whether it came from the hub's checkout; null if unknown
    sa.Index("submissions_by_slot", "hub_id", "model_id", "round"),
    sa.Index("submissions_by_hub", "hub_id", "id"),
    sa.Index("submissions_current", "hub_id", "model_id", "round", unique=True, postgresql_where="removed_in IS NULL"),
)

oracle_parts = sa.Table(
    "oracle_parts",
    metadata,
    define_hub_id(primary_key=True),
    sa.Column("source", sa.Text, primary_key=True, server_default="oracle-output"),
    sa.Column("month", sa.Text, primary_key=True),
    sa.Column("added_in", sa.Integer, primary_key=True),
    sa.Column("removed_in", sa.Integer),
    define_required("n_observations", sa.Integer),  # net change in the number of current values
    define_required("observations", sa.LargeBinary),
)

# The last `as_of` that confirmed each current observation version. It affects no result, so it is not versioned.
confirmations = sa.Table(
    "confirmations",
    metadata,
    define_hub_id(primary_key=True),
    sa.Column("source", sa.Text, primary_key=True),
    sa.Column("month", sa.Text, primary_key=True),
    define_required("runs", JSON),  # run-length encoding of the month's rows: [as_of, row count]
    define_required("days", ARRAY(sa.Text)),  # the as_of of every file that covered the month
)

# The repository and the commit that pushes last named, by which a later push is checked.
checkouts = sa.Table(
    "checkouts", metadata, define_hub_id(primary_key=True), sa.Column("repository", sa.Text), sa.Column("commit", JSON)
)

pushes = sa.Table(
    "pushes",
    metadata,
    define_hub_id(primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    define_required("config", JSON),  # under which its files are read
    define_required("used_at", TIMESTAMP, sa.func.now()),
)

staged_files = sa.Table(
    "staged_files",
    metadata,
    sa.Column("hub_id", sa.Integer, primary_key=True),
    *(sa.Column(name, sa.Text, primary_key=True) for name in ("push_id", "path", "sha256")),
    define_required("record", sa.Text),  # JSON, which as text may contain NUL escapes
    sa.Column("data", sa.LargeBinary),  # null if the file was refused
    define_required("is_applied", sa.Boolean, sa.false()),
    sa.ForeignKeyConstraint(["hub_id", "push_id"], ["pushes.hub_id", "pushes.id"], ondelete="CASCADE"),
    prefixes=["UNLOGGED"],
)

refusals = sa.Table(
    "refusals",
    metadata,
    define_hub_id(primary_key=True),
    sa.Column("path", sa.Text, primary_key=True),
    define_required("sha256", sa.Text),
    define_required("causes", ARRAY(sa.Text)),
    define_required("whole", sa.Boolean),
    define_required("reported_at", TIMESTAMP),
)


tokens = sa.Table(
    "tokens",
    metadata,
    define_id(),
    define_hub_id(),
    sa.Column("sha256", sa.Text, nullable=False, unique=True),
    define_required("scope", sa.Text),
    define_required("name", sa.Text),
    define_required("created_at", TIMESTAMP, sa.func.now()),
    sa.Column("expires_at", TIMESTAMP),
)

analyses = sa.Table(
    "analyses",
    metadata,
    define_id(),
    define_hub_id(),
    define_required("name", sa.Text),
    define_required("request", JSON),
    define_required("version", sa.Integer),  # incremented when the request changes
    define_required("keep", sa.Integer),
    define_required("is_default", sa.Boolean, sa.false()),  # created by `push`; each run selects its output type
    sa.UniqueConstraint("hub_id", "name"),
)

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", sa.Uuid, primary_key=True),
    define_hub_id(),
    define_required("revision", sa.Integer),
    define_required("kind", sa.Text),
    define_required("request", JSON),
    define_required("status", sa.Text, "queued"),
    define_required("progress", sa.Double, "0"),
    sa.Column("summary", JSON),
    sa.Column("error", JSON),
    sa.Column("timings", JSON),
    sa.Column("idempotency_key", sa.Text),
    sa.Column("request_sha256", sa.Text),
    sa.Column("analysis_id", sa.ForeignKey("analyses.id", ondelete="CASCADE")),
    sa.Column("analysis_version", sa.Integer),
    define_required("attempts", sa.Integer, "0"),  # the maximum over its parts
    sa.Column("estimated_seconds", sa.Double),
    sa.Column("most_seconds", sa.Double),
    define_required("worked_seconds", sa.Double, "0"),  # summed over completed parts
    sa.Column("n_parts", sa.Integer),  # null until the job is partitioned
    define_required("parts_done", sa.Integer, "0"),
    define_required("created_at", TIMESTAMP, sa.func.clock_timestamp()),
    sa.Column("started_at", TIMESTAMP),
    sa.Column("finished_at", TIMESTAMP),
    sa.Column("displaced_at", TIMESTAMP),  # when it fell outside its analysis's `keep` limit
    sa.UniqueConstraint("hub_id", "idempotency_key"),
    sa.Index("jobs_displaced", "displaced_at", postgresql_where="displaced_at IS NOT NULL"),
    sa.Index("jobs_by_hub", "hub_id", "created_at"),
    sa.Index("jobs_by_analysis", "analysis_id"),
    sa.Index("jobs_unfinished", "hub_id", postgresql_where="finished_at IS NULL"),
    sa.Index("jobs_one_pending_run", "analysis_id", unique=True, postgresql_where=_UNSTARTED),
)

# Only unfinished jobs have parts. An unpartitioned job has a single part without `tasks`.
parts = sa.Table(
    "parts",
    metadata,
    sa.Column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    define_required("hub_id", sa.Integer),
    define_required("state", sa.Text, "waiting"),  # 'waiting', then 'held', then 'done'
    sa.Column("tasks", JSON),  # its rounds and share
    sa.Column("seconds", sa.Double),  # estimated
    define_required("due_at", TIMESTAMP, sa.func.now()),
    sa.Column("lease", sa.Uuid),  # token of the only attempt that may write for the part
    define_required("attempts", sa.Integer, "0"),
    define_required("outages", sa.Integer, "0"),
    sa.Column("heartbeat_at", TIMESTAMP),
    define_required("progress", sa.Double, "0"),
    sa.Column("summary", JSON),  # or a string: the reason that it had no scorable tasks
    sa.Column("timings", JSON),  # set once its rows are stored
    sa.Column("inventory", sa.LargeBinary),  # the entries of the forecasts that it read
    sa.Column("exclusions", sa.LargeBinary),  # counts by task and reason
    sa.Index("parts_waiting", "hub_id", postgresql_where="state = 'waiting'"),
)

# Each row is a segment: one part's output for one table.
result_tables = sa.Table(
    "result_tables",
    metadata,
    define_id(),
    sa.Column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), nullable=False, index=True),
    define_required("name", sa.Text),
    define_required("column_types", JSON),
    define_required("number_names", ARRAY(sa.Text)),
    define_required("item_names", ARRAY(sa.Text)),
    define_required("n_rows", sa.Integer),
    define_required("part", sa.Integer, "0"),
    sa.Column("item_column", sa.Text),
    # Items present only in other parts. Each task has a row for them, null except for `shared_names`.
    define_required("absent_items", ARRAY(sa.Integer), "{}"),
    define_required("shared_names", ARRAY(sa.Text), "{}"),
)

# A foreign key here would slow COPY severalfold. A trigger on result_tables deletes the rows.
result_rows = sa.Table(
    "result_rows",
    metadata,
    sa.Column("table_id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    define_required("fields", JSONB),
    define_required("items", ARRAY(sa.Integer)),  # 1-based indices into result_tables.item_names
    define_required("numbers", ARRAY(sa.Double)),  # [item][as result_tables.number_names]; NaN is missing
)

# A view of the run that each analysis serves.
served_runs = sa.table("served_runs", *map(sa.column, ("analysis_id", "job_id", "revision", "stale")))

# Hubs whose default analyses were created or declined, so that later pushes do not create them.
first_pushes = sa.Table("first_pushes", metadata, define_hub_id(primary_key=True))

# Each round's last successful run of an analysis, with its aggregate if its kind has one.
history = sa.Table(
    "history",
    metadata,
    sa.Column("analysis_id", sa.ForeignKey("analyses.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("round", sa.Text, primary_key=True),  # the hub's latest round at the time; '' if it has no rounds
    define_required("revision", sa.Integer),
    define_required("version", sa.Integer),  # of the analysis's request
    define_required("job_id", sa.Uuid),  # no foreign key: the row outlives the job
    define_required("finished_at", TIMESTAMP),
    define_required("output_type", sa.Text),
    define_required("n_scored", sa.BigInteger),  # number of forecasts in the aggregate
    sa.Column("target_column", sa.Text),
    define_required("column_types", JSON),
    define_required("rows", JSON),
)

# Revision data that cannot be derived from other tables. Every readable revision has a row, including revision 0.
revisions = sa.Table(
    "revisions",
    metadata,
    define_hub_id(primary_key=True),
    sa.Column("revision", sa.Integer, primary_key=True),
    define_required("uuid", sa.Uuid, sa.func.gen_random_uuid()),
    sa.Column("made_at", TIMESTAMP),  # null if unknown
    *(define_required(f"observations_{change}", sa.Integer) for change in ("added", "changed", "removed")),
)

predevals_files = sa.Table(
    "predevals_files",
    metadata,
    sa.Column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("path", sa.Text, primary_key=True),
    define_required("content", sa.LargeBinary),
)
