"""Job leases: how a worker claims a job, renews its lease, and releases or fails it."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, case, exists, func, select, text, update
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.session import SESSION_NAME_SQL
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.jobs.periodic import periodic_task
from ctxrec_service.jobs.queue import UNFINISHED, finish_jobs, notify_workers
from ctxrec_service.jobs.registry import JOB_TYPES, URGENT

LEASE_DURATION = timedelta(seconds=6)
ABANDONED_SESSION_SECONDS = 20
MAX_FAILURES = 5
# An interruption (a lost worker or connection) is rarely the job's fault, so its limit is higher.
MAX_ATTEMPTS = 20
INITIAL_RETRY_DELAY = timedelta(seconds=0.25)


@dataclass(frozen=True)
class JobAttempt:
    """One attempt at a job. `id` is the job's id."""

    id: int
    kind: str
    dataset_id: int | None
    params: dict[str, Any]
    number: int
    failures: int

    @property
    def is_background(self) -> bool:
        return JOB_TYPES[self.kind].is_background and not self.params.get(URGENT)

    @property
    def is_current(self) -> ColumnElement[bool]:
        """A condition that matches the job while this attempt is the one running it."""
        is_same_attempt = (jobs.c.id == self.id) & (jobs.c.attempt == self.number)
        return is_same_attempt & (jobs.c.status == "running")

    @property
    def application_name(self) -> str:
        """Identifies the attempt's sessions to `terminate_orphaned_sessions`."""
        return f"ctxrec job {self.id} attempt {self.number}"


@dataclass(frozen=True)
class Failure:
    """Why an attempt failed. An interruption does not count towards MAX_FAILURES."""

    message: str
    is_retryable: bool
    is_interruption: bool = False


_ATTEMPT_COLUMNS = jobs.c["id", "kind", "dataset_id", "params", "attempt", "failures"]
# An attempt whose transaction began before this one is visible in this statement's snapshot.
_TERMINATE_SESSIONS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = session_user AND xact_start < now()"""


async def claim_job(
    connection: AsyncConnection, kinds: list[str], urgent_kinds: list[str]
) -> JobAttempt | None:
    """Leases the oldest job that is due and not blocked by an earlier job with the same key.

    An urgent job's kind must be in `urgent_kinds`, and any other's in `kinds`. Returns None if
    there is no such job.
    """
    has_capacity = case(
        (jobs.c.params[URGENT].as_boolean(), jobs.c.kind.in_(urgent_kinds)),
        else_=jobs.c.kind.in_(kinds),
    )
    earlier = jobs.alias()
    is_blocked = exists().where(
        earlier.c.finished_at.is_(None), earlier.c.key == jobs.c.key, earlier.c.id < jobs.c.id
    )
    oldest = (
        select(jobs.c.id)
        .where(UNFINISHED, jobs.c.status == "queued", has_capacity)
        .where(jobs.c.due_at <= func.now(), ~is_blocked)
        .order_by(jobs.c.id)
        .limit(1)
        .with_for_update(key_share=True, skip_locked=True)
        .correlate(None)
    )
    statement = (
        update(jobs)
        .where(jobs.c.id == oldest.scalar_subquery())
        .values(status="running", attempt=jobs.c.attempt + 1, progress=0)
        .values(started_at=func.now(), due_at=func.now() + LEASE_DURATION)
        .returning(*_ATTEMPT_COLUMNS)
    )
    row = (await connection.execute(statement)).first()
    return JobAttempt(*row) if row else None


async def renew_lease(connection: AsyncConnection, attempt: JobAttempt, progress: float) -> bool:
    """Extends the lease and stores `progress`. Returns whether the attempt is still current."""
    # A locked row is being finished. Waiting for it could let the worker's other leases expire.
    unlocked = select(jobs.c.id).where(attempt.is_current).correlate(None)
    await connection.execute(
        update(jobs)
        .where(jobs.c.id.in_(unlocked.with_for_update(key_share=True, skip_locked=True)))
        .values(progress=progress, due_at=func.now() + LEASE_DURATION)
    )
    return bool(await connection.scalar(select(exists().where(attempt.is_current))))


async def fail_attempt(connection: AsyncConnection, attempt: JobAttempt, failure: Failure) -> None:
    """Requeues the job with backoff, or marks it as failed if it cannot be retried."""
    # A session whose COMMIT was lost still locks the job's row, and possibly its dataset.
    statement = f"{_TERMINATE_SESSIONS} AND {SESSION_NAME_SQL} = :name"
    await connection.execute(text(statement), {"name": attempt.application_name})
    failures = attempt.failures + (0 if failure.is_interruption else 1)
    error = failure.message
    can_retry = (
        attempt.number < MAX_ATTEMPTS if failure.is_interruption else failures < MAX_FAILURES
    )
    if failure.is_retryable and can_retry:
        due_at = func.now() + INITIAL_RETRY_DELAY * 2 ** min(attempt.number - 1, 3)
        await _requeue_job(connection, attempt, failures=failures, error=error, due_at=due_at)
        return
    if failure.is_retryable:
        error = f"Gave up after {attempt.number} attempts. {error}"
    await finish_jobs(connection, attempt.is_current, "failed", failures=failures, error=error)


async def release_lease(connection: AsyncConnection, attempt: JobAttempt) -> None:
    """Requeues the job for an immediate start. This does not count as a failure."""
    await _requeue_job(connection, attempt, due_at=func.now())
    await notify_workers(connection)


async def fail_expired_leases(connection: AsyncConnection) -> None:
    """Fails each attempt whose lease has expired, as an interruption."""
    expired = (
        select(*_ATTEMPT_COLUMNS)
        .where(UNFINISHED, jobs.c.status == "running", jobs.c.due_at < func.now())
        .where(jobs.c.kind.in_(JOB_TYPES))
        .with_for_update(key_share=True, skip_locked=True)
    )
    failure = Failure(
        "The job's worker was killed, or lost the database.",
        is_retryable=True,
        is_interruption=True,
    )
    for row in await connection.execute(expired):
        await fail_attempt(connection, JobAttempt(*row), failure)


@periodic_task("terminate_orphaned_sessions", seconds=2)
async def terminate_orphaned_sessions(connection: AsyncConnection) -> None:
    """Terminates the sessions of finished attempts that are still open, to release their locks.

    A session that lost its client while it locked its job's row is terminated too, since
    `fail_expired_leases` skips that row.
    """
    statement = f"""{_TERMINATE_SESSIONS}
          AND application_name LIKE 'ctxrec job % attempt %'
          AND {SESSION_NAME_SQL} IS NOT NULL AND {SESSION_NAME_SQL} NOT IN (
              SELECT 'ctxrec job ' || id || ' attempt ' || attempt FROM jobs
              WHERE finished_at IS NULL AND status = 'running' AND (
                  wait_event = 'ClientRead' AND query NOT ILIKE 'COPY%'
                  AND greatest(due_at, state_change)
                      < now() - interval '{ABANDONED_SESSION_SECONDS} seconds'
              ) IS NOT TRUE)"""
    await connection.execute(text(statement))


async def _requeue_job(connection: AsyncConnection, attempt: JobAttempt, **values: object) -> None:
    statement = update(jobs).where(attempt.is_current).values(status="queued", **values)
    await connection.execute(statement.values(progress=0))
