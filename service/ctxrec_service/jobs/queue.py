"""Enqueues, cancels, finishes and prunes jobs."""

import asyncio
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from fastapi import HTTPException
from sqlalchemy import ColumnElement, delete, exists, func, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.database import Database
from ctxrec_service.db.tables.datasets import datasets
from ctxrec_service.db.tables.jobs import job_files, jobs
from ctxrec_service.jobs.periodic import periodic_task
from ctxrec_service.jobs.registry import JOB_TYPES, QueueName, get_kinds
from ctxrec_service.jobs.schemas import Job, Status

NOTIFY_CHANNEL = "ctxrec_jobs"
# Changes when a job is queued, requeued, cancelled or finished.
SELECT_QUEUE_DIGEST = """
    SELECT sum(hashtextextended(status, id)) FROM jobs WHERE finished_at IS NULL"""
MAX_QUEUED_JOBS = 100
_POLL_SECONDS = 0.2

UNFINISHED = jobs.c.finished_at.is_(None)
SELECT_JOBS = select(
    *jobs.c["id", "kind", "status", "progress", "result", "error"],
    *jobs.c["created_at", "started_at", "finished_at"],
    jobs.c.attempt.label("attempts"),
    jobs.c.params["model"].as_string().label("model"),
    datasets.c.name.label("dataset"),
).select_from(jobs.outerjoin(datasets))


async def enqueue_job(
    connection: AsyncConnection,
    kind: str,
    dataset_id: int | None,
    params: Mapping[str, Any],
    *,
    key: str | None = None,
) -> Job:
    """Adds a job in the caller's transaction. Jobs with the same `key` run one at a time, in order.

    Raises:
        HTTPException: 429, if MAX_QUEUED_JOBS jobs are already waiting in the job's queue.
    """
    if JOB_TYPES[kind].is_limited:
        await _check_queue_capacity(connection, JOB_TYPES[kind].queue)
    statement = insert(jobs).values(kind=kind, dataset_id=dataset_id, params=params, key=key)
    job_id = await connection.scalar(statement.returning(jobs.c.id))
    await notify_workers(connection)
    result = await connection.execute(SELECT_JOBS.where(jobs.c.id == job_id))
    return Job.model_validate(result.mappings().one())


async def enqueue_unless_recent(
    connection: AsyncConnection,
    kind: str,
    dataset_id: int | None,
    interval: timedelta,
    params: dict[str, int],
    key: str | None = None,
) -> None:
    """Skips a job that is unfinished, finished within `interval`, or failed within an hour."""
    age = func.now() - jobs.c.finished_at
    is_recent = (
        UNFINISHED | (age < interval) | (jobs.c.status == "failed") & (age < timedelta(hours=1))
    )
    query = select(jobs.c.params).where(
        jobs.c.dataset_id == dataset_id, jobs.c.kind == kind, is_recent
    )
    if params not in (await connection.scalars(query)).all():
        await enqueue_job(connection, kind, dataset_id, params, key=key)


async def record_succeeded_job(
    connection: AsyncConnection,
    kind: str,
    dataset_id: int,
    params: Mapping[str, Any],
    result: Mapping[str, Any],
) -> None:
    """Lists work that the caller's transaction has done as a job of `kind`."""
    await connection.execute(
        insert(jobs)
        .values(kind=kind, dataset_id=dataset_id, params=params, result=result)
        .values(status="succeeded", attempt=1, progress=1)
        .values(started_at=func.now(), finished_at=func.clock_timestamp())
    )


async def _check_queue_capacity(connection: AsyncConnection, queue: QueueName) -> None:
    limited_kinds = [kind for kind in get_kinds(queue) if JOB_TYPES[kind].is_limited]
    count_query = select(func.count()).where(
        UNFINISHED, jobs.c.status == "queued", jobs.c.kind.in_(limited_kinds)
    )
    if (await connection.execute(count_query)).scalar_one() >= MAX_QUEUED_JOBS:
        detail = (
            f"{MAX_QUEUED_JOBS} {queue} jobs are already queued, which is the limit; "
            "try again later, or cancel some"
        )
        raise HTTPException(429, detail, {"Retry-After": "10"})


async def notify_workers(connection: AsyncConnection) -> None:
    """Only reduces latency: workers also poll, so a missed notification is harmless."""
    await connection.execute(select(func.pg_notify(NOTIFY_CHANNEL, "")))


async def cancel_jobs(connection: AsyncConnection, condition: ColumnElement[bool]) -> None:
    """Cancels the matching jobs. They can no longer commit, and their processes are killed."""
    if await finish_jobs(connection, condition, "cancelled", error=None):
        await notify_workers(connection)


async def finish_jobs(
    connection: AsyncConnection, condition: ColumnElement[bool], status: Status, **values: object
) -> int:
    """Sets the final `status` and the column `values` of the matching unfinished jobs.

    It also deletes their input files and runs their `on_abandon` hooks. Returns the job count.
    """
    statement = (
        update(jobs)
        .where(UNFINISHED, condition)
        .values(status=status, finished_at=func.clock_timestamp(), **values)
        .returning(*jobs.c["id", "kind", "params", "status", "error"])
    )
    finished = (await connection.execute(statement)).all()
    for job in finished:
        job_type = JOB_TYPES[job.kind]
        if job_type.input_files:
            is_input = (job_files.c.job_id == job.id) & job_files.c.name.in_(job_type.input_files)
            await connection.execute(delete(job_files).where(is_input))
        if job_type.on_abandon and status != "succeeded":
            await job_type.on_abandon(connection, job.params, job.error)
    return len(finished)


async def wait_for_jobs(database: Database, condition: ColumnElement[bool]) -> None:
    """Polls until no unfinished job meets `condition`. Holds no connection between polls."""
    query = select(exists().where(UNFINISHED, condition))
    while True:
        async with database.engine.connect() as connection:
            if not await connection.scalar(query):
                return
        await asyncio.sleep(_POLL_SECONDS)


@periodic_task("prune_jobs", seconds=60)
async def prune_jobs(connection: AsyncConnection) -> None:
    """Deletes the finished jobs that are past their type's retention, with their files."""
    for kind, job_type in JOB_TYPES.items():
        is_expired = jobs.c.finished_at < func.now() - job_type.retention
        await connection.execute(delete(jobs).where(jobs.c.kind == kind, is_expired))
