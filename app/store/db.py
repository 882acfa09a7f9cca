"""Postgres connections and the classification of database errors."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from multiprocessing.connection import wait
from typing import Any, cast

import procrastinate.exceptions
import psycopg
import sqlalchemy as sa
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from hubscore.schemas.errors import HubscoreError, InvalidInputError, ServiceUnavailableError

# Everything that the drivers raise. `classify_database_error` separates operational errors from bugs.
DATABASE_ERRORS = (sa.exc.DBAPIError, sa.exc.TimeoutError, psycopg.Error, procrastinate.exceptions.ConnectorException)

# SQLSTATE prefixes: connection failure, server shutdown or startup, session timeout, too many connections.
_OUTAGE_SQLSTATES = ("08", "57P", "25P03", "53300")
_REFUSAL_MESSAGES = {
    "57014": "the database cancelled a statement",
    "55P03": "a database lock timed out",
    "25P04": "a database transaction timed out",
    "25006": "the database is read-only",
    "53": "the database ran out of resources",
    "54": "a database limit was exceeded",
    "58": "the database had a system or I/O error",
}
_ACQUIRE_TIMEOUT_SECONDS = 5

Row = sa.Row[*tuple[Any, ...]]


class DatabaseOutageError(ServiceUnavailableError):
    """The connection was lost or could not be acquired. Retrying later is safe."""


class ConnectionUnavailableError(DatabaseOutageError):
    """No connection could be acquired, so the operation never reached the database."""


class _ConnectError(psycopg.OperationalError):
    """Opening a connection failed. psycopg raises the same class for that as for a lost connection."""


class TransactionConflictError(ServiceUnavailableError):
    """The transaction was rolled back by a deadlock or serialization failure. Retrying is safe."""


class DatabaseRefusedError(ServiceUnavailableError):
    """The database is reachable but rejected the operation. An operator must intervene."""


class DiskFullError(DatabaseRefusedError):
    status = 507


def classify_database_error(error: BaseException) -> HubscoreError | None:
    """Map a driver error to a user-facing error. Return None for any other error, such as a bug in the SQL."""
    if isinstance(error, DatabaseOutageError | TransactionConflictError | DatabaseRefusedError):
        return error
    outage = DatabaseOutageError("the database is unavailable: try again shortly")
    if isinstance(error, sa.exc.DBAPIError | procrastinate.exceptions.ConnectorException):
        cause = getattr(error, "orig", None) or error.__cause__
        return classify_database_error(cause) if cause else outage
    if isinstance(error, _ConnectError | sa.exc.TimeoutError):
        return ConnectionUnavailableError("the database is unavailable or has no free connection: try again shortly")
    if not isinstance(error, psycopg.Error):
        return None
    if not error.sqlstate:  # no response from the server
        return outage if isinstance(error, psycopg.OperationalError | psycopg.InterfaceError) else None
    if error.sqlstate.startswith(_OUTAGE_SQLSTATES):
        return outage
    detail = error.diag.message_primary or error.sqlstate
    if error.sqlstate == "53100":
        return DiskFullError(f"the database's disk is full ({detail})")
    if error.sqlstate.startswith("40"):
        return TransactionConflictError(f"the database rolled back the transaction ({detail}): try again")
    reason = next((text for state, text in _REFUSAL_MESSAGES.items() if error.sqlstate.startswith(state)), None)
    return DatabaseRefusedError(f"{reason} ({detail})") if reason else None


def is_outage(error: BaseException) -> bool:
    return isinstance(classify_database_error(error), DatabaseOutageError)


class Database:
    """A connection pool for one Postgres database."""

    def __init__(
        self, url: str, idle_seconds: float = 300, size: int = 3, overflow: int = 5, overflow_delay: float = 0.25
    ) -> None:
        """`idle_seconds` is the idle-in-transaction timeout, which releases the locks of a frozen process.

        Threads share `size` connections. One that has waited `overflow_delay` seconds opens one of `overflow`
        temporary connections, so that a few slow or blocked statements do not block all others.
        """
        try:
            parameters = conninfo_to_dict(re.sub(r"^postgresql\+\w+:", "postgresql:", url))
        except psycopg.ProgrammingError:
            raise InvalidInputError("HUBSCORE_DATABASE_URL is not a PostgreSQL URL") from None
        defaults = {"connect_timeout": "5", "keepalives_idle": "30"}
        self.conninfo = make_conninfo("", **{**defaults, **parameters, "client_encoding": "UTF8"})
        self._idle_ms = int(idle_seconds * 1000)
        self._slots, self._overflow_delay, self._last_used = threading.Semaphore(size), overflow_delay, 0.0
        self.current_connection = ContextVar[sa.Connection | None]("current_connection", default=None)
        self.engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            pool_size=size,
            max_overflow=overflow,
            pool_timeout=_ACQUIRE_TIMEOUT_SECONDS,
            pool_pre_ping=True,
            pool_use_lifo=True,  # the most recently used connection is the likeliest to have prepared statements
            hide_parameters=True,
        )
        self._autocommit = self.engine.execution_options(isolation_level="AUTOCOMMIT")

    def _connect(self) -> psycopg.Connection[Any]:
        try:
            connection = psycopg.connect(self.conninfo)
            _wait_for_backend(connection.pgconn)
        except (psycopg.OperationalError, OSError) as error:
            raise _ConnectError(str(error)) from None
        connection.execute(f"SET idle_in_transaction_session_timeout = {self._idle_ms}; SET jit = off")
        connection.commit()
        # Abort a statement soon after its client process is killed. Windows servers do not support this setting.
        with suppress(psycopg.errors.InvalidParameterValue), connection.transaction():
            connection.execute("SET client_connection_check_interval = 500")
        return connection

    @contextmanager
    def _acquire_connection(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        has_slot = self._slots.acquire(timeout=self._overflow_delay)
        try:
            with engine.connect() as connection, self.current_connection.set(connection):
                yield connection
        finally:
            self._last_used = time.monotonic()
            if has_slot:
                self._slots.release()

    def connect(self) -> AbstractContextManager[sa.Connection]:
        """Acquire a connection in autocommit mode."""
        return self._acquire_connection(self._autocommit)

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        with self._acquire_connection(self.engine) as connection, connection.begin():
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Open a REPEATABLE READ transaction, for reads that must be mutually consistent."""
        with self._acquire_connection(self.engine) as connection:
            yield connection.execution_options(isolation_level="REPEATABLE READ")

    def close_if_idle(self, seconds: float = 0) -> None:
        """Close the pooled connections if none was used in the last `seconds`. The next use reconnects."""
        pool = cast("sa.QueuePool", self.engine.pool)
        if pool.checkedin() and not pool.checkedout() and time.monotonic() - self._last_used >= seconds:
            self.engine.dispose()

    def ping(self) -> None:
        with self.connect() as connection:
            connection.execute(sa.text("SELECT 1"))


def _wait_for_backend(connection: psycopg.pq.abc.PGconn) -> None:
    """Run a query with a timeout: a full PgBouncer accepts the login, and then queues the first query for minutes."""
    deadline = time.monotonic() + _ACQUIRE_TIMEOUT_SECONDS
    connection.send_query(b"SELECT 1")
    while connection.is_busy() or connection.get_result():
        if connection.is_busy():
            if not wait([connection.socket], deadline - time.monotonic()):
                connection.finish()
                raise TimeoutError(f"the pooler assigned no server connection within {_ACQUIRE_TIMEOUT_SECONDS} s")
            connection.consume_input()


def connect_to(source: Database | sa.Connection) -> AbstractContextManager[sa.Connection]:
    """Reuse `source` or the connection that this thread holds, with its uncommitted writes, or else acquire one.

    Threads that each hold one connection while they wait for a second would deadlock the pool.
    """
    if not isinstance(source, Database):
        return nullcontext(source)
    return nullcontext(current) if (current := source.current_connection.get()) else source.connect()


def get_driver_connection(connection: sa.Connection) -> psycopg.Connection[Any]:
    """Return the underlying psycopg connection, for COPY and binary results."""
    return cast("psycopg.Connection[Any]", connection.connection.driver_connection)
