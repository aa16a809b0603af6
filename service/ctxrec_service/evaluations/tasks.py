"""The jobs that run an evaluation and that export a run's TREC files."""

import asyncio
import tempfile
from datetime import timedelta
from functools import partial
from typing import Any

from ctxrec.data.interactions import Interactions
from ctxrec.errors import InputError
from ctxrec.evaluation.evaluator import evaluate
from ctxrec.evaluation.plan import Plan, parse_plan
from ctxrec.evaluation.report import Report
from ctxrec.evaluation.trec import write_trec
from ctxrec.fitting import uses_attributes
from ctxrec_service.errors import NotFoundError
from ctxrec_service.evaluations.checkpoints import CHECKPOINT_FILE, CheckpointStore, SnapshotRecord
from ctxrec_service.evaluations.repository import get_job_result
from ctxrec_service.evaluations.schemas import EVALUATION_KIND, TREC_KIND
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.files import write_file
from ctxrec_service.jobs.registry import job_type
from ctxrec_service.models.snapshot import load_attributes, load_snapshot

_SNAPSHOT_KEY = "snapshot"
# Stored where the report's own digest also covers the catalogue and user attributes.
_EVENTS_DIGEST_KEY = "events_digest"
_PROGRESS_AFTER_LOAD = 0.05
_CHUNK_BYTES = 2**20


@job_type(
    EVALUATION_KIND,
    queue="evaluation",
    input_files=(CHECKPOINT_FILE,),
    retention=timedelta(days=365),
)
async def run_evaluation(job: JobContext) -> dict[str, Any]:
    """Returns the report. A retry resumes from the checkpoints of the earlier attempts."""
    checkpoints = await CheckpointStore.open(job)
    if "repeats" in job.params:
        record, interactions, side_data = await _load_recorded_inputs(
            job, await _get_report(job, job.params["repeats"])
        )
    else:
        record, interactions = await _load_or_resume_snapshot(job, checkpoints)
        side_data = await _load_side_data(job, parse_plan(job.params["plan"]))
    job.report_progress(_PROGRESS_AFTER_LOAD)
    report = await asyncio.to_thread(
        evaluate,
        interactions,
        job.params["plan"],
        store=checkpoints,
        scheduler=job.settings.dask_scheduler,
        progress=lambda fraction: job.report_progress(
            _PROGRESS_AFTER_LOAD + (1 - _PROGRESS_AFTER_LOAD) * fraction
        ),
        **side_data,
    )
    snapshot = record.model_dump(exclude={"data"})
    if side_data:
        snapshot[_EVENTS_DIGEST_KEY] = record.data.digest
    return {**report.model_dump(mode="json"), _SNAPSHOT_KEY: snapshot}


@job_type(TREC_KIND, queue="transfer")
async def run_trec(job: JobContext) -> dict[str, Any]:
    """Stores one run's `run` and `qrels` files, and returns their URLs."""
    stored_report = await _get_report(job, job.params["evaluation"])
    _, interactions, side_data = await _load_recorded_inputs(job, stored_report)
    report = Report.model_validate(stored_report)
    with tempfile.TemporaryFile() as run_file, tempfile.TemporaryFile() as qrels_file:
        files = run_file, qrels_file
        write_trec(
            interactions, report, job.params["run"], *files, job.report_progress, **side_data
        )
        result = {"evaluation": str(job.params["evaluation"]), "run": job.params["run"]}
        async with job.database.engine.begin() as connection:
            for name, file in {"run": run_file, "qrels": qrels_file}.items():
                file.seek(0)
                await write_file(
                    connection, job.id, name, iter(partial(file.read, _CHUNK_BYTES), b"")
                )
                result[f"{name}_url"] = f"/evaluate/trec/{job.id}/{name}"
            await job.mark_succeeded(connection, result)
    return result


async def _load_or_resume_snapshot(
    job: JobContext, checkpoints: CheckpointStore
) -> tuple[SnapshotRecord, Interactions]:
    """Loads an earlier attempt's snapshot if it is intact, so that its runs can be reused."""
    if stored := checkpoints.get(_SNAPSHOT_KEY):
        record = SnapshotRecord.model_validate_json(stored)
        interactions = await record.load_interactions(job.database, job.dataset_id)
        if interactions is not None:
            return record, interactions
    snapshot = await load_snapshot(job.database, job.dataset_id)
    record = SnapshotRecord.from_snapshot(snapshot)
    await checkpoints.append(_SNAPSHOT_KEY, record.model_dump_json().encode())
    return record, snapshot.interactions.gather()


async def _load_side_data(job: JobContext, plan: Plan) -> dict[str, Any]:
    """Returns the `items` and `users` arguments of `evaluate`, if the plan can use them."""
    if not any(uses_attributes(run.config.algorithm) for run in plan.expand_grid()):
        return {}
    catalogue, users = await load_attributes(job.database, job.dataset_id)
    has_items = catalogue is not None and bool(catalogue.ids)
    return {"items": catalogue, "users": users} if has_items or users else {}


async def _load_recorded_inputs(
    job: JobContext, result: dict[str, Any]
) -> tuple[SnapshotRecord, Interactions, dict[str, Any]]:
    """Returns a stored report's events, with the current side data if the report used any."""
    record, side_data = SnapshotRecord(**result[_SNAPSHOT_KEY], data=result["data"]), {}
    if digest := result[_SNAPSHOT_KEY].get(_EVENTS_DIGEST_KEY):
        record.data = record.data.model_copy(update={"digest": digest})
        side_data = await _load_side_data(job, parse_plan(result["plan"]))
    interactions = await record.load_interactions(job.database, job.dataset_id)
    if interactions is None:
        raise InputError(
            "Events of the evaluation have since been deleted or merged, so its metrics cannot "
            "be reproduced. Start a new evaluation."
        )
    return record, interactions, side_data


async def _get_report(job: JobContext, evaluation_id: int) -> dict[str, Any]:
    async with job.database.engine.connect() as connection:
        result = await get_job_result(connection, evaluation_id)
    if result is None:
        raise NotFoundError(f"Evaluation {evaluation_id} has been deleted")
    return result
