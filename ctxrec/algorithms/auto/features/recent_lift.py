"""Each context key's lift within the newest events, so that a new item has one after an update."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ctxrec.algorithms.auto.features.base import (
    Attribution,
    ExplainedQuery,
    Feature,
    FeatureGroup,
    FeatureOutput,
    FitInputs,
    QueryBatch,
)
from ctxrec.algorithms.auto.features.context_lift import (
    ContextLift,
    attribute_to_factors,
    compute_lift_levels,
    index_columns,
    index_frequent_items,
    read_lifts,
)
from ctxrec.algorithms.auto.features.sliding_window import HALF_LIVES, NewestEvents, advance_window
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.data.context import TIME_FACTORS
from ctxrec.data.interactions import Interactions
from ctxrec.kernels.arrays import Array, Float64Array, Int32Array

# The time factors come first, and carry no information within so short a period.
_KEYS = slice(len(TIME_FACTORS), None)
# Only the window's most frequent items have a lift, which bounds the cost of an update.
_MAX_ITEMS = 2_000


class ContextWindow(NamedTuple):
    """Columns of events in time order."""

    item: Int32Array
    time: Float64Array
    columns: Array
    """(events, context keys) int16: each value's column in `ContextLift.levels`."""


@dataclass(frozen=True, eq=False)
class RecentLift(FeatureGroup):
    window: ContextWindow
    capacity: int
    item_count: int
    values: list[list[str]]
    """As in `ContextLift`."""

    key = "recent_lift"

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        keys = inputs.stats.factors[_KEYS]
        empty = ContextWindow(np.empty(0, np.int32), np.empty(0), np.empty((0, len(keys)), "i2"))
        values = inputs.groups[ContextLift.key].values
        group = cls(empty, inputs.newest.capacity, 0, values)
        return group._advance(inputs.newest, keys) if keys else group

    @classmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        return [
            Feature(f"recent_lift.{speed}.{name}", factor=name)
            for speed in ("slow", "fast")
            for name in stats.factors[_KEYS]
        ]

    def partial_fit(self, interactions: Interactions, stats: NormalizationStats) -> Self:
        if not (keys := stats.factors[_KEYS]):
            return self
        return self._advance(NewestEvents.select(interactions, self.capacity), keys)

    def _advance(self, newest: NewestEvents, keys: list[str]) -> Self:
        interactions, rows, time, _, _ = newest
        indexes = zip(keys, index_columns(self.values)[_KEYS], strict=True)
        columns = [interactions.get_factor(key, rows).recode(index, 0, 0) for key, index in indexes]
        events = ContextWindow(interactions.item[rows], time, np.stack(columns, 1, dtype="i2"))
        window = advance_window(self.window, events, self.capacity)
        return replace(self, window=window, item_count=interactions.item_count)

    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        key_count = self.window.columns.shape[1]
        if key_count and np.count_nonzero(columns := batch.context_columns[:, _KEYS].copy()):
            item_rows, tables = self.tables
            for index, levels in enumerate(tables):
                rows = output._replace(offset=output.offset + index * key_count)
                read_lifts(item_rows, levels, columns, candidates, rows)

    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        return attribute_to_factors(query, stats.factors[_KEYS] * len(HALF_LIVES), attributions)

    def load(self) -> object:
        return self.tables

    @cached_property
    def tables(self) -> tuple[Int32Array, Array]:
        """Returns `item_rows`, and `levels` for each half-life, as in `ContextLift`."""
        item, _, columns = self.window
        items, item_rows = index_frequent_items(
            np.bincount(item, None, self.item_count), _MAX_ITEMS
        )
        row_count = len(items) + 1
        levels = np.zeros((len(HALF_LIVES), row_count, sum(map(len, self.values)) + 1), np.int8)
        ages = 1 - np.arange(1, len(item) + 1) / max(len(item), 1)
        start = 1 + sum(map(len, self.values[: _KEYS.start]))
        for column, labels in zip(columns.T, self.values[_KEYS], strict=True):
            mask, width = column > 0, len(labels)
            cells = item_rows[item[mask]] * width + column[mask] - start
            for table, half_life in zip(levels, HALF_LIVES, strict=True):
                counts = np.bincount(cells, np.exp2(-ages[mask] / half_life), row_count * width)
                table[:, start : start + width] = compute_lift_levels(
                    counts.reshape(row_count, width)
                )
            start += width
        return item_rows, levels
