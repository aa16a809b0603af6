"""Runs a sweep on a Dask cluster whose workers have the same ctxrec installed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from typing import Any

from ctxrec.data.interactions import Interactions
from ctxrec.evaluation.fold_runner import FoldRunner, split_into_batches
from ctxrec.evaluation.sweep import FinishedBatch, FoldTask
from ctxrec.partitions.cluster import WORKER_LOSS_ERRORS, connect_to_scheduler, wait_for_worker
from ctxrec.progress import Progress

# A sweep fails after so many consecutive rounds in which lost workers let no batch finish.
_MAX_FAILED_ROUNDS = 4


def run_on_cluster(
    scheduler: str,
    interactions: Interactions,
    tasks: list[FoldTask],
    cutoffs: Sequence[int],
    progress: Progress,
) -> Iterator[FinishedBatch]:
    """Yields results as they complete.

    Dask recomputes a lost worker's data, except its copy of the log. It cancels the batches that
    depend on that copy, and they are submitted again in the next round.
    """
    pending = {
        (task_index, group_index, batch_index): batch
        for task_index, fold_task in enumerate(tasks)
        for group_index, group in enumerate(fold_task.groups)
        for batch_index, batch in enumerate(split_into_batches(group))
    }
    total = len(pending)
    if not pending:
        return
    with connect_to_scheduler(scheduler) as client:
        from distributed import as_completed

        failed_round_count = 0
        while pending:
            wait_for_worker(client, scheduler)
            failed_round_count += 1
            retried_errors = WORKER_LOSS_ERRORS if failed_round_count < _MAX_FAILED_ROUNDS else ()
            futures: dict[Any, Any] = {}
            with suppress(*retried_errors):
                futures = _submit_batches(client, interactions, tasks, pending, cutoffs)
            for future in as_completed(futures, loop=client.loop):  # type: ignore[no-untyped-call]
                key = futures.pop(future)
                try:
                    results = future.result()
                except retried_errors:
                    continue
                failed_round_count = 0
                yield FinishedBatch(key[0], pending.pop(key), results)
                future.release()
                progress(1 - len(pending) / total)


def _scatter_copies(client: Any, interactions: Interactions, fold_count: int) -> list[Any]:
    """Sends the log to as many workers as there are folds, so that they prepare folds in parallel.

    Each copy has its own key. Dask's memory manager drops the replicas of `broadcast=True`.
    """
    copy_count = min(fold_count, len(client.nthreads()) or 1)
    # The scheduler assigns successive calls to its workers round-robin.
    return [client.scatter([interactions], hash=False)[0] for _ in range(copy_count)]


def _submit_batches(
    client: Any,
    interactions: Interactions,
    tasks: list[FoldTask],
    pending: dict[Any, Any],
    cutoffs: Sequence[int],
) -> dict[Any, Any]:
    """Keeps only the final futures, so that a fold or a model is freed after its last use."""
    copies = cycle(_scatter_copies(client, interactions, len({key[0] for key in pending})))
    runners, models = {}, {}
    futures: dict[Any, Any] = {}
    for key, batch in pending.items():
        task_index, group_index, _ = key
        fold_task = tasks[task_index]
        # Earlier folds and groups get priority; otherwise all would be in memory at once.
        options = {"pure": False, "priority": -len(futures)}
        if task_index not in runners:
            runners[task_index] = client.submit(
                FoldRunner.create,
                next(copies),
                fold_task.protocol,
                fold_task.fold,
                fold_task.side_data,
                **options,
            )
        if (task_index, group_index) not in models:
            group = fold_task.groups[group_index]
            models[task_index, group_index] = client.submit(
                FoldRunner.fit_group, runners[task_index], group, **options
            )
        arguments = runners[task_index], models[task_index, group_index], batch, cutoffs
        futures[client.submit(FoldRunner.score_batch, *arguments, **options)] = key
    return futures
