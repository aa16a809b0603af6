"""Returns the disk space of deleted events to the operating system, while `events` stays in use.

VACUUM truncates only the empty pages at the end of a table, and never shrinks an index. So rows are
first moved from the end into the free space, and sparse indexes are rebuilt concurrently.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import asyncpg

from ctxrec_service.db.database import Database, RawConnection
from ctxrec_service.db.maintenance import execute_outside_transaction, wait_for_older_snapshots

MIN_EXCESS_BYTES = 8 * 2**20
MOVED_PAGES_PER_BATCH = 64
_MIN_EXCESS_FRACTION = 0.15
# Sizes in normal use, relative to the live rows' bytes. A split leaves index pages half full.
_NORMAL_HEAP_RATIO, _NORMAL_INDEX_RATIO = 1.2, 2.0
# A compaction moves rows down to this size, and rebuilds the indexes above this size.
_TARGET_HEAP_RATIO, _TARGET_INDEX_RATIO = 1.12, 1.5
_SAMPLED_PAGES = 5_000
_RETRY_SECONDS = 0.5
_MOVE_LOCK_CLASS = int.from_bytes(b"mov")

# The approximate bytes of one row in the table and in each index, with its line pointer.
_ROW_BYTES = {
    "events": "pg_column_size(events.*) + 8",
    "events_pkey": "28",
    "events_by_user": "pg_column_size(user_id) + 44",
    "events_by_event_id": "pg_column_size(event_id) + 20",
    "events_by_recommendation": "CASE WHEN recommendation_id IS NOT NULL THEN 28 END",
}
_SUM_SAMPLE_BYTES = f"""
    SELECT {", ".join(f"coalesce(sum({size}), 0)" for size in _ROW_BYTES.values())}
    FROM events TABLESAMPLE SYSTEM ($1)"""
_SELECT_SIZES = """
    SELECT array_agg(pg_relation_size(name::regclass) ORDER BY ordinal),
           current_setting('block_size')::int, quote_ident(current_schema())
    FROM unnest($1::text[]) WITH ORDINALITY relations(name, ordinal)"""
# An interrupted REINDEX CONCURRENTLY leaves these, and every write still updates them.
_SELECT_INVALID_INDEXES = """
    SELECT quote_ident(relname) FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE indrelid = 'events'::regclass AND NOT indisvalid AND relname ~ '_cc(new|old)[0-9]*$'"""
# The lock timeout is below that of a dataset's lock holder, so a conflict aborts the move.
_BEGIN_MOVE = f"""
    SELECT pg_try_advisory_xact_lock({_MOVE_LOCK_CLASS}, 'events'::regclass::int),
           set_config('lock_timeout', '100ms', true), set_config('enable_seqscan', 'off', true),
           set_config('synchronous_commit', 'off', true)"""
# An updated row stays in its page while that has space, and otherwise goes to the first free page.
_MOVE_ROWS = """
    WITH moved AS (UPDATE events SET rating = rating WHERE ctid >= $1 AND ctid < $2 RETURNING ctid)
    SELECT max(ctid) FROM moved"""


class _NoFreeSpaceError(Exception):
    """A row has moved towards the end of the table."""


@dataclass(frozen=True)
class RelationSize:
    file_bytes: int
    live_bytes: float
    """Estimated from a sample of pages. The rows of a running import do not count."""

    def get_excess_bytes(self, ratio: float) -> float:
        return max(self.file_bytes - ratio * self.live_bytes, 0)


@dataclass(frozen=True)
class EventStorage:
    """The state of `events` on disk. `schema` and the index names are quoted for SQL."""

    schema: str
    page_bytes: int
    heap: RelationSize
    indexes: dict[str, RelationSize]
    invalid_indexes: list[str]

    @property
    def file_bytes(self) -> int:
        return sum(size.file_bytes for size in (self.heap, *self.indexes.values()))

    @property
    def needs_compaction(self) -> bool:
        excess_bytes = self.heap.get_excess_bytes(_NORMAL_HEAP_RATIO) + sum(
            size.get_excess_bytes(_NORMAL_INDEX_RATIO) for size in self.indexes.values()
        )
        threshold = max(MIN_EXCESS_BYTES, _MIN_EXCESS_FRACTION * self.file_bytes)
        return excess_bytes > threshold or bool(self.invalid_indexes)


async def block_row_moves(connection: RawConnection) -> None:
    """Keeps compaction from changing any event's `ctid` until the transaction ends."""
    await connection.execute(
        f"SELECT pg_advisory_xact_lock_shared({_MOVE_LOCK_CLASS}, 'events'::regclass::int)"
    )


