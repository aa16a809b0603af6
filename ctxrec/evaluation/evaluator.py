"""`ctxrec.evaluate`: runs an evaluation plan on a log."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

from ctxrec.algorithms.base import BASE
from ctxrec.algorithms.registry import ALGORITHMS
from ctxrec.data.interactions import Interactions
from ctxrec.data.profile import DataProfile, is_item_attribute
from ctxrec.evaluation.aggregation import MetricAggregator, RunEntry
from ctxrec.evaluation.checkpoints import CheckpointStore, DirectoryStore
from ctxrec.evaluation.context_ablation import (
    ContextAblation,
    create_inconclusive_verdict,
    list_ablation_protocols,
)
from ctxrec.evaluation.dask_executor import run_on_cluster
from ctxrec.evaluation.external import (
    ExternalSpec,
    Recommender,
    score_recommender,
    validate_recommenders,
)
from ctxrec.evaluation.fingerprint import fingerprint_data
from ctxrec.evaluation.fold_runner import FoldRunner, RunSpec
from ctxrec.evaluation.plan import Plan, Protocol, parse_plan, select_protocol_values
from ctxrec.evaluation.report import Report, Run
from ctxrec.evaluation.side_data import SideData
from ctxrec.evaluation.splitting import NoCasesError, get_fold_count, resolve_folds
from ctxrec.evaluation.statistics import SIGNIFICANCE_LEVEL
from ctxrec.evaluation.sweep import ResultsByRun, run_locally, run_sweep
from ctxrec.evaluation.test_set import TestSet
from ctxrec.inputs import to_interactions
from ctxrec.progress import Progress, ignore_progress

_SWEEP_PROGRESS = 0.97
_NO_SPLIT_CAUSE = "the log can be split neither in time nor by each user's last event"
_CONSTANT_FACTOR_CAUSE = "it has only one value in the log"
_LEAKAGE_NOTE = " Each item has one value, so this holds only if a request knows it in advance."


@dataclass(eq=False)
class _ProtocolRuns:
    """The runs of one protocol."""

    test_set: TestSet
    entries: dict[int, RunEntry] = field(default_factory=dict)
    specs: list[RunSpec] = field(default_factory=list)


def evaluate(
    log: Any,
    plan: Plan | Mapping[str, Any] | None = None,
    *,
    items: Any = None,
    users: Any = None,
    recommenders: Mapping[str, Recommender] | None = None,
    store: CheckpointStore | str | os.PathLike[str] | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    **fields: Any,
) -> Report:
    """Compares models on a log, and returns the report.

    Args:
        log: An `Interactions`, or a file or data frame that `read` takes.
        plan: The body of `POST /evaluate`.
        items: The catalogue, as in `fit`. Its content applies, but not its availability.
        users: User attributes, as in `fit`.
        recommenders: Your own recommenders by name, to score after the plan's models.
        store: A directory of checkpoints. Runs that it holds are not repeated.
        scheduler: The address of a Dask scheduler.
        progress: Called with the completed fraction.
        **fields: Fields of the plan, which override those of `plan`.

    Raises:
        InputError: The plan is invalid, or the log lacks an input that it needs, or a
            recommender returns an invalid result.
    """
    plan = parse_plan({**dict(plan or {}), **fields})
    log = to_interactions(log)
    side_data = SideData.read(items, users, log.settings)
    started, report_progress = time.monotonic(), progress or ignore_progress
    profile = DataProfile(log)
    groups = _group_by_protocol(log, plan, profile, side_data)
    factors = _select_factors(plan, profile)
    recommenders = {} if recommenders is None else recommenders
    _add_recommenders(groups, recommenders)
    varying_factors = [factor for factor in factors if len(profile.get_values(factor)) > 1]
    ablation, overall = ContextAblation(varying_factors, groups[0].specs[0].config), None
    ablation_group = _find_ablation_group(plan, groups, log) if varying_factors else None
    if ablation_group:
        ablation_group.specs += ablation.specs
    verdict_by_factor = {
        factor: create_inconclusive_verdict(
            factor, _NO_SPLIT_CAUSE if factor in varying_factors else _CONSTANT_FACTOR_CAUSE
        )
        for factor in factors
    }

    data, cutoffs = fingerprint_data(log, side_data), [plan.n, *dict.fromkeys(plan.cutoffs)]
    requested_groups = [group for group in groups if group.entries]
    # Before the sweep, so that an error in the caller's code is raised early.
    external_results = [
        _score_recommenders(log, side_data, group, recommenders, cutoffs) for group in groups
    ]
    results = run_sweep(
        log,
        data.digest,
        [(group.test_set.protocol, group.specs) for group in groups],
        cutoffs,
        partial(run_on_cluster, scheduler) if scheduler else run_locally,
        DirectoryStore(store) if isinstance(store, str | os.PathLike) else store,
        lambda fraction: report_progress(_SWEEP_PROGRESS * fraction),
        side_data,
    )
    aggregators = [
        MetricAggregator(group.test_set, builtin | external, cutoffs, plan.metric)
        for group, builtin, external in zip(groups, results, external_results, strict=True)
    ]
    runs: list[Run] = []
    for split, group in enumerate(requested_groups):
        runs += aggregators[split].create_runs(
            group.entries, split, SIGNIFICANCE_LEVEL / len(requested_groups)
        )
    if ablation_group:
        verdicts, overall = ablation.create_verdicts(
            aggregators[groups.index(ablation_group)], f"{plan.metric}@{plan.n}"
        )
        for verdict in verdicts:
            if verdict.verdict == "helps" and is_item_attribute(log, verdict.factor):
                verdict.summary += _LEAKAGE_NOTE
            verdict_by_factor[verdict.factor] = verdict
    report = Report(
        runs=sorted(runs, key=lambda run: run.number),
        n=plan.n,
        metric=plan.metric,
        winner=aggregators[0].select_winner(groups[0].entries),
        verdicts=list(verdict_by_factor.values()),
        overall_verdict=overall,
        verdict_split=ablation_group.test_set.describe() if ablation_group else None,
        splits=[group.test_set.describe() for group in requested_groups],
        comparisons=sum(bool(run.gain) + len(run.controls) for run in runs),
        plan=plan,
        data=data,
        seconds=round(time.monotonic() - started, 3),
    )
    report_progress(1)
    return report


def _group_by_protocol(
    interactions: Interactions, plan: Plan, profile: DataProfile, side_data: SideData | None
) -> list[_ProtocolRuns]:
    groups: list[_ProtocolRuns] = []
    resolved: dict[str, Protocol] = {}
    for number, entry in enumerate(plan.expand_grid(), 1):
        if (key := entry.protocol.model_dump_json(exclude={"test_users"})) not in resolved:
            resolved[key] = resolve_folds(interactions, entry.protocol)
        group = _get_or_add_group(resolved[key], groups, interactions)
        algorithm = ALGORITHMS[entry.config.algorithm]
        algorithm.validate_data(entry.config, profile)
        algorithm.validate_catalogue(entry.config, side_data.catalogue if side_data else None)
        configs = algorithm.get_baseline_configs(entry.config, profile) if plan.controls else {}
        baselines = {
            name: RunSpec(other) for name, other in configs.items() if other != entry.config
        }
        group.entries[number] = RunEntry(RunSpec(entry.config), entry.swept, baselines)
        group.specs += [RunSpec(entry.config), *baselines.values()]
    return groups


def _add_recommenders(groups: list[_ProtocolRuns], recommenders: Mapping[str, Recommender]) -> None:
    """Appends a run per recommender and protocol. Its baseline is that protocol's first run."""
    has_updates = any(getattr(group.test_set.protocol, "updates", 0) for group in groups)
    validate_recommenders(recommenders, has_updates)
    first_number = sum(len(group.entries) for group in groups) + 1
    for number, (name, group) in enumerate(product(recommenders, groups), first_number):
        swept = select_protocol_values(next(iter(group.entries.values())).swept)
        group.entries[number] = RunEntry(ExternalSpec(name), swept, {BASE: group.specs[0]})


