"""SQL access to import jobs, for erasure and for the import itself."""

import json
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Row, insert, select, update
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.database import Database
from ctxrec_service.db.tables.imports import imports
from ctxrec_service.db.tables.jobs import job_files, jobs
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.queue import UNFINISHED, wait_for_jobs

ERASED_USERS_FILE = "erased"


async def notify_running_imports(
    connection: AsyncConnection, dataset_id: int, user_ids: list[str], purge_id: int
) -> None:
    """Adds the erased users to a file of each unfinished import, which then skips them."""
    query = select(jobs.c.id).filter_by(dataset_id=dataset_id, kind="import").where(UNFINISHED)
    values = {
        "name": ERASED_USERS_FILE,
        "position": purge_id % 2**31,
        "data": json.dumps(user_ids).encode(),
    }
    for job_id in await connection.scalars(query.with_for_update(read=True)):
        await connection.execute(insert(job_files).values(job_id=job_id, **values))


async def get_erased_users(connection: AsyncConnection, job_id: int) -> list[str]:
    """Returns the users that were erased since the import was uploaded."""
    query = select(job_files.c.data).filter_by(job_id=job_id, name=ERASED_USERS_FILE)
    return [user_id for chunk in await connection.scalars(query) for user_id in json.loads(chunk)]


async def wait_for_earlier_imports(job: JobContext) -> Sequence[Row[Any]]:
    """Returns the import jobs enqueued before `job`, once all have ended."""
    is_earlier_import = (
        (jobs.c.dataset_id == job.dataset_id) & (jobs.c.kind == "import") & (jobs.c.id < job.id)
    )
    await wait_for_jobs(job.database, is_earlier_import)
    async with job.database.engine.connect() as connection:
        return (await connection.execute(select(jobs).where(is_earlier_import))).all()


async def update_import_job(database: Database, job_id: int, **values: object) -> None:
    async with database.engine.begin() as connection:
        await connection.execute(update(jobs).filter_by(id=job_id).values(values))


async def record_import(
    connection: AsyncConnection, dataset_id: int, job_id: int, event_ids: range
) -> None:
    """Stores the import's range of event ids, by which its events can be deleted later."""
    await connection.execute(
        insert(imports).values(
            dataset_id=dataset_id,
            job_id=job_id,
            first_event_id=event_ids.start,
            last_event_id=event_ids.stop - 1,
        )
    )


async def has_generated_event_ids(database: Database, dataset_id: int, file_digest: str) -> bool:
    """Whether any stored `event_id` has the form `{file_digest}-{line}`."""
    # "." is the character after "-", so this is an index range scan for the prefix.
    query = """SELECT EXISTS (SELECT FROM events
        WHERE dataset_id = $1 AND event_id > $2 || '-' AND event_id < $2 || '.')"""
    return bool(await database.pool.fetchval(query, dataset_id, file_digest))
