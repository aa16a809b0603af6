"""`rating_knn`: r(x, s) = mean(x) + sum of sim(v) * (rr[v, s] - mean_rr(v)) / sum of sim(v).

v runs over the k users whose ratings correlate most with x's, and rr holds the recent ratings.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from ctxrec.algorithms.base import (
    BASE,
    Algorithm,
    NeighbourSearch,
    SearchCache,
    State,
    select_largest_k,
)
from ctxrec.algorithms.ratings.rating_matrix import (
    build_query_ratings,
    build_rating_matrix,
    centre_rows,
)
from ctxrec.algorithms.ratings.windows import compute_window_deviations
from ctxrec.config import ModelConfig, RatingKnnConfig
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.profile import DataProfile
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.kernels.arrays import BoolArray, CSRMatrix, Float64Array, Int32Array, Int64Array
from ctxrec.kernels.correlation import find_top_k_correlations
from ctxrec.kernels.jit import i64, kernel
from ctxrec.kernels.parallel import get_scratch_buffer
from ctxrec.kernels.selection import CompiledRules, is_allowed, set_mask
from ctxrec.kernels.sparse import (
    extract_dense_block,
    multiply,
    normalize_rows,
    stack_rows,
    transpose,
    truncate_rows,
)
from ctxrec.progress import Progress
from ctxrec.ranking.explanations import create_history_reasons
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.popularity import Popularity
from ctxrec.ranking.request import Reason
from ctxrec.ranking.scorer import ItemIds

# Neighbours' ratings are copied per query, so a batch is split above this many.
_MAX_DEVIATIONS = 8_000_000


@dataclass(frozen=True, eq=False)
class RatingKnn(Algorithm):
    config: RatingKnnConfig
    users: Vocabulary
    ratings: CSRMatrix
    """(users, items)."""
    times: Float64Array
    by_item: CSRMatrix
    """(items, users), centred on each user's mean."""
    item_mean: Float64Array
    """NaN for an item that has no rating."""
    order: Int32Array
    """The items that have events, by mean rating and then popularity; the unrated come last."""
    shared_search: NeighbourSearch | None = None
    """In a grid, the cached search of the config with the largest `k`."""

    min_score: ClassVar[float] = -np.inf

    supports_partitions = False

    @classmethod
    def fit(
        cls,
        config: RatingKnnConfig,
        log: Log,
        previous: Self | None,
        progress: Progress,
    ) -> Self:
        interactions = log.gather()
        positives, item_count = interactions.filter_positive(), interactions.item_count
        ratings, times = build_rating_matrix(positives)
        by_item = transpose(centre_rows(ratings)[0], item_count)
        counts = np.diff(by_item.indptr)
        sums = np.bincount(ratings.indices, ratings.data, item_count)
        means = sums / np.where(counts, counts, np.nan)
        popularity = Popularity.fit(positives, None)
        order = popularity.order[: np.count_nonzero(popularity.total)]
        order = order[np.argsort(-means[order], kind="stable")]
        return cls(config, interactions.users, ratings, times, by_item, means, order)

    @property
    def required_columns(self) -> frozenset[str]:
        return frozenset(["rating"])

    @property
    def tie_order(self) -> Int32Array:
        return self.order

    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        query_ratings, means = centre_rows(build_query_ratings(histories))
        neighbours = self._get_neighbour_weights(query_ratings, histories)
        mean_deviations = self._compute_mean_deviations(neighbours, histories.queries.at)
        # A boost or a merchandising rule can move any item into the list.
        limit = len(self.order) if len(rules.boost) or rules.may_skip_items else depth
        return CSRMatrix(
            *_predict(
                mean_deviations,
                means,
                neighbours.indptr,
                self.order,
                self.item_mean,
                histories.excluded_indptr,
                histories.excluded_items,
                rules.allowed,
                min(limit, len(self.order)),
                get_scratch_buffer("excluded_mask", histories.item_count, np.bool_),
            )
        )

    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        """Returns the baseline mean, and the contribution of each co-rated item."""
        query_ratings, (mean,) = centre_rows(build_query_ratings(history))
        neighbours = self._get_neighbour_weights(query_ratings, history)
        if not len(neighbours.indices):
            baselines = np.nan_to_num(self.item_mean[items], nan=mean).tolist()
            return [[Reason(kind="rating", contribution=baseline)] for baseline in baselines]
        overlap_products = (
            extract_dense_block(self.by_item, query_ratings.indices, neighbours.indices)
            * query_ratings.data[:, None]
        )
        deviations = self._compute_deviations(neighbours, history.queries.at)
        mean_deviations = extract_dense_block(
            deviations, np.arange(deviations.row_count, dtype=np.int32), items
        )
        weights = overlap_products * (neighbours.data / overlap_products.sum(axis=0))
        contributions = weights @ mean_deviations
        baseline = Reason(kind="rating", contribution=float(mean))
        return [
            [baseline, *reasons]
            for reasons in create_history_reasons(contributions, query_ratings.indices, ids)
        ]

    def find_neighbours(self, histories: CSRMatrix, users: Int32Array) -> CSRMatrix:
        """Returns (queries, users), nearest first: the correlations with the centred ratings."""
        if self.shared_search:
            return truncate_rows(self.shared_search(histories, users), self.config.k)
        overlap, k = self.config.min_overlap, self.config.k
        return find_top_k_correlations(histories, self.by_item, len(self.users), overlap, users, k)

    def _get_neighbour_weights(self, query_ratings: CSRMatrix, histories: Histories) -> CSRMatrix:
        users = self.users.get_indices(histories.queries.user_ids)
        return normalize_rows(self.find_neighbours(query_ratings, users))

    def _compute_deviations(self, neighbours: CSRMatrix, at: Float64Array) -> CSRMatrix:
        return compute_window_deviations(self.config, neighbours, at, self.ratings, self.times)

    def _compute_mean_deviations(self, neighbours: CSRMatrix, at: Float64Array) -> CSRMatrix:
        """Returns (queries, items): the weighted mean of the neighbours' deviations."""
        indptr, users = self.ratings.indptr, neighbours.indices
        if len(at) > 1 and (indptr[users + 1] - indptr[users]).sum() > _MAX_DEVIATIONS:
            halves = (0, len(at) // 2), (len(at) // 2, len(at))
            return stack_rows(
                [
                    self._compute_mean_deviations(neighbours.slice_rows(a, b), at[a:b])
                    for a, b in halves
                ]
            )
        weights = neighbours._replace(indices=np.arange(len(users), dtype=np.int32))
        return multiply(weights, self._compute_deviations(neighbours, at), len(self.item_mean))

    @classmethod
    def validate_data(cls, config: RatingKnnConfig, profile: DataProfile) -> None:
        profile.require_ratings(config.algorithm)

    @classmethod
    def get_baseline_configs(
        cls, config: RatingKnnConfig, profile: DataProfile
    ) -> Mapping[str, ModelConfig]:
        return {BASE: config.model_copy(update={"window_days": None, "previous_years": 0})}

    @classmethod
    def get_fit_key(cls, config: RatingKnnConfig) -> Hashable:
        return config.algorithm

    @classmethod
    def get_search_key(cls, config: RatingKnnConfig) -> Hashable:
        return config.min_overlap

    def with_configs(
        self, configs: Sequence[RatingKnnConfig], training: Interactions, cache: SearchCache
    ) -> list[Self]:
        largest = select_largest_k(configs)
        search = cache.wrap(replace(self, config=largest).find_neighbours, largest.k)
        return [replace(self, config=config, shared_search=search) for config in configs]

    def get_summary(self) -> dict[str, Any]:
        return {"ratings": len(self.times)}

    def get_state(self) -> State:
        return {
            "users": self.users.to_array(),
            "ratings": list(self.ratings),
            "times": self.times,
            "by_item": list(self.by_item),
            "item_mean": self.item_mean,
            "order": self.order,
        }

    @classmethod
    def from_state(cls, config: RatingKnnConfig, state: State) -> Self:
        return cls(
            config,
            Vocabulary.from_array(state["users"]),
            CSRMatrix(*state["ratings"]),
            state["times"],
            CSRMatrix(*state["by_item"]),
            state["item_mean"],
            state["order"],
        )


@kernel
def _predict(
    mean_deviations: CSRMatrix,
    means: Float64Array,
    neighbour_indptr: Int64Array,
    order: Int32Array,
    item_mean: Float64Array,
    excluded_indptr: Int64Array,
    excluded_items: Int32Array,
    allowed: BoolArray,
    limit: int,
    excluded_mask: BoolArray,
) -> tuple[Int64Array, Int32Array, Float64Array]:
    """Returns CSR predictions for the items in `mean_deviations` (queries, items).

    It adds the first `limit` rated and `limit` unrated allowed items of `order`.
    """
    capacity = len(mean_deviations.indices) + len(means) * min(2 * limit, len(order))
    indptr, nnz = np.zeros(len(means) + 1, np.int64), 0
    indices, data = np.empty(capacity, np.int32), np.empty(capacity)
    rated_count, high = 0, len(order)
    while rated_count < high:
        middle = (rated_count + high) // 2
        if np.isnan(item_mean[order[middle]]):
            high = middle
        else:
            rated_count = middle + 1
    for query in range(len(means)):
        if not np.isnan(means[query]):
            for entry in range(mean_deviations.indptr[query], mean_deviations.indptr[query + 1]):
                indices[nnz] = mean_deviations.indices[entry]
                data[nnz] = means[query] + mean_deviations.data[entry]
                nnz += 1
            set_mask(excluded_mask, mean_deviations.indptr, mean_deviations.indices, query, True)
            set_mask(excluded_mask, excluded_indptr, excluded_items, query, True)
            has_no_neighbours = neighbour_indptr[query] == neighbour_indptr[query + 1]
            for start_position, stop_position in ((i64(0), rated_count), (rated_count, len(order))):
                max_nnz = nnz + limit
                for position in range(start_position, stop_position):
                    item = i64(order[position])
                    if nnz == max_nnz:
                        break
                    if is_allowed(allowed, excluded_mask, item):
                        indices[nnz] = item
                        data[nnz] = (
                            item_mean[item]
                            if has_no_neighbours & (position < rated_count)
                            else means[query]
                        )
                        nnz += 1
            set_mask(excluded_mask, mean_deviations.indptr, mean_deviations.indices, query, False)
            set_mask(excluded_mask, excluded_indptr, excluded_items, query, False)
        indptr[query + 1] = nnz
    return indptr, indices[:nnz], data[:nnz]