def _score_recommenders(
    interactions: Interactions,
    side_data: SideData | None,
    group: _ProtocolRuns,
    recommenders: Mapping[str, Recommender],
    cutoffs: list[int],
) -> ResultsByRun:
    if not recommenders or not group.entries:
        return {}
    protocol = group.test_set.protocol
    results: ResultsByRun = {ExternalSpec(name).key: [] for name in recommenders}
    for fold_index in range(get_fold_count(protocol)):
        runner = FoldRunner.create(interactions, protocol, fold_index, side_data)
        for name, recommender in recommenders.items():
            result = score_recommender(runner, name, recommender, cutoffs)
            results[ExternalSpec(name).key].append(result)
    return results


def _find_ablation_group(
    plan: Plan, groups: list[_ProtocolRuns], interactions: Interactions
) -> _ProtocolRuns | None:
    for protocol in list_ablation_protocols(plan):
        with suppress(NoCasesError):
            return _get_or_add_group(protocol, groups, interactions)
    return None


def _get_or_add_group(
    protocol: Protocol, groups: list[_ProtocolRuns], interactions: Interactions
) -> _ProtocolRuns:
    for group in groups:
        if group.test_set.protocol is protocol or group.test_set.protocol == protocol:
            return group
    groups.append(_ProtocolRuns(TestSet(interactions, protocol)))
    return groups[-1]


def _select_factors(plan: Plan, profile: DataProfile) -> list[str]:
    if plan.factors is None:
        return profile.factors if plan.uses_default_models else []
    for factor in plan.factors:
        profile.require_factor("factors", factor)
    return list(dict.fromkeys(plan.factors))
