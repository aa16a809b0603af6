"""The reranker: an MLP with one hidden layer of ReLUs and a linear skip connection."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctxrec.algorithms.auto.features.layout import FeatureLayout
from ctxrec.errors import InputError
from ctxrec.kernels.arrays import Array, Float32Array
from ctxrec.kernels.jit import fastmath_kernel, i32, inline_kernel, kernel
from ctxrec.kernels.simd import LANE_COUNT, broadcast, load_vector, multiply_add, store_vector


class RerankerWeights(NamedTuple):
    """logit = unit[0] + sum over u > 0 of output_weights[u] * relu(unit[u]), where

    unit = feature_weights @ features + query_weights @ query_features + bias.
    """

    feature_weights: Float32Array
    """(units, features)."""
    query_weights: Float32Array
    """(units, query features)."""
    bias: Float32Array
    output_weights: Float32Array
    query_bounds: Float32Array
    """(2, query features): the range seen in training, to which inputs are clipped."""
    feature_bounds: Float32Array
    """(2, features): likewise, so that one extreme value cannot rank an item first."""

    @classmethod
    def create_linear(cls, weights: Sequence[float], layout: FeatureLayout) -> RerankerWeights:
        """Returns a reranker with no hidden units, given one weight per feature of `layout`."""
        feature_weights = np.zeros((1, layout.row_count), np.float32)
        feature_weights[0, : len(weights)] = weights
        zeros = np.zeros((2, len(layout.query_feature_names)), np.float32)
        bias, output_weights = np.zeros(1, np.float32), np.ones(1, np.float32)
        bounds = create_infinite_bounds(layout.row_count)
        return cls(feature_weights, zeros[:1], bias, output_weights, zeros, bounds)

    @classmethod
    def create_default(cls, layout: FeatureLayout) -> RerankerWeights:
        """Returns the fixed weights that serve where training does not beat them."""
        return cls.create_linear([feature.default_weight for feature in layout.features], layout)

    @property
    def is_trained(self) -> bool:
        return len(self.feature_weights) > 1

    def reorder(
        self, feature_names: list[str], query_feature_names: list[str], layout: FeatureLayout
    ) -> RerankerWeights:
        """Maps weights that were stored under these names to `layout`. New features get 0.

        Raises:
            InputError: A stored name is not in `layout`.
        """
        current_names = {*layout.feature_names, *layout.query_feature_names}
        for name in {*feature_names, *query_feature_names} - current_names:
            raise InputError(f"the stored model uses the unknown feature {name!r}; rebuild it")

        def scatter(array: Float32Array, columns: list[int], width: int) -> Float32Array:
            result = np.zeros((len(array), width), np.float32)
            result[:, columns] = array[:, : len(columns)]
            return result

        rows = list(map(layout.feature_names.index, feature_names))
        query_columns = list(map(layout.query_feature_names.index, query_feature_names))
        query_width = len(layout.query_feature_names)
        return self._replace(
            feature_weights=scatter(self.feature_weights, rows, layout.row_count),
            feature_bounds=scatter(self.feature_bounds, rows, layout.row_count),
            query_weights=scatter(self.query_weights, query_columns, query_width),
            query_bounds=scatter(self.query_bounds, query_columns, query_width),
        )


def create_infinite_bounds(count: int) -> Float32Array:
    return np.full((2, count), [[-np.inf], [np.inf]], np.float32)


@kernel
def compute_logits(
    weights: RerankerWeights, features: Float32Array, query_features: Float32Array
) -> Float32Array:
    """Returns (queries, candidates). Clips `features` (queries, features, candidates) in place."""
    query_count, row_count, width = features.shape
    logits = np.empty((query_count, width), np.float32)
    units = np.empty((len(weights.bias), width), np.float32)
    for query in range(query_count):
        for row in range(row_count):
            feature = features[query, row]
            low, high = weights.feature_bounds[0, row], weights.feature_bounds[1, row]
            for candidate in range(width):
                feature[candidate] = min(max(feature[candidate], low), high)
        forward(weights, features[query], query_features[query], units, logits[query])
    return logits


@kernel
def forward(
    weights: RerankerWeights,
    features: Float32Array,
    query_features: Float32Array,
    units: Float32Array,
    logits: Float32Array,
) -> None:
    """One query's forward pass, from `features` (features, candidates).

    Writes `logits` (candidates,) and the activations `units` (units, candidates).
    """
    matrix, width = weights.feature_weights, len(logits)
    offsets, rows = np.empty(len(units), np.float32), np.empty(len(features), np.uint32)
    _compute_offsets(weights, query_features, offsets)
    rows = rows[: _find_active_rows(matrix, features, rows)]
    inputs, outputs = features, units
    if width < LANE_COUNT:
        inputs = np.zeros((len(features), LANE_COUNT), np.float32)
        outputs = np.empty((len(units), LANE_COUNT), np.float32)
        for row in rows:
            for candidate in range(width):
                inputs[row, candidate] = features[row, candidate]
    _multiply_rows(matrix, inputs, rows, offsets, outputs)
    logits.fill(0)
    for index in range(len(units)):
        unit, output = units[index], outputs[index]
        floor, output_weight = np.float32(0 if index else -np.inf), weights.output_weights[index]
        if width < LANE_COUNT:
            for candidate in range(width):
                unit[candidate] = output[candidate]
        for candidate in range(width):
            unit[candidate] = max(unit[candidate], floor)
            logits[candidate] += output_weight * unit[candidate]


@fastmath_kernel
def _compute_offsets(
    weights: RerankerWeights, query_features: Float32Array, offsets: Float32Array
) -> None:
    """Writes `offsets` (units,): the part of each unit's input that all candidates share."""
    low, high = weights.query_bounds[0], weights.query_bounds[1]
    for unit in range(len(offsets)):
        offset, query_weights = weights.bias[unit], weights.query_weights[unit]
        for column in range(len(query_features)):
            clipped = min(max(query_features[column], low[column]), high[column])
            offset += query_weights[column] * clipped
        offsets[unit] = offset


