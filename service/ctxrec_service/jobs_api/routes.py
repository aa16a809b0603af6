"""Routes that list, poll and cancel jobs."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request

from ctxrec_service.datasets.repository import get_dataset_by_name
from ctxrec_service.db.pagination import Paging
from ctxrec_service.errors import ConflictError, NotFoundError
from ctxrec_service.http.dependencies import Transaction
from ctxrec_service.http.permissions import DatasetScope, requires
from ctxrec_service.jobs.schemas import Job, JobPage, Status
from ctxrec_service.jobs_api import repository

router = APIRouter(tags=["jobs"])

# Every number with this many digits fits in a bigint.
_MAX_ID_DIGITS = 18


async def _get_requested_job(
    request: Request,
    connection: Transaction,
    job_id: Annotated[str, Path(description="The job's `id`")],
    _: Annotated[
        str | None, Query(alias="dataset", description="Not needed: job ids are global")
    ] = None,
) -> Job:
    if job_id.isdecimal() and len(job_id) <= _MAX_ID_DIGITS:
        key_dataset = request.scope.get("key_dataset")
        if job := await repository.find_job(connection, int(job_id), key_dataset):
            return job
    raise NotFoundError(f"There is no job {job_id!r}")


RequestedJob = Annotated[Job, Depends(_get_requested_job, scope="function")]
"""The job in the path. A 404 if it does not exist, or the API key is for another dataset."""


@router.get("/jobs")
@requires("read", DatasetScope.FILTERED)
async def list_jobs(
    request: Request,
    connection: Transaction,
    page: Paging,
    dataset: Annotated[str | None, Query(description="Only this dataset's jobs")] = None,
    kind: Annotated[str | None, Query(description="Only this kind, such as `import`")] = None,
    status: Annotated[Status | None, Query(description="Only this status")] = None,
) -> JobPage:
    """Lists jobs, newest first."""
    dataset_id = None if dataset is None else (await get_dataset_by_name(connection, dataset)).id
    key_dataset = request.scope.get("key_dataset")
    return await repository.get_job_page(
        connection, page, key_dataset, dataset_id=dataset_id, kind=kind, status=status
    )


@router.get("/jobs/{job_id}")
@requires("read", DatasetScope.FILTERED)
async def get_job(job: RequestedJob) -> Job:
    """Returns a job's status, progress, and result or error."""
    return job


@router.post("/jobs/{job_id}/cancel")
@requires("admin", DatasetScope.FILTERED)
async def cancel_job(job: RequestedJob, connection: Transaction) -> Job:
    """Cancels a queued or running job, which then commits nothing more.

    A finished job is unchanged, so check `status` in the response.
    """
    if job.kind == "purge" and job.finished_at is None:
        raise ConflictError("A purge cannot be cancelled: it would leave deleted data behind")
    return await repository.cancel_job(connection, job)
