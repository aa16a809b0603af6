"""Kernels over content vectors: gathering, cosines and top-k search. Row -1 has no content."""

import numpy as np

from ctxrec.kernels.arrays import Array, CSRMatrix, Float32Array, Int32Array, Int64Array
from ctxrec.kernels.jit import i32, inline_kernel, kernel
from ctxrec.kernels.top_k import heap_push, heap_sort

# A search reads at most this many postings, of this many terms, the heaviest terms first.
_MAX_POSTINGS, _MAX_TERMS = 20_000, 96


@inline_kernel
def _get_range(matrix: CSRMatrix, row: int) -> tuple[int, int]:
    return (matrix.indptr[row], matrix.indptr[row + 1]) if row >= 0 else (0, 0)


@kernel
def are_rows_equal(
    matrix: CSRMatrix, rows: Int32Array, other: CSRMatrix, other_rows: Int32Array
) -> bool:
    for index in range(len(rows)):
        start, stop = _get_range(matrix, rows[index])
        other_start, other_stop = _get_range(other, other_rows[index])
        if stop - start != other_stop - other_start:
            return False
        for offset in range(stop - start):
            if (
                matrix.indices[start + offset] != other.indices[other_start + offset]
                or matrix.data[start + offset] != other.data[other_start + offset]
            ):
                return False
    return True


@kernel
def merge_rows(
    old: CSRMatrix, new: CSRMatrix, sources: Int32Array, indptr: Int64Array
) -> CSRMatrix:
    """Row r of the result is row `sources[r]` of `new`, or row r of `old` if that is -1."""
    indices, data = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.uint8)
    for row in range(len(sources)):
        is_old = sources[row] < 0
        source_indices = old.indices if is_old else new.indices
        source_data = old.data if is_old else new.data
        shift = (old.indptr[row] if is_old else new.indptr[sources[row]]) - indptr[row]
        for entry in range(indptr[row], indptr[row + 1]):
            indices[entry], data[entry] = source_indices[entry + shift], source_data[entry + shift]
    return CSRMatrix(indptr, indices, data)


@kernel
def gather_vectors(terms: CSRMatrix, idf: Float32Array, rows: Int32Array) -> CSRMatrix:
    """Returns the TF-IDF vectors of `rows`, of unit length."""
    indptr = np.zeros(len(rows) + 1, np.int64)
    for index in range(len(rows)):
        start, stop = _get_range(terms, rows[index])
        indptr[index + 1] = indptr[index] + stop - start
    indices, data = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32)
    for index in range(len(rows)):
        shift, squared_norm = _get_range(terms, rows[index])[0] - indptr[index], 0.0
        for entry in range(indptr[index], indptr[index + 1]):
            indices[entry] = terms.indices[entry + shift]
            data[entry] = terms.data[entry + shift] * idf[indices[entry]]
            squared_norm += data[entry] * data[entry]
        scale = 1 / np.sqrt(squared_norm)
        for entry in range(indptr[index], indptr[index + 1]):
            data[entry] *= scale
    return CSRMatrix(indptr, indices, data)


@kernel
def gather_embeddings(
    embeddings: Array, inverse_norms: Float32Array, mean: Float32Array, rows: Int32Array
) -> Float32Array:
    """Returns the unit vectors of `rows` minus `mean`, normalized again."""
    vectors = np.zeros((len(rows), len(mean)), np.float32)
    for index in range(len(rows)):
        row, squared_norm = rows[index], 1e-12
        if row >= 0 and inverse_norms[row]:
            for axis in range(len(mean)):
                vectors[index, axis] = embeddings[row, axis] * inverse_norms[row] - mean[axis]
                squared_norm += vectors[index, axis] * vectors[index, axis]
            scale = np.float32(1 / np.sqrt(squared_norm))
            for axis in range(len(mean)):
                vectors[index, axis] *= scale
    return vectors


