"""Context lift: the smoothed log of P(context value | item) / P(context value), per factor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby, repeat
from typing import Any, Self

import numpy as np

from ctxrec.algorithms.auto.features.base import (
    Attribution,
    ExplainedQuery,
    Feature,
    FeatureGroup,
    FeatureOutput,
    FitInputs,
    QueryBatch,
    count_candidates,
)
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.data.aggregates import count_items, count_values
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.kernels.arrays import Array, Float64Array, Int32Array
from ctxrec.kernels.jit import kernel, u32
from ctxrec.kernels.sorting import count_codes
from ctxrec.ranking.request import Reason

LEVELS_PER_UNIT = 24
"""A log lift is quantized to an int8, in steps of 1 / LEVELS_PER_UNIT."""
_TOP_ITEM_COUNT = 32
# Rarer values and items have no lift, which bounds the table and neutralizes id-like keys.
_MAX_VALUES, _MIN_EVENTS_PER_VALUE, _MAX_ITEMS = 100, 10, 50_000
_SHRINKAGE = 20


@dataclass(frozen=True, eq=False)
class ContextLift(FeatureGroup):
    """Row 0 and column 0 of `levels` stand for an item and a value that have no lift."""

    item_rows: Int32Array
    """(items,): each item's row of `levels`."""
    levels: Array
    """(rows, values of all factors) int8."""
    top_items: Int32Array
    """(values, 32): the items with the highest count times lift, for candidate generation."""
    values: list[list[str]]
    """For each factor, the values that have a column."""

    key = "context_lift"

    @classmethod
    def fit(cls, inputs: FitInputs) -> Self:
        items, item_rows = index_frequent_items(count_items(inputs.log), _MAX_ITEMS)
        item_count, top_count = len(items), min(_TOP_ITEM_COUNT, len(items))
        levels, top_items = [np.zeros((item_count + 1, 1), np.int8)], [np.full((1, top_count), -1)]
        values = []
        for factor in inputs.stats.factors:
            labels, counts = _count_by_value(inputs.log, factor, item_rows)
            values.append(labels)
            levels.append(compute_lift_levels(counts))
            order = np.argsort(-(counts * levels[-1])[1:].T, kind="stable")
            top_items.append(items[order[:, :top_count]])
        return cls(item_rows, np.hstack(levels), np.vstack(top_items).astype(np.int32), values)

    @classmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        return [Feature(f"lift.{name}", default_weight=0.1, factor=name) for name in stats.factors]

    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        read_lifts(self.item_rows, self.levels, batch.context_columns, candidates, output)

    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        return attribute_to_factors(query, stats.factors, attributions)

    def get_columns(self, factors: list[str], contexts: Sequence[Mapping[str, str]]) -> Int32Array:
        """Returns (contexts, factors): the column of each value in `levels`."""
        columns: list[int] = []
        for context, run in groupby(contexts):
            row = map(
                dict.get, self._column_indexes, map(context.get, factors), repeat(0), strict=False
            )
            columns += list(row) * len(list(run))
        return np.array(columns, np.int32).reshape(len(contexts), len(factors))

    @cached_property
    def _column_indexes(self) -> list[dict[Any, int]]:
        return index_columns(self.values)


def index_frequent_items(counts: Array, limit: int) -> tuple[Array, Int32Array]:
    """Returns the `limit` most frequent items, and each item's 1-based rank among them, or 0."""
    items = np.argsort(-counts, kind="stable")[: min(limit, int(np.count_nonzero(counts)))]
    item_rows = np.zeros(len(counts), np.int32)
    item_rows[items] = np.arange(1, len(items) + 1)
    return items, item_rows


def index_columns(values: list[list[str]]) -> list[dict[str, int]]:
    """Returns, for each factor, the column of each of its `values`. Columns count from 1."""
    columns = count(1)
    return [{label: next(columns) for label in labels} for labels in values]


def attribute_to_factors(
    query: ExplainedQuery, factors: list[str], attributions: Float64Array
) -> Attribution:
    """`attributions` is (factors, items)."""
    return Attribution(
        reasons=[
            (Reason(kind="context", context={name: query.context[name]}, contribution=0), row)
            for name, row in zip(factors, attributions, strict=True)
            if name in query.context
        ]
    )


def _count_by_value(log: Log, factor: str, item_rows: Int32Array) -> tuple[list[str], Float64Array]:
    """Returns the factor's frequent values, and the (rows, values) event counts."""
    values, value_counts = count_values(log, factor)
    frequent = np.sort(np.argsort(-value_counts, kind="stable")[:_MAX_VALUES])
    labels = [values[code] for code in frequent if value_counts[code] >= _MIN_EVENTS_PER_VALUE]
    counts = log.partitions.sum(_count_cells, factor, labels, item_rows)[:, :-1].astype(np.float64)
    return labels, counts @ _get_hour_smoothing(labels) if factor == "hour" else counts


def _count_cells(
    part: Interactions, factor: str, labels: list[str], item_rows: Int32Array
) -> Array:
    """Returns (rows, labels + 1) event counts. The last column is for any other value."""
    other_column, shape = len(labels), (item_rows.max(initial=0) + 1, len(labels) + 1)
    index = {label: column for column, label in enumerate(labels)}
    cells = part.get_factor(factor).recode(index, other_column, other_column)
    cells += item_rows[part.item] * np.int32(shape[1])
    return count_codes(cells, int(shape[0]) * shape[1]).reshape(shape)


def _get_hour_smoothing(labels: list[str]) -> Float64Array:
    """Returns a row-normalized circular Gaussian kernel between the hours in `labels`."""
    hours = np.array([int(label) if label.isdecimal() else np.nan for label in labels])
    distances = np.abs((hours[:, None] - hours + 12) % 24 - 12)
    weights: Float64Array = np.nan_to_num(np.exp(-(distances**2) / 4))
    np.fill_diagonal(weights, 1)
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def compute_lift_levels(counts: Array) -> Array:
    """Returns the quantized log lift of `counts` (rows, values). Row 0 has none."""
    prior = (counts.sum(axis=0) + 1e-9) / (counts.sum() + 1e-9)
    expected = (counts.sum(axis=1, keepdims=True) + _SHRINKAGE) * prior
    # Adding 0.5 keeps a single event in a rare context from giving a large lift.
    lift = np.log((counts + _SHRINKAGE * prior + 0.5) / (expected + 0.5))
    lift[0] = 0
    levels: Array = np.rint(lift * LEVELS_PER_UNIT).clip(-127, 127).astype(np.int8)
    return levels


@kernel
def read_lifts(
    item_rows: Int32Array,
    levels: Array,
    columns: Int32Array,
    candidates: Int32Array,
    output: FeatureOutput,
) -> None:
    """`columns` is (queries, factors) and `candidates` (queries, candidates)."""
    rows = np.empty(candidates.shape[1], np.uint32)
    for query in range(len(candidates)):
        items = candidates[query, : count_candidates(candidates, query)]
        for candidate in range(len(items)):
            item = items[candidate]
            rows[candidate] = item_rows[item] if item < len(item_rows) else 0
        for factor in range(columns.shape[1]):
            column = u32(columns[query, factor])
            feature = output.features[query, output.offset + factor]
            for candidate in range(len(items) if column > 0 else 0):
                feature[candidate] = levels[rows[candidate], column] * (1 / LEVELS_PER_UNIT)
