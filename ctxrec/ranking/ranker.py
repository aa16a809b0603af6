"""Scores a batch of queries and selects each one's top n."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ctxrec.config import Repeats
from ctxrec.kernels.arrays import Float64Array, Int32Array
from ctxrec.kernels.list_assembly import MODEL, POPULAR, QueryItems, assemble_lists
from ctxrec.kernels.parallel import THREAD_COUNT, get_scratch_buffer, parallel_map
from ctxrec.kernels.selection import RankedLists
from ctxrec.ranking.histories import find_exclusions, flatten_item_lists, read_histories
from ctxrec.ranking.popularity import Popularity
from ctxrec.ranking.queries import Queries
from ctxrec.ranking.rules import RuleSet
from ctxrec.ranking.scorer import Scorer

# A chunk's scores and histories hold at most about this many entries.
_MAX_CHUNK_ENTRIES = 8_000_000
_MIN_CHUNK_QUERIES = 64


@dataclass(frozen=True, eq=False)
class Ranker:
    scorer: Scorer
    popularity: Popularity
    repeats: Repeats
    fill: bool

    def rank(self, queries: Queries, rules: RuleSet, depth: int) -> RankedLists:
        """Returns each query's best `depth` items. A large batch runs in chunks, on all cores."""
        query_count = len(queries)
        shape = query_count, max(1, min(depth, queries.events.item_count))
        lists = RankedLists(
            np.empty(shape, np.int32),
            np.empty(shape),
            np.empty(query_count, np.int32),
            np.empty(shape, np.int8),
        )
        if query_count <= _MIN_CHUNK_QUERIES:
            self._rank_into(lists, queries, rules)
        else:
            parallel_map(
                lambda span: self._rank_into(
                    RankedLists._make(column[span] for column in lists), queries[span], rules
                ),
                _split_into_chunks(queries),
            )
        return lists

    def _rank_into(self, lists: RankedLists, queries: Queries, rules: RuleSet) -> None:
        histories, merchandising = read_histories(queries, self.repeats), rules.merchandising
        excluded = histories.excluded_indptr, histories.excluded_items
        # A pin overrides the model's `repeats`, and no other exclusion.
        unpinnable = find_exclusions(queries, True) if len(merchandising.pin_items) else excluded
        assemble_lists(
            self.scorer.score(histories, rules.item_rules, lists.item.shape[1]),
            self.scorer.min_score,
            # Popularity is not similarity, so for similar items it counts only as fill.
            self._prior if queries.anchor_start is None else np.empty(0),
            *self._tie_breaking,
            QueryItems(*excluded, *unpinnable, *flatten_item_lists(queries.served)),
            rules.item_rules,
            merchandising,
            self.fill,
            lists,
            get_scratch_buffer("excluded_mask", histories.item_count, np.bool_),
            get_scratch_buffer("group_counts", len(merchandising.group_limits), np.int32),
            get_scratch_buffer("diversity_profile", merchandising.feature_count, np.float32),
        )
        cold_start_mask = self.scorer.get_cold_start_mask(histories)
        if cold_start_mask is not None and np.count_nonzero(cold_start_mask):
            lists.source[cold_start_mask[:, None] & (lists.source == MODEL)] = POPULAR

    @cached_property
    def _prior(self) -> Float64Array:
        if not self.scorer.scores_by_popularity:
            return np.empty(0)
        # An item whose decayed weight underflowed to 0 is still a model result.
        return np.where(self.popularity.total > 0, self.popularity.decayed.clip(1e-300), 0)

    @cached_property
    def _tie_breaking(self) -> tuple[Int32Array, Int32Array]:
        order = self.scorer.tie_order
        order = self.popularity.order if order is None else order
        rank = np.zeros(len(self.popularity.total), np.int32)
        rank[order] = np.arange(len(order), dtype=np.int32)
        return order, rank


def _split_into_chunks(queries: Queries) -> list[slice]:
    cost = np.cumsum(queries.stop - queries.start + queries.events.item_count + 1)
    target_cost = max(cost[-1] // (4 * THREAD_COUNT), cost[_MIN_CHUNK_QUERIES // 2])
    boundaries = np.flatnonzero(np.diff(cost // min(target_cost, _MAX_CHUNK_ENTRIES))) + 1
    return [slice(*span) for span in pairwise([0, *boundaries.tolist(), len(queries)])]
