"""`similar` with a catalogue: score = (behaviour + 0.003)^0.5 * (content similarity + 0.1)^1.25.

Behaviour alone cannot tell a substitute from a complement, and content alone matches items that
only share a word. `behaviour` is the model's score, relative to its highest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from ctxrec.content.alignment import AlignedContent
from ctxrec.kernels.arrays import (
    CSRMatrix,
    Float32Array,
    Float64Array,
    Int32Array,
    lengths_to_indptr,
    pad_array,
)
from ctxrec.kernels.selection import CompiledRules
from ctxrec.ranking.explanations import create_history_reasons
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.request import Reason
from ctxrec.ranking.rules_cache import RulesCache
from ctxrec.ranking.scorer import ItemIds, ScorerWrapper

_BEHAVIOUR_OFFSET, _BEHAVIOUR_EXPONENT = 0.003, 0.5
_CONTENT_OFFSET, _CONTENT_EXPONENT = 0.1, 1.25
_CONTENT_CANDIDATES = 64


@dataclass(frozen=True, eq=False)
class Substitutes(ScorerWrapper):
    aligned: AlignedContent
    _row_weights: RulesCache[Float32Array] = field(default_factory=RulesCache)

    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        # Every page must have the same highest score, so earlier pages are scored too.
        served = histories.queries.served or [()]
        if served_count := max(map(len, served)):
            histories = _allow_items(histories, served)
        scores = self.scorer.score(histories, rules, depth + served_count)
        anchors = CSRMatrix(histories.indptr, histories.item, histories.weight)
        item_count = self.aligned.item_count
        row_weights = self._row_weights.get_or_create(rules, self._create_row_weights, item_count)
        rows = [
            self._add_content(anchors.get_row(query)[0], *scores.get_row(query), row_weights)
            for query in range(len(histories))
        ]
        return CSRMatrix.from_rows(rows)

    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        if (self.aligned.get_rows(history.item) < 0).all():
            return self.scorer.explain(history, rules, depth, items, ids)
        _, scored_items, scores = self.score(history, rules, depth)
        weights = (self.aligned.compute_similarities(history.item, items) + _CONTENT_OFFSET) ** 3
        totals = scores[np.searchsorted(scored_items, items)]
        contributions = weights * (totals / weights.sum(axis=0, dtype=np.float64))
        return create_history_reasons(contributions, history.item, ids)

    def _create_row_weights(self, rules: CompiledRules) -> Float32Array:
        """Returns, by catalogue row, 1 if `rules` allow the item, and else 0."""
        if not len(rules.allowed):
            return np.ones(len(self.aligned.item_by_row), np.float32)
        allowed = pad_array(rules.allowed, len(self.aligned.row_by_item))
        return allowed.take(self.aligned.item_by_row).astype(np.float32)

    def _add_content(
        self,
        anchors: Int32Array,
        items: Int32Array,
        scores: Float64Array,
        row_weights: Float32Array,
    ) -> tuple[Int32Array, Float64Array]:
        """Returns one query's (items, scores); sorted by item if an anchor has content."""
        aligned, rows = self.aligned, self.aligned.get_rows(anchors)
        if not len(rows := rows[rows >= 0]):
            return items, scores
        weights, count = np.ones(len(rows), np.float32), _CONTENT_CANDIDATES + len(rows)
        similar_rows = aligned.content.find_similar_rows(rows, weights, row_weights, count)
        candidates = np.sort(np.concatenate([items, aligned.item_by_row[similar_rows]]))
        candidates = candidates[candidates != np.append(candidates[1:], -1)]
        behaviour = np.full(len(candidates), _BEHAVIOUR_OFFSET)
        behaviour[candidates.searchsorted(items)] += scores / scores.max(initial=1e-300)
        content = aligned.compute_similarities(anchors, candidates).max(axis=0) + _CONTENT_OFFSET
        return candidates, behaviour**_BEHAVIOUR_EXPONENT * content**_CONTENT_EXPONENT


def _allow_items(histories: Histories, item_lists: Sequence[Sequence[int]]) -> Histories:
    """Returns `histories` without each query's entry of `item_lists` in its exclusions."""
    rows = [
        np.setdiff1d(histories.excluded_items[start:stop], items)
        for (start, stop), items in zip(
            pairwise(histories.excluded_indptr), item_lists, strict=True
        )
    ]
    indptr = lengths_to_indptr([len(row) for row in rows])
    return replace(histories, excluded_indptr=indptr, excluded_items=np.concatenate(rows))
