"""Operations on `CSRMatrix`, each with memory proportional to its result.

They run on the request path, where SciPy's construction and checks would cost more than the work.
"""

import numpy as np

from ctxrec.kernels.arrays import (
    Array,
    BoolArray,
    CSRMatrix,
    Float64Array,
    Int32Array,
    Int64Array,
    expand_row_indices,
    lengths_to_indptr,
)
from ctxrec.kernels.jit import inline_kernel, kernel, u32, u64
from ctxrec.kernels.parallel import get_scratch_buffer, parallel_map, partition_rows
from ctxrec.kernels.sorting import count_codes


def count_columns(matrix: CSRMatrix, column_count: int) -> Int64Array:
    return count_codes(matrix.indices, column_count)


def sum_duplicates(
    indptr: Int64Array, indices: Int32Array, data: Array, column_count: int
) -> CSRMatrix:
    """Sums each row's entries that share a column. Empty `data` means all ones."""
    return CSRMatrix(
        *_sum_duplicates(
            indptr, indices, data, get_scratch_buffer("positions", column_count, np.int32)
        )
    )


@kernel
def _sum_duplicates(
    indptr: Int64Array, indices: Int32Array, data: Array, positions: Int32Array
) -> tuple[Int64Array, Int32Array, Array]:
    new_indptr, nnz = np.zeros(len(indptr), np.int64), 0
    new_indices, new_data = np.empty(len(indices), np.int32), np.empty(len(indices), data.dtype)
    for row in range(len(indptr) - 1):
        first = nnz
        for entry in range(indptr[row], indptr[row + 1]):
            value, column_index = data[entry] if len(data) else 1, u32(indices[entry])
            if positions[column_index]:
                new_data[positions[column_index] - 1] += value
            elif value != 0:
                new_indices[nnz], new_data[nnz] = column_index, value
                nnz += 1
                positions[column_index] = nnz
        for entry in range(first, nnz):
            positions[u32(new_indices[entry])] = 0
        new_indptr[row + 1] = nnz
    return new_indptr, new_indices[:nnz], new_data[:nnz]


def transpose(matrix: CSRMatrix, column_count: int) -> CSRMatrix:
    """Returns the (column_count, rows) transpose, with sorted indices."""
    spans = partition_rows(matrix.indptr)
    entries = [matrix.indices[matrix.indptr[first] : matrix.indptr[last]] for first, last in spans]
    counts = np.array(parallel_map(lambda part: count_codes(part, column_count), entries))
    indptr = lengths_to_indptr(counts.sum(axis=0))
    cursors = indptr[:-1] + counts.cumsum(axis=0) - counts
    result = CSRMatrix(indptr, np.empty_like(matrix.indices), np.empty_like(matrix.data))
    parallel_map(
        lambda part: _scatter(matrix, *spans[part], cursors[part], result), range(len(spans))
    )
    return result


@kernel
def _scatter(
    matrix: CSRMatrix, first: int, last: int, cursor: Int64Array, result: CSRMatrix
) -> None:
    for row in range(first, last):
        for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
            column_index = u32(matrix.indices[entry])
            position = u64(cursor[column_index])
            result.indices[position], result.data[position] = row, matrix.data[entry]
            cursor[column_index] += 1


@kernel
def compute_inverse_norms(matrix: CSRMatrix) -> Float64Array:
    """Returns 1 / the L2 norm of each row, without underflow; 0 for an empty row."""
    inverse = np.zeros(len(matrix.indptr) - 1)
    for row in range(len(inverse)):
        max_value, squares = 0.0, 0.0
        for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
            max_value = max(max_value, abs(matrix.data[entry]))
        for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
            squares += (matrix.data[entry] / max_value) ** 2
        if max_value > 1e-305:
            inverse[row] = 1 / (max_value * np.sqrt(squares))
    return inverse


@kernel
def scale_columns(matrix: CSRMatrix, scale: Float64Array) -> None:
    """Multiplies each column by its entry of `scale` (columns,), in place."""
    for entry in range(len(matrix.indices)):
        matrix.data[entry] *= scale[u32(matrix.indices[entry])]


def multiply(left: CSRMatrix, right: CSRMatrix, column_count: int) -> CSRMatrix:
    """Returns `left @ right`, by Gustavson's algorithm. Rows missing from `right` are zero."""
    buffers = (
        get_scratch_buffer("sums", column_count),
        get_scratch_buffer("touched", column_count + 1, np.int32),
    )
    return CSRMatrix(*_multiply(left, right, column_count, *buffers))


@inline_kernel
def _count_products(left: CSRMatrix, row: int, right: CSRMatrix) -> int:
    product_count = 0
    for entry in range(left.indptr[row], left.indptr[row + 1]):
        right_row = left.indices[entry]
        if right_row < len(right.indptr) - 1:
            product_count += right.indptr[right_row + 1] - right.indptr[right_row]
    return product_count


