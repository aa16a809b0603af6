"""Accuracy of `auto` and of baselines on real logs, with optional signal ablation."""

import argparse
import time
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace

import numpy as np

import ctxrec
from benchmarks.replay import ReplaySplit, add_logs_argument, create_replay_split, read_logs
from ctxrec.algorithms.auto.features.base import SIGNALS
from ctxrec.algorithms.auto.training import train_rerankers
from ctxrec.algorithms.auto.training_data import build_training_sets, fit_stores, select_splits
from ctxrec.evaluation.metrics import compute_popularity_percentiles
from ctxrec.model import Model

N = 10
ROW = "{:<28} {:<24} {:>7} {:>9} {:>9} {:>11}"
BASELINES = {"item_knn": {"algorithm": "item_knn"}, "popular": {"algorithm": "popular"}}


def print_metrics(log_name: str, name: str, model: Model, split: ReplaySplit) -> None:
    rankings = model.rank(split.cases.queries, N).item
    recall = (rankings == split.cases.targets.indices[:, None]).any(axis=1).mean()
    recommended, popularity = rankings[rankings >= 0], model.popularity.total
    coverage = len(np.unique(recommended)) / np.count_nonzero(popularity)
    percentiles = compute_popularity_percentiles(popularity, split.training.item_count)
    popularity_percentile = percentiles[recommended].mean()
    cells = f"{len(rankings):,}", f"{recall:.4f}", f"{coverage:.1%}", f"{popularity_percentile:.3f}"
    print(ROW.format(log_name, name, *cells), flush=True)


def compute_live_recall(model: Model, split: ReplaySplit, update_count: int) -> tuple[float, float]:
    """Returns the recall while `model` is updated with the test events, and an update's seconds."""
    cases, log = split.cases, split.cases.interactions
    events = log.take(log.time > split.training.max_timestamp)
    starts = np.unique(np.sort(events.time)[np.arange(update_count) * len(events) // update_count])
    case_intervals, event_intervals = (
        np.searchsorted(starts, times, "right") - 1 for times in (cases.at, events.time)
    )
    hit_count, seconds = 0, []
    for interval in range(len(starts)):
        if len(indices := np.flatnonzero(case_intervals == interval)):
            rankings = model.rank(cases.queries.take(indices), N).item
            hit_count += (rankings == cases.targets.indices[indices, None]).sum()
        batch, started = events.take(event_intervals == interval), time.perf_counter()
        model = model.update(batch)
        model.recommend()  # computes the derived tables
        seconds.append(time.perf_counter() - started)
    return hit_count / len(cases), float(np.median(seconds))


def generate_ablations(model: Model) -> Iterator[tuple[str, Model]]:
    """Yields `model` with its reranker retrained without each signal, on the same candidates."""
    stats, layout = model.scorer.store.stats, model.scorer.store.layout
    # All test cases follow the cut, so only the first set's `future` reranker is used.
    log, repeats = model.log.filter_positive(), model.scorer.repeats
    folds = select_splits(log, stats, repeats)[0]
    stores = fit_stores((fold.drop_held_out(log) for fold in folds), stats, log)
    [first_set] = build_training_sets([folds], stores, repeats, lambda _: None)
    rows_by_signal = {name: layout.get_signal_rows(name) for name in SIGNALS}
    rows_by_signal["context"] = [row for rows in layout.get_factor_rows().values() for row in rows]
    for name, rows in rows_by_signal.items():
        training_set = deepcopy(first_set)
        training_set.examples.features[:, rows] = 0
        scorer = replace(model.scorer, rerankers=train_rerankers([training_set], layout))
        yield f"  without {name}", replace(model, scorer=scorer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_logs_argument(parser)
    parser.add_argument(
        "--repeats", action="store_true", help="allow targets that the user has seen"
    )
    parser.add_argument("--ablate", action="store_true", help="retrain without each signal")
    parser.add_argument("--updates", type=int, help="also measure auto with this many updates")
    options = parser.parse_args()
    print(ROW.format("Log", "Model", "Cases", f"Recall@{N}", "Coverage", "Popularity"))
    for log_name, log in read_logs(options.logs):
        split = create_replay_split(log, options.repeats)
        for name, config in {**BASELINES, "auto": {"algorithm": "auto"}}.items():
            model = ctxrec.fit({**config, "repeats": options.repeats}, split.training)
            print_metrics(log_name, name, model, split)
        if options.updates:
            recall, seconds = compute_live_recall(model, split, options.updates)
            cells = len(split.cases), f"{recall:.4f}", f"{seconds:.3f} s", "per update"
            print(ROW.format(log_name, f"  with {options.updates} updates", *cells), flush=True)
        for name, ablated in generate_ablations(model) if options.ablate else ():
            print_metrics(log_name, name, ablated, split)


if __name__ == "__main__":
    main()
