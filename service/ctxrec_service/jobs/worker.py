"""The worker: it claims jobs, runs each in its own process, and renews their leases."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import cast

from sqlalchemy import exists, select

from ctxrec_service.db.database import DATABASE_ERRORS, Database, RawConnection, open_database
from ctxrec_service.jobs import leases
from ctxrec_service.jobs.leases import Failure
from ctxrec_service.jobs.periodic import PERIODIC_TASKS, PeriodicTask, run_periodically
from ctxrec_service.jobs.process import JobProcess, get_memory_limit_mb, preload_job_code
from ctxrec_service.jobs.queue import NOTIFY_CHANNEL, SELECT_QUEUE_DIGEST, UNFINISHED
from ctxrec_service.jobs.registry import CONCURRENCY_LIMITS, JOB_TYPES, QueueName
from ctxrec_service.monitoring.heartbeat import LoopFactory
from ctxrec_service.settings import Settings

_POLL_SECONDS = 0.5
_POOLED_POLL_SECONDS = 0.1
_ITERATION_TIMEOUT_SECONDS = 30
_MEMORY_CHECK_SECONDS = 0.1
_RELEASE_TIMEOUT_SECONDS = 3
_SELECT_HAS_JOBS = select(exists().where(UNFINISHED))

logger = logging.getLogger(__name__)

type CachePruner = Callable[[Database, Path], Coroutine[None, None, None]]
"""Runs until cancelled in every worker, because each has its own cache directory."""


def run_worker(settings: Settings, loop_factory: LoopFactory, prune_cache: CachePruner) -> None:
    """Runs jobs and periodic tasks until SIGTERM or SIGINT, then requeues the running jobs."""
    preload_job_code()
    logger.info("The worker is ready")
    asyncio.run(_run_until_signal(settings, prune_cache), loop_factory=loop_factory)


async def _run_until_signal(settings: Settings, prune_cache: CachePruner) -> None:
    stop_requested = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)
    async with open_database(settings.database_url, settings.database_pool_size) as database:
        worker = Worker(database, settings)
        coroutines = [
            worker.process_jobs(),
            worker.listen_for_notifications(),
            worker.enforce_memory_limits(),
        ]
        coroutines += map(worker.run_periodic_task, PERIODIC_TASKS)
        coroutines.append(prune_cache(database, settings.cache_dir))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            await stop_requested.wait()
            for task in tasks:
                task.cancel()
        await worker.release_jobs()


class Worker:
    """Tracks the running job processes. Its public coroutines run concurrently."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings
        self._processes: dict[JobProcess, asyncio.Task[Failure | None]] = {}
        self._wakeup = asyncio.Event()
        self._job_started = asyncio.Event()
        self._job_end_events = [self._wakeup]

    async def process_jobs(self) -> None:
        """Renews leases and claims jobs every _POLL_SECONDS, or on a wakeup, until cancelled."""
        connected_since: float | None = None
        while True:
            self._wakeup.clear()
            try:
                async with asyncio.timeout(_ITERATION_TIMEOUT_SECONDS):
                    await self._update_leases()
                    async with self._database.engine.connect() as connection:
                        has_jobs = await connection.scalar(_SELECT_HAS_JOBS)
                    # After an outage every lease has expired, so its holder gets time to renew it.
                    uptime = time.monotonic() - connected_since if connected_since else 0
                    if has_jobs and uptime > 4 * _POLL_SECONDS:
                        async with self._database.engine.begin() as connection:
                            await leases.fail_expired_leases(connection)
                    if has_jobs:
                        await self._claim_jobs()
                connected_since = connected_since or time.monotonic()
                self._touch_liveness_file()
            except DATABASE_ERRORS as error:
                if connected_since is not None:
                    logger.warning("The worker cannot use the database: %r", error)
                connected_since = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._wakeup.wait()

    async def listen_for_notifications(self) -> None:
        """Wakes the worker as soon as a job is queued or cancelled."""
        while True:
            with contextlib.suppress(*DATABASE_ERRORS):
                async with self._database.pool.acquire() as proxy:
                    connection = cast(RawConnection, proxy)
                    if connection.pooled_protocol:
                        await self._poll_queue(connection)
                    else:
                        await self._listen(connection)
            await asyncio.sleep(_POLL_SECONDS)

    async def enforce_memory_limits(self) -> None:
        limit_mb = get_memory_limit_mb(self._settings)
        while True:
            if not self._processes:
                self._job_started.clear()
                await self._job_started.wait()
            for process, task in self._processes.items():
                if not task.done():
                    process.enforce_memory_limit(limit_mb)
            await asyncio.sleep(_MEMORY_CHECK_SECONDS)

    async def run_periodic_task(self, task: PeriodicTask) -> None:
        wakeup = asyncio.Event()
        if task.runs_after_jobs:
            self._job_end_events.append(wakeup)
        await run_periodically(self._database, task, wakeup)

    async def release_jobs(self) -> None:
        """Kills the running jobs' processes and requeues the jobs."""
        for process in self._processes:
            process.terminate()
        await asyncio.gather(*self._processes.values())
        # If the database is unavailable, the leases expire instead.
        with contextlib.suppress(*DATABASE_ERRORS):
            async with asyncio.timeout(_RELEASE_TIMEOUT_SECONDS):
                for process in self._processes:
                    async with self._database.engine.begin() as connection:
                        await leases.release_lease(connection, process.attempt)

    async def _listen(self, connection: RawConnection) -> None:
        await connection.add_listener(NOTIFY_CHANNEL, self._set_wakeup)
        try:
            while not connection.is_closed():  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            connection.terminate()

    async def _poll_queue(self, connection: RawConnection) -> None:
        """Replaces LISTEN, which a pooler in transaction mode cannot provide."""
        previous_digest = None
        while True:
            if (digest := await connection.fetchval(SELECT_QUEUE_DIGEST)) != previous_digest:
                previous_digest = digest
                self._wakeup.set()
            await asyncio.sleep(_POOLED_POLL_SECONDS)

    async def _update_leases(self) -> None:
        """Renews the leases of running processes, and records the failures of exited ones."""
        for process, task in list(self._processes.items()):
            attempt = process.attempt
            if not task.done():
                async with self._database.engine.begin() as connection:
                    if not await leases.renew_lease(connection, attempt, process.progress):
                        process.terminate()
                continue
            log_fields = {"job_id": attempt.id, "kind": attempt.kind, "attempt": attempt.number}
            if failure := task.result():
                async with self._database.engine.begin() as connection:
                    await leases.fail_attempt(connection, attempt, failure)
                # The failure's message may quote user data, so it is not logged.
                logger.warning("A job attempt failed", extra=log_fields)
            del self._processes[process]

    async def _claim_jobs(self) -> None:
        """Claims and starts jobs until none is due within the concurrency limits."""
        while True:
            kinds = [
                kind
                for kind, job_type in JOB_TYPES.items()
                if self._has_capacity(job_type.queue, job_type.is_background)
            ]
            urgent_kinds = [
                kind
                for kind, job_type in JOB_TYPES.items()
                if self._has_capacity(job_type.queue, is_background=False)
            ]
            async with self._database.engine.begin() as connection:
                attempt = await leases.claim_job(connection, kinds, urgent_kinds)
            if attempt is None:
                return
            process = JobProcess(attempt, self._settings)
            self._processes[process] = asyncio.create_task(process.wait())
            self._processes[process].add_done_callback(self._notify_job_end)
            self._job_started.set()

    def _has_capacity(self, queue: QueueName, is_background: bool) -> bool:
        running_count = sum(
            JOB_TYPES[process.attempt.kind].queue == queue
            and process.attempt.is_background == is_background
            for process in self._processes
        )
        return running_count < CONCURRENCY_LIMITS[queue]

    def _touch_liveness_file(self) -> None:
        """The container's health check reads this file's modification time."""
        with contextlib.suppress(OSError):
            self._settings.data_dir.mkdir(parents=True, exist_ok=True)
            (self._settings.data_dir / "worker-alive").touch()

    def _set_wakeup(self, *_: object) -> None:
        self._wakeup.set()

    def _notify_job_end(self, _: object) -> None:
        for event in self._job_end_events:
            event.set()
