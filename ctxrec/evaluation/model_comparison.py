"""A paired comparison of two fitted models on the newest events, which neither was fitted on."""

from dataclasses import dataclass

import numpy as np

from ctxrec.data.interactions import Interactions
from ctxrec.evaluation.cases import Cases, find_last_positive_rows
from ctxrec.evaluation.metrics import GroundTruth, Hits, RankAccumulator
from ctxrec.evaluation.statistics import ClusteredSample
from ctxrec.kernels.arrays import Float64Array
from ctxrec.model import Model

CUTOFF = 10
_RECENT_FRACTION = 0.1
_MAX_CASES = 2_000
# Two-sided, so an equally good challenger is rejected at most one time in twenty.
_ALPHA = 0.1


@dataclass(frozen=True)
class ModelComparison:
    """Each model's mean NDCG over the same cases."""

    case_count: int
    incumbent: float
    challenger: float
    challenger_is_worse: bool


def get_recent_cut(interactions: Interactions) -> float:
    """Returns the time after which the newest tenth of the events lie."""
    return (
        float(np.quantile(interactions.time, 1 - _RECENT_FRACTION, method="lower"))
        if len(interactions)
        else 0.0
    )


def create_cases_after(interactions: Interactions, cut: float) -> Cases:
    """Returns one case per user: their last positive interaction, if it is after `cut`."""
    rows = find_last_positive_rows(interactions)
    rows = rows[rows >= interactions.indptr[:-1]]
    return Cases.from_events(interactions, rows[interactions.time[rows] > cut]).sample(
        _MAX_CASES, seed=0
    )


def compare_models(incumbent: Model, challenger: Model, cases: Cases) -> ModelComparison:
    old, new = _compute_ndcg(incumbent, cases), _compute_ndcg(challenger, cases)
    [difference] = ClusteredSample(cases.user).estimate_differences([new - old], _ALPHA)
    return ModelComparison(len(cases), float(old.mean()), float(new.mean()), difference.high < 0)


def _compute_ndcg(model: Model, cases: Cases) -> Float64Array:
    cases = cases.reindex_items(model.items)
    accumulator = RankAccumulator(cases, np.zeros(cases.interactions.item_count), [CUTOFF])
    accumulator.add(slice(0, len(cases)), model.rank(cases.queries, accumulator.depth))
    return Hits(GroundTruth(cases.targets), accumulator.get_result().rank, CUTOFF).ndcg()
