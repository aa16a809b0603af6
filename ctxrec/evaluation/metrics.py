"""Ranking metrics per case, from the ranks of its targets.

Precision, MAP, NDCG and MRR are trec_eval's `P`, `map_cut`, `ndcg_cut` and `recip_rank`.
"""

import io
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self, get_args

import numpy as np

from ctxrec.config import Repeats
from ctxrec.evaluation.cases import Cases
from ctxrec.evaluation.plan import CaseMetric
from ctxrec.formulas import compute_discounted_gains
from ctxrec.kernels.arrays import (
    Array,
    BoolArray,
    CSRMatrix,
    Float64Array,
    Int32Array,
    Int64Array,
    expand_row_indices,
)
from ctxrec.kernels.jit import kernel
from ctxrec.kernels.parallel import get_scratch_buffer
from ctxrec.kernels.selection import RankedLists, set_mask
from ctxrec.ranking.histories import read_histories

CASE_METRICS: tuple[CaseMetric, ...] = get_args(CaseMetric)


class NegativeCounts(NamedTuple):
    """What a `repeats` rule leaves recommendable in each case."""

    negatives: Int32Array
    """(cases,): the count of recommendable items that are not targets."""
    unreachable: int
    """The count of targets that the rule excludes."""


class GroundTruth:
    """The targets' relevance grades, by case."""

    def __init__(self, targets: CSRMatrix) -> None:
        self.case, self.grade = expand_row_indices(targets.indptr), targets.data
        self.target_counts = np.diff(targets.indptr)
        self._ideal_dcg: dict[int, Float64Array] = {}

    def get_ideal_dcg(self, cutoff: int) -> Float64Array:
        if cutoff not in self._ideal_dcg:
            sorted_grades = self.grade[np.lexsort((-self.grade, self.case))]
            rank = _enumerate_runs(self.case)
            gains = np.where(rank <= cutoff, compute_discounted_gains(sorted_grades, rank), 0)
            self._ideal_dcg[cutoff] = np.bincount(self.case, gains).astype(np.float64)
        return self._ideal_dcg[cutoff]


class Hits:
    """The targets ranked within `cutoff`. Each public method is the metric of its name."""

    def __init__(self, truth: GroundTruth, rank: Array, cutoff: int) -> None:
        hits = np.flatnonzero((rank > 0) & (rank <= min(cutoff, int(rank.max()))))
        if len(truth.case) > len(truth.target_counts):
            hits = hits[np.lexsort((rank[hits], truth.case[hits]))]
        self._truth, self._cutoff = truth, cutoff
        self._case, self._grade = truth.case[hits], truth.grade[hits]
        self._rank = rank[hits].astype(np.float64)
        self._hit_number = _enumerate_runs(self._case)

    def recall(self) -> Float64Array:
        return self._hit_counts / self._truth.target_counts

    def precision(self) -> Float64Array:
        return self._hit_counts / self._cutoff

    def map(self) -> Float64Array:
        return self._sum_by_case(self._hit_number / self._rank) / self._truth.target_counts

    def ndcg(self) -> Float64Array:
        gain = self._sum_by_case(compute_discounted_gains(self._grade, self._rank))
        result: Float64Array = gain / self._truth.get_ideal_dcg(self._cutoff)
        return result

    def mrr(self) -> Float64Array:
        return self._sum_by_case((self._hit_number == 1) / self._rank)

    def auc(self, length: Array, negatives: Int32Array) -> Float64Array:
        """The fraction of (target, negative) pairs in the right order; unranked items tie last."""
        lower_ranked_count = self._sum_by_case(
            negatives[self._case] - (self._rank - self._hit_number)
        )
        unranked_count = negatives - (np.minimum(length, float(self._cutoff)) - self._hit_counts)
        ties = (self._truth.target_counts - self._hit_counts) * unranked_count
        pairs = self._truth.target_counts * negatives
        return np.where(pairs > 0, (lower_ranked_count + ties / 2) / np.maximum(pairs, 1), 0.5)

    @cached_property
    def _hit_counts(self) -> Float64Array:
        return self._sum_by_case(None)

    def _sum_by_case(self, values: Array | None) -> Float64Array:
        return np.bincount(self._case, values, len(self._truth.target_counts)).astype(
            np.float64, copy=False
        )


def count_negatives(cases: Cases, repeats: Repeats) -> NegativeCounts:
    item_count, targets = cases.interactions.item_count, cases.targets
    negatives, unreachable = np.full(len(cases), item_count, np.int32), 0
    for span in cases.split_batches(1):
        histories = read_histories(cases.queries[span], repeats)
        unreachable += _subtract_non_negatives(
            histories.excluded_indptr,
            histories.excluded_items,
            targets.indptr[span.start : span.stop + 1],
            targets.indices,
            negatives[span],
            get_scratch_buffer("excluded_mask", item_count, np.bool_),
        )
    return NegativeCounts(negatives, unreachable)