@kernel
def compute_cosines(
    terms: CSRMatrix, idf: Float32Array, rows: Int32Array, other_rows: Int32Array, heads: Int32Array
) -> Float32Array:
    """Returns (rows, other_rows) cosines. `heads` (terms,) is a scratch buffer."""
    left, right = gather_vectors(terms, idf, rows), gather_vectors(terms, idf, other_rows)
    # The entries of `right` that share a term form a linked list. Links count from 1.
    links, columns = np.empty(len(right.indices), np.int32), np.empty(len(right.indices), np.int32)
    for column in range(len(other_rows)):
        for entry in range(right.indptr[column], right.indptr[column + 1]):
            links[entry], columns[entry] = heads[right.indices[entry]], column
            heads[right.indices[entry]] = entry + 1
    cosines = np.zeros((len(rows), len(other_rows)), np.float32)
    for row in range(len(rows)):
        for entry in range(left.indptr[row], left.indptr[row + 1]):
            link = heads[left.indices[entry]]
            while link:
                cosines[row, columns[link - 1]] += left.data[entry] * right.data[link - 1]
                link = links[link - 1]
    for term in right.indices:
        heads[term] = 0
    return cosines


@kernel
def search_terms(
    terms: CSRMatrix,
    postings: CSRMatrix,
    idf: Float32Array,
    unindexed_rows: Int32Array,
    rows: Int32Array,
    weights: Float32Array,
    row_weights: Float32Array,
    count: int,
    query: Float32Array,
    sums: Float32Array,
) -> Int32Array:
    """Returns about the `count` rows with the highest weighted dot product with the sum of `rows`.

    `query` (terms,) and `sums` (rows,) are scratch buffers.
    """
    vectors = gather_vectors(terms, idf, rows)
    heap_values, heap_terms, term_count = np.empty(_MAX_TERMS), np.empty(_MAX_TERMS, np.int32), 0
    for index in range(len(rows)):
        for entry in range(vectors.indptr[index], vectors.indptr[index + 1]):
            term = vectors.indices[entry]
            query[term] += weights[index] * vectors.data[entry] * idf[term]
    values, best_rows, heap_size = np.empty(count), np.empty(count, np.int32), 0
    for row in unindexed_rows:
        dot, (start, stop) = 0.0, _get_range(terms, row)
        for entry in range(start, stop if row_weights[row] else start):
            dot += query[terms.indices[entry]] * terms.data[entry]
        if dot:
            value = dot * row_weights[row] / np.sqrt(stop - start)
            heap_size = heap_push(values, best_rows, heap_size, value, row)
    for term in vectors.indices:
        if query[term] and term < len(postings.indptr) - 1:
            term_count = heap_push(heap_values, heap_terms, term_count, query[term], term)
        query[term] = 0
    heap_sort(heap_values, heap_terms, term_count)
    touched, touched_count, budget = np.empty(_MAX_POSTINGS, np.int32), 0, _MAX_POSTINGS
    for index in range(term_count):
        start, stop = _get_range(postings, heap_terms[index])
        # A frequent term is read from its end, which has the newest rows.
        start = max(start, stop - budget // 3)
        budget -= stop - start
        for entry in range(start, stop):
            row = postings.indices[entry]
            if row_weights[row]:
                touched[touched_count] = row
                touched_count += sums[row] == 0
                sums[row] += heap_values[index] * postings.data[entry]
    for row in touched[:touched_count]:
        length = max(terms.indptr[row + 1] - terms.indptr[row], 1)
        value, sums[row] = sums[row] * row_weights[row] / np.sqrt(length), 0
        heap_size = heap_push(values, best_rows, heap_size, value, row)
    return best_rows[:heap_size]


@kernel
def search_embeddings(
    embeddings: Array,
    inverse_norms: Float32Array,
    mean: Float32Array,
    query: Float32Array,
    row_weights: Float32Array,
    count: int,
) -> Int32Array:
    """Returns the `count` rows whose centred embedding has the highest weighted dot product."""
    largest, offset, quantized = 0.0, 0.0, np.empty(len(query), np.int16)
    for value in query:
        largest = max(largest, abs(value))
    for axis in range(len(query)):
        quantized[axis] = query[axis] / largest * 2_047
        offset += quantized[axis] * mean[axis]
    values, best_rows, heap_size = np.empty(count), np.empty(count, np.int32), 0
    for row in range(len(embeddings)):
        if row_weights[row] and inverse_norms[row]:
            # Integer sums are associative, so the dot product vectorizes.
            dot = i32(0)
            for axis in range(len(quantized)):
                dot = i32(dot + i32(embeddings[row, axis]) * i32(quantized[axis]))
            value = (dot * inverse_norms[row] - offset) * row_weights[row]
            heap_size = heap_push(values, best_rows, heap_size, value, row)
    return best_rows[:heap_size]