async def measure_storage(connection: RawConnection) -> EventStorage:
    [(file_sizes, page_bytes, schema)] = await connection.fetch(_SELECT_SIZES, list(_ROW_BYTES))
    fraction = min(_SAMPLED_PAGES * page_bytes / max(file_sizes[0], 1), 1)
    [sample_sizes] = await connection.fetch(_SUM_SAMPLE_BYTES, 100 * fraction)
    sizes = {
        name: RelationSize(file_bytes, sample_bytes / fraction)
        for name, file_bytes, sample_bytes in zip(_ROW_BYTES, file_sizes, sample_sizes, strict=True)
    }
    invalid_indexes = [row[0] for row in await connection.fetch(_SELECT_INVALID_INDEXES)]
    return EventStorage(schema, page_bytes, sizes.pop("events"), sizes, invalid_indexes)


async def compact_events(
    database: Database, report_progress: Callable[[float], None]
) -> dict[str, int]:
    """Returns the bytes on disk before and after. It may be interrupted at any point."""
    execute = partial(execute_outside_transaction, database)
    await wait_for_older_snapshots(database)
    before = await database.run_transaction(measure_storage)
    schema = before.schema
    for name in before.invalid_indexes:
        await execute(f"DROP INDEX CONCURRENTLY IF EXISTS {schema}.{name}")
    # Cleaning the indexes would be wasted on those that are rebuilt below.
    await execute(f"VACUUM (INDEX_CLEANUP off, TRUNCATE off) {schema}.events")
    await _move_rows_down(database, before, lambda fraction: report_progress(0.7 * fraction))
    for name, size in (await database.run_transaction(measure_storage)).indexes.items():
        if size.get_excess_bytes(_TARGET_INDEX_RATIO) > MIN_EXCESS_BYTES / 8:
            await execute(f"REINDEX INDEX CONCURRENTLY {schema}.{name}")
    await wait_for_older_snapshots(database)
    await execute(f"VACUUM (INDEX_CLEANUP on) {schema}.events")
    after = await database.run_transaction(measure_storage)
    return {"bytes_before": before.file_bytes, "bytes_after": after.file_bytes}


async def _move_rows_down(
    database: Database, storage: EventStorage, report_progress: Callable[[float], None]
) -> None:
    """Empties the pages beyond the table's target size, starting with the last."""
    target_page_count = math.ceil(_TARGET_HEAP_RATIO * storage.heap.live_bytes / storage.page_bytes)
    query = "SELECT pg_relation_size('events') / $1"
    [(page_count,)] = await database.pool.fetch(query, storage.page_bytes)
    stop_pages = range(page_count, target_page_count, -MOVED_PAGES_PER_BATCH)
    with suppress(_NoFreeSpaceError):
        for index, stop in enumerate(stop_pages):
            pages = range(max(stop - MOVED_PAGES_PER_BATCH, target_page_count), stop)
            while not await _try_empty_pages(database, pages):  # noqa: ASYNC110
                await asyncio.sleep(_RETRY_SECONDS)
            report_progress(index / len(stop_pages))


async def _try_empty_pages(database: Database, pages: range) -> bool:
    """Returns False, with no row moved, if another transaction holds a conflicting lock."""
    start, stop = (pages.start, 0), (pages.stop, 0)

    async def move_rows(connection: RawConnection) -> bool:
        if not await connection.fetchval(_BEGIN_MOVE):
            return False
        while (highest := await connection.fetchval(_MOVE_ROWS, start, stop)) and highest >= start:
            if highest >= stop:
                raise _NoFreeSpaceError
        return True

    try:
        return await database.run_transaction(move_rows)
    except asyncpg.LockNotAvailableError:
        return False
