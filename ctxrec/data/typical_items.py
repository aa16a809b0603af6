"""The items that are typical of each value of a context factor."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ctxrec.data.aggregates import count_values
from ctxrec.data.categorical import MISSING
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log

# Additive smoothing of the ranked ratio, so that a few events cannot make an item typical.
_PRIOR_EVENTS = 20


class TypicalItem(NamedTuple):
    item_id: str
    events: int
    lift: float
    """P(item | context value) / P(item)."""


def find_typical_items(
    log: Log, factor: str, labels: list[str], n: int
) -> dict[str, list[TypicalItem]]:
    """Returns the `n` items with the highest smoothed lift for each of `labels` that occurs."""
    log = log.filter_positive()
    valid_labels = set(count_values(log, factor).labels)
    labels = [label for label in labels if label in valid_labels]
    counts = log.partitions.sum(_count_by_value, factor, labels)
    item_fractions = counts.sum(axis=0) / max(1, len(log))
    typical = {}
    for row, label in enumerate(labels, 1):
        span = slice(counts.indptr[row], counts.indptr[row + 1])
        items, events = counts.indices[span], counts.data[span]
        expected = item_fractions[items] * events.sum()
        order = np.argsort((expected + _PRIOR_EVENTS) / (events + _PRIOR_EVENTS), kind="stable")[:n]
        typical[label] = [
            TypicalItem(log.items[items[i]], int(events[i]), float(events[i] / expected[i]))
            for i in order
            if events[i] > expected[i]
        ]
    return typical


def _count_by_value(part: Interactions, factor: str, labels: list[str]) -> Any:
    """Returns sparse (labels + 1, items) counts. Row 0 has the events with any other value."""
    index = {label: row for row, label in enumerate(labels)}
    rows = part.get_factor(factor).recode(index, MISSING, MISSING) + 1
    shape = len(labels) + 1, part.item_count
    return sparse.csr_array((np.ones(len(part), np.int32), (rows, part.item)), shape)
