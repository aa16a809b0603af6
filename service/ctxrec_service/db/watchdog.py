"""Aborts connections that hang, without limiting the duration of queries that make progress.

A timeout cannot distinguish a long query from a dead connection. So when an operation has had no
I/O for a second, the watchdog reads its backend's state over a separate probe connection. It finds
the backend by the connection's unique `application_name`, which follows it through a pooler.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextvars import Context
from dataclasses import dataclass
from functools import partial

import asyncpg

from ctxrec_service.db.connection import MonitoredConnection
from ctxrec_service.db.connector import Connector
from ctxrec_service.db.session import SessionConfigurator
from ctxrec_service.db.timeouts import Timeouts
from ctxrec_service.db.url import parse_database_url

# Durations are counted in ticks, so that a blocked event loop does not look like an outage.
_TICK_SECONDS = 0.5
_PROBE_CONNECT_SECONDS = 5
_PROBE_QUERY_SECONDS = 1.5
# After a timeout, `connect` fails immediately for this long, which drains the queued requests.
_FAIL_FAST_SECONDS = 1
# A server that rejects probes, as at max_connections, is alive, and gets this many outage timeouts.
# So does an open transaction while a pooler queues the probes.
_REJECTED_PROBE_FACTOR = 15

_FROM_BACKENDS = """
    pg_catalog.pg_stat_activity JOIN unnest($1::text[]) requested(application_name)
    USING (application_name)"""
_TERMINATE_BACKENDS = f"SELECT pg_terminate_backend(pid) FROM {_FROM_BACKENDS}"
# Parallel workers have their leader's name.
_SELECT_BACKEND_STATES = f"""
    SELECT application_name, wait_event_type IS DISTINCT FROM 'Client' AS is_busy, bytes_processed
    FROM {_FROM_BACKENDS} LEFT JOIN pg_stat_progress_copy USING (pid)
    WHERE backend_type = 'client backend'"""

logger = logging.getLogger(__name__)


@dataclass
class _Wait:
    """A period in which a connection waits for the server with no I/O."""

    state: tuple[int, int]
    outage_seconds: float = 0
    stall_seconds: float = 0
    copied_bytes: int | None = None


class Watchdog:
    """Opens a process's connections, and aborts those that cannot make progress."""

    def __init__(self, url: str, timeouts: Timeouts) -> None:
        self.timeouts = timeouts
        self.pools: list[asyncpg.Pool[asyncpg.Record]] = []
        parsed_url = parse_database_url(url)
        self._connect_seconds = parsed_url.connect_timeout or timeouts.connect
        self._connector = Connector(parsed_url)
        self._configurator = SessionConfigurator(parsed_url.settings)
        self._connections: set[MonitoredConnection] = set()
        self._waits: dict[MonitoredConnection, _Wait] = {}
        self._expired: set[MonitoredConnection] = set()
        # Names of aborted sessions. They may hold locks, and never see the socket close.
        self._orphans: set[str] = set()
        self._fail_fast_until = 0.0
        self._is_probe_rejected = self._is_probe_logged_in = False
        self._probe_connection: asyncpg.Connection | None = None
        self._probe_task: asyncio.Task[None] | None = None
        self._watch_task: asyncio.Task[None] | None = None

    async def connect(
        self, session: Mapping[str, str], *, share_statements: bool = False
    ) -> MonitoredConnection:
        """Opens a monitored connection. The arguments are those of `SessionConfigurator`."""
        if time.monotonic() < self._fail_fast_until:
            raise ConnectionError("The database is not responding")
        try:
            async with asyncio.timeout(self._connect_seconds):
                connection = await self._connector.connect("ctxrec")
                try:
                    await self._configurator.configure(
                        connection, session, share_statements=share_statements
                    )
                except BaseException:
                    connection.terminate()
                    raise
        except TimeoutError:
            self._fail_fast_until = time.monotonic() + _FAIL_FAST_SECONDS
            raise
        version = connection.get_server_version().major
        connection.monitor.transaction_settings = self.timeouts.format_settings(version)
        connection.monitor.on_read_only = partial(self._discard_read_only, connection)
        self._connections.add(connection)
        if self._watch_task is None or self._watch_task.done():
            # An empty context, or its log records would carry the id of the current request.
            self._watch_task = asyncio.create_task(self._watch(), context=Context())
        return connection

    async def expire_connections(self) -> None:
        """Closes idle connections now, and the others once they are idle."""
        self._expired.update(self._connections)
        self._close_expired()
        # A connection under constant load is never idle at a tick, so its pool must close it.
        for pool in self.pools:
            await pool.expire_connections()

    def close(self) -> None:
        if self._watch_task:
            self._watch_task.cancel()

    async def _discard_read_only(self, connection: MonitoredConnection) -> None:
        connection.terminate()
        await self.expire_connections()

    def _close_expired(self) -> None:
        for connection in list(self._expired):
            if connection.is_finished or connection.is_idle:
                connection.terminate()
                self._expired.remove(connection)

    async def _watch(self) -> None:
        try:
            while self._connections or self._orphans:
                await asyncio.sleep(_TICK_SECONDS)
                self._close_expired()
                self._update_waits()
                self._schedule_probe()
        finally:
            if self._probe_task:
                self._probe_task.cancel()
            self._close_probe_connection()

    def _update_waits(self) -> None:
        previous, self._waits = self._waits, {}
        for connection in list(self._connections):
            if connection.is_finished:
                self._connections.remove(connection)
            elif state := connection.get_wait_state():
                wait = previous.get(connection)
                if wait and wait.state == state:
                    wait.outage_seconds += _TICK_SECONDS / self._get_timeout_factor(connection)
                    self._waits[connection] = wait
                else:
                    self._waits[connection] = _Wait(state)
        for connection, wait in self._waits.items():
            if wait.outage_seconds >= self.timeouts.outage:
                self._fail_fast_until = time.monotonic() + _FAIL_FAST_SECONDS
                self._abort(connection, "the server does not respond")

    def _get_timeout_factor(self, connection: MonitoredConnection) -> int:
        """A pooler with no free backend queues probes, though open transactions have theirs."""
        has_backend = connection.pooled_protocol is not None and connection.is_in_transaction()
        is_server_alive = self._is_probe_rejected or (has_backend and self._is_probe_logged_in)
        return _REJECTED_PROBE_FACTOR if is_server_alive else 1

    def _schedule_probe(self) -> None:
        if self._probe_task and not self._probe_task.done():
            return
        stalled_waits = {
            connection: wait for connection, wait in self._waits.items() if wait.outage_seconds
        }
        if stalled_waits or self._orphans:
            self._probe_task = asyncio.create_task(self._probe(stalled_waits))
        else:
            self._is_probe_logged_in = False
            self._close_probe_connection()

    async def _probe(self, stalled_waits: dict[MonitoredConnection, _Wait]) -> None:
        names = {connection.session_name for connection in stalled_waits}
        try:
            if orphans := set(self._orphans):
                await self._query_backends(_TERMINATE_BACKENDS, orphans)
                self._orphans -= orphans
            rows = await self._query_backends(_SELECT_BACKEND_STATES, names)
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            is_pooler_full = "max_client_conn" in str(error)
            self._is_probe_rejected = is_pooler_full or isinstance(
                error, asyncpg.TooManyConnectionsError
            )
            self._is_probe_logged_in = self._probe_connection is not None
            self._close_probe_connection()
            return
        self._is_probe_rejected = False
        rows_by_name = {row["application_name"]: row for row in rows}
        for connection, wait in stalled_waits.items():
            if connection.get_wait_state() == wait.state:
                self._check_stall(connection, wait, rows_by_name.get(connection.session_name))

    def _check_stall(
        self, connection: MonitoredConnection, wait: _Wait, row: asyncpg.Record | None
    ) -> None:
        """`row` is the backend's state, or None if the server has no such backend."""
        wait.outage_seconds = 0
        if row and (row["is_busy"] or row["bytes_processed"] != wait.copied_bytes):
            wait.stall_seconds, wait.copied_bytes = 0, row["bytes_processed"]
            return
        wait.stall_seconds += _TICK_SECONDS
        if wait.stall_seconds >= self.timeouts.stall:
            self._abort(connection, "its backend is gone or receives nothing")

    async def _query_backends(self, query: str, names: set[str]) -> list[asyncpg.Record]:
        if self._probe_connection is None:
            async with asyncio.timeout(_PROBE_CONNECT_SECONDS):
                # Without the cache its statements are unnamed, which any pooler supports.
                self._probe_connection = await self._connector.connect(
                    "ctxrec watchdog", statement_cache_size=0
                )
            self._is_probe_logged_in = True
        return await self._probe_connection.fetch(query, names, timeout=_PROBE_QUERY_SECONDS)

    def _close_probe_connection(self) -> None:
        if self._probe_connection:
            self._probe_connection.terminate()
            self._probe_connection = None

    def _abort(self, stalled: MonitoredConnection, reason: str) -> None:
        """Also aborts the idle connections, which most likely have the same fault."""
        logger.warning("Aborting a database connection: %s", reason)
        for connection in list(self._connections):
            if connection is stalled or connection.is_idle:
                connection.terminate()
                self._connections.remove(connection)
                self._orphans.add(connection.session_name)
