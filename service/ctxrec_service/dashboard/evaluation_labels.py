"""Display labels of evaluation plans and their runs."""

from ctxrec.config import parse_config
from ctxrec.evaluation.config_labels import format_config
from ctxrec.evaluation.plan import select_protocol_values
from ctxrec_service.dashboard.api_client import Json
from ctxrec_service.dashboard.filters import format_count, format_exact_value, format_metric_name

PROTOCOL_LABELS = {
    "time_split": "Temporal split",
    "leave_last_out": "Leave-last-out, held-out users",
    "last_of_each_user": "Leave-last-out, all users",
}
_MAX_NAMED_ALGORITHMS = 3


def describe_plan(plan: Json) -> str:
    """Returns what a stored plan compares, such as `Sweep of k · Temporal split · Recall@10`."""
    algorithms = [model["algorithm"] for model in plan["models"] or []]
    if swept_paths := [path for path, values in plan["grid"].items() if len(values) > 1]:
        subject = f"Sweep of {', '.join(swept_paths)}"
        subject += f" for {', '.join(dict.fromkeys(algorithms))}" if algorithms else ""
    elif len(algorithms) > _MAX_NAMED_ALGORITHMS:
        subject = f"Comparison of {format_count(len(algorithms), 'models')}"
    else:
        subject = " vs. ".join(algorithms) or "Model comparison"
    if plan["factors"] or (plan["factors"] is None and not algorithms and not swept_paths):
        subject += " and context ablation"
    kind, metric = plan["protocol"]["kind"], format_metric_name(plan["metric"])
    return f"{subject} · {PROTOCOL_LABELS.get(kind, kind)} · {metric}@{plan['n']}"


def label_runs(runs: list[Json], models: dict[str, Json]) -> list[Json]:
    """Adds every swept value to each run's `label`, and the names of `live_models` like it."""
    live_configs = {
        name: parse_config(model["config"]) for name, model in models.items() if model["version"]
    }
    labelled_runs = []
    for run in runs:
        config = parse_config(run["config"])
        protocol_values = select_protocol_values(run["swept"]).items()
        parts = [f"{path}={format_exact_value(value)}" for path, value in protocol_values]
        label = ", ".join([format_config(config, run["swept"]), *parts])
        names = [name for name, live_config in live_configs.items() if live_config == config]
        labelled_runs.append(run | {"label": label, "live_models": names})
    return labelled_runs
