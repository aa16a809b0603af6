"""Adjusts a scorer's results for new items, for histories of new items, and for new users."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ctxrec.algorithms.auto.candidates import get_tier_size
from ctxrec.algorithms.auto.cold_start.content_features import Profile
from ctxrec.algorithms.auto.cold_start.new_items import MAX_SCORE, ItemScores, NewItems
from ctxrec.algorithms.auto.cold_start.user_segments import UserSegments
from ctxrec.algorithms.auto.feature_store import FeatureStore
from ctxrec.algorithms.auto.features.base import normalize_columns
from ctxrec.algorithms.auto.features.item_statistics import ItemStatistics
from ctxrec.kernels.arrays import (
    BoolArray,
    CSRMatrix,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
)
from ctxrec.kernels.jit import kernel
from ctxrec.kernels.selection import CompiledRules
from ctxrec.ranking.explanations import create_history_reasons
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.request import MAX_NEW_USER_EVENTS, Reason
from ctxrec.ranking.rules import NO_RULES
from ctxrec.ranking.scorer import ItemIds, ScorerWrapper

# The fraction of the scores that content decides when no item of the query has events.
_CONTENT_FRACTION = 0.9
_SEGMENT_ITEM_COUNT = 64


class _Scores(NamedTuple):
    """One query's scores. An item's score is the sum of its entries in the two parts."""

    behaviour: ItemScores
    content: list[ItemScores]
    profile: Profile | None = None

    def mix(self, content: ItemScores, fraction: float) -> _Scores:
        """Returns the mixture in which `content`, unless it is empty, has the weight `fraction`."""
        if not len(content[0]):
            return self
        behaviour, *parts = ((i, s * (1 - fraction)) for i, s in (self.behaviour, *self.content))
        return _Scores(behaviour, [*parts, (content[0], content[1] * fraction)], self.profile)

    def sum_parts(self) -> ItemScores:
        items, scores = map(np.concatenate, zip(self.behaviour, *self.content, strict=True))
        distinct, inverse = np.unique(items, return_inverse=True)
        return distinct, np.bincount(inverse, scores, len(distinct)).astype(np.float64)


@dataclass(frozen=True, eq=False)
class ColdStartScorer(ScorerWrapper):
    """A query that needs no adjustment costs one small kernel call more than with `scorer`."""

    store: FeatureStore
    has_fill: bool
    new_items: NewItems | None
    segments: UserSegments | None

    def get_cold_start_mask(self, histories: Histories) -> BoolArray | None:
        mask = self.scorer.get_cold_start_mask(histories)
        for query in () if mask is None else mask.nonzero()[0].tolist():
            items = histories.item[histories.indptr[query] : histories.indptr[query + 1]]
            has_content = self.new_items and (self.new_items.aligned.get_rows(items) >= 0).any()
            if mask is not None and (has_content or self._find_segments(histories, query)):
                mask[query] = False
        return mask

    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        scores = self.scorer.score(histories, rules, depth)
        queries = self._find_adjusted_queries(histories, rules, depth, scores)
        if not queries:
            return scores
        rows = [scores.get_row(query) for query in range(len(histories))]
        for query in queries:
            history = histories.slice_queries(query, query + 1)
            rows[query] = self._adjust(history, rules, rows[query]).sum_parts()
        return CSRMatrix.from_rows(rows)

    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        scores = self.scorer.score(history, rules, depth)
        if not self._find_adjusted_queries(history, rules, depth, scores):
            return self.scorer.explain(history, rules, depth, items, ids)
        adjusted = self._adjust(history, rules, scores.get_row(0))
        original, behaviour, total = (
            _get_item_scores(part, items)
            for part in (scores.get_row(0), adjusted.behaviour, adjusted.sum_parts())
        )
        explanations = self._explain_content(adjusted.profile, items, total - behaviour, ids)
        segment_rows = self._find_segments(history, 0)
        # An increase in the score is attributed to the user's segments.
        retained = np.minimum(original, behaviour) if segment_rows else behaviour
        scored = np.flatnonzero(original)
        original_reasons = self.scorer.explain(history, rules, depth, items[scored], ids)
        for index, reasons in zip(scored.tolist(), original_reasons, strict=True):
            scale = float(retained[index] / original[index])
            _merge_reasons(explanations[index], reasons, scale)
        if self.segments:
            context = {f"user.{n}": v for n, v in (self.segments.segments[r] for r in segment_rows)}
            for index in np.flatnonzero(behaviour > retained).tolist():
                increase = float(behaviour[index] - retained[index])
                explanations[index].append(
                    Reason(kind="context", context=context, contribution=increase)
                )
        return explanations

    def _explain_content(
        self, profile: Profile | None, items: Int32Array, scores: Float64Array, ids: ItemIds
    ) -> list[list[Reason]]:
        """Splits `scores` among the history's items by similarity; else it is popularity."""
        if profile is None or self.new_items is None:
            return [[] for _ in items]
        history_items, weights = profile.get_history()
        similarities = self.new_items.aligned.compute_similarities(history_items, items)
        fractions = normalize_columns(similarities.astype(np.float64) ** 3 * weights[:, None])
        explanations = create_history_reasons(fractions * scores, history_items, ids)
        return [
            reasons or ([Reason(kind="popularity", contribution=score)] if score else [])
            for reasons, score in zip(explanations, scores.tolist(), strict=True)
        ]

    def _find_adjusted_queries(
        self, histories: Histories, rules: CompiledRules, depth: int, scores: CSRMatrix
    ) -> list[int]:
        queries: list[int] = []
        if new_items := self.new_items:
            threshold = np.inf
            if not rules.has_candidates:
                threshold = MAX_SCORE * new_items.get_view(rules).max_boost
            if threshold and histories.queries.anchor_start is not None:
                threshold = np.inf
            queries = _find_content_queries(
                histories.indptr,
                histories.item,
                new_items.novelty,
                *scores,
                rules.boost,
                threshold,
                depth,
            ).tolist()
        if self.segments and histories.queries.user_attributes:
            segmented = (q for q in range(len(histories)) if self._find_segments(histories, q))
            queries = sorted({*queries, *segmented})
        return queries

    def _find_segments(self, histories: Histories, query: int) -> list[int]:
        queries = histories.queries
        if (
            self.segments is None
            or not queries.user_attributes
            or queries.anchor_start is not None
            or histories.indptr[query + 1] - histories.indptr[query] > MAX_NEW_USER_EVENTS
        ):
            return []
        return self.segments.find_rows(queries.user_attributes[query])

    def _adjust(self, history: Histories, rules: CompiledRules, scores: ItemScores) -> _Scores:
        """`history` is a batch of one, with the wrapped scorer's `scores`."""
        behaviour = scores
        if self.segments and (rows := self._find_segments(history, 0)):
            behaviour = self._apply_segments(self.segments, rows, history, rules, scores)
        new_items = self.new_items
        if (
            new_items is None
            or not (len(history.item) or self.has_fill)
            or (
                rules.has_candidates and not new_items.has_new_items(rules.fill_order, history.item)
            )
        ):
            return _Scores(behaviour, [])
        return self._add_new_items(new_items, history, rules, behaviour)

    def _add_new_items(
        self, new_items: NewItems, history: Histories, rules: CompiledRules, behaviour: ItemScores
    ) -> _Scores:
        (items, scores), is_anchored = behaviour, history.queries.anchor_start is not None
        predicted = behaviour
        if rules.has_candidates and not is_anchored:
            predicted = self.scorer.score(history, NO_RULES, 1).get_row(0)
        profile = Profile.create(self.store.prepare_batch(history).history, 0, *predicted)
        novelty = new_items.get_history_novelty(history.item)
        if is_anchored:
            new, targets = new_items.score_for_anchors(profile, rules, scores)
            content = new, np.maximum(targets - _get_item_scores(behaviour, new), 0) * (1 - novelty)
        elif rules.has_candidates:
            # `scores` are conditional on the candidates that have events.
            new, probabilities = new_items.score_candidates(profile, rules.fill_order)
            established = new_items.estimate_probability(items, profile)
            total = established + probabilities.sum() or 1
            content, scores = (new, probabilities / total), scores * (established / total)
        else:
            content = new_items.score_for_history(profile, rules)
        adjusted = _Scores((items, scores), [content], profile)
        if novelty:
            excluded = history.excluded_items[slice(*history.excluded_indptr[:2])]
            similar = new_items.score_by_similarity(profile, rules, excluded, is_anchored)
            # Behaviour and trends predict a user's next item better, so they take over sooner.
            return adjusted.mix(similar, _CONTENT_FRACTION * novelty ** (1 if is_anchored else 4))
        return adjusted

    def _apply_segments(
        self,
        segments: UserSegments,
        rows: list[int],
        history: Histories,
        rules: CompiledRules,
        behaviour: ItemScores,
    ) -> ItemScores:
        """Multiplies the scores by the segments' lifts, and adds the segments' best items."""
        weight = (1 - len(history.item) / (MAX_NEW_USER_EVENTS + 1)) ** 2
        lifts = np.exp(weight * segments.get_log_lifts(rows).sum(axis=0))
        (items, scores), tier = behaviour, slice(get_tier_size(rules))
        trend, first_tier = self._trend, items[tier]
        if not len(history.item) and not rules.has_candidates:
            values = trend[segments.items] * lifts * (lifts > 1)
            if len(rules.allowed):
                values *= rules.allowed[segments.items]
            best = np.argsort(-values, kind="stable")[:_SEGMENT_ITEM_COUNT]
            added = np.setdiff1d(segments.items[best[values[best] > 0]], first_tier)
            # They have the score per unit of trend of the first tier.
            scale = scores[tier].sum() / trend[first_tier].sum() if len(items) else 1
            mask = ~np.isin(items, added)
            items = np.concatenate([added, items[mask]])
            scores = np.concatenate([trend[added] * scale, scores[mask]])
            tier = slice(len(added) + len(first_tier))
        scores = scores * _get_item_scores((segments.items, lifts), items, 1)
        return items, scores / (scores[tier].sum() or 1)

    @cached_property
    def _trend(self) -> Float32Array:
        return self.store.get_group(ItemStatistics).item_features.trend


