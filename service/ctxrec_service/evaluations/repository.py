"""SQL access to evaluations, which are stored as jobs."""

from typing import Any

from sqlalchemy import Text, cast, literal, select
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.pagination import Page
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.errors import NotFoundError
from ctxrec_service.evaluations.schemas import EVALUATION_KIND
from ctxrec_service.jobs.queue import SELECT_JOBS, enqueue_job
from ctxrec_service.jobs.schemas import Job, Status

_RESULT_WITHOUT_RUNS = cast(jobs.c.result, JSONB).op("-", return_type=JSONB)(literal("runs", Text))
_SELECT_EVALUATIONS = SELECT_JOBS.with_only_columns(
    *(column for column in SELECT_JOBS.selected_columns if column.name != "result"),
    _RESULT_WITHOUT_RUNS.label("result"),
)


async def get_evaluation_page(
    connection: AsyncConnection, dataset_id: int, page: Page, status: Status | None
) -> tuple[list[Job], str | None]:
    """Returns a page of evaluations without their runs, newest first, and the next cursor."""
    query = _SELECT_EVALUATIONS.where(
        jobs.c.dataset_id == dataset_id, jobs.c.kind == EVALUATION_KIND
    )
    if status is not None:
        query = query.where(jobs.c.status == status)
    rows, next_cursor = await page.fetch(connection, query, jobs.c.id, descending=True)
    return [Job.model_validate(row) for row in rows], next_cursor


async def get_job_result(connection: AsyncConnection, job_id: int) -> dict[str, Any] | None:
    """Returns None if the job has not succeeded or has been deleted."""
    result = await connection.scalar(select(jobs.c.result).where(jobs.c.id == job_id))
    return None if result is None else dict(result)


async def enqueue_follow_up(
    connection: AsyncConnection, job: Job, kind: str, params: dict[str, Any]
) -> Job:
    """Enqueues a job on the dataset of `job`. Raises NotFoundError if `job` has been deleted."""
    query = select(jobs.c.dataset_id).where(jobs.c.id == int(job.id))
    if (dataset_id := await connection.scalar(query)) is None:
        raise NotFoundError(f"There is no job {job.id!r}")
    return await enqueue_job(connection, kind, dataset_id, params)
