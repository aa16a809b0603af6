"""Top-k cosine similarity between the columns of a sparse matrix: the fit of item k-NN.

Cosine is symmetric, so each pair is summed once, by its rarer column. Columns are ranked by
frequency, so that those sums fall in a short range that stays in the CPU cache.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from ctxrec.kernels.arrays import (
    Array,
    CSRMatrix,
    Float64Array,
    Int32Array,
    Int64Array,
    lengths_to_indptr,
)
from ctxrec.kernels.jit import i64, inline_kernel, kernel, prefetch, u32, u64
from ctxrec.kernels.parallel import THREAD_COUNT, parallel_map, partition_rows
from ctxrec.kernels.sorting import count_codes
from ctxrec.kernels.sparse import count_columns
from ctxrec.kernels.top_k import (
    MIN_VALUE,
    PackedKeys,
    count_greater,
    get_buffer_capacity,
    get_column_mask,
    get_min_matching_value,
    pack_key,
    partition_top_k,
    unpack_column,
    unpack_value,
)
from ctxrec.partitions.base import Partitions
from ctxrec.partitions.blocks import split_into_blocks

# Each thread has a top-k buffer per column; this bounds their total size.
_MAX_BUFFERED_KEYS = 75_000_000
# Lower than for other kernels, because each entry is in many pairs.
_MIN_ENTRIES_PER_THREAD = 5_000
# How many of a column's rows ahead to prefetch.
_PREFETCH_DISTANCE = 8
_CELLS_PER_CACHE_LINE = 8
_SPAN_DTYPE = np.dtype([("start", np.uint32), ("length", np.uint32)])


class _RankedMatrix(NamedTuple):
    """The matrix with columns renumbered by descending frequency."""

    cells: Array
    """Each row's `column`s and `value`s, the most frequent column first."""
    indptr: Int64Array
    spans: Array
    """For each entry by column: the `start` and `length` of the cells before it in its row."""
    squares: Float64Array
    """Each column's squared norm."""


class _TopKBuffers(NamedTuple):
    keys: PackedKeys
    size: Int32Array
    threshold: Float64Array
    """The minimum value that can still enter each buffer. Sharing it between threads is slower."""
    k: int
    capacity: int
    mask: int


