"""Publishes the users that an import has staged, and holds the dataset's lock only briefly."""

from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.datasets.aliases import move_alias_attributes
from ctxrec_service.datasets.changes import lock_dataset, record_change
from ctxrec_service.datasets.repository import get_dataset_by_id
from ctxrec_service.datasets.user_attributes import upsert_staged_users
from ctxrec_service.db.database import get_raw_connection
from ctxrec_service.imports.repository import get_erased_users

_DELETE_USERS = "DELETE FROM users WHERE dataset_id = $1 AND user_id = ANY($2::text[])"


async def publish_staged_users(connection: AsyncConnection, dataset_id: int, job_id: int) -> None:
    """Stores the staged users, except those erased since the upload of job `job_id`."""
    raw_connection = await get_raw_connection(connection)
    revision = (await get_dataset_by_id(connection, dataset_id)).revision
    erased_ids = set(await get_erased_users(connection, job_id))
    changed_count = await upsert_staged_users(raw_connection, dataset_id, erased_ids)
    await lock_dataset(raw_connection, dataset_id)
    # Applies the erasures and merges that committed during the upsert.
    newly_erased_ids = set(await get_erased_users(connection, job_id)) - erased_ids
    await raw_connection.execute(_DELETE_USERS, dataset_id, list(newly_erased_ids))
    await move_alias_attributes(raw_connection, dataset_id, revision)
    if changed_count:
        await record_change(raw_connection, dataset_id, "users")
