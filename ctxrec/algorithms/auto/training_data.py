"""The reranker's training data: held-out events of the log, with their candidates' features."""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from ctxrec.algorithms.auto.candidates import TIER_SIZE
from ctxrec.algorithms.auto.feature_store import FeatureStore
from ctxrec.algorithms.auto.features.base import NO_ITEM
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.algorithms.auto.training_folds import TrainingFold, split_by_time, split_last
from ctxrec.config import Repeats
from ctxrec.data.partitioned import Log
from ctxrec.kernels.arrays import Array, BoolArray, Float32Array, Int32Array
from ctxrec.kernels.parallel import THREAD_COUNT, parallel_map
from ctxrec.progress import Progress
from ctxrec.ranking.histories import read_histories
from ctxrec.ranking.rules import NO_RULES

_MIN_CASES, _MIN_VALIDATION_CASES = 200, 20
# Training uses the target and sampled negatives; validation uses all candidates.
_TRAINING_WIDTH, _BATCH_SIZE = 64, 128
_VALIDATION_FRACTION, _MAX_VALIDATION_CASES = 0.15, 4_000
# Requests often omit context keys that events have, so some cases are trained without them.
_CONTEXT_DROPOUT = 0.15
# In a time fold, this fraction of the cases is scored by a store that is updated as in serving.
_LIVE_FRACTION, _UPDATE_COUNT = 0.5, 12
_MAX_SMALL_EVENTS, _MAX_SMALL_ITEMS = 500_000, 50_000

type Split = list[TrainingFold]


class Examples(NamedTuple):
    """Listwise examples, each with its target as the first candidate."""

    features: Float32Array
    """(examples, features, candidates)."""
    query_features: Float32Array
    candidate_counts: Int32Array
    weight: Float32Array


class TrainingSet(NamedTuple):
    """Omits the cases whose target is not among their candidates."""

    examples: Examples
    validation_mask: BoolArray
    """Which of `examples` belong to validation users."""
    validation: Examples
    """Those examples again, with all their candidates."""
    validation_case_count: int
    validation_weight: float
    """The count and total weight include the omitted cases."""


def select_splits(log: Log, stats: NormalizationStats, repeats: Repeats) -> list[Split]:
    """Returns the time split and the last-event split, omitting any with too few cases."""
    splits = [split(log, stats, repeats) for split in (split_by_time, split_last)]
    return [folds for folds in splits if sum(len(fold.target) for fold in folds) >= _MIN_CASES]


def fit_stores(
    logs: Iterable[Log], stats: NormalizationStats, full_log: Log
) -> Iterator[FeatureStore]:
    """Yields the store of each of `logs`, which are about as large as `full_log`.

    Small ones are fitted in parallel, because much of a small fit is serial.
    """
    is_small = len(full_log) <= _MAX_SMALL_EVENTS and full_log.item_count <= _MAX_SMALL_ITEMS
    batch_size = THREAD_COUNT if is_small and len(full_log.partitions) == 1 else 1
    for batch in batched(logs, batch_size, strict=False):
        stores = parallel_map(partial(FeatureStore.fit, stats=stats), batch)
        del batch
        while stores:
            yield stores.pop(0)


def build_training_sets(
    splits: list[Split], stores: Iterator[FeatureStore], repeats: Repeats, progress: Progress
) -> Iterator[TrainingSet]:
    """Lazily returns each split's set, unless it has too few examples.

    `stores` has one for each fold in turn, which is fitted without its held-out events.
    """
    fractions = iter(np.linspace(0, 1, sum(map(len, splits)) + 2)[1:].tolist())

    def iterate_parts(folds: Split) -> Iterator[TrainingSet]:
        for fold in folds:
            yield from _build_fold_examples(next(stores), fold, repeats, len(folds))
            progress(next(fractions))

    return filter(_has_enough_examples, map(_concatenate, map(iterate_parts, splits)))


