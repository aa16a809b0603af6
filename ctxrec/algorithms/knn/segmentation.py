"""Splits events into segments by context, and measures the similarity between segments."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ctxrec.algorithms.base import Similarity
from ctxrec.config import Segmentation, SimilarityMatrix
from ctxrec.data.aggregates import ValueCounts
from ctxrec.data.categorical import Categorical
from ctxrec.data.context import RANDOM, TIME_FACTORS
from ctxrec.data.events import Events
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.profile import DataProfile, create_no_match_error
from ctxrec.errors import InputError
from ctxrec.kernels.arrays import Array, Float64Array, Int32Array
from ctxrec.limits import MAX_SEGMENTS
from ctxrec.partitions.base import Partitions

OTHER_SEGMENT, MISSING_SEGMENT = "(other)", "(none)"
"""The segments of a key's rarer values, and of events without the key."""


class WeightedEvents(NamedTuple):
    """One partition's positive interactions."""

    positives: Interactions
    weights: Array
    """(events,), including any decay; empty if all are 1."""
    values: Categorical
    """Each event's value of the segmentation's factor; empty without one."""

    @classmethod
    def create(
        cls, positives: Interactions, weights: Array, config: Segmentation | None
    ) -> WeightedEvents:
        if config is None:
            return cls(positives, weights, Categorical(np.empty(0, np.int32), []))
        return cls(positives, weights, _get_values(config, positives, slice(None)))


@dataclass(frozen=True, eq=False)
class Segments:
    """The context values that have training events. Index `len(labels)` stands for any other."""

    config: Segmentation
    labels: list[str]
    rare_values: list[str]
    """The values that are merged into OTHER_SEGMENT."""
    cosines: Float64Array
    """The cosines between the segments' vectors of item weights."""

    @classmethod
    def fit(cls, config: Segmentation, events: Partitions[WeightedEvents]) -> Segments:
        fixed_labels = _list_random_labels(config) if config.factor == RANDOM else ()
        parts = list(events.collect(_count_values))
        values, counts = ValueCounts.merge(
            (part for part, _ in parts), TIME_FACTORS.get(config.factor, fixed_labels)
        )
        by_count = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        labels = [values[code] for code in np.sort(by_count[:MAX_SEGMENTS])]
        rare_values = [values[code] for code in by_count[MAX_SEGMENTS:]]
        labels += [OTHER_SEGMENT] * bool(rare_values)
        labels += [MISSING_SEGMENT] * any(has_missing for _, has_missing in parts)
        segments = cls(config, list(dict.fromkeys(labels)), rare_values, np.empty((0, 0)))
        profiles = events.sum(_sum_profiles, segments)
        if config.top_items < 1:
            total = events.sum(_sum_undecayed_weights)
            top_count = math.ceil(round(config.top_items * np.count_nonzero(total), 9))
            profiles = profiles[:, np.argsort(-total, kind="stable")[:top_count]]
        return replace(segments, cosines=_compute_cosines(profiles))

    @cached_property
    def similarity(self) -> Similarity:
        """The matrix M, by the config's kind."""
        kind, cosine = self.config.similarity, self.cosines
        if isinstance(kind, SimilarityMatrix):
            return Similarity(kind.labels, np.array(kind.matrix, np.float64))
        if kind == "identity":
            return Similarity(self.labels, np.eye(len(cosine)))
        value_range = np.ptp(cosine) if cosine.size else 0
        if kind == "ones" or (kind == "scaled" and value_range < 1e-12):
            return Similarity(self.labels, np.ones_like(cosine))
        scaled = (cosine - cosine.min()) / value_range if kind == "scaled" else cosine
        return Similarity(self.labels, scaled)

    @cached_property
    def weights(self) -> Float64Array:
        """M by segment index. A context that M lacks has weight 1, as target and as segment."""
        labels, matrix = self.similarity
        label_indices = {label: index for index, label in enumerate(labels)}
        indices = [label_indices.get(label, -1) for label in self.labels] + [-1]
        return np.pad(matrix, (0, 1), constant_values=1)[np.ix_(indices, indices)]

    def get_event_segments(self, events: Events, rows: Int32Array) -> Int32Array:
        return self.encode(_get_values(self.config, events, rows))

    def get_target_segments(self, contexts: Sequence[Mapping[str, str]]) -> Int32Array:
        factor, unknown = self.config.factor, len(self.labels)
        if factor == RANDOM:
            return np.full(len(contexts), unknown, np.int32)
        indices = [self._index.get(context.get(factor, ""), unknown) for context in contexts]
        return np.array(indices, np.int32)

    def encode(self, values: Categorical) -> Int32Array:
        unknown = len(self.labels)
        return values.recode(self._index, unknown, self._index.get(MISSING_SEGMENT, unknown))

    @cached_property
    def _index(self) -> dict[str, int]:
        index = {label: position for position, label in enumerate(self.labels)}
        return dict.fromkeys(self.rare_values, index.get(OTHER_SEGMENT, 0)) | index


