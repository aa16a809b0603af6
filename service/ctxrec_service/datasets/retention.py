"""Deletes expired events without scanning the others.

`event_blocks` has the earliest time in each block of event ids. Unlike an index on `time`, it costs
writers nothing: each expiry first adds the events that the change log lists since the last one.
"""

from functools import partial

from ctxrec_service.datasets.changes import (
    ALL_EVENT_IDS,
    get_added_id_ranges,
    lock_dataset,
    record_change,
)
from ctxrec_service.datasets.compaction import block_row_moves
from ctxrec_service.datasets.repository import block_dataset_deletion
from ctxrec_service.db.database import Database, RawConnection, get_raw_connection
from ctxrec_service.db.sql_text import parse_row_count

# Stored blocks depend on this value.
BLOCK_SIZE = 256
BLOCKS_PER_BATCH = 128


# The blocks' revision is NULL unless the change log has every later event time.
_SELECT_REVISIONS = """
    SELECT (SELECT coalesce(max(revision), 0) FROM dataset_changes WHERE dataset_id = $1), (
        SELECT revision FROM event_block_revisions blocks WHERE dataset_id = $1 AND (
            SELECT min(revision) = blocks.revision + 1 AND bool_and(kind <> 'corrected')
            FROM dataset_changes WHERE dataset_id = $1 AND revision > blocks.revision
        ) IS NOT false)"""
_ADD_BLOCKS = f"""
    INSERT INTO event_blocks AS stored
    SELECT $1, id - id % {BLOCK_SIZE}, min(time) FROM events
    WHERE dataset_id = $1 AND id >= $2 AND id < $3 GROUP BY 2 ORDER BY 2
    ON CONFLICT (dataset_id, first_event_id) DO UPDATE SET min_time = excluded.min_time
    WHERE excluded.min_time < stored.min_time"""
_STORE_REVISION = """
    INSERT INTO event_block_revisions SELECT id, $2 FROM datasets WHERE id = $1
    ON CONFLICT (dataset_id) DO UPDATE SET revision = excluded.revision"""
_SELECT_EXPIRED_BLOCKS = """
    SELECT first_event_id FROM event_blocks
    WHERE dataset_id = $1 AND min_time < $2 AND first_event_id >= $3
    ORDER BY first_event_id LIMIT $4"""
_DELETE_FROM_BLOCKS = f"""
    WITH scanned AS MATERIALIZED (
        SELECT first_id, block.* FROM unnest($3::bigint[]) first_id, LATERAL (
            SELECT array_agg(ctid) FILTER (WHERE time < $2) AS expired_rows,
                   min(time) FILTER (WHERE time >= $2) AS min_time
            FROM events
            WHERE dataset_id = $1 AND id >= first_id AND id < first_id + {BLOCK_SIZE}) block
    ), updated_blocks AS (
        INSERT INTO event_blocks SELECT $1, first_id, min_time FROM scanned
        WHERE min_time IS NOT NULL
        ON CONFLICT (dataset_id, first_event_id) DO UPDATE SET min_time = excluded.min_time
    ), emptied_blocks AS (
        DELETE FROM event_blocks WHERE dataset_id = $1
            AND first_event_id = ANY(ARRAY(SELECT first_id FROM scanned WHERE min_time IS NULL)))
    DELETE FROM events WHERE ctid = ANY(ARRAY(SELECT unnest(expired_rows) FROM scanned))"""


async def delete_expired_events(database: Database, dataset_id: int, cutoff: float) -> int:
    """Deletes the events with a time before `cutoff`, and returns their number.

    Commits every BLOCKS_PER_BATCH blocks, so that other writers can take the lock in between.
    """
    await _update_blocks(database, dataset_id)
    deleted_count = next_id = 0
    while rows := await database.pool.fetch(
        _SELECT_EXPIRED_BLOCKS, dataset_id, cutoff, next_id, BLOCKS_PER_BATCH
    ):
        first_ids = [row[0] for row in rows]
        deleted_count += await database.run_transaction(
            partial(_delete_from_blocks, dataset_id, cutoff, first_ids)
        )
        next_id = first_ids[-1] + BLOCK_SIZE
    return deleted_count


async def _update_blocks(database: Database, dataset_id: int) -> None:
    # One snapshot, so that no change is pruned between the two queries.
    async with database.snapshot() as snapshot:
        connection = await get_raw_connection(snapshot)
        [(revision, block_revision)] = await connection.fetch(_SELECT_REVISIONS, dataset_id)
        ranges = [ALL_EVENT_IDS]
        if block_revision is not None:
            ranges = await get_added_id_ranges(connection, dataset_id, block_revision)
    async with database.engine.begin() as transaction:
        if not await block_dataset_deletion(transaction, id=dataset_id):
            return
        connection = await get_raw_connection(transaction)
        for ids in ranges:
            await connection.execute(_ADD_BLOCKS, dataset_id, ids.start, ids.stop)
        await connection.execute(_STORE_REVISION, dataset_id, revision)


async def _delete_from_blocks(
    dataset_id: int, cutoff: float, first_ids: list[int], connection: RawConnection
) -> int:
    await block_row_moves(connection)
    await lock_dataset(connection, dataset_id)
    await connection.execute("SET LOCAL enable_seqscan = off")
    status = await connection.execute(_DELETE_FROM_BLOCKS, dataset_id, cutoff, first_ids)
    if deleted_count := parse_row_count(status):
        await record_change(connection, dataset_id, "removed", -deleted_count)
    return deleted_count
