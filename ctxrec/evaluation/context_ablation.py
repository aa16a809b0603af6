"""Context ablation: whether each factor helps, on a time split if the log has one.

One `auto` model is queried with each factor alone, and with no context. A segmented k-NN is not
used, because it gains little even from strong patterns.
"""

from collections.abc import Sequence

from ctxrec.algorithms.base import BASE
from ctxrec.config import AutoConfig, ModelConfig
from ctxrec.evaluation.aggregation import MetricAggregator
from ctxrec.evaluation.fold_runner import RunSpec
from ctxrec.evaluation.plan import LastOfEachUser, Plan, Protocol, TimeSplit
from ctxrec.evaluation.report import Comparison, Difference, Verdict
from ctxrec.evaluation.statistics import SIGNIFICANCE_LEVEL

_ALL_FACTORS_LABEL = "all context"
_TEST_RATIO = 0.2
_MAX_CASES = 20_000


def list_ablation_protocols(plan: Plan) -> list[Protocol]:
    """Returns protocols in order of preference. The last needs no timestamps."""
    fields = plan.protocol.model_dump(include={"seed", "target_event_types"})
    fields["max_cases"] = _MAX_CASES
    time_split = TimeSplit(test_ratio=_TEST_RATIO, **fields)
    return [
        plan.protocol if isinstance(plan.protocol, TimeSplit) else time_split,
        LastOfEachUser(**fields),
    ]


class ContextAblation:
    """The runs that ablate `factors`, singly and all together."""

    def __init__(self, factors: Sequence[str], config: ModelConfig) -> None:
        self._factors = factors
        self._without_context = RunSpec(AutoConfig(repeats=config.repeats), [])
        self._with_context = [
            RunSpec(self._without_context.config, visible_factors)
            for visible_factors in [*([factor] for factor in factors), list(factors)]
        ]
        self.specs: list[RunSpec] = [self._without_context, *self._with_context]

    def create_verdicts(
        self, aggregator: MetricAggregator, metric_name: str
    ) -> tuple[list[Verdict], Verdict]:
        """Returns the verdict on each factor, and the overall one."""
        compared = aggregator.compare(
            [(spec, {BASE: self._without_context}) for spec in self._with_context],
            SIGNIFICANCE_LEVEL,
        )
        *verdicts, overall = (
            _create_verdict(name, comparisons[BASE], aggregator.get_metrics(spec), metric_name)
            for name, spec, comparisons in zip(
                [*self._factors, _ALL_FACTORS_LABEL], self._with_context, compared, strict=True
            )
        )
        return verdicts, overall


def create_inconclusive_verdict(factor: str, cause: str) -> Verdict:
    return Verdict(
        factor=factor, verdict="cannot tell", summary=f"Cannot tell for {factor}: {cause}."
    )


def _create_verdict(
    factor: str, gain: Comparison, metrics: dict[str, float], metric_name: str
) -> Verdict:
    effect = _format_effect(gain, gain.metrics[metric_name.partition("@")[0]], metric_name)
    verdict = create_inconclusive_verdict(factor, effect)
    if gain.outcome != "cannot tell":
        verdict.verdict = "helps" if gain.outcome == "better" else "hurts"
        verdict.summary = f"{factor} {verdict.verdict}: {effect}."
    verdict.gain = Difference.model_validate(gain.model_dump())
    verdict.metrics, verdict.metrics_without = metrics, gain.metrics
    return verdict


def _format_effect(gain: Difference, baseline_value: float, metric_name: str) -> str:
    if gain.low == gain.high:
        return f"knowing it changes no user's {metric_name}"
    if not baseline_value:
        return f"knowing it raises {metric_name} from 0 to {gain.value:.2g}"
    value, low, high = (
        f"{part / baseline_value:+.1%}" for part in (gain.value, gain.low, gain.high)
    )
    return f"knowing it changes {metric_name} by {value} ({low} to {high})"
