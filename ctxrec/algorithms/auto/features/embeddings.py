"""Item embeddings by randomized SVD, and each candidate's cosine with the history's mean."""

from dataclasses import dataclass
from itertools import product
from typing import Self
from zlib import crc32

import numpy as np

from ctxrec.algorithms.auto.cooccurrences import PROXIMITY
from ctxrec.algorithms.auto.features.base import (
    Attribution,
    ExplainedQuery,
    Feature,
    FeatureGroup,
    FeatureOutput,
    FitInputs,
    QueryBatch,
    count_candidates,
    normalize_columns,
)
from ctxrec.algorithms.auto.features.similarity import ItemSimilarity
from ctxrec.algorithms.auto.history_weights import (
    LONG_TERM,
    RECENT,
    SHORT_TERM_ITEMS,
    UNIFORM,
    WEIGHTINGS,
    HistoryWeights,
)
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.kernels.arrays import Array, CSRMatrix, Float32Array, Float64Array, Int32Array
from ctxrec.kernels.gram import multiply_gram
from ctxrec.kernels.jit import i32, inline_kernel, kernel, prefetch, u32
from ctxrec.partitions.base import MemoryPartitions, Partitions

# The matrices that are factorized.
SPACES = "user_item", "proximity"
NORM = 127
"""The L2 norm of a stored int8 vector."""
_SPACE_COUNT, _RANK, _OVERSAMPLING, _ITERATIONS = len(SPACES), 64, 16, 3
_HISTORY_WEIGHTINGS = np.array([RECENT, LONG_TERM, UNIFORM])
_MAX_HISTORY_ITEMS = 256


@dataclass(frozen=True, eq=False)
class ItemEmbeddings(FeatureGroup):
    vectors: Array
    """(items, SPACES, 64) int8."""

    key = "embeddings"

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        item_count = inputs.log.item_count
        item_scales = (inputs.matrices.sum(_sum_squares, item_count) + 2) ** -0.25
        proximity = inputs.groups[ItemSimilarity.key].table.get_matrix(PROXIMITY)
        spaces = (
            inputs.matrices.map(_scale_user_items, item_scales.astype(np.float32)),
            MemoryPartitions(proximity._replace(data=np.sqrt(proximity.data))),
        )
        basis = _create_random_basis(inputs.log.items.ids)
        return cls(np.stack([_embed_columns(matrices, basis) for matrices in spaces], axis=1))

    @classmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        return [
            Feature(
                f"embedding.{space}.{WEIGHTINGS[weighting]}",
                "taste",
                similar_items_weight=0.5 if (space, weighting) == ("user_item", UNIFORM) else 0,
            )
            for space, weighting in product(SPACES, _HISTORY_WEIGHTINGS.tolist())
        ]

    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        _compute_cosines(self.vectors, batch.history, candidates, output)

    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        """Splits the attribution among history items by weight times squared similarity."""
        history_vectors, vectors = map(self._get_vectors, (query.history_items, query.items))
        similarity = np.maximum(np.einsum("hd,id->hi", history_vectors, vectors), 0)
        weights = query.batch.history.values[: len(history_vectors), _HISTORY_WEIGHTINGS]
        fractions = normalize_columns(similarity**2 * weights.sum(axis=1, keepdims=True))
        return Attribution(fractions * attributions.sum(axis=0))

    def _get_vectors(self, items: Int32Array) -> Float64Array:
        """Returns both spaces concatenated; zeros for an item that is newer than the build."""
        vectors, mask = np.zeros((len(items), _SPACE_COUNT * _RANK)), items < len(self.vectors)
        vectors[mask] = self.vectors[items[mask]].reshape(-1, vectors.shape[1])
        return vectors


def _create_random_basis(item_ids: list[str]) -> Float32Array:
    """A Gaussian row for each id, by its hash, so that a new item changes no other item's row."""
    hashes = np.fromiter((crc32(item_id.encode()) for item_id in item_ids), np.int64)
    rows = np.random.default_rng(0).standard_normal((2, 4_093, _RANK + _OVERSAMPLING), np.float32)
    high, low = np.divmod(hashes, rows.shape[1])
    basis: Float32Array = rows[0, low] + rows[1, high % rows.shape[1]]
    return basis


def _sum_squares(matrix: CSRMatrix, item_count: int) -> Array:
    return np.bincount(matrix.indices, matrix.data**2, item_count)


