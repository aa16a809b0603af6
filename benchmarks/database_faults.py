"""Database faults that leave connections open: SIGSTOP, packet loss and a read-only primary."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qs, urlsplit

import psutil

_CHUNK_BYTES = 2**16


@contextmanager
def pause_server(postmaster_pid: int) -> Iterator[None]:
    """Suspends every process of the PostgreSQL server with SIGSTOP during the block."""
    postmaster = psutil.Process(postmaster_pid)
    postmaster.suspend()
    processes = [postmaster, *postmaster.children()]
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@dataclass(eq=False)
class _Connection:
    client: asyncio.StreamWriter
    server: asyncio.StreamWriter
    is_silent: bool = False


class DatabaseProxy:
    """A loopback TCP proxy at `.url`, for a database that listens on a Unix socket."""

    def __init__(self, database_url: str) -> None:
        self._target = urlsplit(database_url)
        self._socket_path = f"{parse_qs(self._target.query)['host'][0]}/.s.PGSQL.5432"
        self._connections: set[_Connection] = set()
        # If true, new sessions are read-only for their lifetime, as on a demoted primary.
        self.is_read_only = False

    def __enter__(self) -> Self:
        started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(started),))
        self._thread.start()
        started.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def silence_connections(self) -> None:
        """Discards all further data and closes on open connections. New connections still work."""
        for connection in list(self._connections):
            connection.is_silent = True

    def drop_connections(self) -> None:
        """Closes both ends of every connection."""
        for connection in list(self._connections):
            self._loop.call_soon_threadsafe(self._close_connection, connection)

    async def _serve(self, started: threading.Event) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        port, target = listener.sockets[0].getsockname()[1], self._target
        self.url = f"postgresql://{target.username}@127.0.0.1:{port}{target.path}?sslmode=disable"
        started.set()
        await self._stop.wait()
        listener.close()
        for connection in list(self._connections):
            self._close_connection(connection)

    async def _accept(
        self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter
    ) -> None:
        try:
            startup = await self._read_startup_message(from_client)
            from_server, server = await asyncio.open_unix_connection(self._socket_path)
        except OSError, EOFError:
            client.close()
            return
        server.write(startup)
        connection = _Connection(client, server)
        self._connections.add(connection)
        await asyncio.gather(
            self._forward(connection, from_client, server),
            self._forward(connection, from_server, client),
        )
        if not connection.is_silent:
            self._connections.discard(connection)

    async def _read_startup_message(self, reader: asyncio.StreamReader) -> bytes:
        body = await reader.readexactly(int.from_bytes(await reader.readexactly(4)) - 4)
        if self.is_read_only and body.startswith(b"\0\3"):  # protocol 3, not a cancel request
            body = body[:-1] + b"default_transaction_read_only\0on\0\0"
        return (len(body) + 4).to_bytes(4) + body

    async def _forward(
        self, connection: _Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(OSError):
            while (data := await reader.read(_CHUNK_BYTES)) and not connection.is_silent:
                writer.write(data)
                await writer.drain()
        if not connection.is_silent:
            connection.client.close()
            connection.server.close()

    def _close_connection(self, connection: _Connection) -> None:
        self._connections.discard(connection)
        connection.client.transport.abort()
        connection.server.transport.abort()
