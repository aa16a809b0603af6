"""The test set: the cases and ground truth of all folds of a protocol, concatenated."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ctxrec.algorithms.registry import ALGORITHMS
from ctxrec.config import ModelConfig, Repeats
from ctxrec.data.categorical import Categorical
from ctxrec.data.context import TIME_FACTORS
from ctxrec.data.interactions import Interactions
from ctxrec.data.profile import is_item_attribute
from ctxrec.data.times import format_time
from ctxrec.evaluation.cases import Cases
from ctxrec.evaluation.external import ExternalSpec
from ctxrec.evaluation.fold_runner import RunSpec
from ctxrec.evaluation.metrics import (
    CASE_METRICS,
    FoldResult,
    GroundTruth,
    Hits,
    NegativeCounts,
    count_negatives,
)
from ctxrec.evaluation.plan import CaseMetric, LastOfEachUser, LeaveLastOut, Protocol
from ctxrec.evaluation.report import Split
from ctxrec.evaluation.splitting import create_fold, get_fold_count
from ctxrec.evaluation.statistics import ClusteredSample
from ctxrec.kernels.arrays import Array, Float64Array, lengths_to_indptr
from ctxrec.kernels.sorting import count_codes
from ctxrec.kernels.sparse import stack_rows

_HISTORY_LENGTHS = {"0": 0, "1": 1, "2-4": 2, "5-9": 5, "10-49": 10, "50+": 50}
_MAX_DISPLAYED_VALUES = 24
# A context value with fewer users is too noisy, and might identify them.
_MIN_USERS_PER_VALUE = 5
_MIN_RELIABLE_USERS = 200
_FUTURE_EVENTS_NOTE = (
    "This protocol trains on other users' later events, which production never has. "
    "time_split does not."
)
_LEAKAGE_NOTE = (
    "Each item has only one value of `{}`. If that describes the item, as a category does, it "
    "leaks the target, and metrics that use it are too high. It then belongs in the catalogue."
)


class Grouping(NamedTuple):
    """Each case's group, and the groups to display, by label."""

    group: Array
    sizes: Array
    displayed: dict[str, int]

    def get_counts(self) -> dict[str, int]:
        return {label: int(self.sizes[index]) for label, index in self.displayed.items()}

    def compute_means(self, values: Float64Array) -> dict[str, float]:
        means = (np.bincount(self.group, values) / np.maximum(self.sizes, 1)).tolist()
        return {label: means[index] for label, index in self.displayed.items()}


