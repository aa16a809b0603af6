"""Aggregates the results on one test set into runs, comparisons and a winner."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ctxrec.algorithms.base import BASE
from ctxrec.evaluation.config_labels import format_config
from ctxrec.evaluation.external import ExternalSpec
from ctxrec.evaluation.fold_runner import RunSpec
from ctxrec.evaluation.plan import CaseMetric
from ctxrec.evaluation.report import Comparison, Difference, Estimate, Run, Winner
from ctxrec.evaluation.statistics import SIGNIFICANCE_LEVEL, ClusteredSample, Interval
from ctxrec.evaluation.sweep import ResultsByRun
from ctxrec.evaluation.test_set import TestSet
from ctxrec.kernels.arrays import Float64Array

Spec = RunSpec | ExternalSpec
Baselines = Mapping[str, RunSpec]
_METRIC_ORDER = ("recall", "coverage", "precision", "map", "ndcg", "mrr", "auc", "popularity_bias")


class RunEntry(NamedTuple):
    """A run of the report, with its grid values and the runs that it is compared with."""

    spec: Spec
    swept: dict[str, Any]
    baselines: Baselines


class MetricAggregator:
    """`cutoffs` starts with the list length; metrics at the others are named like `ndcg@20`."""

    def __init__(
        self, test_set: TestSet, results: ResultsByRun, cutoffs: Sequence[int], metric: CaseMetric
    ) -> None:
        self._test_set, self._results = test_set, results
        self._cutoffs, self._metric = cutoffs, metric
        self._cache: dict[str, dict[str, float]] = {}

    def create_runs(self, entries: Mapping[int, RunEntry], split: int, alpha: float) -> list[Run]:
        """Returns a run for each of `entries`, which are keyed by run number."""
        runs = [self._create_run(number, entry, split) for number, entry in entries.items()]
        compared = self.compare(
            [(entry.spec, entry.baselines) for entry in entries.values()], alpha
        )
        points = np.array([[run.metrics["recall"], run.metrics["coverage"]] for run in runs])
        for run, comparisons, point in zip(runs, compared, points, strict=True):
            run.gain, run.controls = comparisons.pop(BASE, None), comparisons
            run.pareto = not ((points >= point).all(axis=1) & (points > point).any(axis=1)).any()
        return runs

    def compare(
        self, pairs: Sequence[tuple[Spec, Baselines]], alpha: float
    ) -> list[dict[str, Comparison]]:
        """Compares each run with its baselines, at the family-wise significance level `alpha`."""
        paired = (
            self._compute_values(spec) - self._compute_values(baseline)
            for spec, baselines in pairs
            for baseline in baselines.values()
        )
        intervals = iter(self._test_set.sample.estimate_differences(paired, alpha))
        return [
            {
                name: self._create_comparison(next(intervals), baseline)
                for name, baseline in baselines.items()
            }
            for _, baselines in pairs
        ]

    def select_winner(self, entries: Mapping[int, RunEntry]) -> Winner | None:
        """Selects the best run on half of the users, and scores it on the other half.

        Returns None unless it is significantly better than some run, and worse than none.
        """
        sample = self._test_set.sample
        if len(entries) < 2 or sample.user_count < 2:
            return None
        order = np.random.default_rng(self._test_set.protocol.seed).permutation(sample.user_count)
        selection = (order % 2 == 0)[sample.user]
        held_out, held_out_sample = ~selection, ClusteredSample(sample.user[~selection])
        specs = {number: entry.spec for number, entry in entries.items()}
        number = max(specs, key=lambda n: self._compute_values(specs[n])[selection].sum())
        values = self._compute_values(specs.pop(number))
        # Bonferroni over all pairs holds for whichever run is selected, so all users count.
        alpha = SIGNIFICANCE_LEVEL / math.comb(len(entries), 2)
        leads = [
            sample.estimate_differences([values - self._compute_values(spec)], alpha)[0]
            for spec in specs.values()
        ]
        if any(lead.high < 0 for lead in leads) or not any(lead.low > 0 for lead in leads):
            return None
        entry, gain = entries[number], None
        if BASE in entry.baselines:
            base = self._compute_values(entry.baselines[BASE])[held_out]
            [interval] = held_out_sample.estimate_differences([values[held_out] - base])
            gain = Difference(**_to_difference(interval, float(base.mean())))
        chosen_on = ClusteredSample(sample.user[selection]).estimate_mean(values[selection])
        return Winner(
            number=number,
            label=_format_label(entry),
            chosen_on=Estimate(**chosen_on._asdict()),
            held_out=Estimate(**held_out_sample.estimate_mean(values[held_out])._asdict()),
            held_out_gain=gain,
            tied_with=[other for other, lead in zip(specs, leads, strict=True) if lead.low <= 0],
        )

    def get_metrics(self, spec: Spec) -> dict[str, float]:
        cached = self._cache.get(spec.key)
        return cached or self._compute_means(spec, self._compute_by_case(spec))

    def _create_run(self, number: int, entry: RunEntry, split: int) -> Run:
        test_set, spec = self._test_set, entry.spec
        by_case = self._compute_by_case(spec)
        values = by_case[self._metric]
        return Run(
            number=number,
            label=_format_label(entry),
            config=spec.dump_config(),
            swept=entry.swept,
            split=split,
            cases=len(values),
            unreachable=test_set.get_run_negatives(spec).unreachable,
            metrics=self._compute_means(spec, by_case),
            intervals={
                name: test_set.sample.estimate_mean(each)[1:] for name, each in by_case.items()
            },
            gain=None,
            controls={},
            pareto=False,
            by_fold=[part.mean() for part in np.split(values, test_set.fold_starts[1:-1])],
            by_history_length=test_set.history_lengths.compute_means(values),
            by_context={
                name: groups.compute_means(values) for name, groups in test_set.contexts.items()
            },
        )

    def _create_comparison(self, interval: Interval, baseline: RunSpec) -> Comparison:
        metrics = self.get_metrics(baseline)
        return Comparison(
            **_to_difference(interval, metrics[self._metric]),
            label=baseline.label,
            config=baseline.dump_config(),
            metrics=metrics,
        )

    def _compute_values(self, spec: Spec) -> Float64Array:
        results, metric = self._results[spec.key], self._metric
        return self._test_set.compute_metrics(spec, results, self._cutoffs[0], [metric])[metric]

    def _compute_by_case(self, spec: Spec) -> dict[str, Float64Array]:
        results = self._results[spec.key]
        return {
            self._get_metric_name(name, index): values
            for index, cutoff in enumerate(self._cutoffs)
            for name, values in self._test_set.compute_metrics(spec, results, cutoff).items()
        }

    def _compute_means(self, spec: Spec, by_case: Mapping[str, Float64Array]) -> dict[str, float]:
        """Averages over cases, or over folds for coverage and popularity bias."""
        key, metrics = spec.key, {}
        for index in range(len(self._cutoffs)):
            for metric in _METRIC_ORDER:
                values: Any = by_case.get(name := self._get_metric_name(metric, index))
                if values is None:
                    values = [getattr(result, metric)[index] for result in self._results[key]]
                metrics[name] = float(np.mean(values))
        self._cache[key] = metrics
        return metrics

    def _get_metric_name(self, metric: str, index: int) -> str:
        return f"{metric}@{self._cutoffs[index]}" if index else metric


def _to_difference(interval: Interval, baseline_mean: float) -> dict[str, Any]:
    outcome: Literal["better", "worse", "cannot tell"]
    outcome = "better" if interval.low > 0 else "worse" if interval.high < 0 else "cannot tell"
    relative = interval.value / baseline_mean if baseline_mean else None
    return {**interval._asdict(), "relative": relative, "outcome": outcome}


def _format_label(entry: RunEntry) -> str:
    spec = entry.spec
    return format_config(spec.config, entry.swept) if isinstance(spec, RunSpec) else spec.label
