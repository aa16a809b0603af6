"""Content scores: for new items, and for the queries that have only new items."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ctxrec.algorithms.auto.candidates import TIER_SIZE
from ctxrec.algorithms.auto.cold_start.content_features import (
    ContentModel,
    Profile,
    compute_content_features,
)
from ctxrec.algorithms.auto.cold_start.regression import PRIOR_NAMES, PRIOR_SCALE, Predictor
from ctxrec.algorithms.auto.feature_store import FeatureStore
from ctxrec.algorithms.auto.features.item_statistics import ItemStatistics
from ctxrec.content.alignment import AlignedContent
from ctxrec.kernels.arrays import (
    Array,
    BoolArray,
    Float32Array,
    Float64Array,
    Int32Array,
    pad_array,
)
from ctxrec.kernels.selection import CompiledRules
from ctxrec.ranking.rules_cache import RulesCache

MAX_SCORE = 0.004
"""The limit of a new item's score before boosts, unless the request has `candidates`."""
_ESTABLISHED_USERS = 5
# An item that has events is new while its first one is within this fraction of the time span.
_MAX_AGE_FRACTION = 0.1
# However many new items there are, their expected scores sum to at most this.
_MAX_TOTAL_SCORE = 0.1
_RETRIEVED_COUNT, _RULE_ITEM_COUNT, _SIMILAR_COUNT, _NEW_SIMILAR_COUNT = 48, 32, 128, 32
_POPULARITY_EXPONENT, _SIMILAR_POPULARITY_EXPONENT = 0.4, 0.05
_MIN_SIMILARITY = 0.05
# Among similar items, a new item of similarity s ranks at 1 + this * (1 - s)^3.
_SIMILAR_RANK_RANGE, _SIMILAR_RANK_SPACING = 30, 2
_CHUNK_LENGTH = 4_096
_NO_SCORES = np.empty(0, np.int32), np.empty(0)

type ItemScores = tuple[Int32Array, Float64Array]


class RuleView(NamedTuple):
    """The weights and the selection of new items under one set of rules."""

    rules: CompiledRules
    new_weights: Float32Array
    """By catalogue row: the weight of a new item in retrieval; 0 for any other."""
    weights: Float32Array
    """The same for all allowed items."""
    selected: Int32Array
    """The best new items that the rules select or boost. They are scored for every query."""
    max_boost: float
    """Of the allowed new items; 0 if there are none."""
    new_count: int
    boosted_count: int


