"""Connections to PostgreSQL: a SQLAlchemy engine, and a raw asyncpg pool for the hot paths."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import asyncpg
from sqlalchemy import event, exc
from sqlalchemy.engine.interfaces import DBAPIConnection
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine
from sqlalchemy.pool import ConnectionPoolEntry

from ctxrec_service.db.connection import MonitoredConnection
from ctxrec_service.db.pooler import STALE_STATEMENT_ERRORS
from ctxrec_service.db.timeouts import (
    ACQUIRE_SECONDS,
    IDLE_CONNECTION_SECONDS,
    JOB_TIMEOUTS,
    SERVICE_TIMEOUTS,
    Timeouts,
)
from ctxrec_service.db.watchdog import Watchdog

# A pool's proxy forwards every attribute of its connection.
type RawConnection = MonitoredConnection

DATABASE_ERRORS = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    exc.DBAPIError,
    exc.TimeoutError,
)
# SQLSTATEs of lost connections, a read-only standby, deadlocks, exhausted resources, shutdowns.
_TRANSIENT_SQLSTATES = ("08", "25006", "40", "53", "55P03", "57", "58")
_PING_AFTER_SECONDS = 1


class _Pool(asyncpg.Pool):
    def acquire(self, *, timeout: float | None = None) -> Any:
        """Has a default `timeout`, whose timer is skipped while a connection is free."""
        # get_idle_size() would visit every connection.
        if timeout is None and self._queue.empty():  # type: ignore[attr-defined]
            timeout = ACQUIRE_SECONDS
        return super().acquire(timeout=timeout)

    async def release(self, connection: Any, *, timeout: float | None = None) -> None:  # noqa: ASYNC109
        """Returns an idle connection at once, where asyncpg takes two iterations of the loop."""
        if (raw_connection := connection._con) is None or not raw_connection.is_idle:
            await super().release(connection, timeout=timeout)
            return
        raw_connection._on_release()
        holder = connection._holder
        release = holder.release(timeout or holder._timeout)
        await asyncio.shield(
            asyncio.Task(release, loop=asyncio.get_running_loop(), eager_start=True)
        )

    def get_min_size(self) -> int:
        """Keeps the last idle connection open, without connecting in advance."""
        return 1


class _JobPool(_Pool):
    async def fetch(self, *arguments: Any, **options: Any) -> Any:
        """Runs in a transaction, where the server's `statement_timeout` does not apply."""
        async with self.acquire() as connection, connection.transaction():
            return await connection.fetch(*arguments, **options)


@dataclass(frozen=True)
class Database:
    """Both pools connect on demand and replace broken connections after an outage."""

    engine: AsyncEngine
    pool: asyncpg.Pool[asyncpg.Record]
    watchdog: Watchdog

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[AsyncConnection]:
        """Opens a REPEATABLE READ transaction, whose queries all see the same snapshot."""
        async with self.engine.connect() as connection:
            await connection.execution_options(isolation_level="REPEATABLE READ")
            async with connection.begin():
                yield connection

    async def run_transaction[T](self, operation: Callable[[RawConnection], Awaitable[T]]) -> T:
        """Runs `operation` in a transaction of `pool` whose plans stay cached behind a pooler.

        If the pooler's backend lacks a statement, it rolls back and calls `operation` again.
        """
        async with self.pool.acquire() as proxy:
            connection = cast(RawConnection, proxy)
            if protocol := connection.pooled_protocol:
                protocol.can_retry_transaction = True
                try:
                    async with connection.transaction():
                        return await operation(connection)
                except STALE_STATEMENT_ERRORS:
                    pass
                finally:
                    protocol.can_retry_transaction = False
            async with connection.transaction():
                return await operation(connection)


@asynccontextmanager
async def open_database(
    url: str,
    pool_size: int = 4,
    session: dict[str, str] | None = None,
    timeouts: Timeouts = SERVICE_TIMEOUTS,
) -> AsyncIterator[Database]:
    """Opens both pools, each of `pool_size`. `session` holds PostgreSQL settings per connection."""
    with closing(Watchdog(url, timeouts)) as watchdog:
        async with open_pools(watchdog, pool_size, session) as database:
            yield database


