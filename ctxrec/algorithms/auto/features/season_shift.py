"""Corrects the ranking for a date long after the log's end, in a log that covers the seasons.

By Bayes' rule, P(item | target month) = P(item | last month) * lift(target) / lift(last). It is
not trained, because a year of events has no example of a month that recurs.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ctxrec.algorithms.auto.features.base import (
    Attribution,
    ExplainedQuery,
    Feature,
    FeatureGroup,
    FeatureOutput,
    FitInputs,
    FitPartition,
    QueryBatch,
    count_candidates,
)
from ctxrec.algorithms.auto.features.context_lift import LEVELS_PER_UNIT, ContextLift
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.data.aggregates import ValueCounts
from ctxrec.data.context import TIME_FACTORS
from ctxrec.data.times import DAY
from ctxrec.kernels.arrays import Array, Float64Array, Int32Array
from ctxrec.kernels.jit import kernel
from ctxrec.ranking.request import Reason

_FACTOR = "month"
_MIN_TIME_SPAN = 300 * DAY
# The correction grows from 0 to its full size over this distance from the log's end.
_RAMP_START, _RAMP_END = 21 * DAY, 60 * DAY
# Smaller log lift ratios are mostly sampling noise, so they are soft-thresholded.
_NOISE_THRESHOLD, _WEIGHT = 0.7, 1.5


@dataclass(frozen=True, eq=False)
class SeasonShift(FeatureGroup):
    last_column: int
    """The lift table's column of the log's last month; 0 if the log is too short."""

    key = "season_shift"
    is_sparse = True

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        if inputs.stats.time_span < _MIN_TIME_SPAN:
            return cls(0)
        parts = inputs.partitions.collect(_count_months, inputs.clock.time - _RAMP_START)
        months, counts = ValueCounts.merge(parts, TIME_FACTORS[_FACTOR])
        context, factors = {_FACTOR: months[counts.argmax()]}, inputs.stats.factors
        [columns] = inputs.groups[ContextLift.key].get_columns(factors, [context])
        return cls(int(columns[factors.index(_FACTOR)]))

    @classmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        return [Feature("season.shift", default_weight=_WEIGHT, factor=_FACTOR, is_fixed=True)]

    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        if self.last_column and max(batch.at.tolist(), default=0) > batch.now + _RAMP_START:
            lifts = batch.groups[ContextLift.key]
            columns = batch.context_columns[:, batch.stats.factors.index(_FACTOR)].copy()
            arguments = lifts.item_rows, lifts.levels, self.last_column, columns
            _compute_shifts(*arguments, batch.at - batch.now, candidates, output)

    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        context = {_FACTOR: query.context.get(_FACTOR, "")}
        return Attribution(
            reasons=[(Reason(kind="context", context=context, contribution=0), attributions[0])]
        )


def _count_months(part: FitPartition, since: float) -> ValueCounts:
    rows = np.flatnonzero(part.model_times > since)
    return ValueCounts.from_column(part.interactions.get_factor(_FACTOR, rows))


@kernel
def _compute_shifts(
    item_rows: Int32Array,
    levels: Array,
    last_column: int,
    columns: Int32Array,
    distances: Float64Array,
    candidates: Int32Array,
    output: FeatureOutput,
) -> None:
    """By query, `columns` has the target month, and `distances` the seconds after the log's end."""
    for query in range(len(candidates)):
        ramp = min(max((distances[query] - _RAMP_START) / (_RAMP_END - _RAMP_START), 0), 1)
        feature, column = output.features[query, output.offset], columns[query]
        for index in range(count_candidates(candidates, query) if column > 0 else 0):
            item = candidates[query, index]
            row = item_rows[item] if item < len(item_rows) else 0
            shift = (float(levels[row, column]) - levels[row, last_column]) / LEVELS_PER_UNIT
            feature[index] = (shift - min(max(shift, -_NOISE_THRESHOLD), _NOISE_THRESHOLD)) * ramp
