"""`review_knn`: score(s) = sum over recent reviews j of pearson(j, s) * 0.5^(age / half-life)."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ctxrec.algorithms.base import Algorithm, SearchCache, State
from ctxrec.algorithms.knn.decay import compute_history_decay
from ctxrec.algorithms.ratings.rating_matrix import build_rating_matrix, centre_rows
from ctxrec.config import Decay, ReviewKnnConfig
from ctxrec.data.event_types import normalize_event_type, normalize_event_types
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.profile import DataProfile
from ctxrec.data.times import DAY
from ctxrec.kernels.arrays import CSRMatrix, Int32Array, expand_row_indices
from ctxrec.kernels.correlation import compute_weighted_correlations
from ctxrec.kernels.selection import CompiledRules
from ctxrec.kernels.sparse import extract_dense_block, sum_duplicates, transpose
from ctxrec.progress import Progress
from ctxrec.ranking.explanations import create_history_reasons
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.queries import ANCHOR_EVENT_TYPE
from ctxrec.ranking.request import Reason
from ctxrec.ranking.scorer import ItemIds


@dataclass(frozen=True, eq=False)
class ReviewKnn(Algorithm):
    """Correlations are computed per request, because without a top k their table is dense."""

    config: ReviewKnnConfig
    by_item: CSRMatrix
    """(items, users), centred on each item's mean."""
    by_user: CSRMatrix

    supports_partitions = False

    @classmethod
    def fit(
        cls,
        config: ReviewKnnConfig,
        log: Log,
        previous: Self | None,
        progress: Progress,
    ) -> Self:
        interactions = log.gather()
        ratings, _ = build_rating_matrix(interactions.filter_positive())
        by_item, _ = centre_rows(transpose(ratings, interactions.item_count))
        return cls(config, by_item, transpose(by_item, len(interactions.users)))

    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        return self._score_reviews(self._get_review_weights(histories))

    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        reviews, first_row = self._get_review_weights(history), np.zeros(1, np.int32)
        single_reviews = reviews._replace(indptr=np.arange(len(reviews.indices) + 1))
        contributions = np.zeros((single_reviews.row_count, len(items)))
        for row in range(single_reviews.row_count):
            scores = self._score_reviews(single_reviews.slice_rows(row, row + 1))
            contributions[row] = extract_dense_block(scores, first_row, items)[0]
        return create_history_reasons(contributions, reviews.indices, ids)

    def _score_reviews(self, reviews: CSRMatrix) -> CSRMatrix:
        items, min_overlap = self.by_item.row_count, self.config.min_overlap
        return compute_weighted_correlations(
            reviews, self.by_item, self.by_user, items, min_overlap
        )

    def _get_review_weights(self, histories: Histories) -> CSRMatrix:
        """Returns (queries, items): the summed decayed weight of the reviews in the window."""
        events, config = histories.queries.events, self.config
        review_types = normalize_event_types([*config.event_types, ANCHOR_EVENT_TYPE])
        is_review = np.array(
            [normalize_event_type(event_type) in review_types for event_type in events.event_types]
        )
        age = histories.queries.at[expand_row_indices(histories.indptr)] - histories.time
        event_type = events.event_type_codes[histories.row] if len(events.event_type_codes) else -1
        reviews = histories.filter_entries(is_review[event_type] & (age < config.window_days * DAY))
        reviews.weight[:] = 1
        weights = compute_history_decay(Decay(half_life_days=config.half_life_days), reviews, 0)
        return sum_duplicates(reviews.indptr, reviews.item, weights, reviews.item_count)

    @classmethod
    def validate_data(cls, config: ReviewKnnConfig, profile: DataProfile) -> None:
        profile.require_ratings(config.algorithm)
        profile.require_event_type("event_types", config.event_types)

    @classmethod
    def get_fit_key(cls, config: ReviewKnnConfig) -> Hashable:
        return config.algorithm

    def with_configs(
        self, configs: Sequence[ReviewKnnConfig], training: Interactions, cache: SearchCache
    ) -> list[Self]:
        return [replace(self, config=config) for config in configs]

    def get_summary(self) -> dict[str, Any]:
        return {"ratings": len(self.by_item.indices)}

    def get_state(self) -> State:
        return {"by_item": list(self.by_item), "by_user": list(self.by_user)}

    @classmethod
    def from_state(cls, config: ReviewKnnConfig, state: State) -> Self:
        return cls(config, CSRMatrix(*state["by_item"]), CSRMatrix(*state["by_user"]))
