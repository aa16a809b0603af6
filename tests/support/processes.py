"""Runs `ctxrec` subprocesses and SQL statements, for tests and benchmarks."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import asyncpg
import psutil

from ctxrec_service.server.errors import StartupError

# Long enough for the first start to compile the kernels.
START_TIMEOUT_SECONDS = 600
CTXREC_COMMAND = (sys.executable, "-P", "-m", "ctxrec_service")


class ServiceProcess:
    """Runs `ctxrec ARGUMENTS` with `env`. The caller's CTXREC_ variables are not inherited."""

    def __init__(
        self,
        *arguments: str | Path,
        env: Mapping[str, str] | None = None,
        command: Sequence[str] = CTXREC_COMMAND,
    ) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("CTXREC_")}
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115 (outlives the process)
        self.process = subprocess.Popen(
            [*command, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env={**inherited, **(env or {})},
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def output(self) -> str:
        """The stdout and stderr so far."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    @property
    def url(self) -> str:
        """The API's base URL. Blocks until the service is ready."""
        return self.wait_for_output(r"is ready at (\S+)\n")[1]

    def wait_for_output(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not (match := re.search(pattern, self.output)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise StartupError(f"ctxrec output does not match {pattern!r}:\n{self.output}")
            time.sleep(0.05)
        return match

    def list_processes(self) -> list[psutil.Process]:
        """Returns the supervisor and all its descendants."""
        supervisor = psutil.Process(self.process.pid)
        return [supervisor, *supervisor.children(recursive=True)]

    def kill(self) -> None:
        """Sends SIGKILL to every process, after SIGSTOP so that none can clean up."""
        processes = self.list_processes()
        for send_signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    send_signal(process)
        self.process.wait()

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait()


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_sql(database_url: str, statement: str, *arguments: object) -> list[asyncpg.Record]:
    """Runs `statement` on a new connection, and returns the rows."""

    async def run() -> list[asyncpg.Record]:
        connection = await asyncpg.connect(database_url)
        try:
            return await connection.fetch(statement, *arguments)
        finally:
            await connection.close()

    return asyncio.run(run())


def find_tables_containing(url: str, text: str) -> list[str]:
    """Returns the tables that contain `text`, in a text or bytea column."""
    query = "SELECT 1 FROM {} t WHERE strpos(t::text, $1) > 0 OR strpos(t::text, $2) > 0 LIMIT 1"
    tables = run_sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'ctxrec'")
    return [
        table for (table,) in tables if run_sql(url, query.format(table), text, text.encode().hex())
    ]
