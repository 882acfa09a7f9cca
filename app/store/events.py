"""Job completion notifications for long-polling requests, over one LISTEN connection per process."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import psycopg


class JobEvents:
    def __init__(self, conninfo: str) -> None:
        self.closing = False  # set at server shutdown, so that long polls return early
        self._conninfo = conninfo
        self._watchers: dict[asyncio.Event, str] = {}

    @contextmanager
    def watch_job(self, job_id: UUID) -> Iterator[asyncio.Event]:
        """Yield an event that is set when the job finishes. Callers must also poll: an outage loses notifications."""
        event = asyncio.Event()
        self._watchers[event] = str(job_id)
        try:
            yield event
        finally:
            del self._watchers[event]

    async def listen(self) -> None:
        while True:
            with suppress(Exception):  # an outage, or a lack of file descriptors or memory
                async with await psycopg.AsyncConnection.connect(self._conninfo, autocommit=True) as connection:
                    await connection.execute("LISTEN hubscore_jobs")
                    async for notification in connection.notifies():
                        for event, job_id in self._watchers.items():
                            if job_id == notification.payload:
                                event.set()
            await asyncio.sleep(1)
