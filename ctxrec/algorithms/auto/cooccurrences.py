"""Sums the co-occurrences of item pairs within users' histories, one source item at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ctxrec.algorithms.auto.user_item_matrix import MAX_ITEMS_PER_USER
from ctxrec.data.times import HOUR
from ctxrec.kernels.arrays import (
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    expand_row_indices,
    lengths_to_indptr,
)
from ctxrec.kernels.jit import inline_kernel, kernel, prefetch, u32
from ctxrec.kernels.parallel import THREAD_COUNT, partition_rows
from ctxrec.kernels.sorting import argsort_by_group, count_codes
from ctxrec.partitions.base import Partitions
from ctxrec.partitions.blocks import split_into_blocks

# docs/auto.md defines each similarity.
SIMILARITIES = (
    "proximity",
    "transition",
    "pctm",
    "slow_decay",
    "fast_decay",
    "basket",
    "cosine",
    "ease",
    "tie_order",
    "later",
)
SIMILARITY_COUNT = len(SIMILARITIES)
PROXIMITY, TRANSITION, PCTM, SLOW_DECAY, FAST_DECAY = range(5)
BASKET, COSINE, EASE, TIE_ORDER, LATER = range(5, SIMILARITY_COUNT)

_WINDOW_SIZE, _PREFETCH_DISTANCE = 20, 4
_ENTRY_BYTES = 4 + 4 * SIMILARITY_COUNT
_DISTANCE_WEIGHTS = np.arange(_WINDOW_SIZE + 1).clip(1) ** -0.5


class EventSequences(NamedTuple):
    """User u's events, in time order, are rows `indptr[u]:indptr[u + 1]` of the other columns."""

    indptr: Int64Array
    item: Int32Array
    time: Float64Array
    weight: Float32Array
    age: Float32Array


class CooccurrenceInput(NamedTuple):
    """The event columns, indexed by user and by item."""

    user_indptr: Int64Array
    user: Int32Array
    item: Int32Array
    time: Float64Array
    weight: Float32Array
    slow_decay: Float32Array
    fast_decay: Float32Array
    item_indptr: Int64Array
    rows_by_item: Int32Array
    squares: Float64Array
    """(3, items): the sums of squared weights, with no decay, slow decay and fast decay."""


class PartialSums(NamedTuple):
    """The co-occurrences of a block of source items, summed within each partition."""

    first_source: int
    indptr: Int64Array
    """(partitions, sources + 1)."""
    item: Int32Array
    sums: Float32Array
    """(entries, SIMILARITIES)."""


_NO_SUMS = PartialSums(
    0, np.empty((0, 1), np.int64), np.empty(0, np.int32), np.empty((0, len(SIMILARITIES)), "f4")
)


def prepare_events(
    sequences: EventSequences, item_count: int, half_lives: tuple[float, float]
) -> CooccurrenceInput:
    lengths, age = np.diff(sequences.indptr), sequences.age
    weight = sequences.weight * (
        np.repeat(np.maximum(lengths / MAX_ITEMS_PER_USER, 1).astype(np.float32), lengths) ** -0.25
    )
    slow, fast = (np.exp2(np.maximum(age / -half_life, -40)) for half_life in half_lives)
    squares = [np.bincount(sequences.item, weight**2 * d, item_count) for d in (1, slow, fast)]
    item_indptr = lengths_to_indptr(count_codes(sequences.item, item_count))
    rows_by_item = argsort_by_group(sequences.item, item_indptr)
    user = expand_row_indices(sequences.indptr)
    columns = user, sequences.item, sequences.time, weight, slow, fast
    return CooccurrenceInput(
        sequences.indptr, *columns, item_indptr, rows_by_item, np.array(squares, np.float64)
    )


def get_squares(events: CooccurrenceInput) -> Float64Array:
    return events.squares


def iterate_blocks(
    partitions: Partitions[CooccurrenceInput], item_count: int
) -> Iterator[tuple[CooccurrenceInput, PartialSums, list[tuple[int, int]]]]:
    """Yields the co-occurrences of ranges of source items, as events or as partial sums."""
    if len(partitions) == 1:
        events = partitions.get(0)
        yield events, _NO_SUMS, partition_rows(events.item_indptr, 8 * THREAD_COUNT)
        return
    no_events = EventSequences(
        np.zeros(1, np.int64), *(np.empty(0, t) for t in ("i4", "f8", "f4", "f4"))
    )
    events = prepare_events(no_events, item_count, (1, 1))
    for start, stop in split_into_blocks(partitions.sum(_bound_lengths) * _ENTRY_BYTES):
        lengths, items, sums = zip(*partitions.collect(_sum_block, start, stop), strict=True)
        offsets = lengths_to_indptr([len(part) for part in items])[:-1, None]
        indptr = np.array([lengths_to_indptr(part) for part in lengths])
        spans = np.array(partition_rows(indptr.sum(axis=0), 2 * THREAD_COUNT)) + start
        block = PartialSums(start, indptr + offsets, np.concatenate(items), np.concatenate(sums))
        del items, sums
        yield events, block, list(map(tuple, spans.tolist()))
        del block


def _bound_lengths(events: CooccurrenceInput) -> Int64Array:
    """Returns (items,): an upper bound on the number of items that co-occur with each."""
    window_sizes = np.minimum(np.diff(events.user_indptr) - 1, 2 * _WINDOW_SIZE)[events.user]
    item_count = len(events.item_indptr) - 1
    return np.bincount(events.item, window_sizes, item_count).clip(max=item_count).astype(np.int64)