def _get_item_scores(scores: ItemScores, items: Int32Array, default: float = 0) -> Float64Array:
    """Returns the score of each of `items`, or `default`."""
    keys, values = scores
    if not len(keys):
        return np.full(len(items), float(default))
    order = np.argsort(keys, kind="stable")
    entries = order.take(np.searchsorted(keys, items, sorter=order), mode="clip")
    return np.where(keys[entries] == items, values[entries], default)


def _merge_reasons(reasons: list[Reason], added: list[Reason], scale: float) -> None:
    """Adds `added` times `scale` to `reasons`, summing those with the same cause."""
    for reason in added:
        cause, contribution = {**reason, "contribution": 0}, reason["contribution"] * scale
        if match := next((r for r in reasons if {**r, "contribution": 0} == cause), None):
            match["contribution"] += contribution
        else:
            reasons.append({**reason, "contribution": contribution})


@kernel
def _find_content_queries(
    history_indptr: Int64Array,
    history_items: Int32Array,
    novelty: Float32Array,
    indptr: Int64Array,
    items: Int32Array,
    scores: Float64Array,
    boost: Float64Array,
    threshold: float,
    depth: int,
) -> Int32Array:
    """Returns the queries with only new items, or fewer than `depth` scores above `threshold`."""
    queries, count = np.empty(len(indptr) - 1, np.int32), 0
    for query in range(len(queries)):
        is_new = history_indptr[query] < history_indptr[query + 1]
        for entry in range(history_indptr[query], history_indptr[query + 1]):
            if not novelty[min(history_items[entry], len(novelty) - 1)]:
                is_new = False
                break
        high_count = 0
        for entry in range(indptr[query], indptr[query + 1]):
            factor = boost[items[entry]] if items[entry] < len(boost) else 1
            high_count += scores[entry] * factor >= threshold
        if is_new or (threshold and high_count < depth):
            queries[count] = query
            count += 1
    return queries[:count]
