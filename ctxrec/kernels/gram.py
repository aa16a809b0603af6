"""The product of a sparse matrix's Gram matrix with a dense one, for subspace iteration."""

import numpy as np

from ctxrec.kernels.arrays import CSRMatrix, Float32Array
from ctxrec.kernels.jit import fastmath_kernel, u32, u64
from ctxrec.kernels.parallel import parallel_map, partition_rows

# Not the thread count, so that the sums are rounded alike on every machine.
_PART_COUNT = 4


def multiply_gram(matrix: CSRMatrix, dense: Float32Array) -> Float32Array:
    """Returns `matrix.T @ (matrix @ dense)`, without storing `matrix @ dense`."""

    def multiply_rows(span: tuple[int, int]) -> Float32Array:
        result = np.zeros(dense.shape, np.float32)
        _add_products(matrix, *span, dense, np.empty(dense.shape[1], np.float32), result)
        return result

    total, *others = parallel_map(multiply_rows, partition_rows(matrix.indptr, _PART_COUNT))
    for other in others:
        total += other
    return total


@fastmath_kernel
def _add_products(
    matrix: CSRMatrix,
    start: int,
    stop: int,
    dense: Float32Array,
    projection: Float32Array,
    result: Float32Array,
) -> None:
    for row in range(start, stop):
        entries = range(u64(matrix.indptr[row]), u64(matrix.indptr[row + 1]))
        for axis in range(len(projection)):
            projection[axis] = 0
        for entry in entries:
            vector, weight = dense[u32(matrix.indices[entry])], matrix.data[entry]
            for axis in range(len(projection)):
                projection[axis] += weight * vector[axis]
        for entry in entries:
            vector, weight = result[u32(matrix.indices[entry])], matrix.data[entry]
            for axis in range(len(projection)):
                vector[axis] += weight * projection[axis]