def _enumerate_runs(group: Array) -> Array:
    """Returns 1, 2, 3... along each run of equal values in the sorted `group`."""
    index = np.arange(len(group))
    run_start = np.maximum.accumulate(np.where(np.diff(group, prepend=-1) != 0, index, 0))
    return index - run_start + 1


@kernel
def _subtract_non_negatives(
    excluded_indptr: Int64Array,
    excluded_items: Int32Array,
    target_indptr: Int64Array,
    targets: Int32Array,
    negatives: Int32Array,
    excluded_mask: BoolArray,
) -> int:
    """Subtracts excluded and target items from `negatives` (cases,); counts those in both."""
    unreachable_count = 0
    for case in range(len(negatives)):
        for entry in range(excluded_indptr[case], excluded_indptr[case + 1]):
            negatives[case] -= not excluded_mask[excluded_items[entry]]
            excluded_mask[excluded_items[entry]] = True
        for target in range(target_indptr[case], target_indptr[case + 1]):
            unreachable_count += excluded_mask[targets[target]]
            negatives[case] -= not excluded_mask[targets[target]]
        set_mask(excluded_mask, excluded_indptr, excluded_items, case, False)
    return unreachable_count


class FoldResult(NamedTuple):
    """Field names are the keys of stored checkpoints."""

    rank: Array
    """Each target's rank, from 1; 0 for a miss."""
    length: Array
    """The length of each case's list."""
    coverage: Float64Array
    """By cutoff, as is `popularity_bias`."""
    popularity_bias: Float64Array

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez_compressed(file, allow_pickle=False, **self._asdict())
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as file:
            return cls(**file)


class RankAccumulator:
    """Accumulates one model's lists, batch by batch."""

    def __init__(self, cases: Cases, percentiles: Float64Array, cutoffs: Sequence[int]) -> None:
        item_count = cases.interactions.item_count
        self.depth = min(max(cutoffs), item_count)
        self._targets = cases.targets
        self._cutoffs = np.minimum(cutoffs, self.depth)
        self._percentiles = percentiles
        self._rank = np.zeros(len(self._targets.indices), np.int32)
        self._length = np.zeros(len(cases), np.int32)
        self._best_position = np.full(item_count, self.depth, np.int32)
        self._percentile_sums = np.zeros(self.depth)

    def add(self, span: slice, lists: RankedLists) -> None:
        self._length[span] = lists.length
        _accumulate_lists(
            lists.item,
            lists.length,
            self._targets.indptr[span.start : span.stop + 1],
            self._targets.indices,
            self._percentiles,
            self._rank,
            self._best_position,
            self._percentile_sums,
            get_scratch_buffer("positions", len(self._best_position), np.int32),
        )

    def get_result(self) -> FoldResult:
        dtype = np.min_scalar_type(self.depth)
        recommended_counts = np.array(
            [np.minimum(self._length, cutoff).sum() for cutoff in self._cutoffs]
        )
        return FoldResult(
            self._rank.astype(dtype),
            self._length.astype(dtype),
            np.array([np.mean(self._best_position < cutoff) for cutoff in self._cutoffs]),
            np.cumsum(self._percentile_sums)[self._cutoffs - 1] / np.maximum(recommended_counts, 1),
        )


def compute_popularity_percentiles(popularity: Float64Array, item_count: int) -> Float64Array:
    """Returns each item's fraction of total weight on less popular items, counting ties half."""
    levels, level, counts = np.unique(popularity, return_inverse=True, return_counts=True)
    weight = levels * counts
    percentiles = np.zeros(item_count)
    percentiles[: len(level)] = (np.cumsum(weight) - weight / 2)[level] / (weight.sum() or 1)
    return percentiles


@kernel
def _accumulate_lists(
    recommended_items: Int32Array,
    length: Int32Array,
    target_indptr: Int64Array,
    targets: Int32Array,
    percentiles: Float64Array,
    rank: Int32Array,
    best_position: Int32Array,
    percentile_sums: Float64Array,
    ranks: Int32Array,
) -> None:
    """Writes `rank` (targets,) from `recommended_items` (cases, depth). `ranks` is scratch."""
    for case in range(len(length)):
        for position in range(length[case]):
            item = recommended_items[case, position]
            ranks[item] = position + 1
            best_position[item] = min(best_position[item], position)
            percentile_sums[position] += percentiles[item]
        for target in range(target_indptr[case], target_indptr[case + 1]):
            rank[target] = ranks[targets[target]]
        for position in range(length[case]):
            ranks[recommended_items[case, position]] = 0