def _sum_block(
    events: CooccurrenceInput, start: int, stop: int
) -> tuple[Int64Array, Int32Array, Float32Array]:
    event_counts = np.diff(events.item_indptr[start : stop + 1])
    capacity = np.minimum(2 * _WINDOW_SIZE * event_counts, len(events.item_indptr)).sum()
    item, sums = np.empty(capacity, np.int32), np.empty((capacity, SIMILARITY_COUNT), np.float32)
    lengths = _write_sums(events, start, stop, item, sums)
    return lengths, item[: lengths.sum()], sums[: lengths.sum()]


@kernel
def _write_sums(
    events: CooccurrenceInput, start: int, stop: int, item: Int32Array, output: Float32Array
) -> Int64Array:
    """Writes the rows of the source items `start:stop`, and returns their lengths."""
    item_count, lengths, nnz = len(events.item_indptr) - 1, np.zeros(stop - start, np.int64), 0
    sums = np.zeros((item_count, SIMILARITY_COUNT), np.float32)
    touched, touched_by = np.empty(item_count, np.int32), np.zeros(item_count, np.int32)
    for source in range(start, stop):
        lengths[source - start] = sum_cooccurrences(events, source, sums, touched, touched_by)
        for other in touched[: lengths[source - start]]:
            item[nnz] = other
            for similarity in range(SIMILARITY_COUNT):
                output[nnz, similarity], sums[other, similarity] = sums[other, similarity], 0
            nnz += 1
    return lengths


@inline_kernel
def mark_touched(
    other: int, source: int, touched: Int32Array, touched_by: Int32Array, count: int
) -> int:
    if touched_by[other] == source + 1:
        return count
    touched_by[other], touched[count] = source + 1, other
    return count + 1


@inline_kernel
def _prefetch_windows(events: CooccurrenceInput, entry: int) -> None:
    """An item's events are scattered over the log, so each would wait for several cache misses."""
    last_entry = len(events.rows_by_item) - 1
    user = events.user[events.rows_by_item[min(entry + _PREFETCH_DISTANCE // 2, last_entry)]]
    prefetch(events.user_indptr, user)
    row = events.rows_by_item[min(entry + _PREFETCH_DISTANCE, last_entry)]
    prefetch(events.user, row)
    for offset in (-12, 0, 12):
        other_row = min(max(row + offset, 0), last_entry)
        prefetch(events.item, other_row)
        prefetch(events.time, other_row)
        prefetch(events.weight, other_row)
        prefetch(events.slow_decay, other_row)
        prefetch(events.fast_decay, other_row)


@inline_kernel
def sum_cooccurrences(
    events: CooccurrenceInput,
    source: int,
    sums: Float32Array,
    touched: Int32Array,
    touched_by: Int32Array,
) -> int:
    """Adds to `sums` the events within _WINDOW_SIZE steps of each event on `source`."""
    count = 0
    for entry in range(events.item_indptr[source], events.item_indptr[source + 1]):
        _prefetch_windows(events, entry)
        row = events.rows_by_item[entry]
        start, stop = events.user_indptr[events.user[row]], events.user_indptr[events.user[row] + 1]
        for other_row in range(max(start, row - _WINDOW_SIZE), min(stop, row + _WINDOW_SIZE + 1)):
            other, distance = u32(events.item[other_row]), abs(other_row - row)
            if other == source:
                continue
            count = mark_touched(other, source, touched, touched_by, count)
            seconds = abs(events.time[other_row] - events.time[row])
            distance_weight = _DISTANCE_WEIGHTS[distance]
            weight = events.weight[row] * events.weight[other_row] * distance_weight
            # For proximity, events with equal timestamps each follow the other.
            follows = other_row > row or seconds == 0
            proximity = weight / np.sqrt(np.sqrt(1 + seconds / HOUR)) * (1.0 if follows else 0.5)
            sums[other, PROXIMITY] += proximity
            sums[other, SLOW_DECAY] += proximity * events.slow_decay[other_row]
            sums[other, FAST_DECAY] += proximity * events.fast_decay[other_row]
            sums[other, BASKET] += weight * distance_weight / (1 + seconds / 600)
            if other_row > row:
                # Arrival order within a tie may be noise; a separate column gets its own weight.
                column = LATER if seconds else TIE_ORDER
                sums[other, column] += weight * distance_weight * (distance <= 10)
                sums[other, PCTM] += weight * distance_weight
                sums[other, TRANSITION] += weight * distance_weight**3 * (distance <= 3)
    return count


@inline_kernel
def add_partial_sums(
    partial_sums: PartialSums,
    source: int,
    sums: Float32Array,
    touched: Int32Array,
    touched_by: Int32Array,
    count: int,
) -> int:
    indptr, row = partial_sums.indptr, source - partial_sums.first_source
    for partition in range(len(indptr)):
        for entry in range(indptr[partition, row], indptr[partition, row + 1]):
            other = u32(partial_sums.item[entry])
            count = mark_touched(other, source, touched, touched_by, count)
            for similarity in range(SIMILARITY_COUNT):
                sums[other, similarity] += partial_sums.sums[entry, similarity]
    return count