class TestSet:
    def __init__(self, interactions: Interactions, protocol: Protocol) -> None:
        self.protocol = protocol
        self._repeats: dict[str, Repeats] = {}
        self._folds: list[Cases] = []
        self._left_out: Counter[str] = Counter()
        self._training_events, self._cuts, self._unknown = [], [], 0
        for index in range(get_fold_count(protocol)):
            fold = create_fold(interactions, protocol, index)
            self._folds.append(fold.cases)
            if not index:
                self._training_mask = fold.training
            self._left_out.update(fold.left_out)
            training_counts = count_codes(interactions.item[fold.training], interactions.item_count)
            self._training_events.append(int(training_counts.sum()))
            self._unknown += int(np.count_nonzero(training_counts[fold.cases.targets.indices] == 0))
            self._cuts += [] if fold.cut is None else [format_time(fold.cut)]
        self._truth = GroundTruth(stack_rows([cases.targets for cases in self._folds]))
        self._negative_counts: dict[str, NegativeCounts] = {}
        self.sample = ClusteredSample(_concatenate(cases.user for cases in self._folds))
        self.fold_starts = lengths_to_indptr([len(cases) for cases in self._folds])
        lengths = _concatenate(cases.stop - cases.start for cases in self._folds)
        bucket = np.searchsorted(list(_HISTORY_LENGTHS.values()), lengths, "right") - 1
        sizes = np.bincount(bucket)
        displayed = {label: n for n, label in enumerate(_HISTORY_LENGTHS) if sizes[n : n + 1].any()}
        self.history_lengths = Grouping(bucket, sizes, displayed)
        self.contexts = {name: self._group_by_factor(name) for name in self._folds[0].factors}

    def compute_metrics(
        self,
        spec: RunSpec | ExternalSpec,
        results: list[FoldResult],
        cutoff: int,
        metrics: Sequence[CaseMetric] = CASE_METRICS,
    ) -> dict[str, Float64Array]:
        """Returns each case's value of each of `metrics` at `cutoff`."""
        hits = Hits(self._truth, _concatenate(result.rank for result in results), cutoff)
        values: dict[str, Float64Array] = {
            name: getattr(hits, name)() for name in metrics if name != "auc"
        }
        if "auc" in metrics:
            length = _concatenate(result.length for result in results)
            values["auc"] = hits.auc(length, self.get_run_negatives(spec).negatives)
        return values

    def get_run_negatives(self, spec: RunSpec | ExternalSpec) -> NegativeCounts:
        """An external recommender has no `repeats` rule, so it may return any item."""
        if isinstance(spec, RunSpec):
            return self._get_negative_counts(self._resolve_repeats(spec.config))
        negatives = self._folds[0].interactions.item_count - self._truth.target_counts
        return NegativeCounts(negatives.astype(np.int32), 0)

    def _resolve_repeats(self, config: ModelConfig) -> Repeats:
        """Returns the rule for seen items that `config` has on the first fold's training events."""
        if (key := config.model_dump_json()) not in self._repeats:
            self._repeats[key] = ALGORITHMS[config.algorithm].resolve_repeats(
                config, self._training
            )
        return self._repeats[key]

    def _get_negative_counts(self, repeats: Repeats) -> NegativeCounts:
        if (key := repr(repeats)) not in self._negative_counts:
            negatives, unreachable = zip(
                *(count_negatives(c, repeats) for c in self._folds), strict=True
            )
            self._negative_counts[key] = NegativeCounts(_concatenate(negatives), sum(unreachable))
        return self._negative_counts[key]

    def describe(self) -> Split:
        targets, repeats = len(self._truth.case), self._get_negative_counts(False).unreachable
        tied = sum(map(_count_ties, self._folds))
        first_fold, notes = self._folds[0], []
        has_time_order = np.ptp(first_fold.interactions.time) > 0
        if has_time_order and isinstance(self.protocol, LeaveLastOut | LastOfEachUser):
            notes.append(_FUTURE_EVENTS_NOTE)
        if self.sample.user_count < _MIN_RELIABLE_USERS:
            notes.append(
                f"With cases of {self.sample.user_count} users, only large differences show."
            )
        if repeats > targets / 4:
            notes.append(
                f"{repeats / targets:.0%} of the targets are items that the user already had, "
                "which only a model with `repeats` can recommend."
            )
        keys = first_fold.interactions.context if first_fold.has_context else ()
        notes += [
            _LEAKAGE_NOTE.format(key)
            for key in keys
            if is_item_attribute(first_fold.interactions, key)
        ]
        return Split(
            protocol=self.protocol,
            cases=self.sample.case_count,
            users=self.sample.user_count,
            targets=targets,
            tied=tied,
            repeats=repeats,
            unknown=self._unknown,
            training_events=self._training_events,
            cuts=self._cuts,
            left_out=dict(+self._left_out),
            cases_by_history_length=self.history_lengths.get_counts(),
            cases_by_context={name: groups.get_counts() for name, groups in self.contexts.items()},
            notes=notes,
        )

    @cached_property
    def _training(self) -> Interactions:
        return self._folds[0].interactions.take(self._training_mask)

    def _group_by_factor(self, factor: str) -> Grouping:
        parts = [cases.get_factor(factor) for cases in self._folds]
        values = Categorical(_concatenate(part.codes for part in parts), parts[0].labels)
        codes, group, sizes = np.unique(values.codes, return_inverse=True, return_counts=True)
        pairs = np.unique(group * self.sample.user_count + self.sample.user)
        user_counts = np.bincount(pairs // self.sample.user_count)
        eligible = (user_counts >= _MIN_USERS_PER_VALUE) & (codes >= 0)
        by_size = np.argsort(-sizes, kind="stable")
        displayed = by_size[eligible[by_size]][:_MAX_DISPLAYED_VALUES]
        displayed = np.sort(displayed) if factor in TIME_FACTORS else displayed
        return Grouping(group, sizes, {values.labels[codes[n]]: n for n in displayed.tolist()})


def _count_ties(cases: Cases) -> int:
    interactions, rows = cases.interactions, cases.target_rows.indices
    user = np.repeat(cases.user, np.diff(cases.target_rows.indptr))
    indptr, time = interactions.indptr, interactions.time
    before = (rows > indptr[user]) & (time[rows - 1] == time[rows])
    after = (rows + 1 < indptr[user + 1]) & (time.take(rows + 1, mode="clip") == time[rows])
    return int(np.count_nonzero(before | after))


def _concatenate(parts: Iterable[Array]) -> Array:
    return np.concatenate(list(parts))