@inline_kernel
def _find_active_rows(matrix: Float32Array, features: Float32Array, rows: Array) -> int:
    """Fills `rows` with the features that have a nonzero value and weight; returns their count."""
    row_count = 0
    for row in range(len(features)):
        feature, nonzero_count = features[row], i32(0)
        for candidate in range(len(feature)):
            nonzero_count = i32(nonzero_count + (feature[candidate] != 0))
        for unit in range(len(matrix) if nonzero_count else 0):
            if matrix[unit, row]:
                rows[row_count] = row
                row_count += 1
                break
    return row_count


@inline_kernel
def _multiply_rows(
    matrix: Float32Array,
    inputs: Float32Array,
    rows: Array,
    offsets: Float32Array,
    outputs: Float32Array,
) -> None:
    """outputs = matrix[:, rows] @ inputs[rows] + offsets[:, None], for LANE_COUNT or more columns.

    Each tile of four units is summed in registers. The last tiles overlap the previous ones.
    """
    width, last_unit = inputs.shape[1], len(matrix) - 1
    for start in range(0, width, LANE_COUNT):
        column = min(start, width - LANE_COUNT)
        for u0 in range(0, len(matrix), 4):
            u1, u2, u3 = min(u0 + 1, last_unit), min(u0 + 2, last_unit), min(u0 + 3, last_unit)
            w0, w1, w2, w3 = matrix[u0], matrix[u1], matrix[u2], matrix[u3]
            sum0, sum1 = broadcast(offsets[u0]), broadcast(offsets[u1])
            sum2, sum3 = broadcast(offsets[u2]), broadcast(offsets[u3])
            for index in range(len(rows)):
                row = rows[index]
                values = load_vector(inputs, row, column)
                sum0 = multiply_add(broadcast(w0[row]), values, sum0)
                sum1 = multiply_add(broadcast(w1[row]), values, sum1)
                sum2 = multiply_add(broadcast(w2[row]), values, sum2)
                sum3 = multiply_add(broadcast(w3[row]), values, sum3)
            store_vector(outputs, u0, column, sum0)
            store_vector(outputs, u1, column, sum1)
            store_vector(outputs, u2, column, sum2)
            store_vector(outputs, u3, column, sum3)
