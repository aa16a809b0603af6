"""The item-to-item table: each item's nearest neighbours, with ten similarities per pair."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ctxrec.algorithms.auto.cooccurrences import (
    BASKET,
    COSINE,
    EASE,
    FAST_DECAY,
    LATER,
    PCTM,
    PROXIMITY,
    SIMILARITY_COUNT,
    SLOW_DECAY,
    TIE_ORDER,
    TRANSITION,
    CooccurrenceInput,
    EventSequences,
    PartialSums,
    add_partial_sums,
    get_squares,
    iterate_blocks,
    mark_touched,
    prepare_events,
    sum_cooccurrences,
)
from ctxrec.kernels.arrays import (
    Array,
    CSRMatrix,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    lengths_to_indptr,
)
from ctxrec.kernels.jit import i64, inline_kernel, kernel, u32
from ctxrec.kernels.parallel import parallel_map
from ctxrec.kernels.top_k import (
    count_greater,
    get_column_mask,
    pack_key,
    partition_top_k,
    unpack_column,
)
from ctxrec.partitions.base import Partitions

MAX_NEIGHBOURS = 256
# A similarity is quantized to one byte: 0, or a log-spaced level from 2^-20 to 2^4.
_MIN_EXPONENT, _LEVELS_PER_OCTAVE = -20, 254 / 24
_CODEBOOK = np.r_[0, np.exp2(np.arange(255) / _LEVELS_PER_OCTAVE + _MIN_EXPONENT)]
# The level of a positive float32 by its upper 16 bits, which is much faster than a logarithm.
_BUCKET_CENTRES = (np.arange(0x7F80, dtype=np.uint32) << 16 | 0x8000).view(np.float32)
_LEVELS = (np.log2(_BUCKET_CENTRES) - _MIN_EXPONENT) * _LEVELS_PER_OCTAVE + 1.5
_LEVELS = np.where(_CODEBOOK[1] > _BUCKET_CENTRES, 0, _LEVELS.clip(0, 255)).astype(np.uint8)


class NeighbourTable(NamedTuple):
    """Item j's neighbours are entries `indptr[j]:indptr[j + 1]`, most similar first."""

    indptr: Int64Array
    item: Int32Array
    level: Array
    """(entries, SIMILARITIES) uint8: indices into `codebook`."""
    codebook: Float32Array
    """(SIMILARITIES, 256): each level's value, as a multiple of that similarity's mean."""

    def get_matrix(self, similarity: int) -> CSRMatrix:
        """Returns one similarity as an (items, items) matrix."""
        values = self.codebook[similarity][self.level[:, similarity]]
        return CSRMatrix(self.indptr, self.item, values)


def build_neighbour_table(
    sequences: Partitions[EventSequences],
    item_count: int,
    half_lives: tuple[float, float],
    k: int,
    cosine: CSRMatrix | None = None,
    ease: CSRMatrix | None = None,
) -> NeighbourTable:
    """Returns each item's `k` neighbours.

    `half_lives` are those of SLOW_DECAY and FAST_DECAY, in the unit of `sequences.age`. `cosine`
    and `ease` are (items, items); without them, those similarities are 0.
    """
    empty = CSRMatrix(
        np.zeros(item_count + 1, np.int64), np.empty(0, np.int32), np.empty(0, np.float32)
    )
    partitions = sequences.map(prepare_events, item_count, half_lives)
    del sequences
    inverse_norms = _compute_inverse_norms(partitions.sum(get_squares))
    parts, mask = [], get_column_mask(item_count)
    for events, partial_sums, spans in iterate_blocks(partitions, item_count):
        inputs = events, partial_sums, inverse_norms, cosine or empty, ease or empty, k, mask
        parts += parallel_map(partial(_build_rows, *inputs), spans)
        del inputs, partial_sums
    *columns, level_counts = zip(*parts, strict=True)
    (lengths, item, level), counts = map(np.concatenate, columns), np.sum(level_counts, axis=0)
    means = (counts @ _CODEBOOK + 1e-9) / (counts[:, 1:].sum(axis=1) + 1e-9)
    codebook = (_CODEBOOK / means[:, None]).astype(np.float32)
    return NeighbourTable(lengths_to_indptr(lengths), item, level, codebook)


