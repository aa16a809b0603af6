"""The formulas of `auto`, compared with naive reference implementations."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy.stats import rankdata

import ctxrec
from ctxrec.algorithms.auto import cooccurrences, history_weights
from ctxrec.algorithms.auto.ease import fit_ease
from ctxrec.algorithms.auto.feature_store import FeatureStore
from ctxrec.algorithms.auto.features.context_lift import LEVELS_PER_UNIT
from ctxrec.algorithms.auto.features.embeddings import SPACES, ItemEmbeddings
from ctxrec.algorithms.auto.features.item_statistics import HALF_LIVES, ItemStatistics
from ctxrec.algorithms.auto.features.similarity import SCORES, ItemSimilarity
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.algorithms.auto.reranker import RerankerWeights, compute_logits
from ctxrec.algorithms.auto.training import accumulate_gradients
from ctxrec.algorithms.auto.training_data import (
    Examples,
)
from ctxrec.algorithms.auto.training_folds import split_by_time, split_last
from ctxrec.algorithms.auto.user_item_matrix import build_user_item_matrix
from ctxrec.data.clock import Clock
from ctxrec.partitions.base import MemoryPartitions
from ctxrec.ranking.histories import read_histories
from ctxrec.ranking.queries import Queries

HOUR, DAY, ITEM_COUNT, QUERY_FEATURE_COUNT = 3_600, 86_400, 40, 12


@pytest.fixture(scope="module", params=[0, 1])
def log(request):
    """About half of the events have a whole-hour timestamp, so that ties occur as in baskets."""
    rng = np.random.default_rng(request.param)
    times = 1_700_000_000 + rng.integers(300, size=900) * HOUR
    return ctxrec.Interactions.from_arrays(
        rng.integers(30, size=900),
        (rng.random(900) ** 2 * ITEM_COUNT).astype(int),
        times + rng.integers(HOUR, size=900) * rng.integers(2, size=900),
        context={"device": rng.choice(["tv", "phone", "desk"], 900, p=[0.1, 0.6, 0.3])},
    )


@pytest.fixture(scope="module")
def store(log):
    return FeatureStore.fit(log, NormalizationStats.fit(log, {"view": 1}))


@pytest.fixture(scope="module")
def batch(log, store):
    """One query per user, an hour after the last event."""
    user_count = len(log.users)
    at, contexts = np.full(user_count, log.newest_timestamp + HOUR), [{"device": "tv"}] * user_count
    queries = Queries(log, log.indptr[:-1], log.indptr[1:], at, contexts, [None] * user_count)
    return store.prepare_batch(read_histories(queries, True))


@pytest.fixture(scope="module")
def features(log, store, batch):
    """(users, features, items)."""
    candidates = np.tile(np.arange(ITEM_COUNT, dtype=np.int32), (len(log.users), 1))
    return store.compute_features(batch, candidates)[0]


def get_row(store, feature_name):
    return store.layout.feature_names.index(feature_name)


def iterate_histories(log):
    for start, stop in zip(log.indptr, log.indptr[1:], strict=False):
        yield list(zip(log.item[start:stop].tolist(), log.time[start:stop].tolist(), strict=True))


def to_dense(sparse, column_count=ITEM_COUNT):
    matrix = np.zeros((len(sparse.indptr) - 1, column_count))
    matrix[np.repeat(np.arange(len(matrix)), np.diff(sparse.indptr)), sparse.indices] = sparse.data
    return matrix


def compute_history_weights(history):
    weights = np.zeros((history_weights.WEIGHTING_COUNT, ITEM_COUNT))
    (_, newest_time), last_weight = history[-1], 1
    for recency_rank, (item, time) in enumerate(reversed(history)):
        last_weight *= 0.15 if recency_rank and time < history[-recency_rank][1] else 0.9
        weights[history_weights.LAST, item] += last_weight
        weights[history_weights.RECENT, item] += 0.6**recency_rank
        weights[history_weights.NEWEST, item] += 0.2**recency_rank * (recency_rank < 3)
        weights[history_weights.SESSION, item] += (
            0.87**recency_rank * (1 + (newest_time - time) / HOUR) ** -0.25
        )
        weights[history_weights.LONG_TERM, item] += (1 + (newest_time - time) / DAY) ** -0.5
        weights[history_weights.UNIFORM, item] = weights[history_weights.FEEDBACK, item] = 1
    return weights / weights.sum(axis=1, keepdims=True).clip(1e-30)


def test_sequence_similarities_count_pairs_within_20_positions(log, store):
    similarities = defaultdict(lambda: np.zeros((ITEM_COUNT, ITEM_COUNT)))
    for history in iterate_histories(log):
        for source_index, (source, time) in enumerate(history):
            for other_index, (other, other_time) in enumerate(history):
                steps, seconds = abs(other_index - source_index), abs(other_time - time)
                if other == source or steps > 20:
                    continue
                follows = other_index > source_index or seconds == 0
                proximity = steps**-0.5 * (1 + seconds / HOUR) ** -0.25 * (1 if follows else 0.5)
                similarities[cooccurrences.PROXIMITY][source, other] += proximity
                similarities[cooccurrences.BASKET][source, other] += 1 / steps / (1 + seconds / 600)
                if other_index > source_index:
                    column = cooccurrences.LATER if seconds else cooccurrences.TIE_ORDER
                    similarities[column][source, other] += (steps <= 10) / steps
                    similarities[cooccurrences.PCTM][source, other] += 1 / steps
                    similarities[cooccurrences.TRANSITION][source, other] += (steps <= 3) / steps**2
    smoothed_counts = np.bincount(log.item) + 5
    for similarity_type in cooccurrences.PROXIMITY, cooccurrences.BASKET:
        similarities[similarity_type] /= np.sqrt(np.outer(smoothed_counts, smoothed_counts))
    for similarity_type in (
        cooccurrences.TRANSITION,
        cooccurrences.TIE_ORDER,
        cooccurrences.LATER,
    ):
        similarities[similarity_type] /= smoothed_counts[:, None]
    similarities[cooccurrences.PCTM] = np.log1p(
        similarities[cooccurrences.PCTM] * ITEM_COUNT / 3_000
    )
    for similarity_type, expected in similarities.items():
        expected[expected < 2**-20] = 0
        expected /= expected[expected > 0].mean()
        # Similarities are quantized to 8 bits.
        np.testing.assert_allclose(
            to_dense(store.get_group(ItemSimilarity).table.get_matrix(similarity_type)),
            expected,
            rtol=0.04,
        )


def test_session_position_is_the_shrunk_mean_log_interval(log, store, features):
    intervals = defaultdict(list)
    for history in iterate_histories(log):
        for (_, previous_time), (item, time) in pairwise(history):
            intervals[item].append(np.log1p(time - previous_time))
    bounds = np.quantile(np.concatenate(list(intervals.values())), [0.05, 0.95])
    intervals = [np.clip(intervals[item], *bounds) for item in range(ITEM_COUNT)]
    mean = np.concatenate(intervals).mean()
    expected = [
        sum(intervals[item] - mean) / (len(intervals[item]) + 3) for item in range(ITEM_COUNT)
    ]
    for user, history in enumerate(iterate_histories(log)):
        idle_time = np.log1p(log.newest_timestamp + HOUR - history[-1][1]).clip(*bounds) - mean
        for name, factor in ("session.interval", 1), ("session.interval_match", idle_time):
            actual = features[user, get_row(store, name)]
            np.testing.assert_allclose(actual, np.multiply(expected, factor), atol=1e-4)


def test_ease_equals_ridge_regression_per_item(log):
    user_item_matrix = build_user_item_matrix(log, np.ones(len(log), np.float32))
    matrix, expected = to_dense(user_item_matrix), np.zeros((ITEM_COUNT, ITEM_COUNT))
    squares = (matrix**2).sum(axis=0)
    ridge = squares / 2 + np.median(squares) + 5
    for target in range(ITEM_COUNT):
        others = np.arange(ITEM_COUNT) != target
        gram = matrix[:, others].T @ matrix[:, others] + np.diag(ridge[others])
        expected[others, target] = np.linalg.solve(gram, matrix[:, others].T @ matrix[:, target])
    actual = to_dense(fit_ease(MemoryPartitions(user_item_matrix), ITEM_COUNT, ITEM_COUNT))
    np.testing.assert_allclose(actual, expected.clip(0), atol=1e-5)


def test_knn_features_equal_history_weights_times_similarities(log, store, features):
    for user, history in enumerate(iterate_histories(log)):
        weights = compute_history_weights(history)
        for row, (weighting, similarity_type) in enumerate(SCORES.pairs):
            if weighting != history_weights.PERIODIC:
                similarities = store.get_group(ItemSimilarity).table.get_matrix(similarity_type)
                score = weights[weighting] @ to_dense(similarities)
                expected = (1 + 10 * score) ** 0.125 - 1
                np.testing.assert_allclose(features[user, row], expected, atol=1e-4)


def test_embedding_features_equal_cosine_with_weighted_history_mean(log, store, features):
    weightings = [history_weights.RECENT, history_weights.LONG_TERM, history_weights.UNIFORM]
    for user, history in enumerate(iterate_histories(log)):
        for space in range(len(SPACES)):
            vectors = store.get_group(ItemEmbeddings).vectors[:, space] / 127
            means = compute_history_weights(history)[weightings] @ vectors
            expected = means @ vectors.T / np.linalg.norm(means, axis=1, keepdims=True)
            rows = get_row(store, f"embedding.{SPACES[space]}.recent") + np.arange(len(means))
            np.testing.assert_allclose(features[user, rows], expected, atol=1e-3)


def test_repeat_features_encode_count_and_recency(log, store, features):
    for user, history in enumerate(iterate_histories(log)):
        counts, newest_time = Counter(item for item, _ in history), dict(history)
        for item in range(ITEM_COUNT):
            hours = (
                (log.newest_timestamp + HOUR - newest_time[item]) / HOUR
                if item in newest_time
                else -1
            )
            rows = [get_row(store, "repeat.count"), get_row(store, "repeat.recency")]
            actual = features[user, rows, item]
            assert actual == pytest.approx([np.log1p(counts[item]), np.log(2 + hours)], abs=1e-4)


def test_context_lift_equals_smoothed_log_ratio_of_observed_to_expected(log, store, features):
    on_tv = np.array(log.context["device"].to_strings()) == "tv"
    smoothed_counts = np.bincount(log.item[on_tv], minlength=ITEM_COUNT) + 20 * on_tv.mean()
    expected = np.log((smoothed_counts + 0.5) / ((np.bincount(log.item) + 20) * on_tv.mean() + 0.5))
    row = get_row(store, "lift.device")
    np.testing.assert_allclose(features[0, row], expected, atol=0.51 / LEVELS_PER_UNIT)


@pytest.mark.parametrize(("speed", "half_life"), [("slow", 1 / 5), ("fast", 1 / 25)])
def test_recent_lift_is_the_lift_of_decayed_counts_after_an_update(
    log, store, batch, speed, half_life
):
    is_old = log.time < np.median(log.time)
    updated = FeatureStore.fit(log.take(is_old), store.stats).partial_fit(log.take(~is_old))
    weights = 0.5 ** ((1 - rankdata(log.time, "ordinal") / len(log)) / half_life)
    on_tv = np.array(log.context["device"].to_strings()) == "tv"
    prior, totals = weights[on_tv].sum() / weights.sum(), np.bincount(log.item, weights)
    counts = np.bincount(log.item, weights * on_tv)
    expected = np.log((counts + 20 * prior + 0.5) / ((totals + 20) * prior + 0.5))
    candidates = np.tile(np.arange(ITEM_COUNT, dtype=np.int32), (len(log.users), 1))
    features, _ = updated.compute_features(updated.prepare_batch(batch.histories), candidates)
    actual = features[0, get_row(updated, f"recent_lift.{speed}.device")]
    np.testing.assert_allclose(actual, expected, atol=0.51 / LEVELS_PER_UNIT)


def test_decayed_counts_count_each_user_once_in_fit_and_partial_fit(log, store):
    stats, expected = store.stats, np.zeros((ITEM_COUNT, len(HALF_LIVES)))
    timeline = Clock.fit(log)
    clock, model_times = timeline.clock, timeline.get_model_times(log.time)
    for history in iterate_histories(replace(log, time=model_times)):
        for item, time in dict(history).items():
            expected[item] += 0.5 ** ((clock.time - time) / (HALF_LIVES * stats.time_span))
    np.testing.assert_allclose(store.get_group(ItemStatistics).decayed_counts, expected, atol=1e-6)
    is_old_user = log.user < 12
    statistics = replace(store.get_group(ItemStatistics), decayed_counts=expected)
    new_events = log.take(~is_old_user)
    new_times = clock.advance(new_events).get_model_times(new_events.time)
    expected = statistics.decayed_counts.copy()
    for history in iterate_histories(replace(new_events, time=new_times)):
        for item, time in dict(history).items():
            expected[item] += 0.5 ** ((clock.time - time) / (HALF_LIVES * stats.time_span))
    np.testing.assert_allclose(
        statistics.partial_fit(new_events, stats).decayed_counts, expected, atol=1e-6
    )


@pytest.mark.parametrize("repeats", [False, True])
def test_fold_targets_are_held_out_and_recommendable(log, repeats):
    stats = NormalizationStats.fit(log, {"view": 1})
    time_folds = split_by_time(log, stats, repeats)
    assert len(time_folds) == 4
    for fold in [*time_folds, *split_last(log, stats, repeats)]:
        # Each event's value is its row number.
        numbered = replace(log, value=np.arange(len(log), dtype=np.float32))
        train_mask = np.isin(numbered.value, fold.drop_held_out(numbered).value)
        assert len(fold.target) > 0
        assert not train_mask[fold.target].any()
        for target, start, stop in zip(fold.target, fold.start, fold.stop, strict=True):
            assert start <= stop <= target and log.user[start] == log.user[target]
            assert repeats or log.item[target] not in log.item[start:target]
            if fold.cut < np.inf:
                assert log.time[train_mask].max() < log.time[target]
                assert (log.time[start:stop] < log.time[target]).all()


def generate_weights(rng):
    shapes = (5, 8), (5, QUERY_FEATURE_COUNT), 5, 5
    bounds = np.full((2, QUERY_FEATURE_COUNT), [[-1.0], [1.0]], np.float32)
    weights = (rng.normal(0, 0.4, shape).astype(np.float32) for shape in shapes)
    return RerankerWeights(*weights, bounds, 2 * bounds[:, :8])


def compute_reference_logits(weights, features, query_features):
    units = (
        weights.feature_weights @ features
        + (weights.query_weights @ query_features.clip(-1, 1) + weights.bias)[:, None]
    )
    return weights.output_weights[0] * units[0] + weights.output_weights[1:] @ units[1:].clip(0)


@pytest.mark.parametrize("width", [1, 15, 16, 37])
def test_logits_equal_linear_term_plus_relu_units(width):
    rng = np.random.default_rng(width)
    weights, features = generate_weights(rng), rng.standard_normal((3, 8, width), np.float32)
    features[1, 2], features[2, 3, :-1] = 0, 0
    weights.feature_weights[:, 4], weights.feature_weights[:-1, 5] = 0, 0
    query_features = rng.standard_normal((3, QUERY_FEATURE_COUNT), np.float32)
    expected = [
        compute_reference_logits(weights, *case)
        for case in zip(features.clip(-2, 2), query_features, strict=True)
    ]
    np.testing.assert_allclose(
        compute_logits(weights, features, query_features), expected, atol=1e-5
    )


@pytest.mark.parametrize("seed", range(3))
def test_gradients_match_finite_differences_of_softmax_loss(seed):
    rng = np.random.default_rng(seed)
    weights = generate_weights(rng)
    examples = Examples(
        rng.standard_normal((4, 8, 21), np.float32),
        rng.random((4, QUERY_FEATURE_COUNT), np.float32),
        np.array([21, 2, 9, 1], np.int32),
        rng.random(4, np.float32),
    )
    gradients = RerankerWeights(*map(np.zeros_like, weights))
    accumulate_gradients(weights, examples, np.arange(4), gradients)

    float64_weights = RerankerWeights(*(parameter.astype(np.float64) for parameter in weights))

    def compute_loss():
        total = 0
        for features, query_features, candidate_count, weight in zip(*examples, strict=True):
            logit = compute_reference_logits(
                float64_weights, features[:, :candidate_count], query_features
            )
            total += weight * (np.log(np.exp(logit).sum()) - logit[0])
        return total

    for parameter, actual in zip(float64_weights[:4], gradients, strict=False):
        for index in np.ndindex(parameter.shape):
            initial_loss = compute_loss()
            parameter[index] += 1e-7
            assert actual[index] == pytest.approx((compute_loss() - initial_loss) / 1e-7, abs=1e-4)
            parameter[index] -= 1e-7