@asynccontextmanager
async def open_pools(
    watchdog: Watchdog, pool_size: int = 4, session: dict[str, str] | None = None
) -> AsyncIterator[Database]:
    """Opens pools on an existing `watchdog`. All its pools reconnect when one detects a fault."""
    connect = partial(watchdog.connect, session or {})
    engine = _create_engine(connect, pool_size)
    pool_class = _JobPool if watchdog.timeouts is JOB_TIMEOUTS else _Pool
    pool = await pool_class(
        connect=lambda *_, **__: connect(share_statements=True),
        min_size=0,
        max_size=pool_size,
        max_queries=50_000,
        max_inactive_connection_lifetime=IDLE_CONNECTION_SECONDS,
        reset=_skip_session_reset,
        loop=None,
        connection_class=MonitoredConnection,
        record_class=asyncpg.Record,
    )
    watchdog.pools.append(pool)
    try:
        yield Database(engine, pool, watchdog)
    finally:
        watchdog.pools.remove(pool)
        pool.terminate()
        await engine.dispose()


def _create_engine(
    connect: Callable[[], Awaitable[MonitoredConnection]], pool_size: int
) -> AsyncEngine:
    engine = create_async_engine(
        "postgresql+asyncpg://",
        async_creator=connect,
        pool_size=pool_size,
        max_overflow=0,
        pool_timeout=ACQUIRE_SECONDS,
        pool_use_lifo=True,
        hide_parameters=True,
    )
    _close_idle_connections(engine)
    _check_connections_at_checkout(engine)
    return engine


def _close_idle_connections(engine: AsyncEngine) -> None:
    """Closes connections that are unused for IDLE_CONNECTION_SECONDS, except the last one used."""
    loop = asyncio.get_running_loop()
    timers: dict[ConnectionPoolEntry, asyncio.TimerHandle] = {}
    last_used: ConnectionPoolEntry | None = None

    def close_connection(entry: ConnectionPoolEntry) -> None:
        if entry is not last_used and not entry.in_use and (connection := entry.driver_connection):
            entry.invalidate(soft=True)  # the next checkout reconnects
            connection.terminate()

    @event.listens_for(engine.sync_engine, "checkin")
    def restart_timer(_: object, entry: ConnectionPoolEntry) -> None:
        nonlocal last_used
        last_used = entry
        if entry in timers:
            timers[entry].cancel()
        timers[entry] = loop.call_later(IDLE_CONNECTION_SECONDS, close_connection, entry)


def _check_connections_at_checkout(engine: AsyncEngine) -> None:
    """Like `pool_pre_ping`, but spares a recently used connection its three round trips."""

    @event.listens_for(engine.sync_engine, "checkin")
    def record_use(_: object, entry: ConnectionPoolEntry) -> None:
        entry.info["used_at"] = time.monotonic()

    @event.listens_for(engine.sync_engine, "checkout")
    def check_connection(
        connection: DBAPIConnection, entry: ConnectionPoolEntry, _: object
    ) -> None:
        if entry.driver_connection is None or entry.driver_connection.is_closed():
            raise exc.DisconnectionError
        if time.monotonic() - entry.info.get("used_at", math.inf) > _PING_AFTER_SECONDS:
            try:
                engine.dialect.do_ping(connection)
            except (*DATABASE_ERRORS, engine.dialect.loaded_dbapi.Error) as error:
                raise exc.DisconnectionError from error


async def get_raw_connection(connection: AsyncConnection) -> RawConnection:
    """Returns the underlying asyncpg connection, in the same transaction."""
    # SQLAlchemy sends BEGIN only with its first statement.
    await connection.exec_driver_sql("SELECT 1")
    driver: RawConnection | None = (await connection.get_raw_connection()).driver_connection
    assert driver is not None
    return driver


def is_outage(error: BaseException) -> bool:
    """Returns whether `error` means that the database is unavailable or overloaded (retryable)."""
    if isinstance(error, exc.DBAPIError):
        cause = error.orig.__cause__ if error.orig else None
        return error.connection_invalidated or (cause is not None and is_outage(cause))
    if isinstance(error, asyncpg.PostgresError):
        details = error.as_dict()
        is_fatal = details.get("severity_en") in ("FATAL", "PANIC")
        return is_fatal or details.get("sqlstate", "").startswith(_TRANSIENT_SQLSTATES)
    # asyncpg reports an argument that it cannot encode as an InterfaceError and a ValueError.
    return isinstance(error, DATABASE_ERRORS) and not isinstance(error, ValueError)


def is_disconnection(error: BaseException) -> bool:
    """Returns whether `error` is an outage that closed the connection, such as a restart."""
    if isinstance(error, exc.DBAPIError):
        cause = error.orig.__cause__ if error.orig else None
        return error.connection_invalidated or (cause is not None and is_disconnection(cause))
    if isinstance(error, asyncpg.PostgresError):
        return error.sqlstate.startswith(("08", "25006", "57P"))
    return isinstance(error, ConnectionError | asyncpg.InterfaceError) and is_outage(error)


async def _skip_session_reset(_: object) -> None:
    """Skips asyncpg's reset query, a round trip per use: nothing here changes session state."""
