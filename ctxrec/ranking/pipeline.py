"""The request pipeline: encodes ids and compiles rules, ranks, then decodes and explains."""

import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ctxrec.data.settings import LogSettings
from ctxrec.kernels.arrays import Float64Array, Int32Array
from ctxrec.kernels.list_assembly import MODEL, PINNED
from ctxrec.kernels.selection import CompiledRules, RankedLists
from ctxrec.ranking.explanations import truncate_reasons
from ctxrec.ranking.exploration import EXPLORED, Explorer
from ctxrec.ranking.filters import Filters
from ctxrec.ranking.histories import find_exclusions, read_histories
from ctxrec.ranking.impressions import find_ignored_items
from ctxrec.ranking.merchandising import NO_MERCHANDISING
from ctxrec.ranking.queries import ItemIndex, Queries, encode_requests
from ctxrec.ranking.ranker import Ranker
from ctxrec.ranking.request import (
    SOURCES,
    Reason,
    RecommendationResult,
    Request,
    Source,
    WhyNotReason,
    WhyNotResult,
)
from ctxrec.ranking.rerank import order_by_scores
from ctxrec.ranking.rules import RuleCompiler, RuleSet
from ctxrec.ranking.scorer import ItemIds

# Scorers explain with dense matrices of history events by items, of at most this many cells.
_MAX_EXPLANATION_CELLS = 4_000_000
_REASON_KINDS: dict[int, Literal["pin", "exploration"]] = {PINNED: "pin", EXPLORED: "exploration"}


