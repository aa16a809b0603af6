"""The change log of a dataset.

Every change commits under the dataset's lock, so revisions increase in commit order, without gaps.
"""

from datetime import timedelta
from typing import Literal

from sqlalchemy import ColumnElement, Table, exists, text
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.database import RawConnection
from ctxrec_service.db.tables.datasets import dataset_changes
from ctxrec_service.errors import NotFoundError

# A `corrected` change may have altered the time of a stored event.
ChangeKind = Literal["added", "removed", "corrected", "merged", "settings", "users", "attributes"]

CHANGE_RETENTION = timedelta(hours=6)
ALL_EVENT_IDS = range(2**63 - 1)
IMPORT_ID_BLOCK_SIZE = 2**32
# A build ignores the attributes of fewer items or users.
_MIN_ATTRIBUTE_ROWS = 20

# An import requests the dataset's lock while it holds row locks, so the lock holder must not wait
# long for rows. lock_timeout is below deadlock_timeout, so the import is never the one aborted. The
# idle timeout releases the lock if the holder's host disappears.
LOCK_DATASET = """
    SELECT locked.*, set_config('lock_timeout', '500ms', true),
           set_config('idle_in_transaction_session_timeout', '30s', true)
    FROM (SELECT id, settings ->> 'timezone' AS timezone FROM datasets
          WHERE {key} = $1 FOR NO KEY UPDATE) locked"""

_LATEST_CHANGE = (
    "SELECT * FROM dataset_changes WHERE dataset_id = $1 ORDER BY revision DESC LIMIT 1"
)

# The highest event id that is used or reserved in dataset $1.
LAST_EVENT_ID = f"""
    SELECT greatest(reserved_event_id,
                    (SELECT highest_event_id FROM ({_LATEST_CHANGE}) latest)) AS id
    FROM datasets WHERE id = $1"""


def build_record_change_sql(change: str) -> str:
    """Returns SQL that appends a change to the log of dataset $1, and returns its revision.

    `change` is a query for one row: kind, change in the event count, first and last added id.
    """
    return f"""
        INSERT INTO dataset_changes (dataset_id, revision, kind, first_event_id, last_event_id,
                                     highest_event_id, event_count)
        SELECT $1, coalesce(revision, 0) + 1, change.kind, first_id, last_id,
               greatest(highest_event_id, last_id, 0), coalesce(event_count, 0) + count_change
        FROM ({change}) change(kind, count_change, first_id, last_id)
        LEFT JOIN ({_LATEST_CHANGE}) latest ON true
        RETURNING revision"""


_RECORD_CHANGE = build_record_change_sql("SELECT $2::text, $3::bigint, $4::bigint, $5::bigint")


async def lock_dataset(connection: RawConnection, dataset_id: int) -> None:
    """Blocks other writers until the transaction ends. Raises NotFoundError if it is deleted."""
    if not await connection.fetchrow(LOCK_DATASET.format(key="id"), dataset_id):
        raise NotFoundError("The dataset has been deleted")


async def record_change(
    connection: RawConnection,
    dataset_id: int,
    kind: ChangeKind,
    count_change: int = 0,
    added_ids: range | None = None,
) -> int:
    """Appends to the change log and returns the new revision. Requires the dataset's lock."""
    first_id, last_id = (added_ids[0], added_ids[-1]) if added_ids else (None, None)
    return int(
        await connection.fetchval(_RECORD_CHANGE, dataset_id, kind, count_change, first_id, last_id)
    )


async def count_attribute_writes(
    connection: RawConnection, dataset_id: int, resource: Literal["items", "users"], row_count: int
) -> None:
    """Records an `attributes` change, which causes a rebuild, each time the total doubles.

    So models learn from a bulk load, while a steady stream of edits causes few rebuilds.
    """
    total, event_count = await connection.fetchrow(  # type: ignore[misc]
        f"""INSERT INTO attribute_writes AS stored VALUES ($1, $2, $3)
            ON CONFLICT (dataset_id, resource) DO UPDATE SET row_count = stored.row_count + $3
            RETURNING row_count, (SELECT event_count FROM ({_LATEST_CHANGE}) latest)""",
        dataset_id,
        resource,
        row_count,
    )
    before, after = (count // _MIN_ATTRIBUTE_ROWS for count in (total - row_count, total))
    if event_count and after.bit_length() > before.bit_length():
        await lock_dataset(connection, dataset_id)
        await record_change(connection, dataset_id, "attributes")


async def reserve_event_ids(connection: RawConnection, dataset_id: int) -> int:
    """Reserves IMPORT_ID_BLOCK_SIZE event ids, so that an import can write without the lock.

    Returns the first reserved id.
    """
    await lock_dataset(connection, dataset_id)
    last_id: int = await connection.fetchval(LAST_EVENT_ID, dataset_id)
    await connection.execute(
        "UPDATE datasets SET reserved_event_id = $2 WHERE id = $1",
        dataset_id,
        last_id + IMPORT_ID_BLOCK_SIZE,
    )
    return last_id + 1


async def get_added_id_ranges(
    connection: RawConnection, dataset_id: int, after: int, through: int | None = None
) -> list[range]:
    """Returns the ids added in revisions (after, through], as sorted and coalesced ranges."""
    rows = await connection.fetch(
        """SELECT lower(ids), upper(ids) FROM unnest((
               SELECT range_agg(int8range(first_event_id, last_event_id, '[]'))
               FROM dataset_changes WHERE dataset_id = $1 AND kind = 'added'
                AND revision > $2 AND (revision <= $3 OR $3 IS NULL))) ids""",
        dataset_id,
        after,
        through,
    )
    return [range(*row) for row in rows]


def build_invalidated_condition(
    cache: Table, condition: ColumnElement[bool]
) -> ColumnElement[bool]:
    """Returns a condition that is true for the stale rows of the table `cache`.

    A row is stale if a change after its `revision` meets `condition`, or has been pruned.
    """
    same_dataset = dataset_changes.c.dataset_id == cache.c.dataset_id
    has_later_change = exists().where(same_dataset, dataset_changes.c.revision > cache.c.revision)
    has_next_change = exists().where(
        same_dataset, dataset_changes.c.revision == cache.c.revision + 1
    )
    return has_later_change.where(condition) | (has_later_change & ~has_next_change)


async def prune_changes(connection: AsyncConnection) -> None:
    """Deletes changes older than CHANGE_RETENTION, except the last, which holds the totals."""
    statement = """
        DELETE FROM dataset_changes change USING datasets, LATERAL (
            SELECT revision FROM dataset_changes
            WHERE dataset_id = datasets.id AND created_at < now() - CAST(:retention AS interval)
            ORDER BY revision DESC LIMIT 1) last_expired
        WHERE change.dataset_id = datasets.id AND change.revision < last_expired.revision"""
    await connection.execute(text(statement), {"retention": CHANGE_RETENTION})
