"""Ridge regression from an item's content to what its events would show."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ctxrec.algorithms.auto.feature_store import FeatureStore
from ctxrec.algorithms.auto.features.embeddings import ItemEmbeddings
from ctxrec.algorithms.auto.features.item_statistics import ItemStatistics
from ctxrec.content.item_content import ItemContent
from ctxrec.content.search import gather_vectors
from ctxrec.kernels.arrays import Array, CSRMatrix, Float32Array, Int32Array
from ctxrec.kernels.jit import kernel

PRIOR_NAMES = "trend", "popularity", "age", "familiarity"
"""The first targets. The others are the item's collaborative vector."""
_RANK_PER_SPACE = 32
VECTOR_LENGTH = 2 * _RANK_PER_SPACE
_TARGET_COUNT = len(PRIOR_NAMES) + VECTOR_LENGTH
# Brings the priors to the magnitude of a vector's entries, so that they can share an int8 scale.
PRIOR_SCALE = 8
_MAX_TERMS, _PENALTY, _ITERATIONS = 200_000, 1, 10
# An item's collaborative vector has half weight at this many users.
_HALF_WEIGHT_USERS = 10


class Coefficients(NamedTuple):
    hashes: Int32Array
    """Of the terms that have a row in `levels`."""
    levels: Array
    """(terms, targets) int8, in units of `scales` (terms,)."""
    scales: Float32Array
    by_embedding_axis: Float32Array
    """(embedding length, targets)."""


NO_COEFFICIENTS = Coefficients(
    np.empty(0, np.int32),
    np.empty((0, _TARGET_COUNT), np.int8),
    np.empty(0, np.float32),
    np.empty((0, _TARGET_COUNT), np.float32),
)


def get_collaborative_vectors(store: FeatureStore, items: Int32Array) -> Float32Array:
    """Returns (items, VECTOR_LENGTH), of unit length; zero for an item newer than the build."""
    return _gather_vectors(store.get_group(ItemEmbeddings).vectors, items)


def fit_coefficients(
    store: FeatureStore, content: ItemContent, items: Int32Array, rows: Int32Array
) -> Coefficients:
    """Fits on `items`, which have events, and whose content is at `rows`."""
    statistics = store.get_group(ItemStatistics)
    trend, user_counts = statistics.item_features.trend[items], statistics.sums[items, 1]
    age = (statistics.clock.time - statistics.first_time[items]) / statistics.time_span
    priors = np.column_stack(
        [
            np.log(trend / trend.mean() + 0.05),
            np.log(statistics.decayed_counts[items, 0] + 0.1),
            np.log(age.clip(0, 2) + 1e-4),
        ]
    )
    # A constant target predicts how well the items with events cover an item's terms.
    priors = np.column_stack([priors - priors.mean(axis=0), np.ones(len(items))]) / PRIOR_SCALE
    targets = np.hstack([priors, get_collaborative_vectors(store, items)], dtype=np.float32)
    weights = np.ones_like(targets)
    weights[:, len(PRIOR_NAMES) :] = (user_counts / (user_counts + _HALF_WEIGHT_USERS))[:, None]
    vectors, embeddings = content.get_term_vectors(rows), content.get_embeddings(rows)
    terms, term_counts = np.unique(vectors.indices, return_counts=True)
    terms = np.sort(terms[np.argsort(-term_counts, kind="stable")[:_MAX_TERMS]])
    by_term, by_axis = np.split(
        solve_ridge(vectors[:, terms], embeddings, targets, weights), [len(terms)]
    )
    scales = np.abs(by_term).max(axis=1, initial=1e-12) / 127
    hashes = np.empty_like(content.hashes)
    hashes[content.term_ids] = content.hashes
    levels = np.rint(by_term / scales[:, None]).astype(np.int8)
    return Coefficients(hashes[terms], levels, scales, by_axis.copy())


def solve_ridge(
    sparse: Any, dense: Float32Array, targets: Float32Array, weights: Float32Array
) -> Float32Array:
    """Returns the weighted ridge coefficients of `[sparse, dense]` for each column of `targets`.

    Conjugate gradients on the dual problem, which has a row per item and not per term.
    """
    transposed, roots = sparse.T.tocsr(), np.sqrt(weights)
    residual = targets * roots
    dual, direction = np.zeros_like(residual), residual.copy()
    squares = np.einsum("it,it->t", residual, residual)
    for _ in range(_ITERATIONS):
        scaled = roots * direction
        product = roots * (sparse @ (transposed @ scaled) + dense @ (dense.T @ scaled))
        product += _PENALTY * direction
        step = squares / (np.einsum("it,it->t", direction, product) + 1e-30)
        dual += step * direction
        residual -= step * product
        previous, squares = squares, np.einsum("it,it->t", residual, residual)
        direction = residual + squares / (previous + 1e-30) * direction
    dual *= roots
    return np.vstack([transposed @ dual, dense.T @ dual])


@dataclass(frozen=True, eq=False)
class Predictor:
    """Coefficients, aligned with the terms of one catalogue."""

    content: ItemContent
    coefficients: Coefficients
    row_by_term: Int32Array
    """Each term's row of `coefficients.levels`, or -1."""

    @classmethod
    def create(cls, content: ItemContent, coefficients: Coefficients) -> Predictor:
        row_by_term = np.full(len(content.hashes) + 1, -1, np.int32)
        row_by_term[content.find_terms(coefficients.hashes)] = np.arange(len(coefficients.hashes))
        return cls(content, coefficients, row_by_term)

    def predict(self, rows: Int32Array, target_count: int = _TARGET_COUNT) -> Float32Array:
        """Returns (rows, target_count), from the terms alone."""
        vectors = gather_vectors(self.content.terms, self.content.idf, rows)
        return _multiply(vectors, self.row_by_term, self.coefficients, target_count)


@kernel
def _multiply(
    vectors: CSRMatrix, row_by_term: Int32Array, coefficients: Coefficients, target_count: int
) -> Float32Array:
    product = np.zeros((len(vectors.indptr) - 1, target_count), np.float32)
    for index in range(len(product)):
        for entry in range(vectors.indptr[index], vectors.indptr[index + 1]):
            row = row_by_term[vectors.indices[entry]]
            if row >= 0:
                factor = vectors.data[entry] * coefficients.scales[row]
                for target in range(target_count):
                    product[index, target] += factor * np.float32(coefficients.levels[row, target])
    return product


@kernel
def _gather_vectors(embeddings: Array, items: Int32Array) -> Float32Array:
    """`embeddings` is (items, spaces, rank), with the strongest axes last."""
    vectors = np.zeros((len(items), VECTOR_LENGTH), np.float32)
    first_axis = embeddings.shape[2] - _RANK_PER_SPACE
    for index in range(len(items)):
        if items[index] < len(embeddings):
            squared_norm = 1e-12
            for axis in range(VECTOR_LENGTH):
                space, offset = axis // _RANK_PER_SPACE, axis % _RANK_PER_SPACE
                vectors[index, axis] = embeddings[items[index], space, first_axis + offset]
                squared_norm += vectors[index, axis] * vectors[index, axis]
            scale = np.float32(1 / np.sqrt(squared_norm))
            for axis in range(VECTOR_LENGTH):
                vectors[index, axis] *= scale
    return vectors
