"""The Postgres connection pool."""

import time
from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from hubscore.app.store.db import ConnectionUnavailableError, Database, classify_database_error, connect_to

BACKEND_PID_QUERY = sa.text("SELECT pg_backend_pid()")


def get_backend_pids(db):
    with ExitStack() as connections:
        return {connections.enter_context(db.connect()).scalar(BACKEND_PID_QUERY) for _ in range(3)}


def test_terminated_connections_are_replaced_before_use(stack):
    db = Database(stack.database_url)
    original_pids = get_backend_pids(db)
    assert get_backend_pids(db) == original_pids
    for pid in original_pids:
        assert stack.execute_sql("SELECT pg_terminate_backend(%s, 5000)", pid) == [(True,)]
    assert get_backend_pids(db).isdisjoint(original_pids)
    db.engine.dispose()


def test_exhausted_pool_times_out_after_its_overflow(stack):
    db = Database(stack.database_url, size=1, overflow=1)
    with db.connect(), db.connect():
        started_at = time.monotonic()
        with pytest.raises(sa.exc.TimeoutError) as raised:
            db.ping()
    assert time.monotonic() - started_at < 15
    assert isinstance(classify_database_error(raised.value), ConnectionUnavailableError)
    assert db.engine.pool.checkedin() == 1
    db.engine.dispose()


def test_lazy_read_reuses_the_connection_that_its_thread_holds(stack):
    db = Database(stack.database_url, size=1, overflow=0)
    with db.transaction() as outer, connect_to(db) as inner:
        assert inner is outer
    with connect_to(db) as later:
        assert later is not outer and later.scalar(BACKEND_PID_QUERY)
    db.engine.dispose()


def test_only_an_idle_pool_is_closed(stack):
    db = Database(stack.database_url)
    original_pids = get_backend_pids(db)
    db.close_if_idle(60)
    with db.connect():
        db.close_if_idle()
    assert get_backend_pids(db) == original_pids
    db.close_if_idle()
    assert get_backend_pids(db).isdisjoint(original_pids)
    db.engine.dispose()