def _scale_user_items(matrix: CSRMatrix, item_scales: Float32Array) -> CSRMatrix:
    lengths, data = np.diff(matrix.indptr), matrix.data * item_scales[matrix.indices]
    data *= np.repeat(((lengths + 5) ** -0.25).astype(np.float32), lengths)
    return matrix._replace(data=data)


def _embed_columns(matrices: Partitions[CSRMatrix], basis: Float32Array) -> Array:
    """Returns the top right singular vectors, by subspace iteration (Halko et al. 2011)."""
    for _ in range(_ITERATIONS):
        basis = matrices.sum(multiply_gram, basis)
        eigenvalues, eigenvectors = np.linalg.eigh((basis.T @ basis).astype(np.float64))
        # Normalizing a direction that is only rounding error would amplify noise.
        mask = eigenvalues > 1e-6 * eigenvalues[-1]
        scale = np.where(mask, np.maximum(eigenvalues, 1e-300) ** -0.5, 0)
        basis = basis @ (eigenvectors * scale).astype(np.float32)
    vectors = basis[:, -_RANK:] * (eigenvalues[-_RANK:].clip(0) ** 0.125).astype(np.float32)
    vectors *= NORM / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    quantized: Array = np.rint(vectors).astype(np.int8)
    return quantized


@kernel
def _compute_cosines(
    vectors: Array, history: HistoryWeights, candidates: Int32Array, output: FeatureOutput
) -> None:
    """`vectors` is (items, SPACES, rank) and `candidates` (queries, candidates)."""
    means = np.zeros(_SPACE_COUNT * _RANK, np.float32)
    quantized = np.empty((_SPACE_COUNT, len(_HISTORY_WEIGHTINGS), _RANK), np.int16)
    concatenated = vectors.reshape(len(vectors), _SPACE_COUNT * _RANK)
    for query in range(len(candidates)):
        items = candidates[query, : count_candidates(candidates, query)]
        start = history.indptr[query]
        if start == history.indptr[query + 1]:
            continue
        for item in items:
            for space in range(_SPACE_COUNT):
                prefetch(vectors, (item * _SPACE_COUNT + space) * _RANK)
        for index in range(len(_HISTORY_WEIGHTINGS)):
            weighting = _HISTORY_WEIGHTINGS[index]
            limit = SHORT_TERM_ITEMS if weighting == RECENT else _MAX_HISTORY_ITEMS
            means[:] = 0
            for entry in range(start, min(history.indptr[query + 1], start + limit)):
                if history.item[entry] < len(vectors):
                    weight = history.values[entry, weighting]
                    vector = concatenated[history.item[entry]]
                    for axis in range(len(means)):
                        means[axis] += weight * np.float32(vector[axis])
            for space in range(_SPACE_COUNT):
                mean, squared_norm = means[space * _RANK : (space + 1) * _RANK], 1e-12
                for value in mean:
                    squared_norm += value * value
                scale = np.float32(NORM * NORM / np.sqrt(squared_norm))
                for axis in range(len(mean)):
                    quantized[space, index, axis] = mean[axis] * scale
        for space in range(_SPACE_COUNT):
            features = output.features[query, output.offset + space * len(_HISTORY_WEIGHTINGS) :]
            _write_dot_products(vectors, space, items, quantized[space], features)


@inline_kernel
def _write_dot_products(
    vectors: Array, space: int, items: Int32Array, means: Array, features: Float32Array
) -> None:
    """Writes `features[:3]`: the cosines of the vectors of `items` with `means` (3, rank)."""
    for candidate in range(len(items)):
        item, dot0, dot1, dot2 = u32(items[candidate]), i32(0), i32(0), i32(0)
        if item < len(vectors):
            # Integer sums are associative, so the dot products vectorize.
            for axis in range(vectors.shape[2]):
                value = i32(vectors[item, space, axis])
                dot0 = i32(dot0 + value * i32(means[0, axis]))
                dot1 = i32(dot1 + value * i32(means[1, axis]))
                dot2 = i32(dot2 + value * i32(means[2, axis]))
            features[0, candidate] = dot0 * (1 / NORM**3)
            features[1, candidate] = dot1 * (1 / NORM**3)
            features[2, candidate] = dot2 * (1 / NORM**3)