def compute_top_k_cosines(
    matrices: Partitions[CSRMatrix], column_count: int, k: int, shrink: float = 0
) -> CSRMatrix:
    """Returns (column_count, column_count): each column's `k` highest cosines, best first.

    cosine(i, j) = x_i . x_j / sqrt((|x_i|^2 + shrink) * (|x_j|^2 + shrink)), for i != j. Ties go to
    the more frequent column. `matrices` are ranges of the rows of one matrix.
    """
    totals = matrices.sum(count_columns, column_count)
    order = np.sort(((totals.max(initial=0) - totals) << 32) | np.arange(column_count))
    column_by_rank = order[: np.count_nonzero(totals)].astype(np.int32)
    scales = reduce(np.maximum, matrices.collect(_find_scales, column_count))
    parts = matrices.map(_rank_columns, column_by_rank, scales)
    del matrices
    shrinkage = shrink / scales[column_by_rank].clip(1e-100) ** 2
    inverse_norms = 1 / np.sqrt(parts.sum(_get_squares) + shrinkage).clip(1e-150)

    size, thread_count = len(column_by_rank), int(totals.sum()) // _MIN_ENTRIES_PER_THREAD
    k = max(1, min(k, size - 1))
    capacity = get_buffer_capacity(k)
    max_thread_count = min(THREAD_COUNT, _MAX_BUFFERED_KEYS // max(size * capacity, 1))
    thread_count = max(1, min(thread_count, max_thread_count))
    keys = np.empty((thread_count, size * capacity), np.int64)
    sizes = np.zeros((thread_count, size), np.int32)
    threshold, mask = np.full(sizes.shape, MIN_VALUE), get_column_mask(size)

    def sum_pairs(ranked: _RankedMatrix, start: int, stop: int, thread: int) -> None:
        buffers = _TopKBuffers(keys[thread], sizes[thread], threshold[thread], k, capacity, mask)
        sums = np.zeros(size, ranked.cells.dtype["value"])
        _sum_pairs(ranked, inverse_norms, start, stop - thread, thread_count, buffers, sums)

    for ranked, start, stop in _iterate_blocks(parts, size):
        parallel_map(partial(sum_pairs, ranked, start, stop), range(thread_count))
        dtype = ranked.cells.dtype["value"]
        del ranked
    lengths = np.zeros(column_count, np.int64)
    lengths[column_by_rank] = np.minimum(sizes.sum(axis=0), k)
    indptr = lengths_to_indptr(lengths)
    table = CSRMatrix(indptr, np.empty(indptr[-1], np.int32), np.empty(indptr[-1], dtype))
    parallel_map(
        lambda part: _merge_buffers(keys, sizes, capacity, mask, column_by_rank, table, part),
        range(thread_count),
    )
    return table


def _find_scales(matrix: CSRMatrix, column_count: int) -> Float64Array:
    """Products of decayed weights (float64) can underflow, so their columns are scaled to 1."""
    if matrix.data.dtype != np.float64:
        return np.ones(column_count)
    column_max = np.full(column_count, 1e-305)
    np.maximum.at(column_max, matrix.indices, matrix.data)
    return column_max


def _get_squares(ranked: _RankedMatrix) -> Float64Array:
    return ranked.squares


def _rank_columns(
    matrix: CSRMatrix, column_by_rank: Int32Array, scales: Float64Array
) -> _RankedMatrix:
    if matrix.data.dtype == np.float64:
        matrix = matrix._replace(data=matrix.data / scales[matrix.indices])
    parts = [matrix.slice_rows(*span) for span in partition_rows(matrix.indptr)]
    counts = np.array([count_codes(part.indices, len(scales))[column_by_rank] for part in parts])
    rank = np.zeros(len(scales), np.uint32)
    rank[column_by_rank] = np.arange(len(column_by_rank), dtype=np.uint32)
    indptr = lengths_to_indptr(counts.sum(axis=0))
    cursors, squares = indptr[:-1] + counts.cumsum(axis=0) - counts, np.zeros(counts.shape)
    cells = np.empty(indptr[-1], [("column", np.uint32), ("value", matrix.data.dtype)])
    spans = np.zeros(indptr[-1] + _PREFETCH_DISTANCE, _SPAN_DTYPE)
    part_offsets = lengths_to_indptr([len(part.indices) for part in parts])
    parallel_map(
        lambda n: _write_ranked_cells(
            parts[n], rank, part_offsets[n], cursors[n], cells, spans, squares[n]
        ),
        range(len(parts)),
    )
    return _RankedMatrix(cells, indptr, spans, squares.sum(axis=0))


def _iterate_blocks(
    parts: Partitions[_RankedMatrix], size: int
) -> Iterator[tuple[_RankedMatrix, int, int]]:
    """Yields matrices that have all the products of the columns `start:stop`, rarest first.

    With several partitions, each contributes one row per column: its sums, and a 1 in that column.
    """
    if len(parts) == 1:
        yield parts.get(0), 0, size
        return
    for start, stop in reversed(split_into_blocks(parts.sum(_bound_bytes))):
        lengths, cells = zip(*parts.collect(_sum_block, start, stop), strict=True)
        row_lengths = np.array(lengths)
        starts = lengths_to_indptr(row_lengths.ravel() + 1)[:-1].reshape(row_lengths.shape)
        spans = np.zeros(starts.size + _PREFETCH_DISTANCE, _SPAN_DTYPE)
        spans["start"][: starts.size] = starts.T.ravel()
        spans["length"][: starts.size] = row_lengths.T.ravel()
        indptr = (np.arange(size + 1).clip(start, stop) - start) * len(parts)
        block = _RankedMatrix(np.concatenate(cells), indptr, spans, np.empty(0))
        del cells
        yield block, start, stop
        del block


def _bound_bytes(ranked: _RankedMatrix) -> Array:
    """Returns an upper bound on the size of each column's row in `_sum_block`."""
    product_counts = np.diff(lengths_to_indptr(ranked.spans["length"])[ranked.indptr])
    lengths: Array = np.minimum(product_counts, np.arange(len(product_counts))) + 2
    return lengths * ranked.cells.itemsize


def _sum_block(ranked: _RankedMatrix, start: int, stop: int) -> tuple[Int64Array, Array]:
    size, dtype = len(ranked.squares), ranked.cells.dtype
    product_count = ranked.spans["length"][ranked.indptr[start] : ranked.indptr[stop]].sum(
        dtype=int
    )
    cells = np.empty(min(product_count, (stop - start) * stop) + stop - start, dtype)
    lengths = _write_sums(ranked, start, stop, np.zeros(size, dtype["value"]), cells)
    return lengths, cells[: lengths.sum() + len(lengths)]


@kernel
def _write_ranked_cells(
    matrix: CSRMatrix,
    rank: Array,
    first: int,
    cursor: Int64Array,
    cells: Array,
    spans: Array,
    squares: Float64Array,
) -> None:
    ranks = np.empty(len(rank), np.uint32)
    for row in range(len(matrix.indptr) - 1):
        start, length = u64(matrix.indptr[row]), u64(matrix.indptr[row + 1] - matrix.indptr[row])
        for index in range(length):
            ranks[index] = rank[u32(matrix.indices[start + index])]
            prefetch(spans, cursor[ranks[index]] + _CELLS_PER_CACHE_LINE)
        for index in range(length):
            # This quadratic count vectorizes, and is cheaper than summing the row's pairs.
            column, value, preceding_count = ranks[index], matrix.data[start + index], u32(0)
            for other in range(length):
                preceding_count = u32(preceding_count + u32(ranks[other] < column))
            cell, span = cells[u64(first) + start + preceding_count], spans[u64(cursor[column])]
            cell["column"], cell["value"] = column, value
            span["start"], span["length"] = u64(first) + start, preceding_count
            cursor[column] += 1
            squares[column] += np.float64(value) ** 2


@inline_kernel
def _push_key(buffers: _TopKBuffers, row: int, value: float, column: int) -> None:
    start, size = row * buffers.capacity, i64(buffers.size[u64(row)])
    buffers.keys[u64(start + size)] = pack_key(value, column, buffers.mask)
    size += value >= buffers.threshold[u64(row)]
    if size == buffers.capacity:
        min_value = get_min_matching_value(
            partition_top_k(buffers.keys, start, start + size, buffers.k), buffers.mask
        )
        buffers.threshold[row], size = max(buffers.threshold[row], min_value), buffers.k
    buffers.size[u64(row)] = size


@inline_kernel
def _add_rows(
    ranked: _RankedMatrix, item: int, sums: Array, touched: Array, track_touched: bool
) -> int:
    """Adds the products of `item` with more frequent columns to `sums`."""
    cells, count = ranked.cells, u64(0)
    for entry in range(u64(ranked.indptr[item]), u64(ranked.indptr[item + 1])):
        next_span = ranked.spans[entry + u64(_PREFETCH_DISTANCE)]
        last = u64(next_span["start"]) + next_span["length"]
        prefetch(cells, last)
        for first in range(u64(next_span["start"]), last, u64(4 * _CELLS_PER_CACHE_LINE)):
            for step in range(4):
                prefetch(cells, min(first + u64(step * _CELLS_PER_CACHE_LINE), last))
        start = u64(ranked.spans[entry]["start"])
        stop = start + ranked.spans[entry]["length"]
        weight = cells[stop]["value"]
        for position in range(start, stop):
            other = cells[position]["column"]
            if track_touched:
                touched[count] = other
                count += u64(sums[other] == 0)
            sums[other] += weight * cells[position]["value"]
    return i64(count)


@inline_kernel
def _find_above_threshold(
    sums: Array,
    inverse_norms: Float64Array,
    threshold: Float64Array,
    item: int,
    flags: Array,
    words: Array,
    touched: Array,
) -> int:
    """Writes to `touched` the columns that reach a threshold, testing 8 flags at a time."""
    item_inverse_norm, item_threshold, count = inverse_norms[item], threshold[item], u64(0)
    for other in range(u64(item)):
        cosine = sums[other] * (inverse_norms[other] * item_inverse_norm)
        flags[other] = cosine >= min(item_threshold, threshold[other])
    for other in range(item, item + 8):
        flags[other] = 0
    for word in range((item + 7) // 8 - 1, -1, -1):
        if words[u64(word)]:
            for step in range(8):
                touched[count] = 8 * word + 7 - step
                count += flags[u64(8 * word + 7 - step)]
    return i64(count)


@inline_kernel
def _count_products(ranked: _RankedMatrix, item: int) -> int:
    product_count = 0
    for entry in range(u64(ranked.indptr[item]), u64(ranked.indptr[item + 1])):
        product_count += ranked.spans[entry]["length"]
    return product_count


@kernel
def _write_sums(
    ranked: _RankedMatrix, start: int, stop: int, sums: Array, cells: Array
) -> Int64Array:
    """Writes each column's nonzero sums, then a 1, to `cells`. Returns the numbers of sums."""
    touched, lengths, nnz = np.empty(len(sums) + 1, np.uint32), np.zeros(stop - start, np.int64), 0
    for item in range(start, stop):
        is_sparse, first = _count_products(ranked, item) < item, nnz
        count = _add_rows(ranked, item, sums, touched, is_sparse)
        for index in range(count if is_sparse else item):
            other = touched[index] if is_sparse else u32(index)
            cells[nnz]["column"], cells[nnz]["value"] = other, sums[other]
            nnz += sums[other] != 0
            sums[other] = 0
        lengths[item - start] = nnz - first
        cells[nnz]["column"], cells[nnz]["value"] = item, 1
        nnz += 1
    return lengths


@kernel
def _sum_pairs(
    ranked: _RankedMatrix,
    inverse_norms: Float64Array,
    start: int,
    stop: int,
    step: int,
    buffers: _TopKBuffers,
    sums: Array,
) -> None:
    """Pushes the cosines of every `step`-th column of `start:stop`, counted from the end."""
    threshold, size = buffers.threshold, len(sums)
    touched, words = np.empty(size + 8, np.uint32), np.zeros(size // 8 + 2, np.uint64)
    flags, cosines = words.view(np.uint8), np.empty(size + 1)
    # Rare columns have the highest cosines, so starting with them raises the thresholds early.
    for item in range(stop - 1, start - 1, -step):
        is_sparse = 6 * _count_products(ranked, item) < item
        if is_sparse:
            count = _add_rows(ranked, item, sums, touched, True)
        else:
            _add_rows(ranked, item, sums, touched, False)
            count = _find_above_threshold(
                sums, inverse_norms, threshold, item, flags, words, touched
            )
        item_inverse_norm = inverse_norms[item]
        item_threshold = threshold[item]
        selected_count = u64(0)
        for index in range(u64(count)):
            other = touched[index]
            cosine, sums[other] = sums[other] * (inverse_norms[other] * item_inverse_norm), 0
            touched[selected_count], cosines[selected_count] = other, cosine
            selected_count += u64(cosine >= min(item_threshold, threshold[other]))
        for index in range(selected_count):
            _push_key(buffers, item, cosines[index], i64(touched[index]))
            _push_key(buffers, i64(touched[index]), cosines[index], item)
        if not is_sparse:
            for other in range(u64(item)):
                sums[other] = 0


@kernel
def _merge_buffers(
    keys: PackedKeys,
    sizes: Int32Array,
    capacity: int,
    mask: int,
    column_by_rank: Int32Array,
    table: CSRMatrix,
    part: int,
) -> None:
    thread_count, size = sizes.shape
    merged = np.empty(thread_count * capacity, np.int64)
    for row in range(size * part // thread_count, size * (part + 1) // thread_count):
        key_count, start = 0, table.indptr[column_by_rank[row]]
        for thread in range(thread_count):
            for index in range(sizes[thread, row]):
                merged[key_count] = keys[thread, row * capacity + index]
                key_count += 1
        k = table.indptr[column_by_rank[row] + 1] - start
        if key_count > k:
            partition_top_k(merged, 0, key_count, k)
        for index in range(k):
            position = start + count_greater(merged, 0, k, merged[index])
            table.indices[position] = column_by_rank[unpack_column(merged[index], mask)]
            table.data[position] = unpack_value(merged[index], mask)