def _compute_inverse_norms(squares: Float64Array) -> Float32Array:
    """Returns (items, SIMILARITIES): 1 / sqrt(square + shrinkage), or 1 for no discount."""
    inverse_norms = np.ones((squares.shape[1], SIMILARITY_COUNT), np.float32)
    columns_and_shrinkage = ([PROXIMITY, BASKET], 5), ([SLOW_DECAY], 5), ([FAST_DECAY], 2)
    for totals, (columns, shrinkage) in zip(squares, columns_and_shrinkage, strict=True):
        inverse_norms[:, columns] = (totals[:, None] + shrinkage) ** -0.5
    return inverse_norms


@kernel
def _build_rows(
    events: CooccurrenceInput,
    partial_sums: PartialSums,
    inverse_norms: Float32Array,
    cosine: CSRMatrix,
    ease: CSRMatrix,
    k: int,
    mask: int,
    span: tuple[int, int],
) -> tuple[Int64Array, Int32Array, Array, Int64Array]:
    """Returns the row lengths, items, levels and level counts of the source items in `span`.

    Neighbours are ranked by the sum of their similarities, each divided by its row's maximum.
    """
    item_count, (start, stop) = len(inverse_norms), span
    sums = np.zeros((item_count, SIMILARITY_COUNT), np.float32)
    touched, touched_by = np.empty(item_count, np.int32), np.zeros(item_count, np.int32)
    lengths, nnz = np.zeros(stop - start, np.int64), 0
    item = np.empty(len(lengths) * k, np.int32)
    level = np.empty((len(lengths) * k, SIMILARITY_COUNT), np.uint8)
    level_counts = np.zeros((SIMILARITY_COUNT, 256), np.int64)
    keys, scale = np.empty(item_count, np.int64), np.empty(SIMILARITY_COUNT, np.float32)
    bits = sums.view(np.uint32)
    for source in range(start, stop):
        count = sum_cooccurrences(events, source, sums, touched, touched_by)
        count = add_partial_sums(partial_sums, source, sums, touched, touched_by, count)
        count = _copy_row(cosine, COSINE, source, sums, touched, touched_by, count)
        count = _copy_row(ease, EASE, source, sums, touched, touched_by, count)
        for similarity in range(SIMILARITY_COUNT):
            scale[similarity] = 1e-30
        for other in touched[:count]:
            _normalize_pair(inverse_norms, source, other, sums)
            for similarity in range(SIMILARITY_COUNT):
                scale[similarity] = max(scale[similarity], sums[other, similarity])
        for similarity in range(SIMILARITY_COUNT):
            scale[similarity] = 1 / scale[similarity]
        for index in range(count):
            other, score = u32(touched[index]), np.float32(0)
            for similarity in range(SIMILARITY_COUNT):
                score += sums[other, similarity] * scale[similarity]
            keys[index] = pack_key(float(score), other, mask)
        length = min(count, k)
        if count > k:
            partition_top_k(keys, i64(0), count, k)
        for key in keys[:length]:
            entry, other = nnz + count_greater(keys, i64(0), length, key), unpack_column(key, mask)
            item[entry] = other
            for similarity in range(SIMILARITY_COUNT):
                value = _LEVELS[min(i64(bits[other, similarity]) >> 16, len(_LEVELS) - 1)]
                level[entry, similarity] = value
                level_counts[similarity, value] += 1
        for other in touched[:count]:
            for similarity in range(SIMILARITY_COUNT):
                sums[other, similarity] = 0
        lengths[source - start] = length
        nnz += length
    return lengths, item[:nnz], level[:nnz], level_counts


@inline_kernel
def _copy_row(
    matrix: CSRMatrix,
    similarity: int,
    source: int,
    sums: Float32Array,
    touched: Int32Array,
    touched_by: Int32Array,
    count: int,
) -> int:
    for entry in range(matrix.indptr[source], matrix.indptr[source + 1]):
        other = u32(matrix.indices[entry])
        count = mark_touched(other, source, touched, touched_by, count)
        sums[other, similarity] = matrix.data[entry]
    return count


@inline_kernel
def _normalize_pair(norms: Float32Array, source: int, other: int, sums: Float32Array) -> None:
    for similarity in range(SIMILARITY_COUNT):
        sums[other, similarity] *= norms[source, similarity] * norms[other, similarity]
    sums[other, TRANSITION] *= norms[source, PROXIMITY] ** 2
    sums[other, TIE_ORDER] *= norms[source, PROXIMITY] ** 2
    sums[other, LATER] *= norms[source, PROXIMITY] ** 2
    # PCTM (Petrov et al. 2026): the log of the count, scaled by the catalogue size.
    if sums[other, PCTM]:
        sums[other, PCTM] = np.log1p(sums[other, PCTM] * min(len(norms) / 3_000, 4))
