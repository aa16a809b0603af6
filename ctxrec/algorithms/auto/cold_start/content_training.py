"""Trains the content model, by treating items that have events as if they had none."""

import numpy as np

from ctxrec.algorithms.auto.cold_start.content_features import (
    DEFAULT_MODEL,
    ContentModel,
    Profile,
    compute_content_features,
)
from ctxrec.algorithms.auto.cold_start.regression import PRIOR_NAMES, Predictor, fit_coefficients
from ctxrec.algorithms.auto.feature_store import FeatureStore
from ctxrec.algorithms.auto.features.item_statistics import ItemStatistics
from ctxrec.content.alignment import AlignedContent
from ctxrec.data.interactions import Interactions
from ctxrec.kernels.arrays import Float32Array, Float64Array, Int32Array
from ctxrec.ranking.histories import read_histories
from ctxrec.ranking.queries import Queries
from ctxrec.ranking.rules import NO_RULES
from ctxrec.ranking.scorer import Scorer

_MIN_ITEMS, _MAX_ITEMS = 20, 20_000
_FOLD_COUNT, _CANDIDATES_PER_CASE = 4, 96
_MIN_CASES, _MAX_CASES, _MAX_CASES_PER_USER = 50, 2_400, 10
# Targets are among this newest fraction of the events.
_TARGET_FRACTION = 0.1
# The L2 penalty on the distance from the default weights.
_PENALTY = 20


def train_content_model(
    scorer: Scorer,
    store: FeatureStore,
    aligned: AlignedContent,
    interactions: Interactions,
    previous: ContentModel | None,
) -> ContentModel | None:
    """Fits on positive `interactions`. Reuses the weights of `previous` if they were trained.

    Returns None if too few items have both events and content.
    """
    rng = np.random.default_rng(0)
    items = store.get_group(ItemStatistics).item_features.by_trend
    items = items[aligned.get_rows(items) >= 0]
    if len(items) < _MIN_ITEMS:
        return None
    # Past the limit, half are the most popular items, and half a sample of the others.
    head, tail = np.split(items, [_MAX_ITEMS // 2])
    items = np.concatenate([head, rng.permutation(tail)[: _MAX_ITEMS // 2]])
    coefficients = fit_coefficients(store, aligned.content, items, aligned.get_rows(items))
    if previous and previous.case_count:
        return previous._replace(coefficients=coefficients)
    queries, targets = _select_cases(interactions, rng)
    features = [
        case
        for hidden in np.array_split(rng.permutation(items), _FOLD_COUNT)
        for case in _simulate_fold(scorer, store, aligned, items, hidden, queries, targets, rng)
    ]
    if len(features) < _MIN_CASES:
        return DEFAULT_MODEL._replace(coefficients=coefficients)
    return ContentModel(coefficients, *_fit_weights(np.stack(features)), len(features))


def _select_cases(
    interactions: Interactions, rng: np.random.Generator
) -> tuple[Queries, Int32Array]:
    """Returns the histories before a sample of the newest events, and those events' items."""
    time = interactions.time
    rows = np.flatnonzero(time >= np.quantile(time, 1 - _TARGET_FRACTION))
    rows = rng.permutation(rows)[: _MAX_CASES * _MAX_CASES_PER_USER]
    users = interactions.get_users(rows)
    cases: list[tuple[int, int, int]] = []
    case_counts = np.zeros(len(interactions.users), np.int32)
    for row, user in zip(rows.tolist(), users.tolist(), strict=True):
        start = int(interactions.indptr[user])
        stop = start + int(np.searchsorted(time[start:row], time[row]))
        is_new_item = interactions.item[row] not in interactions.item[start:stop]
        if start < stop and is_new_item and case_counts[user] < _MAX_CASES_PER_USER:
            case_counts[user] += 1
            cases.append((row, start, stop))
            if len(cases) == _MAX_CASES:
                break
    target_rows, starts, stops = np.array(cases, np.int64).reshape(-1, 3).T.copy()
    at = np.full(len(cases), interactions.max_timestamp)
    queries = Queries(interactions, starts, stops, at, [{}] * len(at), [None] * len(at))
    return queries, interactions.item[target_rows]


def _simulate_fold(
    scorer: Scorer,
    store: FeatureStore,
    aligned: AlignedContent,
    items: Int32Array,
    hidden: Int32Array,
    queries: Queries,
    targets: Int32Array,
    rng: np.random.Generator,
) -> list[Float32Array]:
    """Returns (candidates, features), the target first, for each case whose target is `hidden`."""
    is_hidden = np.zeros(queries.events.item_count, np.bool_)
    is_hidden[hidden] = True
    cases = np.flatnonzero(is_hidden[targets])
    if not len(cases):
        return []
    visible = items[~is_hidden[items]]
    coefficients = fit_coefficients(store, aligned.content, visible, aligned.get_rows(visible))
    predictor = Predictor.create(aligned.content, coefficients)
    histories = read_histories(queries.take(cases), False)
    histories = histories.filter_entries(~is_hidden[histories.item])
    scores = scorer.score(histories, NO_RULES._replace(allowed=~is_hidden), 1)
    history = store.prepare_batch(histories).history
    candidates = rng.choice(hidden, (len(cases), _CANDIDATES_PER_CASE))
    candidates[:, 0] = targets[cases]
    return [
        compute_content_features(
            store, aligned, predictor, Profile.create(history, query, *scores.get_row(query)), row
        )
        for query, row in enumerate(candidates)
    ]


def _fit_weights(features: Float32Array) -> tuple[Float32Array, float]:
    """Returns the weights and the bias of a softmax over (cases, candidates, features)."""
    # Slow to import, and not needed for serving.
    from scipy.optimize import minimize
    from scipy.special import logsumexp

    defaults, target_sums = DEFAULT_MODEL.weights, features[:, 0].sum(axis=0, dtype=np.float64)
    flat = features.reshape(-1, len(defaults)).astype(np.float64)

    def compute_loss(weights: Float64Array) -> tuple[float, Float64Array]:
        logits, distance = (flat @ weights).reshape(features.shape[:2]), weights - defaults
        totals = logsumexp(logits, axis=1, keepdims=True)
        loss = totals.sum() - target_sums @ weights + _PENALTY / 2 * distance @ distance
        gradient = np.exp(logits - totals).ravel() @ flat - target_sums + _PENALTY * distance
        return float(loss), gradient

    # More similarity never lowers a score.
    bounds = [(None if index < len(PRIOR_NAMES) else 0, None) for index in range(len(defaults))]
    weights = minimize(compute_loss, defaults, jac=True, bounds=bounds, tol=1e-6).x
    totals = logsumexp(features[:, 1:] @ weights, axis=1) - np.log(_CANDIDATES_PER_CASE - 1)
    return weights.astype(np.float32), -float(totals.mean())
