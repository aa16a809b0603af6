"""Statistics that normalize a log. They are kept as long as the rerankers trained with them."""

from dataclasses import dataclass

import numpy as np

from ctxrec.data.aggregates import SAMPLE_EVENTS, count_event_types, count_values
from ctxrec.data.clock import Clock
from ctxrec.data.context import TIME_FACTORS
from ctxrec.data.event_types import get_by_event_type, normalize_event_type
from ctxrec.data.events import Events
from ctxrec.data.interactions import Interactions
from ctxrec.data.outliers import get_max_user_events
from ctxrec.data.partitioned import Log, PartitionedLog
from ctxrec.data.times import HOUR
from ctxrec.kernels.arrays import Array, BoolArray, Float32Array

MAX_FACTORS = 16
_MAX_RATING_ZSCORE, _MAX_EVENT_TYPE_IDF, _MAX_EVENT_TYPES = 3, 2, 6
# A rating of at most this fraction of the scale is not a positive interaction.
_DISLIKE_RATIO, _MAX_DISLIKE_FRACTION = 0.301, 0.5


@dataclass(frozen=True)
class NormalizationStats:
    time_span: float
    """Seconds from the 1st to the 99th percentile of model time, which ignores stray dates."""
    rating_mean: float
    rating_std: float
    """0 if ratings are absent or constant."""
    event_type_idf: dict[str, float]
    """The standardized -log frequency of each event type; empty if there is only one."""
    factors: list[str]
    max_user_events: int
    """A user with more events is a bot or a shared account; see `drop_outlier_users`."""

    max_rating: float
    """The top of the rating scale; 0 if low ratings cannot be distinguished from the others."""
    target_weights: dict[str, float]
    """Each normalized event type's weight as a target, from 0 to 1."""
    event_types: list[str]
    """The normalized types that have features of their own; empty if there is only one."""

    @classmethod
    def fit(cls, log: Log, target_weights: dict[str, float]) -> NormalizationStats:
        model_times = Clock.fit(log).get_model_times(log.gather(SAMPLE_EVENTS).time)
        start, end = np.quantile(model_times, [0.01, 0.99]) if len(model_times) else (0, 0)
        (mean, std, max_rating), idf = _describe_ratings(log), _compute_event_type_idf(log)
        event_types = sorted(idf, key=lambda name: (-target_weights.get(name, 0), idf[name]))
        return cls(
            float(max(end - start, HOUR)),
            mean,
            std,
            idf,
            _select_factors(log),
            get_max_user_events(log),
            max_rating,
            target_weights,
            event_types[:_MAX_EVENT_TYPES],
        )

    def compute_target_weights(self, events: Events, rows: Array | slice = slice(None)) -> Array:
        """Returns each row's weight as a target; 0 for a type that the build did not see."""
        weights = [self.target_weights.get(normalize_event_type(n), 0) for n in events.event_types]
        return events.map_event_types(np.array(weights, np.float32), rows)

    def compute_dislike(self, events: Events, rows: Array | slice = slice(None)) -> Float32Array:
        """Returns 0 for a rating of half the scale or more, rising to 1 for a fifth or less.

        The result is empty if there are no ratings.
        """
        if not self.max_rating or events.rating is None:
            return np.empty(0, np.float32)
        dislike: Float32Array = np.fmax((0.5 - events.rating[rows] / self.max_rating) / 0.3, 0)
        return np.minimum(dislike, 1)

    def get_liked_mask(self, events: Events, rows: Array | slice = slice(None)) -> BoolArray | None:
        """Returns which rows have no low rating, or None if all of them."""
        if not self.max_rating or events.rating is None:
            return None
        is_disliked = events.rating[rows] <= _DISLIKE_RATIO * self.max_rating
        return ~is_disliked if is_disliked.any() else None

    def drop_disliked[L: (Interactions, PartitionedLog, Log)](self, log: L) -> L:
        return log.transform(self._drop_disliked) if self.max_rating else log

    def _drop_disliked(self, interactions: Interactions) -> Interactions:
        mask = self.get_liked_mask(interactions)
        return interactions if mask is None else interactions.take(mask)

    def compute_feedback_scores(
        self, events: Events, rows: Array | slice = slice(None)
    ) -> Float32Array:
        """Returns each row's event type IDF plus its rating's z-score; empty if neither varies."""
        scores = np.empty(0, np.float32)
        if self.event_type_idf:
            idf = np.array(
                [get_by_event_type(self.event_type_idf, name, 0.0) for name in events.event_types],
                np.float32,
            )
            scores = events.map_event_types(idf, rows)
        if self.rating_std and events.rating is not None:
            zscores = (events.rating[rows] - self.rating_mean) / self.rating_std
            zscores[np.isnan(zscores)] = 0
            zscores = np.minimum(np.maximum(zscores, -_MAX_RATING_ZSCORE), _MAX_RATING_ZSCORE)
            scores = scores + zscores if len(scores) else zscores
        return scores


def _describe_ratings(log: Log) -> tuple[float, float, float]:
    """Returns `rating_mean`, `rating_std` and `max_rating`."""
    counts, sums, maxima = zip(*log.partitions.collect(_sum_ratings), strict=True)
    if not (count := sum(counts)):
        return 0.0, 0.0, 0.0
    mean, max_rating = sum(sums) / count, max(maxima)
    squares, low_count = log.partitions.sum(_sum_deviations, mean, _DISLIKE_RATIO * max_rating)
    # Mostly low values are counts, or zeros that stand for no rating.
    is_scale = low_count <= _MAX_DISLIKE_FRACTION * count
    return mean, (squares / count) ** 0.5, max_rating if is_scale else 0.0


def _get_ratings(part: Interactions) -> Array:
    ratings = np.empty(0) if part.rating is None else part.rating
    return ratings[~np.isnan(ratings)].astype(np.float64)


def _sum_ratings(part: Interactions) -> tuple[int, float, float]:
    ratings = _get_ratings(part)
    return len(ratings), float(ratings.sum()), float(ratings.max(initial=0))


def _sum_deviations(part: Interactions, mean: float, max_low_rating: float) -> tuple[float, int]:
    ratings = _get_ratings(part)
    return float(((ratings - mean) ** 2).sum()), int(np.count_nonzero(ratings <= max_low_rating))


def _compute_event_type_idf(log: Log) -> dict[str, float]:
    event_types = [normalize_event_type(name) for name in log.schema.event_types]
    counts = dict.fromkeys(event_types, 0)
    for event_type, count in zip(event_types, count_event_types(log).tolist(), strict=True):
        counts[event_type] += count
    counts = {event_type: count for event_type, count in counts.items() if count}
    if len(counts) < 2:
        return {}
    frequency = np.array(list(counts.values())) / len(log)
    # The offset separates equally frequent types, so that the reranker can distinguish them.
    idf = 1e-3 * np.arange(len(frequency)) - np.log(frequency)
    idf -= idf @ frequency
    idf = np.minimum(idf / (np.sqrt(idf**2 @ frequency) + 1e-9), _MAX_EVENT_TYPE_IDF)
    return dict(zip(counts, idf.tolist(), strict=True))


def _select_factors(log: Log) -> list[str]:
    """Returns the time factors, then the non-constant context keys that most events have."""
    counts = {key: count_values(log, key).counts for key in log.schema.context}
    keys = [key for key in counts if np.count_nonzero(counts[key]) > 1 and key not in TIME_FACTORS]
    # Counting only the 100 most frequent values sorts id-like keys last.
    keys.sort(key=lambda key: -np.sort(counts[key])[-100:].sum())
    return [*TIME_FACTORS, *keys][:MAX_FACTORS]
