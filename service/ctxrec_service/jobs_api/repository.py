"""Reads and cancels jobs for the `/jobs` routes.

`key_dataset` is the dataset that the request's API key is restricted to, or None.
"""

from typing import Any

from sqlalchemy import Select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.pagination import Page
from ctxrec_service.db.tables.datasets import datasets
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.jobs.queue import SELECT_JOBS, cancel_jobs
from ctxrec_service.jobs.schemas import Job, JobPage, Status


async def find_job(
    connection: AsyncConnection, job_id: int, key_dataset: str | None = None
) -> Job | None:
    result = await connection.execute(_select_visible_jobs(key_dataset).where(jobs.c.id == job_id))
    row = result.mappings().first()
    return Job.model_validate(row) if row else None


async def get_job_page(
    connection: AsyncConnection,
    page: Page,
    key_dataset: str | None,
    *,
    dataset_id: int | None,
    kind: str | None,
    status: Status | None,
) -> JobPage:
    """Returns a page of jobs, newest first. A filter that is None matches every job."""
    filters = {"dataset_id": dataset_id, "kind": kind, "status": status}
    query = _select_visible_jobs(key_dataset).where(
        *(jobs.c[name] == value for name, value in filters.items() if value is not None)
    )
    rows, next_cursor = await page.fetch(connection, query, jobs.c.id, descending=True)
    return JobPage(jobs=[Job.model_validate(row) for row in rows], next_cursor=next_cursor)


async def cancel_job(connection: AsyncConnection, job: Job) -> Job:
    """Returns the job's new state, or `job` itself if it was deleted concurrently."""
    await cancel_jobs(connection, jobs.c.id == int(job.id))
    return await find_job(connection, int(job.id)) or job


def _select_visible_jobs(key_dataset: str | None) -> Select[*tuple[Any, ...]]:
    return SELECT_JOBS if key_dataset is None else SELECT_JOBS.where(datasets.c.name == key_dataset)
