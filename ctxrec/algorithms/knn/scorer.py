"""Item and user k-NN, with time decay and context segmentation of the matrix or the history."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ctxrec.algorithms.base import BASE, Algorithm, SearchCache, Similarity, State, select_largest_k
from ctxrec.algorithms.knn.decay import compute_history_decay, compute_matrix_decay, get_end_of_time
from ctxrec.algorithms.knn.neighbourhoods import ItemNeighbourhood, UserNeighbourhood
from ctxrec.algorithms.knn.segmentation import (
    Segments,
    WeightedEvents,
    get_control_segmentations,
    get_partition_key,
    validate_segmentation,
)
from ctxrec.config import Decay, ItemKnnConfig, ModelConfig, Segmentation, UserKnnConfig
from ctxrec.data.context import RANDOM
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.profile import DataProfile
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.kernels.arrays import Array, CSRMatrix, Int32Array, expand_row_indices
from ctxrec.kernels.parallel import parallel_map
from ctxrec.kernels.selection import CompiledRules
from ctxrec.kernels.sparse import filter_entries, multiply, stack_rows, sum_duplicates
from ctxrec.progress import Progress
from ctxrec.ranking.explanations import create_history_reasons
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.request import Reason
from ctxrec.ranking.scorer import ItemIds

Config = ItemKnnConfig | UserKnnConfig
Neighbourhood = ItemNeighbourhood | UserNeighbourhood
_ALL_ONES = np.empty(0, np.float32)


class _SegmentedEvents(NamedTuple):
    matrix: CSRMatrix
    """(users, items), with an entry for each event."""
    item_count: int
    rows: Sequence[Array | slice]
    """Each segment's entries."""


def applies_to(wrapper: Decay | Segmentation | None, side: str) -> bool:
    return wrapper is not None and wrapper.apply_to in (side, "both")


