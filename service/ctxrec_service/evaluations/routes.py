"""The `/evaluate` routes."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Query, Response
from fastapi.responses import JSONResponse, StreamingResponse

from ctxrec.errors import InputError
from ctxrec.evaluation.plan import Plan
from ctxrec.evaluation.run_table import select_runs, to_csv
from ctxrec_service.datasets.dependencies import CurrentDataset
from ctxrec_service.db.pagination import Paging
from ctxrec_service.errors import ConflictError, NotFoundError
from ctxrec_service.evaluations.repository import enqueue_follow_up, get_evaluation_page
from ctxrec_service.evaluations.schemas import (
    EVALUATION_KIND,
    TREC_KIND,
    Evaluation,
    EvaluationPage,
    RunList,
)
from ctxrec_service.http.dependencies import AppDatabase, Transaction
from ctxrec_service.http.permissions import DatasetScope, requires
from ctxrec_service.http.routing import RawBodyRoute, document_body_as, read_json, validate_content
from ctxrec_service.jobs.files import has_file, read_file
from ctxrec_service.jobs.queue import enqueue_job
from ctxrec_service.jobs.schemas import Job, Status, set_location_header
from ctxrec_service.jobs_api.routes import RequestedJob

MAX_CONDITIONS = 32

router = APIRouter(prefix="/evaluate", tags=["evaluations"], route_class=RawBodyRoute)


def _validate_plan(body: bytes) -> dict[str, Any]:
    return validate_content(Plan.model_validate, read_json(body), "body").model_dump(mode="json")


@router.post("", status_code=202)
@requires("admin")
async def evaluate(
    dataset: CurrentDataset,
    connection: Transaction,
    response: Response,
    body: Annotated[bytes, document_body_as(Plan), Body(default_factory=lambda: b"{}")],
) -> Job:
    """Starts a job that compares models on the dataset's events.

    With `{}` it compares the default models, and runs an ablation of each context factor.
    """
    # Even a short plan can expand to 1,000 runs, so it is always validated in a thread.
    params = {"plan": await asyncio.to_thread(_validate_plan, body)}
    return set_location_header(
        await enqueue_job(connection, EVALUATION_KIND, dataset.id, params), response
    )


@router.get("")
@requires("read")
async def list_evaluations(
    dataset: CurrentDataset,
    connection: Transaction,
    page: Paging,
    status: Annotated[Status | None, Query(description="Only this status")] = None,
) -> EvaluationPage:
    """Lists the dataset's evaluations, newest first. Their results omit `runs`."""
    evaluations, next_cursor = await get_evaluation_page(connection, dataset.id, page, status)
    return EvaluationPage(evaluations=evaluations, next_cursor=next_cursor)


@router.get("/{job_id}", responses={200: {"model": Evaluation}})
@requires("read", DatasetScope.FILTERED)
async def get_evaluation(job: RequestedJob) -> Job:
    """Returns an evaluation's job. Once it has succeeded, its `result` is the report."""
    return _require_evaluation(job)


@router.get(
    "/{job_id}/runs", response_model=RunList, responses={200: {"content": {"text/csv": {}}}}
)
@requires("read", DatasetScope.FILTERED)
async def list_runs(
    job: RequestedJob,
    where: Annotated[
        list[str],
        Query(
            default_factory=list,
            max_length=MAX_CONDITIONS,
            description="Conditions such as `decay.function=linear` or `recall>0.1`",
        ),
    ],
    sort: Annotated[str | None, Query(description="A column; `-recall` is descending")] = None,
    format: Literal["json", "csv"] = "json",
) -> Response:
    """Lists a finished evaluation's runs, filtered and sorted by the columns of the CSV format."""
    report = await asyncio.to_thread(select_runs, _get_report(job), where, sort)
    if format == "json":
        return JSONResponse({"runs": report["runs"]})
    headers = {"Content-Disposition": f'attachment; filename="evaluation-{job.id}.csv"'}
    return Response(await asyncio.to_thread(to_csv, report), 200, headers, "text/csv")


@router.post("/{job_id}/repeat", status_code=202)
@requires("admin", DatasetScope.FILTERED)
async def repeat_evaluation(job: RequestedJob, connection: Transaction, response: Response) -> Job:
    """Runs the same plan on the same events, excluding any that were added since."""
    params = {"plan": _get_report(job)["plan"], "repeats": int(job.id)}
    return set_location_header(
        await enqueue_follow_up(connection, job, EVALUATION_KIND, params), response
    )


@router.post("/{job_id}/trec", status_code=202)
@requires("admin", DatasetScope.FILTERED)
async def export_trec(
    job: RequestedJob,
    connection: Transaction,
    response: Response,
    run: Annotated[int, Query(ge=1, description="The run's `number`")] = 1,
) -> Job:
    """Starts a job that writes a run's rankings and ground truth for trec_eval.

    Its result has their `run_url` and `qrels_url`.
    """
    if run > (run_count := len(_get_report(job)["runs"])):
        raise InputError(f"run: must be between 1 and {run_count}, got {run}")
    params = {"evaluation": int(job.id), "run": run}
    return set_location_header(
        await enqueue_follow_up(connection, job, TREC_KIND, params), response
    )


@router.get(
    "/trec/{job_id}/{file}",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/plain": {}}}},
)
@requires("read", DatasetScope.FILTERED)
async def download_trec(
    job: RequestedJob, file: Literal["run", "qrels"], connection: Transaction, database: AppDatabase
) -> Response:
    """Downloads a file of the job that `POST /evaluate/{job_id}/trec` started."""
    if job.kind != TREC_KIND:
        raise NotFoundError(f"Job {job.id} is not an export of TREC files")
    if job.status != "succeeded":
        raise ConflictError(f"The export has not succeeded: its status is {job.status}")
    if not await has_file(connection, int(job.id), file):
        raise NotFoundError("The files were deleted, since a user has been erased")
    headers = {"Content-Disposition": f'attachment; filename="{job.id}.{file}"'}
    return StreamingResponse(read_file(database, int(job.id), file), 200, headers, "text/plain")


def _require_evaluation(job: Job) -> Job:
    if job.kind != EVALUATION_KIND:
        raise NotFoundError(f"Job {job.id} is not an evaluation")
    return job


def _get_report(job: Job) -> dict[str, Any]:
    if (report := _require_evaluation(job).result) is None:
        raise ConflictError(f"The evaluation has not succeeded: its status is {job.status}")
    return report
