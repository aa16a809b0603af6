"""Loads a dataset's events as a log, parsing the COPY stream while it arrives."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import pyarrow as pa
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.categorical import Categorical
from ctxrec.data.context_json import split_context_json
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.settings import LogSettings
from ctxrec.data.shuffle import ChunkWriter, partition_log
from ctxrec.limits import MAX_CONTEXT_KEYS
from ctxrec_service.datasets.changes import ALL_EVENT_IDS, get_added_id_ranges
from ctxrec_service.datasets.repository import Dataset, get_dataset_by_id
from ctxrec_service.db.copy import parse_copy_csv
from ctxrec_service.db.database import Database, get_raw_connection
from ctxrec_service.settings import Settings

BLOCK_BYTES = 4 * 2**20
# Each block has its own dictionary of ids. This many blocks are concatenated to share one.
BLOCKS_PER_CONCAT = 64
# Each key costs one column, so only this many of the most frequent keys are loaded.
MAX_LOADED_CONTEXT_KEYS = 2 * MAX_CONTEXT_KEYS

_DICTIONARY_STRING = pa.dictionary(pa.int32(), pa.string())
_COLUMN_TYPES = {
    "time": pa.float64(),
    "rating": pa.float32(),
    "value": pa.float32(),
    "user_id": _DICTIONARY_STRING,
    "item_id": _DICTIONARY_STRING,
    "event_type": _DICTIONARY_STRING,
    "context": _DICTIONARY_STRING,
}
_PLAIN_COLUMN_TYPES = {
    name: pa.string() if column_type == _DICTIONARY_STRING else column_type
    for name, column_type in _COLUMN_TYPES.items()
}
_SELECT_EVENTS = f"""SELECT {", ".join(_COLUMN_TYPES)} FROM events
    WHERE dataset_id = $1 AND id >= $2 AND id < $3 ORDER BY id"""


async def load_interactions(
    connection: AsyncConnection, dataset_id: int, *, after: int = 0, newest: int | None = None
) -> Interactions:
    """Returns the dataset's events in arrival order: by default, all of them.

    Args:
        connection: A connection from `Database.snapshot`.
        after: Only events added after this revision.
        newest: Only this many of the last events to arrive. Ignored with `after`.
    """
    raw_connection, ranges = await get_raw_connection(connection), [ALL_EVENT_IDS]
    if after:
        ranges = await get_added_id_ranges(raw_connection, dataset_id, after)
    elif newest and newest < (await get_dataset_by_id(connection, dataset_id)).event_count:
        query = "SELECT id FROM events WHERE dataset_id = $1 ORDER BY id DESC OFFSET $2 LIMIT 1"
        first_id = await raw_connection.fetchval(query, dataset_id, newest) + 1
        ranges = [range(first_id, ALL_EVENT_IDS.stop)]
    return await load_id_ranges(connection, dataset_id, ranges)


async def find_id_ranges_at(
    connection: AsyncConnection, dataset_id: int, revision: int, highest_id: int
) -> list[range]:
    """Returns the ids added up to `revision`. `highest_id` covers pruned change rows."""
    later = await get_added_id_ranges(await get_raw_connection(connection), dataset_id, revision)
    excluded = [range(0), *later, range(ALL_EVENT_IDS.stop, ALL_EVENT_IDS.stop)]
    return [
        range(left.stop, min(right.start, highest_id + 1)) for left, right in pairwise(excluded)
    ]


async def load_id_ranges(
    connection: AsyncConnection, dataset_id: int, ranges: list[range]
) -> Interactions:
    """Returns the dataset's events whose ids are in the sorted `ranges`."""
    dataset = await get_dataset_by_id(connection, dataset_id)
    return await asyncio.to_thread(await _read_into_memory(connection, dataset, ranges))


async def load_log(
    database: Database, dataset_id: int, settings: Settings | None
) -> tuple[Dataset, Log]:
    """Returns the dataset and all its events, from one snapshot."""
    async with database.snapshot() as connection:
        dataset = await get_dataset_by_id(connection, dataset_id)
        finish_log = await read_log(connection, dataset, settings)
    return dataset, await asyncio.to_thread(finish_log)