@inline_kernel
def _add_row(
    left: CSRMatrix,
    row: int,
    right: CSRMatrix,
    sums: Float64Array,
    touched: Int32Array,
    column_count: int,
) -> int:
    """Adds one row of the product to `sums`, and writes its columns to `touched`."""
    # For a dense row, scanning all columns is cheaper than tracking the touched ones.
    track_touched, count = _count_products(left, row, right) < column_count, 0
    for entry in range(left.indptr[row], left.indptr[row + 1]):
        right_row, weight = left.indices[entry], left.data[entry]
        if right_row >= len(right.indptr) - 1:
            continue
        start, stop = u64(right.indptr[right_row]), u64(right.indptr[right_row + 1])
        if track_touched:
            for position in range(start, stop):
                column_index = u32(right.indices[position])
                touched[u64(count)] = column_index
                count += sums[column_index] == 0
                sums[column_index] += weight * right.data[position]
        else:
            for position in range(start, stop):
                sums[u32(right.indices[position])] += weight * right.data[position]
    if not track_touched:
        for column in range(column_count):
            touched[u64(count)] = column
            count += sums[column] != 0
    return count


@kernel
def _multiply(
    left: CSRMatrix, right: CSRMatrix, column_count: int, sums: Float64Array, touched: Int32Array
) -> tuple[Int64Array, Int32Array, Float64Array]:
    indptr, capacity = np.zeros(len(left.indptr), np.int64), 0
    for row in range(len(indptr) - 1):
        capacity += min(_count_products(left, row, right), column_count)
    indices, data, nnz = np.empty(capacity, np.int32), np.empty(capacity), 0
    for row in range(len(indptr) - 1):
        for position in range(_add_row(left, row, right, sums, touched, column_count)):
            column_index = u32(touched[position])
            if sums[column_index] != 0:
                indices[nnz], data[nnz], sums[column_index] = column_index, sums[column_index], 0
                nnz += 1
        indptr[row + 1] = nnz
    return indptr, indices[:nnz], data[:nnz]


def normalize_rows(matrix: CSRMatrix) -> CSRMatrix:
    """Returns the matrix with each row scaled to sum to 1."""
    row = expand_row_indices(matrix.indptr)
    return matrix._replace(data=matrix.data / np.bincount(row, matrix.data)[row])


def truncate_rows(matrix: CSRMatrix, k: int) -> CSRMatrix:
    """Returns the matrix with only the first `k` entries of each row."""
    lengths = np.diff(matrix.indptr)
    if lengths.max(initial=0) <= k:
        return matrix
    mask = np.arange(len(matrix.indices)) - np.repeat(matrix.indptr[:-1], lengths) < k
    return filter_entries(matrix, mask)


def filter_entries(matrix: CSRMatrix, mask: BoolArray) -> CSRMatrix:
    """Returns the matrix with only the entries for which `mask` (entries,) is true."""
    if mask.all():
        return matrix
    entries = np.flatnonzero(mask)
    indptr = np.searchsorted(entries, matrix.indptr)
    return CSRMatrix(indptr, matrix.indices[entries], matrix.data[entries])


def stack_rows(parts: list[CSRMatrix]) -> CSRMatrix:
    """Concatenates matrices vertically."""
    return CSRMatrix(
        lengths_to_indptr(np.concatenate([np.diff(part.indptr) for part in parts])),
        np.concatenate([part.indices for part in parts]),
        np.concatenate([part.data for part in parts]),
    )


def extract_dense_block(matrix: CSRMatrix, rows: Int32Array, columns: Int32Array) -> Float64Array:
    """Returns `matrix[rows][:, columns]` as a dense array. Rows beyond the matrix are zero."""
    positions = np.full(int(columns.max(initial=0)) + 1, -1, np.int32)
    positions[columns] = np.arange(len(columns), dtype=np.int32)
    dense = np.zeros((len(rows), len(columns)))
    _fill_block(matrix, rows, positions, dense)
    return dense


@kernel
def _fill_block(
    matrix: CSRMatrix, rows: Int32Array, positions: Int32Array, dense: Float64Array
) -> None:
    for index in range(len(rows)):
        if rows[index] < len(matrix.indptr) - 1:
            for entry in range(matrix.indptr[rows[index]], matrix.indptr[rows[index] + 1]):
                column = matrix.indices[entry]
                if column < len(positions) and positions[column] >= 0:
                    dense[index, positions[column]] = matrix.data[entry]


def find_last_entries(
    indptr: Int64Array, indices: Int32Array, column_count: int, limit: int | None = None
) -> tuple[Int64Array, Int32Array]:
    """Returns (indptr, entries): the last entry of each column in each row, last first.

    A row keeps at most `limit` columns.
    """
    seen_mask = get_scratch_buffer("seen_mask", column_count, np.bool_)
    return _find_last_entries(indptr, indices, column_count if limit is None else limit, seen_mask)


@kernel
def _find_last_entries(
    indptr: Int64Array, indices: Int32Array, limit: int, seen_mask: BoolArray
) -> tuple[Int64Array, Int32Array]:
    new_indptr, entries, nnz = np.zeros(len(indptr), np.int64), np.empty(len(indices), np.int32), 0
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row + 1] - 1, indptr[row] - 1, -1):
            if not seen_mask[indices[entry]] and nnz - new_indptr[row] < limit:
                seen_mask[indices[entry]], entries[nnz] = True, entry
                nnz += 1
        for entry in entries[new_indptr[row] : nnz]:
            seen_mask[indices[entry]] = False
        new_indptr[row + 1] = nnz
    return new_indptr, entries[:nnz]
