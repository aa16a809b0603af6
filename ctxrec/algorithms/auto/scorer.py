"""The scorer of `auto`: generates candidates, computes their features and reranks them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import TypeAdapter

from ctxrec.algorithms.auto.build import train_and_fit
from ctxrec.algorithms.auto.candidates import get_tier_size
from ctxrec.algorithms.auto.cold_start.content_features import DEFAULT_MODEL, ContentModel
from ctxrec.algorithms.auto.cold_start.content_training import train_content_model
from ctxrec.algorithms.auto.cold_start.new_items import NewItems
from ctxrec.algorithms.auto.cold_start.regression import Coefficients
from ctxrec.algorithms.auto.cold_start.scorer import ColdStartScorer
from ctxrec.algorithms.auto.cold_start.user_segments import UserSegments
from ctxrec.algorithms.auto.explanation import compute_attributions, create_reasons
from ctxrec.algorithms.auto.feature_store import FeatureStore
from ctxrec.algorithms.auto.features.base import NO_ITEM, ExplainedQuery, QueryBatch
from ctxrec.algorithms.auto.features.item_statistics import ItemStatistics
from ctxrec.algorithms.auto.features.layout import FEATURE_GROUPS
from ctxrec.algorithms.auto.features.recent_pairs import IS_RECENTLY_LINKED
from ctxrec.algorithms.auto.features.similarity import IS_LINKED
from ctxrec.algorithms.auto.item_values import ValueScorer, normalize_item_values
from ctxrec.algorithms.auto.objective import (
    fit_item_values,
    get_value_attribute,
    resolve_repeats,
    validate_objective,
    validate_value_attribute,
)
from ctxrec.algorithms.auto.reranker import RerankerWeights, compute_logits
from ctxrec.algorithms.auto.training import TrainedRerankers
from ctxrec.algorithms.base import BASE, Algorithm, SearchCache, State
from ctxrec.config import AutoConfig, BaseConfig, ItemKnnConfig, ModelConfig, Repeats
from ctxrec.content.alignment import AlignedContent
from ctxrec.data.aggregates import SAMPLE_EVENTS
from ctxrec.data.interactions import Interactions
from ctxrec.data.outliers import drop_outlier_users, get_max_user_events
from ctxrec.data.partitioned import Log
from ctxrec.data.profile import DataProfile
from ctxrec.data.users import UserAttributes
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
from ctxrec.kernels.sparse import stack_rows
from ctxrec.progress import Progress
from ctxrec.ranking.catalogue_index import Catalogue
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.request import Reason
from ctxrec.ranking.scorer import ItemIds, Scorer
from ctxrec.resources import use_one_blas_thread

# The features of this many queries fit in the CPU cache.
_BATCH_SIZE = 16
# An `at` more than this fraction of the time span before the clock uses the `past` reranker.
_PAST_FRACTION = 0.001
_MIN_BURST_SCORE = 0.005
_REPEATS: TypeAdapter[Repeats] = TypeAdapter(Repeats)


class _ScoredBatch(NamedTuple):
    batch: QueryBatch
    candidates: Int32Array
    features: Float32Array
    query_features: Float32Array
    scores: CSRMatrix
    burst_decay: Float64Array


@dataclass(frozen=True, eq=False)
class Auto(Algorithm):
    """A score is the probability that the item is the next one, among the query's candidates."""

    config: AutoConfig
    store: FeatureStore
    rerankers: TrainedRerankers
    repeats: Repeats
    """`config.repeats`, as resolved from the log."""
    content_model: ContentModel | None = None
    segments: UserSegments | None = None
    item_values: Float64Array | None = None
    """With `objective.value` true, each item's mean value; NaN if it has none."""

    supports_warm_start = True
    uses_attributes = True
    fit_cost = 20

    @classmethod
    def fit(
        cls,
        config: AutoConfig,
        log: Log,
        previous: Self | None,
        progress: Progress,
        is_preliminary: bool = False,
    ) -> Self:
        positives = log.filter_positive()
        positives = drop_outlier_users(positives, get_max_user_events(positives))
        with use_one_blas_thread():
            if previous and previous._can_warm_start:
                store = FeatureStore.fit(positives, previous.store.stats)
                rerankers, repeats = previous.rerankers, previous.repeats
            else:
                store, rerankers, repeats = train_and_fit(
                    config, positives, progress, is_preliminary
                )
        values = fit_item_values(config, positives)
        return cls(config, store, rerankers, repeats, item_values=values)

    @classmethod
    def fit_preliminary(
        cls, config: AutoConfig, log: Log, previous: Self | None, progress: Progress
    ) -> Self:
        return cls.fit(config, log, previous, progress, is_preliminary=True)

    def fit_content(self, log: Log, content: AlignedContent, previous: Self | None) -> Self:
        if self.content_model:
            return self
        sample = self._select_liked(log).gather(SAMPLE_EVENTS)
        trained = previous.content_model if previous else None
        with use_one_blas_thread():
            model = train_content_model(self, self.store, content, sample, trained)
        return replace(self, content_model=model)

    def fit_users(self, log: Log, users: Mapping[str, UserAttributes]) -> Self:
        by_trend = self._statistics.item_features.by_trend
        segments = UserSegments.fit(self._select_liked(log), users, by_trend)
        return replace(self, segments=segments)

    def with_content(self, content: AlignedContent) -> Scorer:
        new_items = NewItems.create(self.store, self.content_model or DEFAULT_MODEL, content)
        scorer: Scorer = self
        if new_items is not None or self.segments is not None:
            scorer = ColdStartScorer(self, self.store, self.config.fill, new_items, self.segments)
        attribute = get_value_attribute(self.config)
        values = content.get_numbers(attribute) if attribute else self.item_values
        factors = None if values is None else normalize_item_values(values, content.item_count)
        return scorer if factors is None else ValueScorer(scorer, factors)

    def _select_liked(self, log: Log) -> Log:
        stats = self.store.stats
        positives = drop_outlier_users(log.filter_positive(), stats.max_user_events)
        return stats.drop_disliked(positives)

    @property
    def _can_warm_start(self) -> bool:
        has_all_groups = len(self.store.groups) == len(FEATURE_GROUPS)
        return has_all_groups and self.rerankers.summary["validation"] is not None

    @property
    def required_columns(self) -> frozenset[str]:
        stats = self.store.stats
        return frozenset(["rating"] if stats.rating_std or stats.max_rating else [])

    @property
    def uses_user_attributes(self) -> bool:
        return self.segments is not None

    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        parts = [
            self._score_batch(histories, start, rules, depth).scores
            for start in range(0, max(len(histories), 1), _BATCH_SIZE)
        ]
        return parts[0] if len(parts) == 1 else stack_rows(parts)

    def get_repeats(self, config: BaseConfig) -> Repeats:
        return self.repeats

    @classmethod
    def resolve_repeats(cls, config: AutoConfig, log: Log) -> Repeats:
        return resolve_repeats(config, log.filter_positive())

    @classmethod
    def validate_data(cls, config: AutoConfig, profile: DataProfile) -> None:
        validate_objective(config, profile)

    @classmethod
    def validate_catalogue(cls, config: AutoConfig, catalogue: Catalogue | None) -> None:
        validate_value_attribute(config, catalogue)

    def get_cold_start_mask(self, histories: Histories) -> BoolArray:
        trend = self._statistics.item_features.trend
        return _get_cold_start_mask(histories.indptr, histories.item, trend)

    def _score_batch(
        self, histories: Histories, start: int, rules: CompiledRules, depth: int
    ) -> _ScoredBatch:
        store, statistics, stop = self.store, self._statistics, start + _BATCH_SIZE
        batch = store.prepare_batch(histories.slice_queries(start, stop))
        candidates = store.generate_candidates(batch, rules, depth)
        features, query_features = store.compute_features(batch, candidates)
        is_similar_items = histories.queries.anchor_start is not None
        burst_decay = statistics.compute_burst_decay(histories.queries.at[start:stop])
        if is_similar_items:
            burst_decay.fill(0)
        weights = [self._select_weights(at, is_similar_items) for at in batch.at.tolist()]
        logits = _compute_logits_by_query(weights, features, query_features)
        is_untrained = [not query_weights.is_trained for query_weights in weights]
        if any(is_untrained) or not self.config.fill:
            history, trend = batch.history, statistics.item_features.trend
            is_cold = _get_cold_start_mask(history.indptr, history.item, trend)
            is_cold &= not is_similar_items
            # With fixed weights, drop candidates with no link to the history and no burst.
            burst_scores = statistics.burst_scores[candidates] * burst_decay[:, None]
            is_dropped = ~features[:, self._link_rows].any(axis=1)
            is_dropped &= (burst_scores < _MIN_BURST_SCORE) & np.array(is_untrained, bool)[:, None]
            is_dropped[is_cold] = not self.config.fill
            candidates[is_dropped] = NO_ITEM
        scores = _compute_probabilities(
            candidates,
            logits,
            get_tier_size(rules),
            rules.boost,
            statistics.burst_scores,
            burst_decay,
        )
        return _ScoredBatch(
            batch, candidates, features, query_features, CSRMatrix(*scores), burst_decay
        )

    def _select_weights(self, at: float, is_similar_items: bool) -> RerankerWeights:
        if is_similar_items:
            return self._similar_items_weights
        is_past = at < self._statistics.clock.time - _PAST_FRACTION * self._statistics.time_span
        return self.rerankers.past if is_past else self.rerankers.future

    @cached_property
    def _link_rows(self) -> list[int]:
        names = self.store.layout.feature_names
        return [row for row, name in enumerate(names) if name in (IS_LINKED, IS_RECENTLY_LINKED)]

    @cached_property
    def _statistics(self) -> ItemStatistics:
        return self.store.get_group(ItemStatistics)

    @cached_property
    def _similar_items_weights(self) -> RerankerWeights:
        layout = self.store.layout
        weights = [feature.similar_items_weight for feature in layout.features]
        return RerankerWeights.create_linear(weights, layout)

    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        if not len(items):
            return []
        scored = self._score_batch(history, 0, rules, depth)
        batch, columns = scored.batch, np.flatnonzero(scored.candidates[0] != NO_ITEM)
        positions = (scored.scores.indices == items[:, None]).argmax(axis=1)
        attributions = compute_attributions(
            self.store,
            self._select_weights(batch.at[0], history.queries.anchor_start is not None),
            np.ascontiguousarray(scored.features[0][:, columns]),
            scored.query_features[0],
            get_tier_size(rules),
        )[:, positions]
        scores = scored.scores.data[positions]
        # A score that is mostly the item's burst score is attributed to popularity.
        attributions[:, scores < 2 * self._statistics.burst_scores[items] * scored.burst_decay] = 0
        history_items = batch.history.item[: batch.history.indptr[1]]
        query = ExplainedQuery(batch, history.queries.contexts[0], history_items, items)
        return create_reasons(self.store, query, attributions, scores, ids)

    @classmethod
    def get_baseline_configs(
        cls, config: AutoConfig, profile: DataProfile
    ) -> Mapping[str, ModelConfig]:
        return {
            BASE: ItemKnnConfig(repeats=cls.resolve_repeats(config, profile.log), fill=config.fill)
        }

    def with_configs(
        self, configs: Sequence[AutoConfig], training: Interactions, cache: SearchCache
    ) -> list[Self]:
        return [replace(self, config=config) for config in configs]

    def partial_fit(self, recent: Interactions) -> Self:
        return replace(self, store=self.store.partial_fit(recent.filter_positive()))

    def get_summary(self) -> dict[str, Any]:
        return {
            **self.rerankers.summary,
            "repeats": _REPEATS.dump_python(self.repeats, mode="json"),
            "content": self.content_model and {"cases": self.content_model.case_count},
            "user_attributes": self.segments.list_attributes() if self.segments else [],
        }

    def get_state(self) -> State:
        return {
            "store": self.store.get_state(),
            "feature_names": self.store.layout.feature_names,
            "query_feature_names": self.store.layout.query_feature_names,
            "rerankers": self.rerankers,
            "repeats": _REPEATS.dump_json(self.repeats).decode(),
            "content_model": self.content_model,
            "segments": self.segments and self.segments.get_state(),
            "item_values": self.item_values,
        }

    @classmethod
    def from_state(cls, config: AutoConfig, state: State) -> Self:
        store = FeatureStore.from_state(state["store"])
        *stored_weights, summary = state["rerankers"]
        names = state["feature_names"], state["query_feature_names"]
        future, past = (RerankerWeights(*w).reorder(*names, store.layout) for w in stored_weights)
        repeats = _REPEATS.validate_json(state["repeats"])
        content, segments = state.get("content_model"), state.get("segments")
        return cls(
            config,
            store,
            TrainedRerankers(future, past, summary),
            repeats,
            content and ContentModel(Coefficients(*content[0]), *content[1:]),
            segments and UserSegments(**segments),
            state.get("item_values"),
        )


