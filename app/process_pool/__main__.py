"""Entry point of a child process. It arranges to exit with its parent before the slow imports."""

import fcntl
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path


def _exit_when_orphaned() -> None:
    os.read(0, 1)
    os._exit(0)


# The parent handles signals sent to the process group, and decides what happens to a running call.
for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(signal_number, signal.SIG_IGN)

# Standard input closes when the parent dies. On Linux the resulting SIGIO terminates even native code that
# holds the GIL. The thread covers other platforms, and a parent that has already died.
fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
threading.Thread(target=_exit_when_orphaned, daemon=True).start()

with suppress(OSError):  # make the Linux OOM killer select this process before Postgres or the API
    Path("/proc/self/oom_score_adj").write_text("1000")

from hubscore.app.process_pool.child_runtime import serve_calls  # noqa: E402

serve_calls(int(sys.argv[1]))
