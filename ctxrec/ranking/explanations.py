"""Explanations: the largest contributions to a score."""

import numpy as np

from ctxrec.kernels.arrays import Float64Array, Int32Array
from ctxrec.ranking.request import Reason
from ctxrec.ranking.scorer import ItemIds

MAX_REASONS = 8


def create_history_reasons(
    contributions: Float64Array, history_items: Int32Array, ids: ItemIds
) -> list[list[Reason]]:
    """Returns each item's reasons, from `contributions` (history items, items)."""
    explanations = []
    for column in contributions.T:
        rows = np.flatnonzero(column)
        rows = rows[np.argsort(-np.abs(column[rows]), kind="stable")]
        top_rows, rest = rows[:MAX_REASONS], rows[MAX_REASONS:]
        reasons = [
            Reason(kind="history", item_id=ids[history_item], contribution=contribution)
            for history_item, contribution in zip(
                history_items[top_rows].tolist(), column[top_rows].tolist(), strict=True
            )
        ]
        if len(rest):
            reasons.append(Reason(kind="other", contribution=float(column[rest].sum())))
        explanations.append(reasons)
    return explanations


def truncate_reasons(reasons: list[Reason]) -> list[Reason]:
    """Returns the largest reasons, with the remainder summed into one of kind `other`."""
    reasons = sorted(reasons, key=lambda r: (r["kind"] == "other", -abs(r["contribution"])))
    if len(reasons) <= MAX_REASONS:
        return reasons
    rest = sum(reason["contribution"] for reason in reasons[MAX_REASONS - 1 :])
    return [*reasons[: MAX_REASONS - 1], Reason(kind="other", contribution=rest)]
