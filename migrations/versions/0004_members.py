"""Model metadata, members and versions of observations."""

from importlib.resources import files

import polars as pl
import pyarrow as pa
import sqlalchemy as sa
from alembic import op

from hubscore.migrations.scripts import run_script

revision = "0004"
down_revision = "0003"

_PART = "hub_id = :hub_id AND month = :month AND added_in = :added_in"


def upgrade() -> None:
    run_script(files("hubscore.migrations") / "versions" / "0004_tables.sql")
    connection = op.get_bind()
    for part in connection.execute(sa.text("SELECT hub_id, month, added_in FROM oracle_parts")).mappings().all():
        blob = connection.execute(
            sa.text(f"SELECT observations FROM oracle_parts WHERE {_PART}"), dict(part)
        ).scalar_one()
        if whole := _as_whole_versions(blob):
            connection.execute(
                sa.text(f"UPDATE oracle_parts SET observations = :blob WHERE {_PART}"), {**part, "blob": whole}
            )


def _as_whole_versions(blob: bytes) -> bytes | None:
    """Each category of a pmf or cdf had an as_of of its own. They now share the newest, or they would part."""
    stream = pa.decompress(memoryview(blob)[8:], int.from_bytes(blob[:8], "little"), "lz4")
    rows = pl.DataFrame(pa.ipc.open_stream(stream).read_all())
    observation = [name for name in rows.columns if name not in ("output_type_id", "as_of", "oracle_value")]
    whole = rows.with_columns(pl.col("as_of").max().over(observation))
    if whole.equals(rows):
        return None
    table, sink = whole.to_arrow(), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    stream = sink.getvalue()
    return len(stream).to_bytes(8, "little") + bytes(pa.compress(stream, "lz4", asbytes=True))
