"""The options of `ctxrec evaluate` that define the evaluation plan."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer
from typer import Option

from ctxrec_service.cli.options import repeatable_option
from ctxrec_service.cli.parsing import (
    drop_unset,
    parse_json_object,
    parse_key_values,
    parse_model_config,
    parse_value,
)

ProtocolKind = Literal["leave_last_out", "last_of_each_user", "time_split", "window"]
Metric = Literal["recall", "precision", "map", "ndcg", "mrr", "auc"]


@dataclass
class PlanOptions:
    model: Annotated[
        list[str] | None, repeatable_option("An algorithm name, JSON config or @FILE.", "CONFIG")
    ] = None
    grid: Annotated[
        list[str] | None,
        repeatable_option("Values to sweep, e.g. decay.half_life_days=1,7,30.", "PATH=A,B"),
    ] = None
    protocol: Annotated[ProtocolKind | None, Option(help="The train/test split method.")] = None
    test_ratio: Annotated[
        float | None, Option(help="The fraction of users or events in the test set.")
    ] = None
    folds: Annotated[
        int | None, Option(help="The number of user draws or rolling time splits.")
    ] = None
    seed: Annotated[int | None, Option(help="The random seed.")] = None
    cut: Annotated[str | None, Option(metavar="TIME", help="The split time of time_split.")] = None
    start: Annotated[str | None, Option(metavar="TIME", help="The start time of window.")] = None
    end: Annotated[str | None, Option(metavar="TIME", help="The end time of window.")] = None
    updates: Annotated[
        int | None,
        Option(help="Update the models this many times during time_split's test period."),
    ] = None
    target_event_type: Annotated[
        list[str] | None, repeatable_option("Only events of this type are targets.", "TYPE")
    ] = None
    max_cases: Annotated[
        int | None, Option(help="Sample at most this many test cases per fold.")
    ] = None
    n: Annotated[int | None, Option("-n", "--n", help="The list length. Default: 5.")] = None
    cutoff: Annotated[list[int] | None, repeatable_option("An additional list length.", "N")] = None
    metric: Annotated[Metric | None, Option(help="The metric used to compare runs.")] = None
    factor: Annotated[
        list[str] | None, repeatable_option("A context factor to test by ablation.", "NAME")
    ] = None
    controls: Annotated[bool | None, Option(help="Also run baselines and controls.")] = None
    plan: Annotated[
        str | None, Option(metavar="JSON|@FILE", help="A complete plan; other options override it.")
    ] = None

    def to_plan(self) -> dict[str, Any]:
        """Returns the request body for `POST /evaluate`: --plan merged with the other options."""
        plan = parse_json_object(self.plan, "--plan") if self.plan else {}
        is_time_split = self.cut or self.updates is not None
        implied_kind = (
            "window" if self.start or self.end else "time_split" if is_time_split else None
        )
        protocol_overrides = drop_unset(
            kind=self.protocol or implied_kind,
            test_ratio=self.test_ratio,
            folds=self.folds,
            seed=self.seed,
            cut=self.cut,
            start=self.start,
            end=self.end,
            updates=self.updates,
            target_event_types=self.target_event_type,
            max_cases=self.max_cases,
        )
        protocol = plan.get("protocol", {})
        protocol = {"kind": protocol} if isinstance(protocol, str) else protocol
        if not isinstance(protocol, dict):
            raise typer.BadParameter("protocol must be a string or an object", param_hint="--plan")
        grid = parse_key_values(self.grid, "--grid")
        return plan | drop_unset(
            models=[parse_model_config(text, "--model") for text in self.model or []],
            grid={path: _parse_grid_values(text) for path, text in grid.items()},
            protocol=protocol | protocol_overrides,
            n=self.n,
            cutoffs=self.cutoff,
            metric=self.metric,
            factors=self.factor,
            controls=self.controls,
        )


def _parse_grid_values(text: str) -> list[Any]:
    """Parses comma-separated values, as a JSON array if possible: JSON values may hold commas."""
    values = parse_value(f"[{text}]")
    if isinstance(values, list):
        return values
    return [parse_value(part.strip()) for part in text.split(",")]
