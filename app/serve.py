"""`hubscore serve`: runs the API in this process, and supervises the workers and the embedded Postgres."""

import asyncio
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

import structlog
import uvicorn
from pydantic import SecretStr
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hubscore.app.api.main import create_app
from hubscore.app.api.state import get_state
from hubscore.app.embedded_postgres import EmbeddedPostgres
from hubscore.app.settings import Settings
from hubscore.app.store.db import Database
from hubscore.app.store.events import JobEvents
from hubscore.app.store.migrate import migrate_database
from hubscore.app.store.tokens import generate_secret
from hubscore.schemas.errors import HubscoreError, InvalidInputError

log = structlog.get_logger(__name__)
_IDLE_CONNECTION_SECONDS = 10


class ApiServer(uvicorn.Server):
    """A uvicorn server that ends long polls when it shuts down."""

    url: str
    settings: Settings
    events: JobEvents

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.events.closing = True
        super().handle_exit(sig, frame)


def run_server(
    settings: Settings, host: str, port: int, worker_count: int, on_started: Callable[[ApiServer], None] | None = None
) -> None:
    """Serve until a signal arrives. `on_started` runs in a thread once the port is open."""
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Unwind the stack to stop the children. uvicorn re-raises the signal after draining its connections.
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _raise_system_exit)
    with ExitStack() as stack:
        listener = stack.enter_context(_open_listener(host, port))
        cluster = None
        if not settings.database_url:
            cluster = stack.enter_context(EmbeddedPostgres(settings.data_dir))
            settings = _apply_embedded_defaults(settings, cluster)
        elif not settings.admin_token:
            raise InvalidInputError("set HUBSCORE_ADMIN_TOKEN, to the same secret on every API host")
        db = Database(settings.require_database_url())
        migrate_database(db)
        stack.enter_context(_supervise_children(settings, worker_count, cluster, db))
        # A request acquires the GIL many times, and waits up to this interval for a parsing thread each time.
        sys.setswitchinterval(0.0005)
        app = create_app(settings, db)
        ClientTimeoutProtocol.timeout_seconds = settings.client_stall_seconds
        # The middleware logs requests and parses proxy headers.
        config = uvicorn.Config(
            app,
            http=ClientTimeoutProtocol,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=30,
        )
        server = ApiServer(config)
        server.settings, server.events = settings, get_state(app).events
        display_host = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        server.url = f"http://{display_host}:{listener.getsockname()[1]}"
        print(f"hubscore is serving on {server.url}", flush=True)
        if on_started:
            threading.Thread(target=on_started, args=(server,), daemon=True).start()
        gc.freeze()  # otherwise each full collection scans all imported objects, blocking requests for 0.1 s
        server.run([listener])


def _raise_system_exit(_number: int, _frame: FrameType | None) -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda *_: None)  # a second Ctrl-C must not orphan Postgres
    raise SystemExit(0)


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise HubscoreError(f"cannot listen on {host}:{port} ({error.strerror}): choose another --port") from None


def get_admin_token_path(settings: Settings) -> Path:
    return settings.data_dir.absolute() / "admin-token"


def _apply_embedded_defaults(settings: Settings, cluster: EmbeddedPostgres) -> Settings:
    print(f"HUBSCORE_DATABASE_URL is not set: using the private Postgres cluster in {settings.data_dir}")
    token, path = settings.admin_token, get_admin_token_path(settings)
    if not token:
        with open(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if not file.tell():
                file.write(generate_secret() + "\n")
        token = SecretStr(path.read_text().strip())
        print(f"The admin token is in {path}")
    return settings.model_copy(update={"database_url": SecretStr(cluster.url), "admin_token": token})


@contextmanager
def _supervise_children(
    settings: Settings, worker_count: int, cluster: EmbeddedPostgres | None, db: Database
) -> Iterator[None]:
    """Restart the workers and the embedded Postgres, and close idle connections. Stop the workers on leaving."""
    environment = {**os.environ, "HUBSCORE_DATABASE_URL": settings.require_database_url()}
    environment.update(HUBSCORE_ADMIN_TOKEN="", HUBSCORE_LOG_LEVEL=settings.log_level)

    def spawn_worker() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", "hubscore.app.cli", "worker", "--supervised"]
        return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE)

    workers, stopping = [spawn_worker() for _ in range(worker_count)], threading.Event()

    def restart_exited() -> None:
        for index, worker in enumerate(workers):
            if worker.poll() is not None and (worker.returncode or not stopping.wait(2)):
                log.warning("a worker ended; starting another", exit_code=worker.returncode)
                workers[index] = spawn_worker()
        if cluster and cluster.needs_start():
            log.warning("Postgres ended or lost its socket; starting it again")
            cluster.start()

    def run_supervisor() -> None:
        while not stopping.wait(1):
            try:
                restart_exited()
                db.close_if_idle(_IDLE_CONNECTION_SECONDS)
            except Exception as error:  # such as EMFILE or ENOMEM
                log.error("the supervisor failed; retrying", error=repr(error))

    supervisor = threading.Thread(target=run_supervisor, daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        stopping.set()
        supervisor.join()
        for worker in workers:
            worker.terminate()
        for worker in workers:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(settings.stall_seconds)
            worker.kill()


class ClientTimeoutProtocol(HttpToolsProtocol):
    """Closes a connection whose client stops reading, or does not complete a request's headers in time.

    uvicorn has only a keep-alive timeout, which starts after a response and is cancelled by any byte.
    """

    timeout_seconds: float
    _read_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_read_timer()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        self._start_read_timer()

    def on_headers_complete(self) -> None:
        self._cancel_read_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._cancel_read_timer()  # a client may finish sending its body before it reads an early response
        super().on_body(body)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_write_timer()

    def resume_writing(self) -> None:
        self._cancel_write_timer()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_read_timer()
        self._cancel_write_timer()
        super().connection_lost(exc)

    def _start_read_timer(self) -> None:
        if not self._read_timer and (not self.cycle or self.cycle.response_complete):
            self._read_timer = self.loop.call_later(self.timeout_seconds, self.transport.close)

    def _cancel_read_timer(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _start_write_timer(self) -> None:
        buffer_size = self.transport.get_write_buffer_size()
        self._write_timer = self.loop.call_later(self.timeout_seconds, self._abort_if_stalled, buffer_size)

    def _abort_if_stalled(self, previous_buffer_size: int) -> None:
        if self.transport.get_write_buffer_size() != previous_buffer_size:
            self._start_write_timer()
        else:
            log.warning("dropped a client that stopped reading")
            self.transport.abort()

    def _cancel_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
