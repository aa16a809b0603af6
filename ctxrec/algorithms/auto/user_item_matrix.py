"""The weighted user-item matrix, from which the order-independent similarities are computed."""

import numpy as np

from ctxrec.data.interactions import Interactions
from ctxrec.kernels.arrays import CSRMatrix, Float32Array
from ctxrec.kernels.sparse import find_last_entries

# A user's item pairs grow quadratically, so one very active user could stall a build.
MAX_ITEMS_PER_USER = 1_000


def build_user_item_matrix(interactions: Interactions, event_weights: Float32Array) -> CSRMatrix:
    """Returns (users, items): each user's newest items, weighted by (item count + 5)^-0.25."""
    indptr, rows = find_last_entries(
        interactions.indptr, interactions.item, interactions.item_count, MAX_ITEMS_PER_USER
    )
    lengths = np.diff(indptr)
    weights = np.repeat(((lengths + 5) ** -0.25).astype(np.float32), lengths)
    weights *= event_weights[rows]
    return CSRMatrix(indptr, interactions.item[rows], weights)


def compute_relative_weights(interactions: Interactions, mean_weight: float) -> Float32Array:
    """Returns sqrt(weight / mean weight) of each event, so a pair weighs its geometric mean."""
    weights = interactions.get_weights(dtype=np.float32)
    weights /= mean_weight
    return np.sqrt(weights, out=weights)
