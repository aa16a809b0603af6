"""SQL access to users: upserts and lists them, and erases a user or a context key."""

import json
from collections.abc import AsyncIterator

from sqlalchemy import RowMapping, Text, cast, delete, select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.users import User
from ctxrec_service.datasets.aliases import resolve_user
from ctxrec_service.datasets.changes import lock_dataset, record_change
from ctxrec_service.datasets.impressions import delete_user_impressions
from ctxrec_service.datasets.repository import DELETE_BATCH_SIZE
from ctxrec_service.datasets.user_attributes import stage_users, upsert_staged_users
from ctxrec_service.db.database import Database, get_raw_connection
from ctxrec_service.db.pagination import Page
from ctxrec_service.db.tables.events import build_context_digest, events
from ctxrec_service.db.tables.users import user_aliases, users
from ctxrec_service.imports.repository import notify_running_imports
from ctxrec_service.jobs.files import write_file
from ctxrec_service.jobs.queue import enqueue_job
from ctxrec_service.users.schemas import Erasure

# The erased ids are in a job file, which is deleted when the job ends. Job parameters are retained.
USERS_FILE = "users"

_FIND_EVENTS = f"""
    SELECT ARRAY(SELECT id FROM events WHERE dataset_id = $1 AND id > $2 AND context ? $3
                 ORDER BY id LIMIT {DELETE_BATCH_SIZE // 4})"""
# Storing the old digest preserves identity: events do not collide, and a retry is a duplicate.
_REMOVE_KEY = f"""
    UPDATE events
    SET context = nullif(context - $3::text, '{{}}'), context_digest = {build_context_digest()}
    WHERE dataset_id = $1 AND id = ANY($2::bigint[])"""


async def upsert_users(
    connection: AsyncConnection, dataset_id: int, chunks: AsyncIterator[list[User]]
) -> int:
    """Stores the users of one or more `chunks`, and returns the number of entries."""
    raw_connection = await get_raw_connection(connection)
    entry_count = 0
    async for chunk in chunks:
        await stage_users(raw_connection, chunk)
        entry_count += len(chunk)
    await lock_dataset(raw_connection, dataset_id)
    if await upsert_staged_users(raw_connection, dataset_id):
        await record_change(raw_connection, dataset_id, "users")
    return entry_count


async def list_users(
    connection: AsyncConnection, dataset_id: int, page: Page, user_ids: list[str] | None
) -> tuple[list[RowMapping], str | None]:
    """Returns a page of `user_id` and `json` (the attributes), and the next cursor."""
    query = select(users.c.user_id, cast(users.c.attributes, Text).label("json")).where(
        users.c.dataset_id == dataset_id
    )
    if user_ids:
        merged_ids = await connection.scalars(
            select(user_aliases.c.user_id).where(
                user_aliases.c.dataset_id == dataset_id, user_aliases.c.alias.in_(user_ids)
            )
        )
        query = query.where(users.c.user_id.in_([*user_ids, *merged_ids]))
    return await page.fetch(connection, query, users.c.user_id, large_column="json")


async def erase_user(connection: AsyncConnection, dataset_id: int, user_id: str) -> Erasure:
    """Deletes the user's events, attributes and aliases, and enqueues the purge job.

    The job runs even for a user without events, since a model may contain events deleted earlier.
    """
    raw_connection = await get_raw_connection(connection)
    await lock_dataset(raw_connection, dataset_id)
    user_id = await resolve_user(connection, dataset_id, user_id)
    user_filter = {"dataset_id": dataset_id, "user_id": user_id}
    delete_aliases = delete(user_aliases).filter_by(**user_filter).returning(user_aliases.c.alias)
    user_ids = [user_id, *await connection.scalars(delete_aliases)]
    deleted_count = (await connection.execute(delete(events).filter_by(**user_filter))).rowcount
    attribute_rows = (await connection.execute(delete(users).filter_by(**user_filter))).rowcount
    revision = await record_change(raw_connection, dataset_id, "removed", -deleted_count)
    deleted_count += await delete_user_impressions(raw_connection, dataset_id, user_ids)
    params = {"revision": revision, "deleted": deleted_count}
    job = await enqueue_job(connection, "purge", dataset_id, params, key=f"purge:{dataset_id}")
    await write_file(connection, int(job.id), USERS_FILE, [json.dumps(user_ids).encode()])
    await notify_running_imports(connection, dataset_id, user_ids, int(job.id))
    found = deleted_count > 0 or attribute_rows > 0 or len(user_ids) > 1
    return Erasure(**dict(job), found=found, deleted=deleted_count)


async def remove_context_key(database: Database, dataset_id: int, key: str) -> int:
    """Removes `key` from every event, and returns the number of updated events.

    Commits in batches, so that other writers wait for the dataset's lock only briefly.
    """
    updated_count, last_id = 0, 0
    while True:
        async with database.engine.begin() as connection:
            raw_connection = await get_raw_connection(connection)
            ids = await raw_connection.fetchval(_FIND_EVENTS, dataset_id, last_id, key)
            await lock_dataset(raw_connection, dataset_id)
            await raw_connection.execute(_REMOVE_KEY, dataset_id, ids, key)
            # Recorded even for no events: a model may contain the key from events deleted earlier.
            await record_change(raw_connection, dataset_id, "removed")
        if not ids:
            return updated_count
        updated_count, last_id = updated_count + len(ids), ids[-1]
