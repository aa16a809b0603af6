"""Regroups chunks of rows on disk by the hash of a column, into partitions of a given size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import PartitionedLog
from ctxrec.kernels.arrays import Array, Int32Array, Int64Array, lengths_to_indptr
from ctxrec.kernels.jit import kernel, u32
from ctxrec.kernels.sorting import argsort_by_group, count_codes
from ctxrec.partitions.disk import DiskPartitions, run_tasks

_CHUNK_ROWS = 500_000
# A partition is a range of buckets, chosen once the size of each bucket is known.
_BUCKET_COUNT = 2**14


class ChunkWriter:
    """Appends rows to a temporary file in `directory`, in chunks of a bounded size."""

    def __init__(self, directory: Path | None, schema: pa.Schema) -> None:
        self._chunks = DiskPartitions[pa.Table](directory)
        self._empty = schema.empty_table()
        self._pending = self._empty

    def write(self, table: pa.Table) -> None:
        self._pending = pa.concat_tables([self._pending, table])
        if len(self._pending) >= _CHUNK_ROWS:
            self._flush()

    def finish(self) -> DiskPartitions[pa.Table]:
        """Returns the chunks. In each, a column with no value has the null type."""
        if len(self._pending) or not len(self._chunks):
            self._flush()
        return self._chunks

    def _flush(self) -> None:
        table, self._pending = self._pending, self._empty
        columns = [pa.nulls(len(c)) if 0 < c.null_count == len(c) else c for c in table.columns]
        self._chunks.append(pa.table(columns, table.column_names).combine_chunks())


@dataclass(frozen=True)
class Shuffle:
    chunks: DiskPartitions[tuple[pa.Table, Int64Array]]
    """Each chunk's rows by bucket, and the first row of each bucket."""
    boundaries: Int64Array
    """Partition p has the buckets `boundaries[p]:boundaries[p + 1]`."""

    @classmethod
    def create(cls, chunks: DiskPartitions[pa.Table], column: str, max_rows: int) -> Shuffle:
        """Partitions have similar sizes, of about `max_rows` at most."""
        sorted_chunks = chunks.map(_sort_by_bucket, column)
        offsets = sorted_chunks.sum(lambda chunk: chunk[1])
        count = -(-int(offsets[-1]) // max_rows)
        starts = np.searchsorted(offsets, np.arange(1, count) * offsets[-1] / count)
        return cls(sorted_chunks, np.unique(np.r_[0, starts, _BUCKET_COUNT]))

    def collect[R](self, task: Callable[[pa.Table], R]) -> Iterator[R]:
        """Yields `task` of each partition. Rows with equal values keep their order."""
        indices = range(len(self.boundaries) - 1)
        return run_tasks(lambda index: task(self._read_partition(index)), indices)

    def _read_partition(self, index: int) -> pa.Table:
        tables = []
        for table, offsets in map(self.chunks.get, range(len(self.chunks))):
            start, stop = offsets[self.boundaries[index : index + 2]]
            tables.append(_copy_rows(table, start, stop))
        return pa.concat_tables(tables, promote_options="default")


def partition_log(
    chunks: DiskPartitions[pa.Table],
    encode: Callable[[pa.Table], Interactions],
    partition_events: int,
) -> PartitionedLog:
    """Consumes `chunks`, which have a `user_id` column. `encode` gets each partition's rows."""
    shuffle, directory = Shuffle.create(chunks, "user_id", partition_events), chunks.directory
    chunks.close()
    parts = DiskPartitions(directory, shuffle.collect(encode))
    shuffle.chunks.close()
    pa.default_memory_pool().release_unused()
    return PartitionedLog.create(parts, partial(_find_partitions, shuffle.boundaries))


def _copy_rows(table: pa.Table, start: int, stop: int) -> pa.Table:
    """The result references no buffer of `table`, not even a dictionary, so that it is unmapped."""
    columns = [
        column.cast(column.type.value_type).dictionary_encode()
        if pa.types.is_dictionary(column.type)
        else column
        for column in table.take(np.arange(start, stop)).columns
    ]
    return pa.table(columns, table.column_names)


def _find_partitions(boundaries: Int64Array, user_ids: Sequence[str]) -> Array:
    return np.searchsorted(boundaries, _find_buckets(pa.array(user_ids, pa.string())), "right") - 1


def _sort_by_bucket(table: pa.Table, column: str) -> tuple[pa.Table, Int64Array]:
    buckets = _find_buckets(table[column].combine_chunks())
    offsets = lengths_to_indptr(count_codes(buckets, _BUCKET_COUNT))
    return table.take(argsort_by_group(buckets, offsets)), offsets


def _find_buckets(strings: Any) -> Int32Array:
    strings = strings.cast(pa.large_string())
    _, offsets, data = strings.buffers()
    offsets = np.frombuffer(offsets or b"", np.int64)[strings.offset :][: len(strings) + 1]
    return _hash_strings(offsets.copy(), np.frombuffer(data or b"", np.uint8).copy())


@kernel
def _hash_strings(offsets: Int64Array, data: Array) -> Int32Array:
    """Returns the bucket of each string, by 32-bit FNV-1a with its halves combined."""
    buckets = np.empty(max(len(offsets) - 1, 0), np.int32)
    for index in range(len(buckets)):
        digest = u32(2166136261)
        for position in range(offsets[index], offsets[index + 1]):
            digest = u32(u32(digest ^ data[position]) * u32(16777619))
        buckets[index] = u32(digest ^ (digest >> u32(16))) % _BUCKET_COUNT
    return buckets
