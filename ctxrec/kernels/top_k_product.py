"""The top k of each row of a sparse matrix product: the neighbour search of user k-NN.

Columns are accumulated in blocks, so that the sums stay in the CPU cache.
"""

import numpy as np

from ctxrec.kernels.arrays import Array, CSRMatrix, Float64Array, Int32Array, Int64Array
from ctxrec.kernels.jit import i64, inline_kernel, kernel, u32, u64
from ctxrec.kernels.parallel import get_scratch_buffer
from ctxrec.kernels.top_k import (
    MIN_VALUE,
    count_greater,
    get_buffer_capacity,
    get_column_mask,
    get_min_matching_value,
    pack_key,
    partition_top_k,
    unpack_column,
    unpack_value,
)

_BLOCK_SIZE = 1 << 15
_RUN_LENGTH = 32
# The columns of a cursor: the current block's range in a row of `right`, and that row's end.
_START, _STOP, _ROW_STOP = range(3)


def multiply_top_k(
    left: CSRMatrix, right: CSRMatrix, column_count: int, excluded_columns: Int32Array, k: int
) -> CSRMatrix:
    """Returns the `k` highest positive entries of each row of `left @ right`, best first.

    `left` is (rows, n); `right` is (n, column_count) with sorted indices. Row r omits column
    `excluded_columns[r]`. Ties go to the lower column.
    """
    sums = get_scratch_buffer("sums", _BLOCK_SIZE)
    capacity, mask = k + get_buffer_capacity(k), get_column_mask(column_count)
    return CSRMatrix(
        *_multiply_top_k(left, right, column_count, excluded_columns, k, capacity, mask, sums)
    )


@inline_kernel
def _add_block(
    right: CSRMatrix, cursors: Array, weights: Float64Array, block_start: int, sums: Float64Array
) -> None:
    """Adds one block's products to `sums`, and advances `cursors` to their range of `right`."""
    column = right.indices
    for index in range(len(weights)):
        position, stop, weight = cursors[index, _STOP], cursors[index, _ROW_STOP], weights[index]
        cursors[index, _START] = position
        while position < stop and column[position] < block_start + _BLOCK_SIZE:
            sums[u32(column[position] - block_start)] += weight * right.data[position]
            position += u64(1)
        cursors[index, _STOP] = position


@inline_kernel
def _clear_if_below(sums: Float64Array, start: int, threshold: float) -> bool:
    """Zeroes a run of `sums` if all are below `threshold`. Both loops vectorize."""
    match_count = 0
    for step in range(_RUN_LENGTH):
        match_count += sums[u64(start + step)] >= threshold
    if not match_count:
        for step in range(_RUN_LENGTH):
            sums[u64(start + step)] = 0
    return not match_count


@kernel
def _multiply_top_k(
    left: CSRMatrix,
    right: CSRMatrix,
    column_count: int,
    excluded_columns: Int32Array,
    k: int,
    capacity: int,
    mask: int,
    sums: Float64Array,
) -> tuple[Int64Array, Int32Array, Float64Array]:
    indptr, nnz = np.zeros(len(left.indptr), np.int64), 0
    indices = np.empty(len(excluded_columns) * k, np.int32)
    data = np.empty(len(excluded_columns) * k)
    keys, cursors = np.empty(capacity, np.int64), np.zeros((len(left.indices), 3), np.uint64)
    for entry, right_row in enumerate(left.indices):
        if right_row < len(right.indptr) - 1:
            cursors[entry, _STOP] = right.indptr[right_row]
            cursors[entry, _ROW_STOP] = right.indptr[right_row + 1]
    for row in range(len(excluded_columns)):
        start_entry, stop_entry = left.indptr[row], left.indptr[row + 1]
        key_count, min_key, threshold = 0, pack_key(MIN_VALUE, i64(0), mask), MIN_VALUE
        row_cursors, weights = cursors[start_entry:stop_entry], left.data[start_entry:stop_entry]
        product_count = 0
        for index in range(stop_entry - start_entry):
            product_count += i64(row_cursors[index, _ROW_STOP] - row_cursors[index, _STOP])
        # For a dense row, scanning the block is cheaper than reading its products' columns again.
        is_sparse = 2 * product_count < column_count
        for block_start in range(0, column_count * (product_count > 0), _BLOCK_SIZE):
            _add_block(right, row_cursors, weights, block_start, sums)
            if block_start <= excluded_columns[row] < block_start + _BLOCK_SIZE:
                sums[excluded_columns[row] - block_start] = 0
            block_length = min(_BLOCK_SIZE, column_count - block_start)
            for run in range(len(weights) if is_sparse else -(-block_length // _RUN_LENGTH)):
                if is_sparse:
                    start, stop = row_cursors[run, _START], row_cursors[run, _STOP]
                elif _clear_if_below(sums, run * _RUN_LENGTH, threshold):
                    continue
                else:
                    start, stop = u64(run * _RUN_LENGTH), u64((run + 1) * _RUN_LENGTH)
                for index in range(start, stop):
                    offset = u32(right.indices[index] - block_start if is_sparse else i64(index))
                    key, sums[offset] = pack_key(sums[offset], block_start + offset, mask), 0
                    if key > min_key:
                        keys[u64(key_count)] = key
                        key_count += 1
                        if key_count == capacity:
                            key_count, min_key = k, partition_top_k(keys, i64(0), capacity, k)
                            threshold = get_min_matching_value(min_key, mask)
        if key_count > k:
            partition_top_k(keys, i64(0), key_count, k)
            key_count = k
        for key in keys[:key_count]:
            position = nnz + count_greater(keys, i64(0), key_count, key)
            indices[position], data[position] = unpack_column(key, mask), unpack_value(key, mask)
        nnz += key_count
        indptr[row + 1] = nnz
    return indptr, indices[:nnz], data[:nnz]
