"""An embedded PostgreSQL cluster, which `serve` and `demo` use when no database URL is set.

It has no TCP port, and trusts any user who can access its socket directory (mode 0700).
"""

import fcntl
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import psutil
import psycopg

from hubscore.schemas.errors import HubscoreError

_INSTALL_PATTERNS = ("usr/lib/postgresql/*", "usr/pgsql-*", "opt/homebrew/opt/postgresql*", "usr/local/opt/postgresql*")
_SOCKET_PREFIX, _SOCKET_FILE = "hubscore-socket-", ".s.PGSQL.5432"
_START_TIMEOUT_SECONDS = 60
_UNUSED_PID = str(2**31 - 1)


class PostgresCommandRunner:
    """Runs PostgreSQL binaries as a non-root user, for a data directory that need not exist yet."""

    def __init__(self, bin_directory: Path, data_directory: Path) -> None:
        self._bin_directory = bin_directory
        self._owner = _select_owner(data_directory)

    def set_owner(self, directory: Path) -> Path:
        """Make the Postgres user the owner of `directory`, and return it."""
        if self._owner:
            os.chown(directory, self._owner.pw_uid, self._owner.pw_gid)
        return directory

    def run_program(self, data_directory: Path, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run a PostgreSQL binary. `{data}` in `arguments` is replaced by the data directory."""
        return self._run_as_owner(data_directory, str(self._bin_directory / program), *arguments)

    def has_working_directory(self, process: psutil.Process, directory: Path) -> bool:
        """Return whether the working directory of `process` is `directory` itself, not the original of a copy."""
        if self._owner:
            # In a container, root may lack permission to inspect another user's process.
            return not self._run_as_owner(directory, "test", f"/proc/{process.pid}/cwd", "-ef", "{data}").returncode
        return Path(process.cwd()).samefile(directory)

    def _run_as_owner(self, data_directory: Path, *command: str) -> subprocess.CompletedProcess[str]:
        descriptor = os.open(data_directory, os.O_RDONLY)
        data_path = str(data_directory)
        identity: dict[str, Any] = {}
        if self._owner:
            # The owner may be unable to traverse root's parent directories, so pass an open descriptor.
            data_path = f"/proc/self/fd/{descriptor}"
            identity = {"user": self._owner.pw_uid, "group": self._owner.pw_gid, "extra_groups": []}
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("PG", "HUBSCORE_"))}
        try:
            return subprocess.run(
                [argument.replace("{data}", data_path) for argument in command],
                env={**environment, "PGDATA": data_path, "LC_ALL": "C"},
                pass_fds=[descriptor],
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                start_new_session=True,  # Ctrl-C reaches only hubscore, which stops Postgres last
                **identity,
            )
        except PermissionError:
            raise HubscoreError(f"the Postgres user has no permission to access {self._bin_directory}") from None
        finally:
            os.close(descriptor)


def _select_owner(data_directory: Path) -> pwd.struct_passwd | None:
    """Return the user to run Postgres as, or None for the current user. Postgres does not run as root."""
    if os.geteuid() != 0:
        return None
    if data_directory.exists() and data_directory.stat().st_uid:
        return pwd.getpwuid(data_directory.stat().st_uid)
    return pwd.getpwnam("postgres" if "postgres" in {user.pw_name for user in pwd.getpwall()} else "nobody")


def find_postgres_binaries(major: str | None = None) -> Path:
    """Return the bin directory of PostgreSQL 15 or later. An existing cluster requires its `major` version."""
    on_path = shutil.which("initdb")
    directories = [Path(sys.prefix) / "postgres/bin", *([Path(on_path).resolve().parent] if on_path else [])]
    installed = (directory for pattern in _INSTALL_PATTERNS for directory in Path("/").glob(f"{pattern}/bin"))
    for directory in directories + sorted(installed, reverse=True):
        if (directory / "initdb").exists():
            output = subprocess.run([directory / "postgres", "--version"], capture_output=True, text=True).stdout
            match = re.search(r"\) (\d+)", output)
            if match and int(match[1]) >= 15 and major in (None, match[1]):
                return directory
    raise HubscoreError(
        f"PostgreSQL {major or '15 or later'} is not installed: install its server package (`make setup` does), "
        "or set HUBSCORE_DATABASE_URL"
    )


class EmbeddedPostgres:
    """Context manager that creates, starts and stops the cluster in a directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()
        self._data_directory = self._directory / "postgres"
        self._verified_process: psutil.Process | None = None

    @property
    def url(self) -> str:
        return f"postgresql:///postgres?{urlencode({'host': self._socket_directory, 'port': 5432, 'user': 'hubscore'})}"

    def __enter__(self) -> EmbeddedPostgres:
        version_file = self._data_directory / "PG_VERSION"
        with ExitStack() as stack:
            try:
                binaries = find_postgres_binaries(version_file.read_text().strip() if version_file.exists() else None)
                self._commands = PostgresCommandRunner(binaries, self._data_directory)
                self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._lock_directory(stack, self._directory)
                if not version_file.exists():
                    self._create_cluster()
                self._lock_directory(stack, self._data_directory)  # may be a symlink that a copy shares
            except BlockingIOError:
                message = f"another hubscore is using {self._directory}: stop it, or set HUBSCORE_DATA_DIR"
                raise HubscoreError(message) from None
            except OSError as error:
                raise HubscoreError(f"cannot use {self._directory} ({error.strerror}): set HUBSCORE_DATA_DIR") from None
            self._socket_directory = self._select_socket_directory()
            stack.callback(shutil.rmtree, self._socket_directory, ignore_errors=True)
            stack.callback(self.stop)
            self.start()
            (self._directory / "database-url").write_text(self.url + "\n")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @staticmethod
    def _lock_directory(stack: ExitStack, directory: Path) -> None:
        fcntl.flock(stack.enter_context((directory / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _create_cluster(self) -> None:
        """Run initdb in a staging directory and rename it, so that an interruption leaves no partial cluster."""
        staging = self._directory / "postgres.new"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(mode=0o700)
        options = ("-U", "hubscore", "-A", "trust", "-E", "UTF8", "--no-locale")
        result = self._commands.run_program(self._commands.set_owner(staging), "initdb", *options)
        if result.returncode:
            raise HubscoreError(f"initdb failed: {result.stderr.strip()}")
        with (staging / "postgresql.conf").open("a") as conf:
            conf.write("listen_addresses = ''\nport = 5432\nshared_buffers = 256MB\nmax_wal_size = 2GB\n")
        staging.rename(self._data_directory)

    def _read_pid_file(self) -> list[str]:
        """Return the lines of postmaster.pid: the first is the PID, and the fifth the socket directory."""
        try:
            return (self._data_directory / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return []

    def is_ready(self) -> bool:
        try:
            psycopg.connect(self.url, connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True

    def has_exited(self) -> bool:
        """Return whether no server is running in this data directory.

        postmaster.pid is not sufficient: in a copy of the directory, it names the server of the original.
        Errors such as EMFILE propagate, since they say nothing about the server.
        """
        with suppress(psutil.Error, FileNotFoundError, PermissionError, IndexError, ValueError):
            process = psutil.Process(int(self._read_pid_file()[0]))
            if process != self._verified_process and process.name() == "postgres":
                is_ours = self._commands.has_working_directory(process, self._data_directory)
                self._verified_process = process if is_ours else None
            return process != self._verified_process or process.status() == psutil.STATUS_ZOMBIE
        return True

    def needs_start(self) -> bool:
        """Return whether the server has exited, or a temporary-file cleaner has deleted its socket."""
        return self.has_exited() or not (self._socket_directory / _SOCKET_FILE).exists()

    def start(self) -> None:
        """Start the server, or reuse one that a killed hubscore process left running."""
        if self.needs_start():
            self.stop()  # Postgres creates its socket only at startup
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self.has_exited() or not self.is_ready():
            if time.monotonic() > deadline:
                raise HubscoreError(f"Postgres did not start: see {self._data_directory / 'server.log'}")
            if self.has_exited():
                self._restore_socket_directory()
                self._clear_stale_pid()
                options = ("-l", "{data}/server.log", "-o", f"-k {self._socket_directory}")
                self._commands.run_program(self._data_directory, "pg_ctl", "start", *options)
            time.sleep(0 if self.is_ready() else 0.5)

    def stop(self) -> None:
        if not self.has_exited():
            self._commands.run_program(self._data_directory, "pg_ctl", "stop", "-m", "fast")

    def _clear_stale_pid(self) -> None:
        """Overwrite the recorded PID, since Postgres would mistake a zombie or a reused PID for a running server.

        The other lines are preserved, so that Postgres still waits for the old server's children.
        """
        if pid_lines := self._read_pid_file():
            (self._data_directory / "postmaster.pid").write_text("\n".join([_UNUSED_PID, *pid_lines[1:], ""]))
        (self._socket_directory / f"{_SOCKET_FILE}.lock").unlink(missing_ok=True)

    def _select_socket_directory(self) -> Path:
        """Return the socket directory of the running server, or else a new one."""
        pid_lines = self._read_pid_file()
        if not self.has_exited() and len(pid_lines) > 4 and self._is_private(Path(pid_lines[4])):
            return Path(pid_lines[4])
        # Outside the data directory, since a socket path is limited to about 100 bytes.
        return self._commands.set_owner(Path(tempfile.mkdtemp(prefix=_SOCKET_PREFIX, dir="/tmp")))

    def _restore_socket_directory(self) -> None:
        """Recreate a deleted socket directory at the same path, which running workers have in their database URL."""
        with suppress(FileExistsError):
            self._socket_directory.mkdir(mode=0o700)
            self._commands.set_owner(self._socket_directory)
        if not self._is_private(self._socket_directory):
            raise HubscoreError(f"{self._socket_directory} is no longer private to Postgres: restart hubscore")

    def _is_private(self, directory: Path) -> bool:
        if not directory.name.startswith(_SOCKET_PREFIX) or not directory.is_dir():
            return False
        status = directory.lstat()
        return (status.st_uid, status.st_mode & 0o777) == (self._data_directory.stat().st_uid, 0o700)
