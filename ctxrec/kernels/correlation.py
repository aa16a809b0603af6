"""Pearson correlation between the rows of `left` and the columns of `right`, both centred.

r = sum(x * y) / sqrt(sum(x^2) * sum(y^2)), each sum over the entries that both have. `left` is
(rows, n) and `right` is (n, column_count).
"""

import numpy as np

from ctxrec.kernels.arrays import CSRMatrix, Float64Array, Int32Array, Int64Array
from ctxrec.kernels.jit import i64, inline_kernel, kernel, u32, u64
from ctxrec.kernels.parallel import get_scratch_buffer
from ctxrec.kernels.top_k import heap_push, heap_sort

_PRODUCTS, _LEFT_SQUARES, _RIGHT_SQUARES, _OVERLAP = range(4)
_MOMENT_COUNT = 4
# Correlations are rounded, so that floating-point error neither breaks ties nor makes a zero
# positive.
_PRECISION = 1e12


def find_top_k_correlations(
    left: CSRMatrix,
    right: CSRMatrix,
    column_count: int,
    min_overlap: int,
    excluded_columns: Int32Array,
    k: int,
) -> CSRMatrix:
    """Returns each row's `k` highest positive correlations, as (rows, column_count).

    Row r omits column `excluded_columns[r]`, and columns with fewer than `min_overlap` common
    entries. Ties go to the larger overlap.
    """
    return CSRMatrix(
        *_find_top_k_correlations(
            left, right, min_overlap, excluded_columns, k, *_get_buffers(column_count)
        )
    )


def compute_weighted_correlations(
    weights: CSRMatrix, left: CSRMatrix, right: CSRMatrix, column_count: int, min_overlap: int
) -> CSRMatrix:
    """Returns `weights @ C`, where C (rows, column_count) is the correlation matrix."""
    totals = get_scratch_buffer("sums", column_count)[:column_count]
    return CSRMatrix(
        *_compute_weighted_correlations(
            weights, left, right, min_overlap, totals, *_get_buffers(column_count)
        )
    )


def _get_buffers(column_count: int) -> tuple[Float64Array, Int32Array]:
    moments = get_scratch_buffer("moments", _MOMENT_COUNT * column_count)
    return moments, get_scratch_buffer("touched", column_count + 1, np.int32)


@inline_kernel
def _add_moments(
    left: CSRMatrix, row: int, right: CSRMatrix, moments: Float64Array, touched: Int32Array
) -> int:
    count = 0
    for entry in range(left.indptr[row], left.indptr[row + 1]):
        right_row, left_value = left.indices[entry], left.data[entry]
        if right_row >= len(right.indptr) - 1:
            continue
        for index in range(u64(right.indptr[right_row]), u64(right.indptr[right_row + 1])):
            offset, right_value = _MOMENT_COUNT * i64(u32(right.indices[index])), right.data[index]
            touched[u64(count)] = right.indices[index]
            count += moments[offset + _OVERLAP] == 0
            moments[offset + _PRODUCTS] += left_value * right_value
            moments[offset + _LEFT_SQUARES] += left_value * left_value
            moments[offset + _RIGHT_SQUARES] += right_value * right_value
            moments[offset + _OVERLAP] += 1
    return count


@inline_kernel
def _pop_correlation(moments: Float64Array, column: int, min_overlap: int) -> tuple[float, int]:
    """Returns the correlation and overlap of `column`, and zeroes its moments."""
    offset, correlation = _MOMENT_COUNT * i64(u32(column)), 0.0
    overlap = i64(moments[offset + _OVERLAP])
    if overlap >= min_overlap and moments[offset + _PRODUCTS] != 0:
        norms = np.sqrt(moments[offset + _LEFT_SQUARES] * moments[offset + _RIGHT_SQUARES])
        correlation = np.rint(moments[offset + _PRODUCTS] / norms * _PRECISION) / _PRECISION
    for index in range(_MOMENT_COUNT):
        moments[offset + index] = 0
    return correlation, overlap


@kernel
def _find_top_k_correlations(
    left: CSRMatrix,
    right: CSRMatrix,
    min_overlap: int,
    excluded_columns: Int32Array,
    k: int,
    moments: Float64Array,
    touched: Int32Array,
) -> tuple[Int64Array, Int32Array, Float64Array]:
    indptr, nnz = np.zeros(len(left.indptr), np.int64), 0
    indices = np.empty(len(excluded_columns) * k, np.int32)
    data = np.empty(len(excluded_columns) * k)
    keys = np.empty(k, np.int64)
    for row in range(len(excluded_columns)):
        values, heap_size, threshold = data[nnz : nnz + k], 0, 0.5 / _PRECISION
        for index in range(_add_moments(left, row, right, moments, touched)):
            correlation, overlap = _pop_correlation(moments, touched[index], min_overlap)
            if correlation >= threshold and touched[index] != excluded_columns[row]:
                heap_size = heap_push(
                    values, keys, heap_size, correlation, touched[index] - (overlap << 32)
                )
                threshold = values[0] if heap_size == k else threshold
        heap_sort(values, keys, heap_size)
        for rank in range(heap_size):
            indices[nnz + rank] = keys[rank] & 0xFFFFFFFF
        nnz += heap_size
        indptr[row + 1] = nnz
    return indptr, indices[:nnz], data[:nnz]


@kernel
def _compute_weighted_correlations(
    weights: CSRMatrix,
    left: CSRMatrix,
    right: CSRMatrix,
    min_overlap: int,
    totals: Float64Array,
    moments: Float64Array,
    touched: Int32Array,
) -> tuple[Int64Array, Int32Array, Float64Array]:
    indptr, capacity, nnz = np.zeros(len(weights.indptr), np.int64), 0, 0
    for row in range(len(indptr) - 1):
        capacity += len(totals) * (weights.indptr[row + 1] > weights.indptr[row])
    indices, data = np.empty(capacity, np.int32), np.empty(capacity)
    for row in range(len(indptr) - 1):
        for entry in range(weights.indptr[row], weights.indptr[row + 1]):
            if weights.indices[entry] >= len(left.indptr) - 1:
                continue
            touched_count = _add_moments(left, i64(weights.indices[entry]), right, moments, touched)
            for index in range(touched_count):
                correlation, _ = _pop_correlation(moments, touched[index], min_overlap)
                totals[touched[index]] += weights.data[entry] * correlation
        for column_index in range(len(totals) * (weights.indptr[row + 1] > weights.indptr[row])):
            if totals[column_index] != 0:
                indices[nnz], data[nnz] = column_index, totals[column_index]
                totals[column_index] = 0
                nnz += 1
        indptr[row + 1] = nnz
    return indptr, indices[:nnz], data[:nnz]