@dataclass(frozen=True, eq=False)
class Knn(Algorithm):
    """score = sum over segments d of M[target, d] * score_d(h), or one base model's score."""

    config: Config
    bases: list[Neighbourhood]
    segments: Segments | None
    users: Vocabulary
    """Stored only by user k-NN, which excludes a user's own row from the neighbours."""
    end_of_time: float
    segments_cache: dict[Hashable, Segments] = field(default_factory=dict)
    """Shared by the scorers that `with_configs` returns."""

    neighbourhood_type: ClassVar[Any]

    @classmethod
    def fit(cls, config: Config, log: Log, previous: Self | None, progress: Progress) -> Self:
        positives = (log if cls.supports_partitions else log.gather()).filter_positive()
        end_of_time = get_end_of_time(config.decay, positives)
        events = positives.partitions.map(_weight_events, config, end_of_time)
        segments = Segments.fit(config.segmentation, events) if config.segmentation else None
        matrix_segments = segments if applies_to(config.segmentation, "matrix") else None
        groups = events.map(_group_by_segment, matrix_segments)
        base_count = len(matrix_segments.labels) if matrix_segments else 1

        def fit_base(index: int) -> Neighbourhood:
            progress(index / base_count)
            matrices = groups.map(_build_matrix, index)
            base: Neighbourhood = cls.neighbourhood_type.fit(config, matrices, log.item_count)
            return base

        # Partitions already run concurrently.
        map_segments = parallel_map if len(groups) == 1 else map
        users = Vocabulary([]) if cls.supports_partitions else positives.schema.users
        return cls(
            config, [*map_segments(fit_base, range(base_count))], segments, users, end_of_time
        )

    @property
    def required_columns(self) -> frozenset[str]:
        segmentation = self.config.segmentation
        if segmentation and applies_to(segmentation, "history") and segmentation.factor != RANDOM:
            return frozenset([f"context.{segmentation.factor}"])
        return frozenset()

    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        vectors, users = self._get_history_vectors(histories), self._get_user_indices(histories)
        if not applies_to(self.config.segmentation, "matrix"):
            return self.bases[0].score(vectors, users)
        segment_weights, count = self._get_segment_weights(histories), len(histories)
        query = expand_row_indices(vectors.indptr)
        scores = [
            base.score(filter_entries(vectors, segment_weights[query, segment] > 0), users)
            for segment, base in enumerate(self.bases)
        ]
        rows = (np.arange(count)[:, None] + count * np.arange(len(scores))).astype(np.int32)
        mixing_matrix = CSRMatrix(
            np.arange(count + 1) * len(scores), rows.ravel(), segment_weights.ravel()
        )
        return multiply(mixing_matrix, stack_rows(scores or [vectors]), histories.item_count)

    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        vector, user = self._get_history_vectors(history), self._get_user_indices(history)
        explanations: list[list[Reason]] = [[] for _ in items]
        segments = self.segments if applies_to(self.config.segmentation, "matrix") else None
        segment_weights = self._get_segment_weights(history)[0] if segments else np.ones(1)
        for segment in np.flatnonzero(segment_weights):
            base = self.bases[segment]
            contributions = base.attribute(vector, user, items) * segment_weights[segment]
            base_reasons = create_history_reasons(contributions, vector.indices, ids)
            for reasons, new_reasons in zip(explanations, base_reasons, strict=True):
                reasons += new_reasons
                for reason in new_reasons:
                    if segments and reason["kind"] == "history":
                        reason["context"] = {segments.config.factor: segments.labels[segment]}
        return explanations

    def _get_history_vectors(self, histories: Histories) -> CSRMatrix:
        weights, decay = histories.weight, self.config.decay
        if decay and applies_to(decay, "history"):
            weights = compute_history_decay(decay, histories, self.end_of_time)
        if self.segments and applies_to(self.segments.config, "history"):
            target = self.segments.get_target_segments(histories.queries.contexts)
            segment = self.segments.get_event_segments(histories.queries.events, histories.row)
            query = expand_row_indices(histories.indptr)
            weights = weights * self.segments.weights[target[query], segment]
        return sum_duplicates(histories.indptr, histories.item, weights, histories.item_count)

    def _get_segment_weights(self, histories: Histories) -> Array:
        """Returns (queries, segments): M[target, d]."""
        assert self.segments is not None
        target = self.segments.get_target_segments(histories.queries.contexts)
        return self.segments.weights[target, :-1]

    def _get_user_indices(self, histories: Histories) -> Int32Array:
        return self.users.get_indices(histories.queries.user_ids)

    def get_context_similarity(self) -> Similarity | None:
        return self.segments.similarity if self.segments else None

    @classmethod
    def validate_data(cls, config: Config, profile: DataProfile) -> None:
        if config.segmentation:
            validate_segmentation(config.segmentation, profile)

    @classmethod
    def get_baseline_configs(
        cls, config: Config, profile: DataProfile
    ) -> Mapping[str, ModelConfig]:
        configs = {BASE: config.model_copy(update={"decay": None, "segmentation": None})}
        if config.segmentation:
            for name, control in get_control_segmentations(config.segmentation, profile).items():
                configs[name] = config.model_copy(update={"segmentation": control})
        return configs

    @classmethod
    def get_fit_key(cls, config: Config) -> Hashable:
        key: list[Hashable] = [config.algorithm]
        if config.decay and applies_to(config.decay, "matrix"):
            key.append(config.decay.model_dump_json(exclude={"apply_to"}))
        if config.segmentation and applies_to(config.segmentation, "matrix"):
            key.append(("segmentation", get_partition_key(config.segmentation)))
        return tuple(key)

    def _with_config(
        self, config: Config, bases: list[Neighbourhood], training: Interactions
    ) -> Self:
        """Computes the similarity between contexts once for all configs that share it."""
        segments, cache = None, self.segments_cache
        if segmentation := config.segmentation:
            if self.segments:
                cache.setdefault(_get_similarity_key(self.segments.config), self.segments)
            if (key := _get_similarity_key(segmentation)) not in cache:
                positives = training.filter_positive()
                events = positives.partitions.map(_weight_events, config, self.end_of_time)
                cache[key] = Segments.fit(segmentation, events)
            segments = replace(cache[key], config=segmentation)
        return replace(self, config=config, bases=bases, segments=segments)

    def get_summary(self) -> dict[str, Any]:
        return {"segments": self.segments.labels} if self.segments else {}

    def get_state(self) -> State:
        segments = self.segments
        return {
            "bases": [base.get_state() for base in self.bases],
            "segments": segments
            and {
                "labels": segments.labels,
                "rare": Vocabulary(segments.rare_values).to_array(),
                "likeness": segments.cosines,
            },
            "users": self.users.to_array(),
            "newest": self.end_of_time,
        }

    @classmethod
    def from_state(cls, config: Config, state: State) -> Self:
        segments = None
        if config.segmentation:
            segments_state = state["segments"]
            rare = Vocabulary.from_array(segments_state["rare"]).ids
            segments = Segments(
                config.segmentation, segments_state["labels"], rare, segments_state["likeness"]
            )
        bases = [cls.neighbourhood_type.from_state(config, base) for base in state["bases"]]
        return cls(config, bases, segments, Vocabulary.from_array(state["users"]), state["newest"])


