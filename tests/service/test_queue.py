"""Queue entries commit with their parts, are restored when lost, and do not accumulate."""

import pytest

from hubscore.app.store import hubs, jobs, queue
from hubscore.app.store.db import Database
from hubscore.app.store.migrate import migrate_database
from tests.support.harness import wait_until

REQUEST = {"kind": "scores", "revision": 0}


@pytest.fixture
def db(stack):
    """A database with the hubs 1 and 2."""
    migrate_database(database := Database(stack.database_url))
    with database.transaction() as connection:
        for name in ("first", "second"):
            hubs.create_hub(connection, name)
    yield database
    database.engine.dispose()


def list_entry_hubs(stack):
    return [hub_id for (hub_id,) in stack.execute_sql("SELECT args -> 'hub_id' FROM procrastinate_jobs ORDER BY id")]


def test_entry_is_rolled_back_with_its_part(stack, db):
    with db.engine.connect() as connection:
        jobs.create_job(connection, 1, REQUEST)
        assert not list_entry_hubs(stack)
        connection.rollback()
    assert not list_entry_hubs(stack) and not stack.count_rows("parts")


def test_requeue_replaces_due_entries_and_keeps_delayed_ones(stack, db):
    with db.transaction() as connection:
        for hub_id, delay in ((1, 0), (1, 60), (1, 0), (2, 0), (1, 0)):
            jobs.create_job(connection, hub_id, REQUEST, delay=delay)
    with db.transaction() as connection:
        queue.requeue_hub(connection, 1)
    assert list_entry_hubs(stack) == [1, 2, 1] and stack.count_rows("procrastinate_jobs", "scheduled_at > now()") == 1
    stack.execute_sql("UPDATE jobs SET finished_at = now() WHERE hub_id = 2")
    with db.transaction() as connection:
        queue.requeue_hub(connection, 2)
    assert list_entry_hubs(stack) == [1, 1]


def test_due_part_without_entry_gets_exactly_one(stack, db):
    with db.transaction() as connection:
        for hub_id, delay in ((1, 0), (1, 0), (2, 60)):
            jobs.create_job(connection, hub_id, REQUEST, delay=delay)
    stack.execute_sql("DELETE FROM procrastinate_jobs")
    for _ in range(2):
        with db.transaction() as connection:
            queue.restore_missing_entries(connection)
    assert list_entry_hubs(stack) == [1]


def test_worker_deletes_entries_of_dead_workers_and_is_counted_while_alive(stack, db):
    def count_workers():
        with db.connect() as connection:
            return queue.count_workers(connection, 3)

    with db.transaction() as connection:
        queue.enqueue_hub(connection, 1)
    stack.execute_sql("UPDATE procrastinate_jobs SET status = 'doing'")
    assert count_workers() == 0
    worker = stack.start_process("worker")
    wait_until(lambda: count_workers() == 1 and not list_entry_hubs(stack))
    worker.kill()
    wait_until(lambda: count_workers() == 0)