def _compute_logits_by_query(
    weights: list[RerankerWeights], features: Float32Array, query_features: Float32Array
) -> Float32Array:
    """`weights` has each query's reranker. Consecutive queries with the same one share a call."""
    logits, stop = np.empty((len(features), features.shape[2]), np.float32), 0
    for _, run in groupby(weights, id):
        start, stop = stop, stop + len(list(run))
        span = slice(start, stop)
        logits[span] = compute_logits(weights[start], features[span], query_features[span])
    return logits


@kernel
def _get_cold_start_mask(indptr: Int64Array, item: Int32Array, trend: Float32Array) -> BoolArray:
    """Returns (queries,): whether the history has no item with training events."""
    mask = np.ones(len(indptr) - 1, np.bool_)
    for query in range(len(mask)):
        for entry in range(indptr[query], indptr[query + 1]):
            if item[entry] < len(trend) and trend[item[entry]] > 0:
                mask[query] = False
                break
    return mask


@kernel
def _compute_probabilities(
    candidates: Int32Array,
    logits: Float32Array,
    tier_size: int,
    boost: Float64Array,
    burst_scores: Float64Array,
    burst_decay: Float64Array,
) -> tuple[Int64Array, Int32Array, Float64Array]:
    """Returns CSR scores: a softmax per tier, combined with the burst score by noisy-OR.

    `candidates` and `logits` are (queries, candidates). Each tier is scaled so that its boosted
    scores are below those of the previous tier.
    """
    indptr, nnz = np.zeros(len(candidates) + 1, np.int64), 0
    item, score = np.empty(candidates.size, np.int32), np.empty(candidates.size)
    for query in range(len(candidates)):
        ceiling = np.inf
        for start in range(0, candidates.shape[1], tier_size):
            first_entry, max_logit = nnz, -np.inf
            for index in range(start, min(start + tier_size, candidates.shape[1])):
                if candidates[query, index] != NO_ITEM:
                    item[nnz], score[nnz] = candidates[query, index], logits[query, index]
                    max_logit = max(max_logit, score[nnz])
                    nnz += 1
            total, low, high = 0.0, np.inf, 0.0
            for entry in range(first_entry, nnz):
                score[entry] = np.exp(max(score[entry] - max_logit, -100))
                total += score[entry]
            for entry in range(first_entry, nnz):
                burst_score = burst_scores[item[entry]] * burst_decay[query]
                probability = score[entry] / total
                score[entry] = probability + max(burst_score, 0) * (1 - probability)
                boosted = score[entry] * (boost[item[entry]] if item[entry] < len(boost) else 1)
                high, low = max(high, boosted), min(low, boosted) if boosted else low
            scale = min(1, ceiling / high / 2)
            for entry in range(first_entry, nnz):
                score[entry] *= scale
            ceiling = min(ceiling, low * scale)
        indptr[query + 1] = nnz
    return indptr, item[:nnz], score[:nnz]