class ItemKnn(Knn):
    neighbourhood_type = ItemNeighbourhood

    @classmethod
    def get_fit_key(cls, config: Any) -> Hashable:
        return super().get_fit_key(config), config.binary

    @classmethod
    def get_search_key(cls, config: ItemKnnConfig) -> Hashable:
        return config.k, config.normalize

    def with_configs(
        self, configs: Sequence[ItemKnnConfig], training: Interactions, cache: SearchCache
    ) -> list[Self]:
        bases: list[Any] = self.bases
        bases = [replace(base, config=configs[0]) for base in bases]
        return [self._with_config(config, bases, training) for config in configs]


class UserKnn(Knn):
    neighbourhood_type = UserNeighbourhood
    supports_partitions = False

    @classmethod
    def get_search_key(cls, config: UserKnnConfig) -> Hashable:
        wrappers = config.decay, config.segmentation
        return tuple(w.model_dump_json() for w in wrappers if w and applies_to(w, "history"))

    def with_configs(
        self, configs: Sequence[UserKnnConfig], training: Interactions, cache: SearchCache
    ) -> list[Self]:
        largest = select_largest_k(configs)
        bases: list[Any] = self.bases
        searches = [
            cache.wrap(replace(base, config=largest).find_neighbours, largest.k) for base in bases
        ]
        scorers = []
        for config in configs:
            sharing_bases = [
                replace(base, config=config, shared_search=search)
                for base, search in zip(bases, searches, strict=True)
            ]
            scorers.append(self._with_config(config, sharing_bases, training))
        return scorers


def _get_similarity_key(segmentation: Segmentation) -> Hashable:
    return get_partition_key(segmentation), segmentation.top_items


def _weight_events(positives: Interactions, config: Config, end_of_time: float) -> WeightedEvents:
    """The weights are float32, or float64 for decay."""
    weights: Array = _ALL_ONES
    if config.decay and applies_to(config.decay, "matrix"):
        weights = compute_matrix_decay(config.decay, positives, end_of_time)
    elif config.segmentation or (positives.event_type_weights != 1).any():
        weights = positives.get_weights(dtype=np.float32)
    return WeightedEvents.create(positives, weights, config.segmentation)


def _group_by_segment(events: WeightedEvents, segments: Segments | None) -> _SegmentedEvents:
    positives, weights, values = events
    rows: Sequence[Array | slice] = [slice(None)]
    if segments:
        segment = segments.encode(values).astype(np.uint8)
        counts = np.bincount(segment, minlength=len(segments.labels))
        rows = np.split(np.argsort(segment, kind="stable"), np.cumsum(counts))[:-1]
    matrix = CSRMatrix(positives.indptr, positives.item, weights)
    return _SegmentedEvents(matrix, positives.item_count, rows)


def _build_matrix(events: _SegmentedEvents, segment: int) -> CSRMatrix:
    (indptr, item, weights), rows = events.matrix, events.rows[segment]
    indptr = indptr if isinstance(rows, slice) else np.searchsorted(rows, indptr)
    return sum_duplicates(indptr, item[rows], weights[rows], events.item_count)
