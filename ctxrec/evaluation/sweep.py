"""Computes every run's result on every fold, or reads it from a checkpoint."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import NamedTuple

from ctxrec.algorithms.registry import ALGORITHMS
from ctxrec.data.interactions import Interactions
from ctxrec.evaluation.checkpoints import CheckpointStore
from ctxrec.evaluation.fold_runner import FoldRunner, RunSpec, group_by_fit, split_into_batches
from ctxrec.evaluation.metrics import FoldResult
from ctxrec.evaluation.plan import Protocol
from ctxrec.evaluation.side_data import SideData
from ctxrec.evaluation.splitting import get_fold_count
from ctxrec.progress import Progress

ResultsByRun = dict[str, list[FoldResult]]
"""By `RunSpec.key`: the result of each fold."""


class FoldTask(NamedTuple):
    """The remaining runs of one fold, grouped by the fit that they share."""

    protocol: Protocol
    fold: int
    groups: list[list[RunSpec]]
    side_data: SideData | None


class FinishedBatch(NamedTuple):
    task_index: int
    specs: list[RunSpec]
    results: list[FoldResult]


Executor = Callable[
    [Interactions, list[FoldTask], Sequence[int], Progress], Iterator[FinishedBatch]
]


def run_sweep(
    interactions: Interactions,
    digest: str,
    specs_by_protocol: Sequence[tuple[Protocol, Sequence[RunSpec]]],
    cutoffs: Sequence[int],
    executor: Executor,
    store: CheckpointStore | None,
    progress: Progress,
    side_data: SideData | None = None,
) -> list[ResultsByRun]:
    """Returns the results of each protocol. Each is checkpointed as soon as it is computed."""
    key_fields = [version("ctxrec"), digest, list(cutoffs)]
    results: dict[str, FoldResult] = {}
    keys: list[dict[str, list[str]]] = []
    tasks, prefixes = [], []
    for protocol, specs in specs_by_protocol:
        distinct = {spec.key: spec for spec in specs}
        keys.append({run_key: [] for run_key in distinct})
        for fold in range(get_fold_count(protocol)):
            prefix, missing = _hash_text(json.dumps([*key_fields, protocol.model_dump(), fold])), []
            for run_key, spec in distinct.items():
                keys[-1][run_key].append(key := _hash_text(prefix + run_key))
                if store is not None and (stored := store.get(key)) is not None:
                    results[key] = FoldResult.from_bytes(stored)
                else:
                    missing.append(spec)
            if missing:
                tasks.append(FoldTask(protocol, fold, group_by_fit(missing), side_data))
                prefixes.append(prefix)

    resumed_fraction = len(results) / sum(len(folds) for each in keys for folds in each.values())

    def report_progress(fraction: float) -> None:
        progress(resumed_fraction + (1 - resumed_fraction) * fraction)

    for finished in executor(interactions, tasks, cutoffs, report_progress):
        for spec, result in zip(finished.specs, finished.results, strict=True):
            key = _hash_text(prefixes[finished.task_index] + spec.key)
            results[key] = result
            if store is not None:
                store.put(key, result.to_bytes())
    return [{run_key: [results[key] for key in each[run_key]] for run_key in each} for each in keys]


def run_locally(
    interactions: Interactions, tasks: list[FoldTask], cutoffs: Sequence[int], progress: Progress
) -> Iterator[FinishedBatch]:
    """Runs one step at a time on all cores, so that memory holds one fold and one model."""
    total = sum(_get_fit_cost(group) + len(group) for task in tasks for group in task.groups)
    done = 0

    def start_step(cost: int) -> Progress:
        nonlocal done
        before, done = done, done + cost
        return lambda fraction: progress((before + fraction * cost) / total)

    for task_index, task in enumerate(tasks):
        runner = FoldRunner.create(interactions, task.protocol, task.fold, task.side_data)
        for group in task.groups:
            fitted = runner.fit_group(group, start_step(_get_fit_cost(group)))
            for batch in split_into_batches(group):
                batch_results = runner.score_batch(fitted, batch, cutoffs, start_step(len(batch)))
                yield FinishedBatch(task_index, batch, batch_results)
            del fitted
        del runner


def _get_fit_cost(group: list[RunSpec]) -> int:
    return ALGORITHMS[group[0].config.algorithm].fit_cost


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
