"""The entry point of a job's process, and the context that its handler receives."""

import asyncio
import logging
import os
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.errors import InputError
from ctxrec_service.db.database import Database, is_disconnection, is_outage, open_database
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.db.timeouts import JOB_TIMEOUTS
from ctxrec_service.errors import ConflictError, NotFoundError
from ctxrec_service.jobs.leases import Failure, JobAttempt
from ctxrec_service.jobs.priority import set_job_priority
from ctxrec_service.jobs.queue import finish_jobs
from ctxrec_service.jobs.registry import JOB_TYPES
from ctxrec_service.monitoring.logs import configure_logging
from ctxrec_service.settings import Settings

_MIN_PROGRESS_STEP = 0.002
_MAX_ERROR_LENGTH = 2_000
# Lets PostgreSQL abort a long query, and release its locks, soon after this process is killed.
_SESSION_SETTINGS = {"client_connection_check_interval": "1s"}

logger = logging.getLogger(__name__)


class SupersededError(Exception):
    """The job was cancelled, or another attempt has claimed it."""


class JobContext:
    """The argument of a job handler. The handler runs in its own process, and may block."""

    def __init__(
        self, attempt: JobAttempt, settings: Settings, database: Database, worker_pipe: Connection
    ) -> None:
        self.id = attempt.id
        self.params = attempt.params
        self.settings = settings
        self.database = database
        self.has_succeeded = False
        self._attempt = attempt
        self._worker_pipe = worker_pipe
        self._reported_progress = 0.0
        self._progress_lock = threading.Lock()

    @property
    def dataset_id(self) -> int:
        assert self._attempt.dataset_id is not None, "the job was queued without a dataset"
        return self._attempt.dataset_id

    def report_progress(self, fraction: float) -> None:
        """Reports the completed `fraction` of the work, from 0 to 1. Throttled and thread-safe."""
        with self._progress_lock:
            if fraction >= self._reported_progress + _MIN_PROGRESS_STEP:
                self._reported_progress = min(float(fraction), 1.0)
                self._worker_pipe.send(self._reported_progress)

    async def require_current(self, connection: AsyncConnection) -> None:
        """Raises SupersededError unless this attempt is current, and stays so until the commit."""
        query = select(jobs.c.id).where(self._attempt.is_current).with_for_update(read=True)
        if await connection.scalar(query) is None:
            raise SupersededError

    async def mark_succeeded(self, connection: AsyncConnection, result: Mapping[str, Any]) -> None:
        """Finishes the job in the caller's transaction, so that its effects commit exactly once.

        Call it near the end of the handler's last transaction, which must be READ COMMITTED.

        Raises:
            SupersededError: This attempt is no longer the current one.
        """
        if not await finish_jobs(
            connection, self._attempt.is_current, "succeeded", result=result, progress=1, error=None
        ):
            raise SupersededError
        self.has_succeeded = True


def run_attempt(attempt: JobAttempt, settings: Settings, worker_pipe: Connection) -> None:
    """Runs the job's handler. Sends progress, and a `Failure` on error, to the worker."""
    set_job_priority(is_background=attempt.is_background)  # threads inherit it
    threading.Thread(target=_exit_when_closed, args=(worker_pipe,), daemon=True).start()
    configure_logging()
    try:
        asyncio.run(_run_handler(attempt, settings, worker_pipe))
    except SupersededError:
        pass
    except Exception as error:
        worker_pipe.send(_to_failure(error, attempt))


async def _run_handler(attempt: JobAttempt, settings: Settings, worker_pipe: Connection) -> None:
    handler = JOB_TYPES[attempt.kind].handler
    session = _SESSION_SETTINGS | {"application_name": attempt.application_name}
    async with open_database(
        settings.database_url, session=session, timeouts=JOB_TIMEOUTS
    ) as database:
        job = JobContext(attempt, settings, database, worker_pipe)
        result = await handler(job)
        if not job.has_succeeded:
            async with database.engine.begin() as connection:
                await job.mark_succeeded(connection, result)


def _exit_when_closed(worker_pipe: Connection) -> None:
    worker_pipe.poll(None)  # the worker sends nothing, so this returns at EOF
    os._exit(1)


def _to_failure(error: Exception, attempt: JobAttempt) -> Failure:
    if isinstance(error, InputError):
        return Failure(_sanitize_message(error), is_retryable=False)
    if isinstance(error, NotFoundError | ConflictError):
        return Failure(_sanitize_message(error.detail), is_retryable=False)
    if isinstance(error, MemoryError):
        return Failure(
            "The job ran out of memory. Give the worker more memory.", is_retryable=False
        )
    logger.error("A job failed", exc_info=error, extra={"job_id": attempt.id})
    cause = error.orig if isinstance(error, DBAPIError) else error
    summary = "A connection or resource was unavailable" if is_outage(error) else "Unexpected error"
    message = _sanitize_message(f"{summary} ({type(cause).__name__}: {cause}).")
    return Failure(message, is_retryable=True, is_interruption=is_disconnection(error))


def _sanitize_message(message: object) -> str:
    """Truncates `message`, and escapes NULs and surrogates, which PostgreSQL rejects."""
    text = str(message)[:_MAX_ERROR_LENGTH].replace("\0", "\\0")
    return text.encode(errors="backslashreplace").decode()
