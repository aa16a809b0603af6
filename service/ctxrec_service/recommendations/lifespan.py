"""Starts and stops an API process's Recommender and its background tasks."""

import asyncio
import gc
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from typing import Annotated, cast

from fastapi import Depends, FastAPI, Request

from ctxrec.warmup import warm_up
from ctxrec_service.db.database import open_pools
from ctxrec_service.items.revisions import PRELOAD_INTERVAL_SECONDS
from ctxrec_service.recommendations.recommender import Recommender
from ctxrec_service.recommendations.repository import HISTORY_SESSION_SETTINGS

MAINTENANCE_INTERVAL_SECONDS = 5

logger = logging.getLogger(__name__)

type _Task = Callable[[], Awaitable[None]]


@asynccontextmanager
async def run_recommender(app: FastAPI) -> AsyncIterator[None]:
    """Sets `app.state.recommender` and `app.state.impression_counter`, and flushes on exit."""
    settings, database = app.state.settings, app.state.database
    await asyncio.to_thread(warm_up)
    _tune_interpreter_for_latency()
    async with open_pools(
        database.watchdog, settings.database_pool_size, HISTORY_SESSION_SETTINGS
    ) as history_database:
        with closing(Recommender(database, history_database, settings)) as recommender:
            app.state.recommender = recommender
            app.state.impression_counter = recommender.impression_counter

            async def flush_impressions() -> None:
                await recommender.impression_counter.flush(database)

            maintenance = _run_periodically(
                [recommender.refresh_caches, flush_impressions], MAINTENANCE_INTERVAL_SECONDS
            )
            # Logged at DEBUG, because the maintenance tasks already report a database outage.
            preloading = _run_periodically(
                [recommender.preload_catalogues], PRELOAD_INTERVAL_SECONDS, logging.DEBUG
            )
            background_tasks = [asyncio.create_task(maintenance), asyncio.create_task(preloading)]
            try:
                yield
            finally:
                for task in background_tasks:
                    task.cancel()
                await asyncio.wait(background_tasks)
                await _run_and_log_failure(flush_impressions, logging.WARNING)


def _tune_interpreter_for_latency() -> None:
    # Numba leaves many long-lived objects, and a full collection over them would stall requests.
    gc.freeze()
    gc.set_threshold(20_000)
    # The longest that the event loop waits for a busy thread to release the GIL. It waits again
    # after each system call and each kernel, which is about 25 times per request.
    sys.setswitchinterval(0.0001)


async def _run_periodically(
    tasks: list[_Task], interval_seconds: float, log_level: int = logging.WARNING
) -> None:
    while True:
        await asyncio.sleep(interval_seconds)
        for task in tasks:
            await _run_and_log_failure(task, log_level)


async def _run_and_log_failure(task: _Task, log_level: int) -> None:
    try:
        await task()
    except Exception as error:
        logger.log(log_level, "The background task %s failed: %r", task.__name__, error)


async def _get_recommender(request: Request) -> Recommender:
    return cast(Recommender, request.app.state.recommender)


AppRecommender = Annotated[Recommender, Depends(_get_recommender)]