@dataclass(frozen=True, eq=False)
class RecommendationPipeline:
    ranker: Ranker
    rule_compiler: RuleCompiler
    settings: LogSettings
    explorer: Explorer

    def rank(
        self, queries: Queries, rules: RuleSet, depth: int, filters: Filters | None = None
    ) -> RankedLists:
        """`rules` are compiled from `filters`, whose `exploration` is applied here."""
        if filters and filters.exploration:
            return self.explorer.rank(self.ranker, queries, rules, depth, filters.exploration)
        return self.ranker.rank(queries, rules, depth)

    def recommend_batch(self, requests: Sequence[Request]) -> list[RecommendationResult]:
        """Returns one result per request. Requests with equal rules are ranked in one batch."""
        now = time.time()
        if len(groups := self._group_requests(requests, now)) == 1:
            return self._recommend_group(requests, now)
        results: dict[int, RecommendationResult] = {}
        for indices in groups:
            group = [requests[index] for index in indices]
            results.update(zip(indices, self._recommend_group(group, now), strict=True))
        return [results[index] for index in range(len(requests))]

    def _group_requests(self, requests: Sequence[Request], now: float) -> list[list[int]]:
        """Returns the indices of each group of requests that can be ranked together."""
        # Requests of one scenario share their rule objects, so identity is compared first.
        identical: dict[tuple[Hashable, ...], list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            event_types = request.exclude_event_types
            identity = (
                index if request.candidates is not None or request.explain else None,
                request.n,
                event_types if event_types is None else tuple(event_types),
                not request.similar_to,
            )
            rules = id(request.filters), id(request.scenario_selector), request.at
            identical[identity, rules, *request.similar_to].append(index)
        if len(identical) == 1:
            return list(identical.values())
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for key, indices in identical.items():
            request = requests[indices[0]]
            at = now if request.at is None else request.at
            groups[key[0], self.rule_compiler.get_cache_key(request, at)] += indices
        return list(groups.values())

    def why_not(self, request: Request, item_id: str) -> WhyNotResult:
        """Returns the first rule that excludes `item_id` from the list, or else its rank."""
        queries, rules, item_index = self._prepare([request], time.time())
        item = int(item_index.get_indices([item_id])[0])
        if reason := self._find_excluding_rule(item, item_id, request, queries, rules):
            return WhyNotResult(reason)
        # Exploration draws for one page, so the rank beyond it is the model's.
        for depth, filters in ((request.n, request.filters), (len(item_index), None)):
            if rank := _find_rank(item, self.rank(queries, rules, depth, filters)):
                is_recommended = depth == request.n
                return WhyNotResult("recommended" if is_recommended else "ranked", rank)
        uncapped = rules.merchandising._replace(group_indptr=NO_MERCHANDISING.group_indptr)
        lists = self.ranker.rank(queries, rules._replace(merchandising=uncapped), len(item_index))
        if _find_rank(item, lists):
            return WhyNotResult("capped")
        return WhyNotResult("no_score" if item < len(item_index.known) else "unknown")

    def _find_excluding_rule(
        self, item: int, item_id: str, request: Request, queries: Queries, rule_set: RuleSet
    ) -> WhyNotReason | None:
        is_known, rules = item < len(self.rule_compiler.items), rule_set.item_rules
        is_pinned = item in rule_set.merchandising.pin_items
        if item_id in (*request.exclude, *request.similar_to, *request.served):
            return "excluded"
        if item_id in find_ignored_items(request, queries.at[0]):
            return "ignored"
        if item in find_exclusions(replace(queries, exclude_event_types=()), False)[1]:
            return "disliked"
        if item in find_exclusions(queries, is_pinned or self.ranker.repeats)[1]:
            return "seen"
        if is_known and not self.rule_compiler.get_availability_mask(queries.at[0])[item]:
            return "unavailable"
        if not is_pinned and item < len(rules.allowed) and not rules.allowed[item]:
            return "filtered" if is_known or item_id in (request.candidates or ()) else "unknown"
        return None

    def _prepare(
        self, requests: Sequence[Request], now: float
    ) -> tuple[Queries, RuleSet, ItemIndex]:
        first_request = requests[0]
        at = now if first_request.at is None else first_request.at
        return self._encode(requests, self.rule_compiler.compile(first_request, at), now)

    def _encode(
        self, requests: Sequence[Request], rules: RuleSet, now: float
    ) -> tuple[Queries, RuleSet, ItemIndex]:
        first_request, item_index = requests[0], ItemIndex(self.rule_compiler.items)
        if rules.unknown_ids:
            item_index.get_indices(rules.unknown_ids)
        if first_request.candidates is not None:
            candidates = item_index.get_indices(first_request.candidates)
            rules = self.rule_compiler.restrict_to_candidates(
                rules, candidates, first_request, len(item_index)
            )
        if first_request.filters and first_request.filters.max_impressions:
            requests = [
                replace(request, exclude=[*request.exclude, *find_ignored_items(request, now)])
                for request in requests
            ]
        columns = self.ranker.scorer.required_columns
        return encode_requests(requests, item_index, self.settings, columns, now), rules, item_index

    def _recommend_group(
        self, requests: Sequence[Request], now: float
    ) -> list[RecommendationResult]:
        if requests[0].is_rerank:
            return [self._rerank(requests[0], now)]
        queries, rules, item_index = self._prepare(requests, now)
        lists = self.rank(queries, rules, requests[0].n, requests[0].filters)
        ids = item_index.get_ids()
        results = [
            RecommendationResult(
                dict(context),
                [ids[item] for item in items[:length]],
                scores[:length],
                [SOURCES[source] for source in sources[:length]],
            )
            for context, items, scores, length, sources in zip(
                queries.contexts, *(column.tolist() for column in lists), strict=True
            )
        ]
        if requests[0].explain:
            because = self._explain(queries, rules.item_rules, lists, ids)
            return [results[0]._replace(because=because)]
        return results

    def _rerank(self, request: Request, now: float) -> RecommendationResult:
        item_ids, compiler = list(dict.fromkeys(request.candidates or ())), self.rule_compiler
        request = replace(request, exclude_event_types=())
        queries, rules, item_index = self._encode([request], compiler.unrestricted, now)
        items = item_index.get_indices(item_ids)
        lists = self.ranker.rank(queries, rules, len(item_ids))
        is_model = lists.source[0, : lists.length[0]] == MODEL
        ranked, ranked_scores = (column[0, : len(is_model)][is_model] for column in lists[:2])
        scores_by_item = dict(zip(ranked.tolist(), ranked_scores.tolist(), strict=True))
        scores = np.array([scores_by_item.get(item, np.nan) for item in items.tolist()], np.float64)
        is_scored = ~np.isnan(scores)
        has_events = _take_with_default(self.ranker.popularity.total, items, 0) > 0
        boosts = compiler.compile(request, queries.at[0]).item_rules.boost
        order, boosted_scores = order_by_scores(
            np.where(is_scored, scores, 0),
            is_scored | has_events,
            _take_with_default(boosts, items, 1),
        )
        sources: list[Source] = ["model" if each else "input" for each in is_scored[order].tolist()]
        ordered_ids = [item_ids[index] for index in order.tolist()]
        context = dict(queries.contexts[0])
        return RecommendationResult(context, ordered_ids, boosted_scores.tolist(), sources)

    def _explain(
        self, queries: Queries, rules: CompiledRules, lists: RankedLists, ids: ItemIds
    ) -> list[list[Reason]]:
        scorer, length = self.ranker.scorer, lists.length[0]
        items: Int32Array = lists.item[0, :length]
        scores, sources = lists.score[0, :length], lists.source[0, :length]
        scored_items = items[:0] if scorer.scores_by_popularity else items[sources == MODEL]
        history = read_histories(queries, self.ranker.repeats)
        reasons_by_item: dict[int, list[Reason]] = {}
        chunk_length = max(1, _MAX_EXPLANATION_CELLS // max(1, len(history.item)))
        for start in range(0, len(scored_items), chunk_length):
            chunk = scored_items[start : start + chunk_length]
            chunk_reasons = scorer.explain(history, rules, lists.item.shape[1], chunk, ids)
            reasons_by_item.update(zip(chunk.tolist(), chunk_reasons, strict=True))
        explanations = []
        for item, score, source in zip(items.tolist(), scores.tolist(), sources, strict=True):
            unboosted = float(score / rules.boost[item]) if item < len(rules.boost) else score
            default = Reason(kind=_REASON_KINDS.get(source, "popularity"), contribution=unboosted)
            reasons = truncate_reasons(reasons_by_item.get(item, [default]))
            if unboosted != score:
                reasons.append(Reason(kind="boost", contribution=score - unboosted))
            explanations.append(reasons)
        return explanations


def _take_with_default(values: Float64Array, items: Int32Array, default: float) -> Float64Array:
    """Returns `values[items]`, with `default` for an item beyond `values`."""
    result, mask = np.full(len(items), default, np.float64), items < len(values)
    result[mask] = values[items[mask]]
    return result


def _find_rank(item: int, lists: RankedLists) -> int | None:
    indices = np.flatnonzero(lists.item[0] == item)
    return int(indices[0]) + 1 if len(indices) else None