async def read_log(
    connection: AsyncConnection,
    dataset: Dataset,
    settings: Settings | None,
    ranges: Sequence[range] = (ALL_EVENT_IDS,),
) -> Callable[[], Log]:
    """Like `load_id_ranges`, but a log above `settings.partition_events` is partitioned.

    Returns a blocking function that finishes the log, to call once the transaction has ended.
    """
    if settings is None or dataset.event_count <= settings.partition_events:
        return await _read_into_memory(connection, dataset, ranges)
    settings.data_dir.mkdir(parents=True, exist_ok=True)
    writer = ChunkWriter(settings.data_dir, pa.schema(_PLAIN_COLUMN_TYPES))

    def write_rows(rows: bytearray) -> None:
        writer.write(parse_copy_csv(rows, _PLAIN_COLUMN_TYPES))

    def encode(table: pa.Table) -> Interactions:
        chunks = {name: _encode_column(table[name], name).chunks for name in _COLUMN_TYPES}
        return _build_interactions(chunks, dataset.settings)

    await _copy_events(connection, dataset.id, ranges, write_rows)
    return partial(partition_log, writer.finish(), encode, settings.partition_events)


async def _read_into_memory(
    connection: AsyncConnection, dataset: Dataset, ranges: Sequence[range]
) -> Callable[[], Interactions]:
    columns = _Columns()
    await _copy_events(connection, dataset.id, ranges, columns.parse)
    return partial(_build_interactions, columns.chunks, dataset.settings)


def _encode_column(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    column = column.cast(_PLAIN_COLUMN_TYPES[name])
    return column.dictionary_encode() if _COLUMN_TYPES[name] == _DICTIONARY_STRING else column


async def _copy_events(
    connection: AsyncConnection,
    dataset_id: int,
    ranges: Sequence[range],
    parse: Callable[[bytearray], None],
) -> None:
    raw_connection, parser = await get_raw_connection(connection), _BlockParser(parse)
    # Forces a primary key scan, which is in arrival order. A large sort would spill to disk.
    await raw_connection.execute("SET LOCAL enable_sort = off")
    for ids in ranges:
        await raw_connection.copy_from_query(
            _SELECT_EVENTS, dataset_id, ids.start, ids.stop, output=parser.receive, format="csv"
        )
    await raw_connection.execute("SET LOCAL enable_sort TO DEFAULT")
    await parser.finish()


class _BlockParser:
    """Parses one block of rows in a thread while the next arrives. COPY delivers whole rows."""

    def __init__(self, parse: Callable[[bytearray], None]) -> None:
        self._parse = parse
        self._buffer = bytearray()
        self._parse_task: asyncio.Task[None] | None = None

    async def receive(self, rows: bytes) -> None:
        self._buffer += rows
        if len(self._buffer) >= BLOCK_BYTES:
            await self._flush()

    async def finish(self) -> None:
        await self._flush()
        await self._flush()  # waits for the last block

    async def _flush(self) -> None:
        if self._parse_task:
            await self._parse_task
        rows, self._buffer = self._buffer, bytearray()
        self._parse_task = (
            asyncio.create_task(asyncio.to_thread(self._parse, rows)) if rows else None
        )


class _Columns:
    def __init__(self) -> None:
        self.chunks: dict[str, list[pa.Array]] = {name: [] for name in _COLUMN_TYPES}
        self._block_count = 0

    def parse(self, rows: bytearray) -> None:
        table = parse_copy_csv(rows, _COLUMN_TYPES)
        self._block_count += 1
        for name, chunks in self.chunks.items():
            chunks.append(table[name].combine_chunks())
            if self._block_count % BLOCKS_PER_CONCAT == 0:
                chunks[-BLOCKS_PER_CONCAT:] = [pa.concat_arrays(chunks[-BLOCKS_PER_CONCAT:])]


def _build_interactions(columns: dict[str, list[pa.Array]], settings: LogSettings) -> Interactions:
    def pop_column(name: str) -> pa.ChunkedArray:
        """Frees each column once it is converted, so that the events are never in memory twice."""
        pa.default_memory_pool().release_unused()
        return pa.chunked_array(columns.pop(name), _COLUMN_TYPES[name])

    ratings, values = (
        column.to_numpy() if column.null_count < len(column) else None
        for column in map(pop_column, ("rating", "value"))
    )
    context = _split_contexts(pop_column("context"))
    users, items, event_types = [
        Categorical.from_values(pop_column(name)) for name in ("user_id", "item_id", "event_type")
    ]
    times = pop_column("time").to_numpy()
    pa.default_memory_pool().release_unused()
    return Interactions.from_arrays(
        users,
        items,
        times,
        event_types=event_types,
        ratings=ratings,
        values=values,
        context=context,
        settings=settings,
    )


def _split_contexts(documents: pa.ChunkedArray) -> dict[str, Categorical]:
    if documents.null_count == len(documents):
        return {}
    return split_context_json(Categorical.from_values(documents), MAX_LOADED_CONTEXT_KEYS)
