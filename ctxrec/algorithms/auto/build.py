"""A full build of `auto`: trains the rerankers on folds of the log, then fits all of it."""

from itertools import chain

from ctxrec.algorithms.auto.feature_store import FeatureStore
from ctxrec.algorithms.auto.features.layout import FEATURE_GROUPS, FeatureLayout
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.algorithms.auto.objective import get_target_weights, resolve_repeats
from ctxrec.algorithms.auto.training import TrainedRerankers, train_rerankers
from ctxrec.algorithms.auto.training_data import build_training_sets, fit_stores, select_splits
from ctxrec.config import AutoConfig, Repeats
from ctxrec.data.clock import drop_stray_events
from ctxrec.data.partitioned import Log
from ctxrec.progress import Progress

_TRAINING_PROGRESS = 0.85


def train_and_fit(
    config: AutoConfig, positives: Log, progress: Progress, is_preliminary: bool
) -> tuple[FeatureStore, TrainedRerankers, Repeats]:
    """Also returns `config.repeats`, as resolved from the log.

    A preliminary build trains on the first fold alone.
    """
    training = drop_stray_events(positives)
    stats = NormalizationStats.fit(training, get_target_weights(config, training))
    repeats = resolve_repeats(config, training)
    splits = select_splits(training, stats, repeats)
    if is_preliminary:
        splits = [[fold._replace(max_cases=len(fold.target))] for fold, *_ in splits[:1]]
    fold_logs = (fold.drop_held_out(training) for folds in splits for fold in folds)
    stores = fit_stores(chain(fold_logs, [positives]), stats, positives)
    training_sets = build_training_sets(
        splits, stores, repeats, lambda fraction: progress(fraction * _TRAINING_PROGRESS)
    )
    rerankers = train_rerankers(training_sets, FeatureLayout(FEATURE_GROUPS, stats))
    return next(stores), rerankers, repeats
