"""The features that rank an item for a query by the item's content alone."""

from typing import NamedTuple

import numpy as np

from ctxrec.algorithms.auto.candidates import TIER_SIZE
from ctxrec.algorithms.auto.cold_start.regression import (
    NO_COEFFICIENTS,
    PRIOR_NAMES,
    PRIOR_SCALE,
    Coefficients,
    Predictor,
    get_collaborative_vectors,
)
from ctxrec.algorithms.auto.feature_store import FeatureStore
from ctxrec.algorithms.auto.history_weights import LONG_TERM, RECENT, HistoryWeights
from ctxrec.content.alignment import AlignedContent
from ctxrec.kernels.arrays import Float32Array, Float64Array, Int32Array

# The weightings of a profile. `predicted` is the model's scores of items with events.
_WEIGHTINGS = "recent", "long_term", "predicted"
_MAX_HISTORY_ITEMS, _MAX_PREDICTED_ITEMS = 96, 128
# For each weighting, the mean squared similarity that counts as none.
_FLOORS = np.array([1e-2, 3e-3, 1e-3], np.float32)

DEFAULT_WEIGHTS = {
    **dict(zip(PRIOR_NAMES, (0.45, 0.2, -0.4, -0.3), strict=True)),
    **{f"vector.{name}": w for name, w in zip(_WEIGHTINGS, (0.3, 1.5, 2), strict=True)},
    **{f"terms.{name}": w for name, w in zip(_WEIGHTINGS, (0.45, 0.3, 0.3), strict=True)},
    **{f"embedding.{name}": w for name, w in zip(_WEIGHTINGS, (0.45, 0.3, 0.3), strict=True)},
}
"""The features, with the weights that apply until they are trained."""


class ContentModel(NamedTuple):
    """What a build learns from a catalogue. It holds no item, so it serves later catalogues."""

    coefficients: Coefficients
    weights: Float32Array
    """Of the features in DEFAULT_WEIGHTS."""
    bias: float
    """Makes exp(logit) average about 1 over typical items."""
    case_count: int
    """The number of cases on which `weights` were trained."""


DEFAULT_MODEL = ContentModel(
    NO_COEFFICIENTS, np.array(list(DEFAULT_WEIGHTS.values()), np.float32), -1.5, 0
)


class Profile(NamedTuple):
    """The items that describe one query: its history, then its best predicted items."""

    items: Int32Array
    weights: Float32Array
    """(weightings, items)."""
    history_length: int

    @classmethod
    def create(
        cls, history: HistoryWeights, query: int, predicted: Int32Array, scores: Float64Array
    ) -> Profile:
        start = history.indptr[query]
        entries = slice(start, min(history.indptr[query + 1], start + _MAX_HISTORY_ITEMS))
        best = np.argsort(scores[:TIER_SIZE])[-_MAX_PREDICTED_ITEMS:]
        items = np.concatenate([history.item[entries], predicted[best]])
        length = len(items) - len(best)
        weights = np.zeros((len(_WEIGHTINGS), len(items)), np.float32)
        weights[0, :length] = history.values[entries, RECENT]
        weights[1, :length] = history.values[entries, LONG_TERM]
        weights[2, length:] = scores[best]
        weights /= weights.sum(axis=1, keepdims=True) + 1e-30
        return cls(items, weights, length)

    def get_history(self) -> tuple[Int32Array, Float32Array]:
        """Returns the history's items and their mean weights."""
        weights = self.weights[:2, : self.history_length]
        return self.items[: self.history_length], (weights[0] + weights[1]) / 2


def compute_content_features(
    store: FeatureStore,
    aligned: AlignedContent,
    predictor: Predictor,
    profile: Profile,
    candidates: Int32Array,
) -> Float32Array:
    """Returns (candidates, features), in the order of DEFAULT_WEIGHTS."""
    content, weights = aligned.content, profile.weights
    rows, profile_rows = aligned.get_rows(candidates), aligned.get_rows(profile.items)
    features = np.zeros((len(rows), len(DEFAULT_WEIGHTS)), np.float32)
    first, width = len(PRIOR_NAMES), len(_WEIGHTINGS)
    predictions, scaled_weights = predictor.predict(rows), weights.T / _FLOORS
    similarities = content.compute_term_similarities(rows, profile_rows)
    features[:, first + width : -width] = np.log1p(similarities**2 @ scaled_weights)
    if content.embedding_length:
        embeddings = content.get_embeddings(rows)
        similarities = np.maximum(embeddings @ content.get_embeddings(profile_rows).T, 0)
        features[:, -width:] = np.log1p(similarities**3 @ scaled_weights)
        if len(by_axis := predictor.coefficients.by_embedding_axis) == content.embedding_length:
            predictions += embeddings @ by_axis
    features[:, :first] = predictions[:, :first] * PRIOR_SCALE
    means = _normalize(weights @ get_collaborative_vectors(store, profile.items))
    features[:, first : first + width] = _normalize(predictions[:, first:]) @ means.T
    return features


def _normalize(vectors: Float32Array) -> Float32Array:
    normalized: Float32Array = vectors / np.sqrt(np.vecdot(vectors, vectors) + 1e-12)[:, None]
    return normalized
