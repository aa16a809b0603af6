"""Formats a report's JSON as text, for the library and the CLI. It must not import NumPy."""

from collections.abc import Iterator, Mapping
from typing import Any

from ctxrec.errors import InputError
from ctxrec.text import escape_control_characters, format_table

Json = Mapping[str, Any]

_HISTORY_BREAKDOWN = "history"
_COMPARISON_HEADERS = {
    "gain": "Over baseline",
    "ones": "Over ones control",
    "random": "Over random control",
}
_MAX_LISTED_TIES = 10


def format_report(report: Json, is_terminal: bool = False) -> str:
    """Returns the splits, runs, winner and context ablation of `report`."""
    metric_label = f"{report['metric']}@{report['n']}"
    rows = (_format_run(run, report["metric"], metric_label) for run in report["runs"])
    header = [line for split in report["splits"] for line in _format_split(split)]
    footer = []
    if report["comparisons"]:
        footer.append(
            f"*: the 95% confidence interval, corrected for {report['comparisons']:,} "
            "comparisons, excludes zero. Only those differences are shown as percentages."
        )
    if conclusion := _format_winner(report, metric_label):
        footer += ["", conclusion]
    if report["verdicts"]:
        footer += ["", *_format_context_ablation(report)]
    return "\n".join(
        [
            *map(escape_control_characters, header),
            "",
            format_table(rows, "No run matches the filters.", is_terminal),
            *map(escape_control_characters, footer),
        ]
    )


def format_breakdown(report: Json, breakdown: str, is_terminal: bool = False) -> str:
    """Returns a table of the metric by `breakdown`, which is `history` or a context factor.

    Raises InputError if the report has no such breakdown.
    """
    rows = [{"Run": run["number"], **_format_groups(run, breakdown)} for run in report["runs"]]
    if rows and len(report["splits"]) == 1:
        [split] = report["splits"]
        counts = {_HISTORY_BREAKDOWN: split["cases_by_history_length"], **split["cases_by_context"]}
        rows.append({"Run": "test cases", **counts[breakdown]})
    title = escape_control_characters(f"{report['metric']}@{report['n']} by {breakdown}:")
    return f"{title}\n{format_table(rows, 'No results.', is_terminal)}"


def _format_split(split: Json) -> Iterator[str]:
    protocol, details = split["protocol"], ""
    if protocol.get("folds", 1) > 1:
        details += f" in {protocol['folds']} folds"
    if update_count := protocol.get("updates"):
        details += f", with {update_count:,} updates"
    if event_types := protocol.get("target_event_types"):
        details += f", for targets of type {' or '.join(event_types)}"
    yield (
        f"{protocol['kind']}: {split['cases']:,} test cases of {split['users']:,} users{details}. "
        f"Of {split['targets']:,} targets, {split['tied']:,} have tied timestamps, "
        f"{split['repeats']:,} are repeats and {split['unknown']:,} are cold-start items."
    )
    for reason, count in split["left_out"].items():
        yield f"  Excluded: {count:,} {reason}."
    for note in split["notes"]:
        yield f"  {note}"


def _format_winner(report: Json, metric_label: str) -> str | None:
    if not (winner := report["winner"]):
        has_several_runs = sum(run["split"] == 0 for run in report["runs"]) > 1
        return "No winner: no run has a confirmed lead." if has_several_runs else None
    run = f"run {winner['number']} ({winner['label']})"
    score = f"{metric_label} on the held-out half: {_format_estimate(**winner['held_out'])}."
    if not (ties := winner.get("tied_with")):
        return f"Winner: {run}, selected on half of the users. {score}"
    numbers = ", ".join(map(str, ties[:_MAX_LISTED_TIES]))
    if len(ties) > _MAX_LISTED_TIES:
        numbers += f" and {len(ties) - _MAX_LISTED_TIES} more"
    return (
        f"No single winner: {run} leads on half of the users, but is not significantly better "
        f"than {'runs' if len(ties) > 1 else 'run'} {numbers}. Its {score}"
    )


def _format_context_ablation(report: Json) -> Iterator[str]:
    title = "Context ablation"
    if split := report["verdict_split"]:
        origin = split["cuts"][0][:10] if split["cuts"] else "each user's last event"
        title += f" (auto, {split['cases']:,} test cases from {origin})"
    yield f"{title}:"
    for verdict in filter(None, [*report["verdicts"], report["overall_verdict"]]):
        yield f"  {verdict['summary']}"


def _format_run(run: Json, metric: str, metric_label: str) -> dict[str, object]:
    metrics = run["metrics"]
    protocol = {path: value for path, value in run["swept"].items() if path.startswith("protocol.")}
    row = {"Run": run["number"], "Model": run["label"], **protocol}
    row[metric_label] = _format_estimate(metrics[metric], *run["intervals"][metric])
    cutoffs = [name for name in metrics if name.startswith(f"{metric}@") and name != metric_label]
    for name in dict.fromkeys([*cutoffs, "recall", "ndcg", "coverage", "popularity_bias"]):
        if name != metric:
            row[name.replace("popularity_", "pop. ")] = f"{metrics[name]:.4f}"
    for name, comparison in {"gain": run["gain"], **run["controls"]}.items():
        row[_COMPARISON_HEADERS[name]] = comparison and _format_comparison(comparison)
    return row | {"Pareto": run["pareto"] or None}


def _format_groups(run: Json, breakdown: str) -> dict[str, str]:
    breakdowns = {_HISTORY_BREAKDOWN: run["by_history_length"], **run["by_context"]}
    if breakdown not in breakdowns:
        raise InputError(f"--by: expected one of {', '.join(breakdowns)}, not {breakdown!r}")
    return {group: f"{value:.4f}" for group, value in breakdowns[breakdown].items()}


def _format_estimate(value: float, low: float, high: float) -> str:
    return f"{value:.4f} ({low:.3f}-{high:.3f})"


def _format_comparison(comparison: Json) -> str:
    """A ratio to a baseline with few hits is mostly noise, so it requires significance."""
    absolute, relative = f"{comparison['value']:+.4f}", comparison["relative"]
    if comparison["outcome"] == "cannot tell":
        return absolute
    return f"{absolute if relative is None else format(relative, '+.1%')} *"
