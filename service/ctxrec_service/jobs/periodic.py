"""Periodic tasks. Every worker schedules them, and an advisory lock lets one run each."""

import asyncio
import logging
import zlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.database import Database, is_outage

logger = logging.getLogger(__name__)

type TaskFunction = Callable[[AsyncConnection], Awaitable[float | None]]


class PeriodicTask(NamedTuple):
    name: str
    function: TaskFunction
    seconds: float
    runs_after_jobs: bool


PERIODIC_TASKS: list[PeriodicTask] = []


def periodic_task[F: TaskFunction](
    name: str, *, seconds: float, runs_after_jobs: bool = False
) -> Callable[[F], F]:
    """Registers a function to run every `seconds`, in a transaction.

    If it returns a number, that replaces `seconds` for the next run. With `runs_after_jobs`, it
    also runs as soon as one of the worker's jobs has ended.

    `name` is the lock key. Keep it across releases, so that old and new workers exclude each other.
    """

    def register(function: F) -> F:
        PERIODIC_TASKS.append(PeriodicTask(name, function, seconds, runs_after_jobs))
        return function

    return register


async def run_periodically(database: Database, task: PeriodicTask, wakeup: asyncio.Event) -> None:
    """Runs `task` until cancelled, early if `wakeup` is set. Errors are logged, except outages."""
    try_lock = select(func.pg_try_advisory_xact_lock(zlib.crc32(task.name.encode())))
    while True:
        wakeup.clear()
        delay = None
        try:
            async with database.engine.begin() as connection:
                if await connection.scalar(try_lock):
                    delay = await task.function(connection)
        except Exception as error:
            delay = None
            if not is_outage(error):
                logger.exception("The periodic task %s failed", task.name)
        with suppress(TimeoutError):
            async with asyncio.timeout(task.seconds if delay is None else delay):
                await wakeup.wait()
