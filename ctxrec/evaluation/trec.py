"""Exports a run's lists and targets in the formats of trec_eval."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, BinaryIO
from urllib.parse import quote

import numpy as np

from ctxrec.config import parse_config
from ctxrec.data.interactions import Interactions
from ctxrec.errors import InputError
from ctxrec.evaluation.external import EXTERNAL_ALGORITHM
from ctxrec.evaluation.fingerprint import fingerprint_data
from ctxrec.evaluation.fold_runner import FoldRunner, RunSpec
from ctxrec.evaluation.report import Report
from ctxrec.evaluation.side_data import SideData
from ctxrec.evaluation.splitting import get_fold_count
from ctxrec.kernels.arrays import Array, Float64Array, expand_row_indices
from ctxrec.model import Model
from ctxrec.progress import Progress, ignore_progress

# One line of text takes about as much memory as this many array entries.
_ENTRIES_PER_LINE = 8


def write_trec(
    log: Interactions,
    report: Report,
    number: int,
    run_file: BinaryIO,
    qrels_file: BinaryIO,
    progress: Progress = ignore_progress,
    *,
    items: Any = None,
    users: Any = None,
) -> None:
    """Recomputes run `number` of `report`, and writes its `run_file` and `qrels_file`.

    Lists are as long as the largest cutoff. A query is named `USER:FOLD:CASE`, ids are
    percent-encoded, and scores decrease by rank. Raises InputError if `log`, `items` and `users`
    are not those of the evaluation.
    """
    run = report.run(number)
    if run.config["algorithm"] == EXTERNAL_ALGORITHM:
        raise InputError(f"run {number} is an external recommender, which cannot be recomputed")
    side_data = SideData.read(items, users, log.settings)
    if fingerprint_data(log, side_data).digest != report.data.digest:
        raise InputError(
            "the log, the catalogue or the user attributes are not those that were evaluated"
        )
    config, protocol = parse_config(run.config), report.splits[run.split].protocol
    total_folds, depth = get_fold_count(protocol), max([report.n, *report.plan.cutoffs])
    for fold in range(total_folds):
        runner = FoldRunner.create(log, protocol, fold, side_data)
        cases = runner.cases
        ids = [quote(item_id, safe="") for item_id in cases.interactions.items.ids]
        queries = [
            f"{quote(log.users.ids[user], safe='')}:{fold + 1}:{case}"
            for case, user in enumerate(cases.user.tolist(), 1)
        ]
        indptr, target_items, grades = cases.targets
        targets = zip(
            expand_row_indices(indptr).tolist(),
            target_items.tolist(),
            _to_integer_grades(grades),
            strict=True,
        )
        qrels_file.writelines(
            f"{queries[case]} 0 {ids[item]} {grade}\n".encode() for case, item, grade in targets
        )
        model = runner.fit_group([RunSpec(config)])
        for case, recommended_items in enumerate(_iterate_lists(model, runner, depth)):
            run_file.writelines(
                f"{queries[case]} Q0 {ids[item]} {rank} {depth + 1 - rank} run{number}\n".encode()
                for rank, item in enumerate(recommended_items, 1)
            )
        progress((fold + 1) / total_folds)


def _iterate_lists(model: Model, runner: FoldRunner, depth: int) -> Iterator[list[int]]:
    cases = runner.cases
    entries_per_case = min(depth, cases.interactions.item_count) * _ENTRIES_PER_LINE
    for updates, span in runner.iterate_batches(entries_per_case):
        model = reduce(Model.update, updates, model)
        lists = model.rank(cases.queries[span], depth)
        for items, length in zip(lists.item, lists.length.tolist(), strict=True):
            yield items[:length].tolist()


def _to_integer_grades(grades: Float64Array) -> Array:
    """trec_eval needs integer grades. A common factor, 2 for half stars, changes no metric."""
    scale = next(
        (s for s in (1, 2, 10, 100) if np.allclose(grades * s, np.round(grades * s), 1e-6, 0)),
        1_000,
    )
    return np.maximum(np.round(grades * scale), 1).astype(np.int64)