@dataclass(frozen=True, eq=False)
class NewItems:
    store: FeatureStore
    model: ContentModel
    aligned: AlignedContent
    _predictor: Predictor
    _views: RulesCache[RuleView] = field(default_factory=RulesCache)

    @classmethod
    def create(
        cls, store: FeatureStore, model: ContentModel, aligned: AlignedContent
    ) -> NewItems | None:
        """Returns None if every item that has content is established."""
        predictor = Predictor.create(aligned.content, model.coefficients)
        new_items = cls(store, model, aligned, predictor)
        return new_items if new_items.novelty[aligned.row_by_item >= 0].any() else None

    @cached_property
    def novelty(self) -> Float32Array:
        """By item: 1 with no events, falling to 0 at _ESTABLISHED_USERS users."""
        return (1 - self._user_counts / _ESTABLISHED_USERS).clip(0).astype(np.float32)

    @cached_property
    def content_weights(self) -> Float32Array:
        """By item: the weight of its content score. 0 unless it is new and has content."""
        statistics, length = self._statistics, len(self.novelty)
        age = statistics.clock.time - pad_array(statistics.first_time, length, np.inf)
        is_new = (age < _MAX_AGE_FRACTION * statistics.time_span) & (self.aligned.row_by_item >= 0)
        return self.novelty**2 * is_new

    def get_view(self, rules: CompiledRules) -> RuleView:
        return self._views.get_or_create(rules, self._create_view, len(self.novelty))

    def get_history_novelty(self, items: Int32Array) -> float:
        """Returns the lowest novelty of a history's `items`, or 0 for an empty history."""
        return float(self.novelty.take(items, mode="clip").min()) if len(items) else 0

    def has_new_items(self, candidates: Int32Array, history_items: Int32Array) -> bool:
        return bool(len(self._select_new(candidates)) or self.get_history_novelty(history_items))

    def score_candidates(self, profile: Profile, candidates: Int32Array) -> ItemScores:
        """Returns the probability of each new item among `candidates`."""
        items = self._select_new(candidates)
        return items, self._compute_probabilities(profile, items)

    def score_for_history(self, profile: Profile, rules: CompiledRules) -> ItemScores:
        """Returns scores below MAX_SCORE, for the selected items and those like the history."""
        view = self.get_view(rules)
        items = self._search(profile, view.new_weights, _RETRIEVED_COUNT)
        if len(view.selected):
            items = np.union1d(items, view.selected)
        if not len(items):
            return _NO_SCORES
        counts = np.where(_get_boosts(view.rules, items) > 1, view.boosted_count, view.new_count)
        scores = self._compute_probabilities(profile, items)
        scores /= 1 + counts / (_MAX_TOTAL_SCORE * self._item_count)
        return items, scores * MAX_SCORE / (scores + MAX_SCORE)

    def score_for_anchors(
        self, profile: Profile, rules: CompiledRules, scores: Float64Array
    ) -> ItemScores:
        """Returns scores that interleave new items with the similar items' `scores`."""
        if rules.has_candidates:
            items = self._select_new(rules.fill_order)
        else:
            items = self._search(profile, self.get_view(rules).new_weights, _NEW_SIMILAR_COUNT)
        similarities = self._compute_similarities(profile, items) * self.novelty[items]
        order = np.argsort(-similarities, kind="stable")
        order = order[similarities[order] > _MIN_SIMILARITY]
        ranks = 0.5 + _SIMILAR_RANK_RANGE * (1 - similarities[order]) ** 3
        ranks = ranks + _SIMILAR_RANK_SPACING * np.arange(len(order))
        descending = np.sort(scores[:TIER_SIZE])[::-1] if len(scores) else np.ones(1)
        interpolated = np.interp(ranks, np.arange(len(descending)), descending)
        return items[order], interpolated / (1 + np.maximum(ranks - len(descending) + 1, 0))

    def score_by_similarity(
        self, profile: Profile, rules: CompiledRules, excluded: Int32Array, is_anchored: bool
    ) -> ItemScores:
        """Returns scores that sum to 1, for items of any age that are like the history."""
        candidates = rules.fill_order
        if not rules.has_candidates:
            candidates = self._search(profile, self.get_view(rules).weights, _SIMILAR_COUNT)
        candidates = np.setdiff1d(candidates, excluded)
        popularity_exponent = _SIMILAR_POPULARITY_EXPONENT if is_anchored else _POPULARITY_EXPONENT
        similarities = self._compute_similarities(profile, candidates)
        mask = similarities > _MIN_SIMILARITY
        items, similarities = candidates[mask], similarities[mask]
        scores = similarities**3 * (1 + self._user_counts[items]) ** popularity_exponent
        return items, scores / (scores.sum() or 1)

    def estimate_probability(self, items: Int32Array, profile: Profile) -> float:
        """Estimates the probability that the next item is one of `items`, which have events."""
        trend, length = self._statistics.item_features.trend, profile.history_length
        predicted = profile.weights[-1, length:][np.isin(profile.items[length:], items)]
        return float(trend[items].sum() / self._total_trend + predicted.sum()) / 2

    def _select_new(self, items: Int32Array) -> Int32Array:
        return items[self.content_weights.take(items, mode="clip") > 0]

    def _search(self, profile: Profile, row_weights: Float32Array, count: int) -> Int32Array:
        """Returns distinct items whose content is near the history's."""
        items, weights = profile.get_history()
        rows = self.aligned.content.find_similar_rows(
            self.aligned.get_rows(items), weights, row_weights, count
        )
        return np.unique(self.aligned.item_by_row[rows])

    def _compute_probabilities(self, profile: Profile, items: Int32Array) -> Float64Array:
        compute = partial(
            compute_content_features, self.store, self.aligned, self._predictor, profile
        )
        features = _map_chunks(compute, items)
        logits = (features @ self.model.weights).astype(np.float64) + self.model.bias
        odds = np.exp(logits.clip(-100, 100)) / self._item_count
        probabilities: Float64Array = odds / (1 + odds) * self.content_weights[items]
        return probabilities

    def _compute_similarities(self, profile: Profile, items: Int32Array) -> Float64Array:
        """Returns the cubic mean over the history, which one close item dominates."""
        history_items, weights = profile.get_history()
        compute = self.aligned.compute_similarities
        means = _map_chunks(lambda chunk: compute(chunk, history_items) ** 3 @ weights, items)
        return np.cbrt(means, dtype=np.float64)

    def _create_view(self, rules: CompiledRules) -> RuleView:
        items = self.aligned.item_by_row
        is_new, new_weights, weights = self._unrestricted_weights
        is_selective = False
        if len(rules.allowed):
            allowed = rules.allowed.take(items)
            is_new = is_new & allowed
            new_weights = new_weights * allowed
            weights = weights * allowed
            # A mask that most items pass is availability, and selects nothing in particular.
            is_selective = 2 * int(np.count_nonzero(allowed)) < len(allowed)
        new_count = int(np.count_nonzero(is_new))
        boosted_rows, max_boost = np.empty(0, np.intp), float(new_count > 0)
        if len(rules.boost):
            boosts = _get_boosts(rules, items)
            rows, factors = np.flatnonzero(boosts != 1), np.ones(len(items), np.float32)
            factors[rows] = np.cbrt(boosts[rows])
            new_weights, weights = new_weights * factors, weights * factors
            boosted_rows = np.flatnonzero(is_new & (boosts > 1))
            max_boost = float((boosts * is_new).max(initial=0))
        best_rows = [self._select_by_prior(boosted_rows, new_weights)]
        if is_selective:
            best_rows.append(self._select_by_prior(np.flatnonzero(is_new), new_weights))
        selected = items[np.concatenate(best_rows)]
        return RuleView(
            rules, new_weights, weights, selected, max_boost, new_count, len(boosted_rows)
        )

    def _select_by_prior(self, rows: Array, new_weights: Float32Array) -> Array:
        if len(rows) <= _RULE_ITEM_COUNT:
            return rows
        priors, count = self._priors, len(PRIOR_NAMES)
        missing_rows = rows[np.isnan(priors[rows])].astype(np.int32)
        predictions = _map_chunks(lambda chunk: self._predictor.predict(chunk, count), missing_rows)
        priors[missing_rows] = predictions @ self.model.weights[:count] * PRIOR_SCALE
        log_scores = priors[rows] + 3 * np.log(new_weights[rows])
        return rows[np.argpartition(-log_scores, _RULE_ITEM_COUNT)[:_RULE_ITEM_COUNT]]

    @cached_property
    def _priors(self) -> Float32Array:
        """By catalogue row: the log prior, or NaN until it is first needed."""
        return np.full(len(self.aligned.item_by_row), np.nan, np.float32)

    @cached_property
    def _unrestricted_weights(self) -> tuple[BoolArray, Float32Array, Float32Array]:
        """By catalogue row: whether it is new, and its `new_weights` and `weights` with no rule."""
        items = self.aligned.item_by_row
        content_weights, popularity = self.content_weights[items], 1 + (1 - self.novelty[items]) / 2
        # The cube root, because scores are about the cube of the retrieval's similarity.
        return content_weights > 0, np.cbrt(content_weights), np.cbrt(popularity)

    @cached_property
    def _statistics(self) -> ItemStatistics:
        return self.store.get_group(ItemStatistics)

    @cached_property
    def _user_counts(self) -> Float64Array:
        return pad_array(self._statistics.sums[:, 1], len(self.aligned.row_by_item))

    @cached_property
    def _item_count(self) -> int:
        return max(len(self._statistics.item_features.by_trend), 1)

    @cached_property
    def _total_trend(self) -> float:
        return float(self._statistics.item_features.trend.sum()) or 1


def _map_chunks(function: Callable[[Int32Array], Array], items: Int32Array) -> Array:
    """Returns `function(items)`, computed in chunks to bound its temporary memory."""
    starts = range(0, max(len(items), 1), _CHUNK_LENGTH)
    return np.concatenate([function(items[start : start + _CHUNK_LENGTH]) for start in starts])


def _get_boosts(rules: CompiledRules, items: Int32Array) -> Float64Array:
    return rules.boost.take(items).clip(1e-30, 1e30) if len(rules.boost) else np.ones(len(items))
