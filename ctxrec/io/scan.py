"""Reads a log that may be larger than memory into partitions on disk (`ctxrec.scan`)."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.data.categorical import Categorical
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import PartitionedLog
from ctxrec.data.settings import LogSettings
from ctxrec.data.shuffle import ChunkWriter, Shuffle, partition_log
from ctxrec.data.users import resolve_merges
from ctxrec.errors import InputError
from ctxrec.io.duplicates import get_identity_fields, mask_first_occurrences
from ctxrec.io.events import EVENT_SCHEMA
from ctxrec.io.options import ReadOptions
from ctxrec.io.read import (
    collect_columns,
    encode_events,
    iterate_events,
    resolve_settings,
    warn_about_events,
)
from ctxrec.io.reader import open_reader
from ctxrec.kernels.arrays import Array
from ctxrec.limits import DEFAULT_PARTITION_EVENTS, MIN_PARTITION_EVENTS
from ctxrec.partitions.disk import DiskPartitions


def scan(
    source: Any,
    *,
    query: str | None = None,
    settings: LogSettings | Mapping[str, Any] | None = None,
    progress: Callable[[float], None] | None = None,
    partition_events: int = DEFAULT_PARTITION_EVENTS,
    directory: str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> PartitionedLog:
    """Reads the same events as `read`, but holds only a few partitions in memory at a time.

    `fit`, `describe` and `Model.load` take the result. It warns and raises as `read` does.

    Args:
        source: As in `read`, like `query`, `settings`, `progress` and `options`.
        partition_events: The approximate maximum size of a partition.
        directory: Where the temporary files go; by default, the system's temporary directory.
        scheduler: The address of a Dask scheduler, whose workers then run the tasks of a fit.
    """
    if not isinstance(partition_events, int) or partition_events < MIN_PARTITION_EVENTS:
        raise InputError(
            f"partition_events must be an integer of at least {MIN_PARTITION_EVENTS:,}, "
            f"not {partition_events!r}"
        )
    read_options, now = ReadOptions(**options), time.time()
    log_settings = resolve_settings(settings, read_options)
    directory = None if directory is None else Path(directory)
    writer = ChunkWriter(directory, EVENT_SCHEMA)
    has_event_ids, row_count = False, 0
    with open_reader(
        source, read_options, log_settings.timezone, query, temporary_directory=directory
    ) as reader:
        for batch in iterate_events(reader, progress):
            # A line of a nested file has several events, so it is replaced by a unique number.
            rows = pa.array(np.arange(row_count, row_count := row_count + len(batch)))
            writer.write(pa.table(batch.set_column(0, "line", rows)))
            has_event_ids |= batch["event_id"].null_count < len(batch)
    warn_about_events(reader.get_summary())
    chunks, identity_fields = writer.finish(), get_identity_fields(reader.plan)
    del writer
    if aliases := resolve_merges(reader.merges, {}):
        chunks = chunks.map(_apply_aliases, aliases)
    if has_event_ids and len(duplicates := _find_reused_ids(chunks, partition_events)):
        chunks = chunks.map(_drop_lines, duplicates)

    def encode(table: pa.Table) -> Interactions:
        batches = table.to_batches(2**16)
        columns = collect_columns(batch.cast(EVENT_SCHEMA) for batch in batches)
        return encode_events(columns, {}, identity_fields, log_settings, now)

    log = partition_log(chunks, encode, partition_events)
    return log if scheduler is None else log.distribute(scheduler)


def _apply_aliases(chunk: pa.Table, aliases: Mapping[str, str]) -> pa.Table:
    users = Categorical.from_values(chunk["user_id"])
    labels = pa.array([aliases.get(label, label) for label in users.labels], pa.string())
    return chunk.set_column(
        EVENT_SCHEMA.get_field_index("user_id"), "user_id", labels.take(users.codes)
    )


def _find_reused_ids(chunks: DiskPartitions[pa.Table], max_rows: int) -> Array:
    """Returns the sorted lines whose `event_id` an earlier line has, possibly for another user."""

    def select_ids(chunk: pa.Table) -> pa.Table:
        return chunk.select(["event_id", "line"]).filter(pc.is_valid(chunk["event_id"]))

    def find_lines(ids: pa.Table) -> Array:
        lines: Array = ids["line"].cast(pa.int64()).to_numpy()
        return lines[~mask_first_occurrences(ids.select(["event_id"]))]

    shuffle = Shuffle.create(chunks.map(select_ids), "event_id", max_rows)
    return np.sort(np.concatenate(list(shuffle.collect(find_lines))))


def _drop_lines(chunk: pa.Table, lines: Array) -> pa.Table:
    chunk_lines = chunk["line"].to_numpy()
    return chunk.filter(lines.take(lines.searchsorted(chunk_lines), mode="clip") != chunk_lines)