def validate_segmentation(config: Segmentation, profile: DataProfile) -> None:
    """Raises InputError if the data lacks the factor, or all labels of a custom matrix."""
    if config.factor == RANDOM:
        return
    profile.require_factor("segmentation.factor", config.factor)
    if isinstance(config.similarity, SimilarityMatrix):
        labels, values = config.similarity.labels, profile.get_values(config.factor)
        if set(labels).isdisjoint(values):
            raise create_no_match_error("segmentation.similarity.labels", labels, values)


def get_control_segmentations(
    config: Segmentation, profile: DataProfile
) -> dict[str, Segmentation]:
    """Returns the controls that separate the gain from context from the gain from bagging."""
    if config.factor == RANDOM:
        return {}
    segment_count = max(1, min(len(profile.get_values(config.factor)), MAX_SEGMENTS))
    return {
        "ones": Segmentation(factor=config.factor, similarity="ones", apply_to=config.apply_to),
        RANDOM: Segmentation(
            factor=RANDOM, similarity="ones", apply_to=config.apply_to, segments=segment_count
        ),
    }


def get_partition_key(config: Segmentation) -> Hashable:
    """Equal for segmentations that split events in the same way."""
    return (RANDOM, config.segments, config.seed) if config.factor == RANDOM else config.factor


def compute_context_similarity(
    log: Log,
    factor: str,
    kind: Literal["cosine", "scaled"] = "cosine",
    top_items: float = 1.0,
) -> Similarity:
    """Returns the similarity between the values of `factor`, by their item weights.

    Raises InputError if no event has the factor.
    """
    if factor not in (*TIME_FACTORS, RANDOM, *log.schema.context):
        valid_names = ", ".join([*TIME_FACTORS, *log.schema.context])
        raise InputError(f"no event has the context key {factor!r}; the factors are {valid_names}")
    config = Segmentation(factor=factor, similarity=kind, top_items=top_items)
    events = log.filter_positive().partitions.map(_weight_events, config)
    return Segments.fit(config, events).similarity


def _weight_events(positives: Interactions, config: Segmentation) -> WeightedEvents:
    return WeightedEvents.create(positives, positives.get_weights(), config)


def _get_values(config: Segmentation, events: Events, rows: Array | slice) -> Categorical:
    if config.factor != RANDOM:
        return events.get_factor(config.factor, rows)
    codes = np.random.default_rng(config.seed).integers(
        config.segments, size=len(events.item[rows]), dtype=np.int32
    )
    return Categorical(codes, _list_random_labels(config))


def _list_random_labels(config: Segmentation) -> list[str]:
    return [str(segment) for segment in range(config.segments)]


def _count_values(events: WeightedEvents) -> tuple[ValueCounts, bool]:
    """Also returns whether some event has no value."""
    value_counts = ValueCounts.from_column(events.values)
    return value_counts, bool(value_counts.counts.sum() < len(events.values))


def _sum_profiles(events: WeightedEvents, segments: Segments) -> Any:
    """Returns the sparse (segments, items) sums of weights."""
    cells = segments.encode(events.values), events.positives.item
    shape = len(segments.labels), events.positives.item_count
    return csr_array((events.weights.astype(np.float64), cells), shape)


def _sum_undecayed_weights(events: WeightedEvents) -> Array:
    positives = events.positives
    return np.bincount(positives.item, positives.get_weights(), positives.item_count)


def _compute_cosines(profiles: Any) -> Float64Array:
    if not profiles.nnz:
        return np.eye(profiles.shape[0])
    # Cosine ignores a row's scale, and rescaling keeps squared decayed weights from underflowing.
    row_max = profiles.max(axis=1).toarray()
    profiles.data /= np.repeat(np.maximum(row_max, 1e-300), np.diff(profiles.indptr))
    products = (profiles @ profiles.T).toarray()
    norms = np.maximum(np.sqrt(products.diagonal()), 1e-150)
    cosine: Float64Array = np.minimum(products / np.outer(norms, norms), 1)
    np.fill_diagonal(cosine, 1)
    return cosine
