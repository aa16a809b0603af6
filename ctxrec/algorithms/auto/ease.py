"""EASE (Steck 2019) on the most popular items."""

import numpy as np

from ctxrec.kernels.arrays import CSRMatrix, Float32Array, Int32Array, lengths_to_indptr
from ctxrec.kernels.jit import kernel, u32, u64
from ctxrec.kernels.parallel import THREAD_COUNT, parallel_map
from ctxrec.kernels.sparse import count_columns, filter_entries, transpose
from ctxrec.partitions.base import Partitions

# The inverse is dense, and its cost is cubic in the item count.
_MAX_ITEMS = 3_000
_MIN_USERS = 3


def fit_ease(matrices: Partitions[CSRMatrix], item_count: int, k: int) -> CSRMatrix:
    """Returns (items, items): the `k` largest positive weights of each row of B.

    B[i, j] = -P[i, j] / P[j, j], where P is the inverse of the regularized Gram matrix.
    `matrices` are the user-item matrix by partition.
    """
    from scipy.linalg import lapack  # Slow to import, and not needed for serving.

    counts = matrices.sum(count_columns, item_count)
    popular = np.argsort(-counts, kind="stable")[:_MAX_ITEMS]
    items = np.sort(popular[counts[popular] >= _MIN_USERS]).astype(np.int32)
    size, lengths = len(items), np.zeros(item_count, np.int64)
    if size < 2:
        return CSRMatrix(lengths_to_indptr(lengths), np.empty(0, np.int32), np.empty(0, np.float32))
    positions = np.full(item_count, -1, np.int32)
    positions[items] = np.arange(size)
    gram = matrices.sum(_compute_gram_matrix, positions, size)
    diagonal = gram.diagonal()
    np.fill_diagonal(gram, diagonal * 1.5 + np.median(diagonal) + 5)
    cholesky, _ = lapack.spotrf(gram.T, overwrite_a=True)
    weights = lapack.spotri(cholesky, overwrite_c=True)[0].T
    weights = (weights + weights.T) / -weights.diagonal()
    k = min(k, size - 1)
    top_k = np.argpartition(weights, size - k, axis=1)[:, size - k :]
    values = np.take_along_axis(weights, top_k, axis=1)
    lengths[items] = (values > 0).sum(axis=1)
    return CSRMatrix(lengths_to_indptr(lengths), items[top_k[values > 0]], values[values > 0])


def _compute_gram_matrix(matrix: CSRMatrix, positions: Int32Array, size: int) -> Float32Array:
    """Returns X.T @ X, dense. SciPy's product builds a sparse result first, five times slower."""
    matrix = matrix._replace(indices=positions[matrix.indices])
    by_user = filter_entries(matrix, matrix.indices >= 0)
    gram, by_item = np.zeros((size, size), np.float32), transpose(by_user, size)
    parallel_map(
        lambda start: _add_products(by_user, by_item, start, THREAD_COUNT, gram),
        range(THREAD_COUNT),
    )
    return gram


@kernel
def _add_products(
    by_user: CSRMatrix, by_item: CSRMatrix, start: int, step: int, gram: Float32Array
) -> None:
    """Computes rows `start::step` of `gram` (items, items)."""
    for item in range(start, len(gram), step):
        sums = gram[item]
        for entry in range(by_item.indptr[item], by_item.indptr[item + 1]):
            user, weight = by_item.indices[entry], by_item.data[entry]
            for position in range(u64(by_user.indptr[user]), u64(by_user.indptr[user + 1])):
                sums[u32(by_user.indices[position])] += weight * by_user.data[position]