def _build_fold_examples(
    store: FeatureStore, fold: TrainingFold, repeats: Repeats, fold_count: int
) -> Iterator[TrainingSet]:
    """Yields one part per batch of cases."""
    interactions, case_count = fold.interactions, len(fold.target)
    fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_CASES / fold_count / max(case_count, 1))
    # A hash of the user's first row puts a user on the same side in every fold.
    validation_mask = fold.start * 0.6180339887498949 % 1 < fraction
    dropout_mask = np.random.default_rng(0).random(case_count) < _CONTEXT_DROPOUT
    queries = fold.create_queries(store.stats.factors, validation_mask | ~dropout_mask)

    def build_batch(task: tuple[FeatureStore, Array]) -> TrainingSet:
        store, cases = task
        histories = read_histories(queries.take(cases), repeats)
        batch = store.prepare_batch(histories)
        candidates = store.generate_candidates(batch, NO_RULES, TIER_SIZE)
        candidates = _move_target_first(candidates, interactions.item[fold.target[cases]], cases[0])
        has_target, weight = candidates[:, 0] != NO_ITEM, fold.weight[cases]
        is_validation = validation_mask[cases]

        def build_examples(mask: BoolArray, width: int) -> Examples:
            selected = np.where(mask[:, None], candidates[:, :width], NO_ITEM)
            features, query_features = store.compute_features(batch, selected)
            counts = (selected[mask] != NO_ITEM).sum(axis=1, dtype=np.int32)
            return Examples(features[mask], query_features[mask], counts, weight[mask])

        return TrainingSet(
            build_examples(has_target, _TRAINING_WIDTH),
            is_validation[has_target],
            build_examples(has_target & is_validation, TIER_SIZE),
            int(is_validation.sum()),
            float(weight[is_validation].sum()),
        )

    updates = _simulate_updates(store, fold)
    for states in batched(updates, min(2 * THREAD_COUNT, _UPDATE_COUNT // 2), strict=False):
        parallel_map(FeatureStore.load, [state for state, _ in states])
        tasks = [
            (state, batch)
            for state, cases in states
            for batch in np.array_split(cases, -(-len(cases) // _BATCH_SIZE))
        ]
        for chunk in batched(tasks, 16 * THREAD_COUNT, strict=False):
            yield from parallel_map(build_batch, chunk)


def _simulate_updates(
    store: FeatureStore, fold: TrainingFold
) -> Iterator[tuple[FeatureStore, Array]]:
    """Yields each state of `store`, as the fold's events arrive, with the cases that it scores.

    Up to `fold.max_cases`, a case that an updated store scores is scored by the frozen one too.
    """
    interactions = fold.interactions
    at = interactions.time[fold.target]
    draws = np.random.default_rng(1).random(len(at))
    is_live = draws < _LIVE_FRACTION * np.isfinite(fold.cut)
    is_also_frozen = draws < fold.max_cases / len(at) - 1
    update_times = np.empty(0)
    if is_live.any():
        fractions = np.arange(1, _UPDATE_COUNT) / _UPDATE_COUNT
        update_times = np.unique(np.quantile(at[is_live], fractions, method="lower"))
    update_counts = np.searchsorted(update_times, at, "right") * is_live
    events = interactions.take((interactions.time >= fold.cut) & (interactions.time < at.max()))
    batch_indices = np.searchsorted(update_times, events.time, "right")
    for update_count in range(len(update_times) + 1):
        if update_count:
            store = store.partial_fit(events.take(batch_indices == update_count - 1))
        mask = (update_counts == update_count) | (is_also_frozen & (update_count == 0))
        if len(cases := np.flatnonzero(mask)):
            yield store, cases


def _move_target_first(candidates: Int32Array, targets: Array, seed: int) -> Int32Array:
    """Shuffles each row and moves its target first. A row without its target becomes NO_ITEM."""
    padded = np.full((len(candidates), TIER_SIZE), NO_ITEM, np.int32)
    padded[:, : candidates.shape[1]] = candidates
    is_target = padded == targets[:, None]
    keys = np.random.default_rng(seed).random(padded.shape) + (padded == NO_ITEM) - is_target
    shuffled: Int32Array = np.take_along_axis(padded, keys.argsort(axis=1), axis=1)
    shuffled[~is_target.any(axis=1)] = NO_ITEM
    return shuffled


def _concatenate(parts: Iterator[TrainingSet]) -> TrainingSet:
    """Grows the examples in place, since a copy would double the build's peak memory."""
    first = next(parts)
    examples, validation = deepcopy((first.examples, first.validation))
    masks, case_count = [first.validation_mask], first.validation_case_count
    weight = first.validation_weight
    for part in parts:
        arrays: Iterable[tuple[Array, Array]] = zip(
            (*examples, *validation), (*part.examples, *part.validation), strict=True
        )
        for array, rows in arrays:
            start = len(array)
            array.resize((start + len(rows), *array.shape[1:]), refcheck=False)
            array[start:] = rows
        masks.append(part.validation_mask)
        case_count += part.validation_case_count
        weight += part.validation_weight
    return TrainingSet(examples, np.concatenate(masks), validation, case_count, weight)


def _has_enough_examples(training_set: TrainingSet) -> bool:
    mask = training_set.validation_mask
    return bool(mask.sum() >= _MIN_VALIDATION_CASES and (~mask).sum() >= _MIN_CASES)
