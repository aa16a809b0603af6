"""Removes erased users and context keys from evaluations. Aggregate metrics are unaffected."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import func, select, update

from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.evaluations.schemas import EVALUATION_KIND, TREC_KIND
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.files import delete_files
from ctxrec_service.jobs.queue import cancel_jobs

_TEST_USERS_FIELD = "test_users"


async def purge_evaluations(job: JobContext, user_ids: Collection[str]) -> None:
    """Deletes the dataset's TREC files, and removes the users from `test_users` in plans."""
    in_dataset = jobs.c.dataset_id == job.dataset_id
    erased_ids = frozenset(user_ids)
    async with job.database.engine.begin() as connection:
        await cancel_jobs(connection, in_dataset & (jobs.c.kind == TREC_KIND))
        await delete_files(connection, job.dataset_id, [TREC_KIND])
        query = (
            select(*jobs.c["id", "status", "params", "result"])
            .where(in_dataset, jobs.c.kind == EVALUATION_KIND)
            .where(jobs.c.params["plan", "protocol", _TEST_USERS_FIELD].as_string().is_not(None))
            .with_for_update(key_share=True)
        )
        for row in await connection.execute(query):
            if (params := _remove_users(row.params, erased_ids)) == row.params:
                continue
            values = {"params": params, "result": _remove_users(row.result, erased_ids)}
            if row.status == "running":  # restart, or it would publish the original plan
                values |= {"status": "queued", "due_at": func.now()}
            await connection.execute(update(jobs).where(jobs.c.id == row.id).values(values))


async def purge_evaluation_context(job: JobContext, key: str) -> None:
    """Deletes the breakdowns by `key` from reports, and restarts the running evaluations."""
    is_evaluation = (jobs.c.dataset_id == job.dataset_id) & (jobs.c.kind == EVALUATION_KIND)
    async with job.database.engine.begin() as connection:
        restart = update(jobs).where(is_evaluation, jobs.c.status == "running")
        await connection.execute(restart.values(status="queued", due_at=func.now()))
        query = select(*jobs.c["id", "result"]).where(is_evaluation, jobs.c.status == "succeeded")
        for row in await connection.execute(query.with_for_update(key_share=True)):
            if (result := _remove_breakdowns(row.result, key)) != row.result:
                await connection.execute(update(jobs).filter_by(id=row.id).values(result=result))


def _remove_breakdowns(document: Any, key: str, field: str = "") -> Any:
    if isinstance(document, list):
        return [_remove_breakdowns(value, key) for value in document]
    if not isinstance(document, dict):
        return document
    if field in ("by_context", "cases_by_context"):
        return {factor: values for factor, values in document.items() if factor != key}
    return {name: _remove_breakdowns(value, key, name) for name, value in document.items()}


def _remove_users(document: Any, erased_ids: frozenset[str], field: str = "") -> Any:
    if isinstance(document, dict):
        return {name: _remove_users(value, erased_ids, name) for name, value in document.items()}
    if isinstance(document, list) and field == _TEST_USERS_FIELD:
        return [user_id for user_id in document if user_id not in erased_ids]
    if isinstance(document, list):
        return [_remove_users(value, erased_ids) for value in document]
    return document
