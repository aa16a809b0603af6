"""The SQL of exports: listing a dataset's users, and storing and purging their lists."""

from collections.abc import AsyncIterator, Collection
from itertools import islice
from typing import IO

import orjson
from sqlalchemy import func, or_, select, text, update
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.database import Database
from ctxrec_service.db.tables.jobs import job_files, jobs
from ctxrec_service.recommendations.schemas import EXPORT_FILE_NAME, EXPORT_JOB_KIND

EXPORT_CHUNK_USERS = 1_000
_EXPORT_LOCK_CLASS = int.from_bytes(b"rec")
_SELECT_NEXT_USERS = """
    SELECT user_id, count(*) FROM events WHERE dataset_id = $1 AND user_id > $2
    GROUP BY user_id ORDER BY user_id LIMIT $3"""
_SELECT_USERS_WITHOUT_EVENTS = text("""
    SELECT requested.id FROM unnest(CAST(:user_ids AS text[])) requested (id)
    LEFT JOIN LATERAL (
        SELECT true AS has_events FROM events
        WHERE dataset_id = :dataset_id AND user_id = requested.id ORDER BY time LIMIT 1
    ) first_event ON true
    WHERE has_events IS NULL""")


async def iterate_users(database: Database, dataset_id: int) -> AsyncIterator[dict[str, int]]:
    """Yields chunks of `{user_id: event_count}`, in order of `user_id`."""
    last_id = ""
    fetch = database.pool.fetch
    while rows := await fetch(_SELECT_NEXT_USERS, dataset_id, last_id, EXPORT_CHUNK_USERS):
        yield {row[0]: row[1] for row in rows}
        last_id = rows[-1][0]


async def store_export(
    connection: AsyncConnection, dataset_id: int, job_id: int, file: IO[bytes]
) -> int:
    """Stores the JSON Lines `file` without the users erased since, and returns the user count."""
    await _lock_exports(connection, dataset_id)
    file.seek(0)
    insert_chunk = job_files.insert().values(job_id=job_id, name=EXPORT_FILE_NAME)
    await connection.execute(insert_chunk, {"position": 0, "data": b""})
    user_count, position = 0, 0
    while lines := {
        orjson.loads(line)["user_id"]: line for line in islice(file, EXPORT_CHUNK_USERS)
    }:
        parameters = {"dataset_id": dataset_id, "user_ids": list(lines)}
        for user_id in await connection.scalars(_SELECT_USERS_WITHOUT_EVENTS, parameters):
            del lines[user_id]
        user_count, position = user_count + len(lines), position + 1
        data = b"".join(lines.values())
        await connection.execute(insert_chunk, {"position": position, "data": data})
    return user_count


async def delete_export_lines(
    connection: AsyncConnection, dataset_id: int, user_ids: Collection[str]
) -> None:
    """Deletes the lines of `user_ids` from every stored export of the dataset."""
    await _lock_exports(connection, dataset_id)
    prefixes = tuple(orjson.dumps({"user_id": user_id})[:-1] + b"," for user_id in user_ids)
    job_ids = select(jobs.c.id).filter_by(dataset_id=dataset_id, kind=EXPORT_JOB_KIND)
    has_user = or_(*(func.pg_catalog.position(job_files.c.data, prefix) > 0 for prefix in prefixes))
    query = select(job_files).where(job_files.c.job_id.in_(job_ids), has_user)
    for chunk in await connection.execute(query):
        lines = chunk.data.splitlines(keepends=True)
        await connection.execute(
            update(job_files)
            .filter_by(job_id=chunk.job_id, position=chunk.position)
            .values(data=b"".join(line for line in lines if not line.startswith(prefixes)))
        )


async def _lock_exports(connection: AsyncConnection, dataset_id: int) -> None:
    """Serializes storing and purging, so that one of the two removes an erased user's line."""
    await connection.execute(select(func.pg_advisory_xact_lock(_EXPORT_LOCK_CLASS, dataset_id)))
