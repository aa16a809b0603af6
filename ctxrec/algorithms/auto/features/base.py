"""The interface of a feature group, and the helpers that the groups' kernels share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_type_hints
from zlib import crc32

import numpy as np

from ctxrec.algorithms.auto.features.sliding_window import NewestEvents
from ctxrec.algorithms.auto.history_weights import HistoryWeights
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.algorithms.auto.user_item_matrix import build_user_item_matrix, compute_relative_weights
from ctxrec.algorithms.base import State
from ctxrec.data.clock import Clock, Timeline
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.kernels.arrays import (
    Array,
    CSRMatrix,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
)
from ctxrec.kernels.jit import inline_kernel
from ctxrec.partitions.base import Partitions
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.request import Reason

NO_ITEM = -1
"""Pads a row of candidates."""
_ONE = np.float32(1)

type Signal = Literal[
    "sequence", "history", "taste", "habit", "approval", "repeats", "popularity", "trend"
]
SIGNALS: dict[Signal, str] = {
    "sequence": "what tends to follow the user's last few items",
    "history": "items that co-occur with the whole history",
    "taste": "embedding similarity to the user's items",
    "habit": "what the user does at this time of day and week",
    "approval": "ratings and event types",
    "repeats": "how often and how recently the user had the item",
    "popularity": "long-term popularity",
    "trend": "what is popular or new right now",
}
"""The sets of features that a model's summary ablates, with their descriptions."""


class Feature(NamedTuple):
    name: str
    """Stored with the trained weights. If its formula changes, so must its name."""
    signal: Signal | None = None
    default_weight: float = 0
    """Its weight in the linear reranker that serves when training does not beat it."""
    similar_items_weight: float = 0
    factor: str | None = None
    """The context factor that it depends on, for a feature that has no `signal`."""
    is_fixed: bool = False
    """Whether training leaves it out, so that `default_weight` always applies."""
    is_fixed_if_rare: bool = False
    """The same, but only if it is nonzero for too few training targets."""


class FitPartition(NamedTuple):
    """One partition, with the columns that several groups derive from it."""

    interactions: Interactions
    model_times: Float64Array
    weights: Float32Array
    """From `compute_relative_weights`."""

    @classmethod
    def create(
        cls, interactions: Interactions, timeline: Timeline, mean_weight: float
    ) -> FitPartition:
        weights = compute_relative_weights(interactions, mean_weight)
        return cls(interactions, timeline.get_model_times(interactions.time), weights)

    def build_matrix(self) -> CSRMatrix:
        return build_user_item_matrix(self.interactions, self.weights)


@dataclass(frozen=True, eq=False)
class FitInputs:
    log: Log
    """Positive interactions only."""
    stats: NormalizationStats
    clock: Clock
    partitions: Partitions[FitPartition]
    matrices: Partitions[CSRMatrix]
    """The user-item matrix."""
    newest: NewestEvents
    groups: dict[str, Any] = field(default_factory=dict)
    """The groups fitted so far, by `key`."""


@dataclass(slots=True)
class QueryBatch:
    histories: Histories
    history: HistoryWeights
    """Of the entries of `histories` that have no low rating."""
    context_columns: Int32Array
    """(queries, factors): the column of each target context value in the lift table."""
    at: Float64Array
    """(queries,) in model time, as is `now`."""
    now: float
    item_count: int
    stats: NormalizationStats
    groups: Mapping[str, Any]
    """All feature groups, by `key`."""


class FeatureOutput(NamedTuple):
    """Where a group writes: the zeroed rows from `offset`, and columns from `query_offset`."""

    features: Float32Array
    """(queries, features, candidates)."""
    offset: int
    query_features: Float32Array
    """(queries, query features)."""
    query_offset: int


class ExplainedQuery(NamedTuple):
    batch: QueryBatch
    """A batch of one."""
    context: Mapping[str, str]
    history_items: Int32Array
    items: Int32Array
    """The recommended items to explain."""


class Attribution(NamedTuple):
    by_history_item: Float64Array | float = 0
    """(history items, items)."""
    reasons: Sequence[tuple[Reason, Float64Array]] = ()
    """Other reasons, each with its contribution to every item (items,)."""


@dataclass(frozen=True, eq=False)
class FeatureGroup(ABC):
    """Precomputed tables and the features read from them. List subclasses in `layout.py`."""

    key: ClassVar[str]
    """The group's name in a stored model."""
    query_feature_names: ClassVar[Sequence[str]] = ()
    """Features of the query alone. They shift the reranker's hidden units."""
    is_sparse: ClassVar[bool] = False
    """Whether attribution compares its features with 0, not with their mean over candidates."""

    @classmethod
    @abstractmethod
    def fit(cls, inputs: FitInputs) -> Self: ...

    @classmethod
    @abstractmethod
    def declare_features(cls, stats: NormalizationStats) -> list[Feature]:
        """Returns the features, in the order in which `compute` writes them."""

    @abstractmethod
    def compute(self, batch: QueryBatch, candidates: Int32Array, output: FeatureOutput) -> None:
        """Writes the features of `candidates` (queries, candidates), padded with NO_ITEM."""

    @abstractmethod
    def attribute(
        self, query: ExplainedQuery, attributions: Float64Array, stats: NormalizationStats
    ) -> Attribution:
        """Assigns this group's `attributions` (features, items) to reasons."""

    def partial_fit(self, interactions: Interactions, stats: NormalizationStats) -> Self:
        """Returns the group updated with new positive interactions; by default, unchanged."""
        return self

    def load(self) -> object:
        """Computes the group's cached tables, if it has any."""
        return None

    def get_state(self) -> State:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """The inverse of `get_state`. Named tuples are stored as lists."""
        types = get_type_hints(cls)
        return cls(
            **{
                name: types[name](*value) if hasattr(types[name], "_fields") else value
                for name, value in state.items()
            }
        )


@inline_kernel
def count_candidates(candidates: Int32Array, query: int) -> int:
    """Returns the length of one query's row without the padding."""
    count = 0
    while count < candidates.shape[1] and candidates[query, count] != NO_ITEM:
        count += 1
    return count


@inline_kernel
def set_positions(positions: Int32Array, items: Int32Array, is_set: bool) -> None:
    """Sets `positions[item]` to each item's index plus 1, or back to 0."""
    for index in range(len(items)):
        positions[items[index]] = (index + 1) * is_set


@inline_kernel
def compress(value: float) -> float:
    """Returns (1 + value)^(1/8) - 1: concave like log1p, but square roots vectorize."""
    return np.sqrt(np.sqrt(np.sqrt(_ONE + value))) - _ONE  # type: ignore[no-any-return]


def normalize_columns(matrix: Array) -> Float64Array:
    normalized: Float64Array = matrix / np.maximum(matrix.sum(axis=0), 1e-300)
    return normalized


def hash_users(interactions: Interactions, rows: Array) -> Int64Array:
    """Returns a 32-bit hash of the user id of each of `rows`, which is stable across updates."""
    users, inverse = np.unique(interactions.get_users(rows), return_inverse=True)
    return hash_user_ids(interactions, users)[inverse]


def hash_user_ids(interactions: Interactions, users: Array) -> Int64Array:
    user_ids = interactions.users.ids
    return np.fromiter((crc32(user_ids[user].encode()) for user in users.tolist()), np.int64)
