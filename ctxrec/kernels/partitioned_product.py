"""The top k of each row of an item-by-item product whose factors are in partitions."""

import numpy as np

from ctxrec.kernels.arrays import CSRMatrix, Int64Array, lengths_to_indptr
from ctxrec.kernels.parallel import parallel_map, partition_rows
from ctxrec.kernels.sparse import multiply, stack_rows, transpose
from ctxrec.kernels.top_k_product import multiply_top_k
from ctxrec.partitions.base import Partitions
from ctxrec.partitions.blocks import split_into_blocks

type Factors = tuple[CSRMatrix, CSRMatrix]
"""`left` is (size, n), and `right` is (n, size) with sorted indices."""
# An index and a value, and their copies while they are sorted and stacked.
_ENTRY_BYTES = 24


def sum_products_top_k(factors: Partitions[Factors], size: int, k: int) -> CSRMatrix:
    """Returns each row's `k` highest off-diagonal entries of the sum of `left @ right`."""
    if len(factors) == 1:
        return _multiply_rows(*factors.get(0), 0, size, k)
    blocks = []
    for start, stop in split_into_blocks(factors.sum(_bound_lengths) * _ENTRY_BYTES):
        products = stack_rows(list(factors.collect(_multiply_block, start, stop)))
        # Row r of the block is the sum of row r of each partition's product.
        rows = np.arange(products.row_count, dtype=np.int32).reshape(len(factors), stop - start).T
        indptr = np.arange(stop - start + 1) * len(factors)
        selector = CSRMatrix(indptr, rows.ravel(), np.ones(rows.size))
        blocks.append(_multiply_rows(selector, products, start, size, k))
        del products
    return stack_rows(blocks)


def _multiply_rows(left: CSRMatrix, right: CSRMatrix, offset: int, size: int, k: int) -> CSRMatrix:
    """Row r of `left` is row `offset + r` of the result."""

    def multiply_span(span: tuple[int, int]) -> CSRMatrix:
        diagonal = np.arange(*span, dtype=np.int32) + offset
        return multiply_top_k(left.slice_rows(*span), right, size, diagonal, k)

    return stack_rows(parallel_map(multiply_span, partition_rows(left.indptr)))


def _bound_lengths(factors: Factors) -> Int64Array:
    left, right = factors
    product_counts = np.diff(lengths_to_indptr(np.diff(right.indptr)[left.indices])[left.indptr])
    return np.minimum(product_counts, left.row_count) + 1


def _multiply_block(factors: Factors, start: int, stop: int) -> CSRMatrix:
    left, right = factors
    product = multiply(left.slice_rows(start, stop), right, left.row_count)
    return transpose(transpose(product, left.row_count), stop - start)  # sorts each row
