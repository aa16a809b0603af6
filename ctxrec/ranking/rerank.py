"""Reorders a given list, such as search results, without adding or dropping an item."""

import numpy as np

from ctxrec.kernels.arrays import BoolArray, Float64Array, Int64Array


def order_by_scores(
    scores: Float64Array, is_known: BoolArray, boosts: Float64Array
) -> tuple[Int64Array, Float64Array]:
    """Returns the permutation of a list, and the boosted scores in that order.

    Known items are sorted by score, with ties in the given order. An unknown item keeps its
    position, with the score of the next known item. `boosts` then apply to both.
    """
    order, known = np.arange(len(scores)), np.flatnonzero(is_known)
    order[known] = known[np.argsort(-scores[known], kind="stable")]
    next_known = np.searchsorted(known, np.arange(len(scores)))
    known_scores = scores[order[known]]
    boosted = np.append(known_scores, known_scores.min(initial=0))[next_known] * boosts[order]
    positions = np.lexsort((-boosts[order], -boosted))
    return order[positions], boosted[positions]
