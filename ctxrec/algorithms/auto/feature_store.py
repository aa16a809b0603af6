"""The tables that `auto` precomputes from a log, and the features that it reads from them."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from ctxrec.algorithms.auto.candidates import generate_candidates
from ctxrec.algorithms.auto.features.base import (
    FeatureGroup,
    FeatureOutput,
    FitInputs,
    FitPartition,
    QueryBatch,
)
from ctxrec.algorithms.auto.features.context_lift import ContextLift
from ctxrec.algorithms.auto.features.item_statistics import ItemStatistics
from ctxrec.algorithms.auto.features.layout import FEATURE_GROUPS, FeatureLayout
from ctxrec.algorithms.auto.features.recent_pairs import RecentPairs
from ctxrec.algorithms.auto.features.similarity import ItemSimilarity
from ctxrec.algorithms.auto.features.sliding_window import NewestEvents
from ctxrec.algorithms.auto.history_weights import weight_histories
from ctxrec.algorithms.auto.neighbour_table import NeighbourTable
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.algorithms.base import State
from ctxrec.data.clock import Clock
from ctxrec.data.interactions import Interactions
from ctxrec.data.outliers import drop_outlier_users
from ctxrec.data.partitioned import Log
from ctxrec.kernels.arrays import Float32Array, Int32Array
from ctxrec.kernels.selection import CompiledRules
from ctxrec.ranking.histories import Histories

_BY_EVENT_TYPE = "event_type_idf", "target_weights"


@dataclass(frozen=True, eq=False)
class FeatureStore:
    stats: NormalizationStats
    groups: dict[str, FeatureGroup]
    """By key, in the order of FEATURE_GROUPS. An older stored model may lack newer groups."""

    @classmethod
    def fit(cls, positives: Log, stats: NormalizationStats) -> FeatureStore:
        log = stats.drop_disliked(positives)
        timeline, newest = Clock.fit(log), NewestEvents.select(log)
        partitions = log.partitions.map(FitPartition.create, timeline, newest.mean_weight)
        matrices = partitions.map(FitPartition.build_matrix)
        inputs = FitInputs(log, stats, timeline.clock, partitions, matrices, newest)
        for group in FEATURE_GROUPS:
            inputs.groups[group.key] = group.fit(inputs)
        return cls(stats, inputs.groups)

    def partial_fit(self, interactions: Interactions) -> FeatureStore:
        """Returns the store with new positive `interactions` added to its incremental groups."""
        interactions = drop_outlier_users(interactions, self.stats.max_user_events)
        interactions = self.stats.drop_disliked(interactions)
        groups = {key: g.partial_fit(interactions, self.stats) for key, g in self.groups.items()}
        return replace(self, groups=groups)

    @cached_property
    def layout(self) -> FeatureLayout:
        return FeatureLayout(map(type, self.groups.values()), self.stats)

    @cached_property
    def _neighbour_tables(self) -> tuple[NeighbourTable, ...]:
        table = self.get_group(ItemSimilarity).table
        has_recent_pairs = RecentPairs.key in self.groups
        return (table, self.get_group(RecentPairs).table) if has_recent_pairs else (table,)

    def load(self) -> FeatureStore:
        """Computes the derived tables now, rather than once in each thread that needs them."""
        for group in self.groups.values():
            group.load()
        return self

    def get_group[Group: FeatureGroup](self, group_type: type[Group]) -> Group:
        return cast(Group, self.groups[group_type.key])

    def prepare_batch(self, histories: Histories) -> QueryBatch:
        """Returns `histories` in the form that the feature groups take."""
        queries, stats, statistics = histories.queries, self.stats, self.get_group(ItemStatistics)
        item_count = max(histories.item_count, len(statistics.sums))
        mask = stats.get_liked_mask(queries.events, histories.row)
        liked = histories if mask is None else histories.filter_entries(mask)
        feedback_scores = stats.compute_feedback_scores(queries.events, liked.row)
        return QueryBatch(
            histories,
            weight_histories(liked, feedback_scores, item_count),
            self.get_group(ContextLift).get_columns(stats.factors, queries.contexts),
            statistics.clock.to_model_time(queries.at),
            statistics.clock.time,
            item_count,
            stats,
            self.groups,
        )

    def generate_candidates(
        self, batch: QueryBatch, rules: CompiledRules, depth: int
    ) -> Int32Array:
        """Returns (queries, candidates): enough for lists of `depth`, padded with NO_ITEM."""
        return generate_candidates(
            self._neighbour_tables,
            self.get_group(ItemStatistics).item_features,
            self.get_group(ContextLift).top_items,
            batch,
            rules,
            depth,
        )

    def compute_features(
        self, batch: QueryBatch, candidates: Int32Array
    ) -> tuple[Float32Array, Float32Array]:
        """Returns the (queries, features, candidates) and (queries, query features) arrays."""
        layout, (query_count, width) = self.layout, candidates.shape
        features = np.zeros((query_count, layout.row_count, width), np.float32)
        query_features = np.zeros((query_count, len(layout.query_feature_names)), np.float32)
        for group, rows, query_offset in zip(
            self.groups.values(), layout.slices, layout.query_offsets, strict=True
        ):
            output = FeatureOutput(features, rows.start, query_features, query_offset)
            group.compute(batch, candidates, output)
        return features, query_features

    def get_state(self) -> State:
        # As pairs, because an event type may be any text and a state's key may not.
        pairs = {name: list(getattr(self.stats, name).items()) for name in _BY_EVENT_TYPE}
        return {
            "stats": {**asdict(self.stats), **pairs},
            "groups": {key: group.get_state() for key, group in self.groups.items()},
        }

    @classmethod
    def from_state(cls, state: State) -> FeatureStore:
        stats = {**state["stats"], **{name: dict(state["stats"][name]) for name in _BY_EVENT_TYPE}}
        groups = {
            group.key: group.from_state(state["groups"][group.key])
            for group in FEATURE_GROUPS
            if group.key in state["groups"]
        }
        return cls(NormalizationStats(**stats), groups)
