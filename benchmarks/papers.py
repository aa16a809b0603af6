"""Runs the experiments of Scheubrein (2019) and Campos et al. (2010), and prints Markdown."""

import argparse
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv

import ctxrec
from ctxrec.data.context import TIME_FACTORS
from ctxrec.data.interactions import Interactions
from ctxrec.evaluation.report import Comparison, Report, Run

ZONES = {
    "ml_latest_small": "UTC",
    "movietweetings": "UTC",
    "online_retail": "Europe/London",
    "foursquare_nyc": "America/New_York",
    "globo_news": "America/Sao_Paulo",
}
HALF_LIVES = [0.5, 2, 7, 30, 180]
FUNCTIONS = ["exponential", "gaussian", "linear"]
TARGET_CASE_COUNT, MAX_CASES, MAX_FOLDS = 4_000, 10_000, 10
WINDOW_FRACTION = 0.05
TAG = "tag"

Evaluate = Callable[..., Report]
Rows = Iterator[tuple[str, dict[str, str]]]
"""Pairs of a table title and one row."""


def run_decay(log: Interactions, evaluate: Evaluate) -> Rows:
    end_of_time_values = ["user", "global"]
    variants = [
        {"function": function, "end_of_time": end, "apply_to": "history"}
        for end in end_of_time_values
        for function in FUNCTIONS
    ] + [{"end_of_time": end, "apply_to": "matrix"} for end in end_of_time_values]
    for knn in get_base_configs(log):
        report = evaluate(
            models=[knn | {"decay": variant} for variant in variants],
            grid={"decay.half_life_days": HALF_LIVES},
            protocol=create_thesis_protocol(log),
        )
        size = len(HALF_LIVES)
        curves = [report.runs[first : first + size] for first in range(0, len(report.runs), size)]
        row = {"Model": knn["algorithm"]}
        by_half_life = {format_half_life(run): format_change(run.gain) for run in curves[0]}
        yield "Decay by half-life", row | format_baseline_cells(curves[0][0]) | by_half_life
        for variant, curve in zip(variants, curves, strict=True):
            best = max(curve, key=get_recall)
            name = variant.get("function", "matrix")
            row[f"{name}, {variant['end_of_time']}"] = (
                f"{format_change(best.gain)} ({format_half_life(best)})"
            )
        yield "Decay by function", row


def run_segmentation(log: Interactions, evaluate: Evaluate) -> Rows:
    matrices = ["cosine", "scaled", "identity"]
    for knn in get_base_configs(log):
        grid = {"segmentation.similarity": matrices, "segmentation.factor": list(TIME_FACTORS)}
        runs = evaluate(models=[knn], grid=grid, protocol=create_thesis_protocol(log)).runs
        size, row = len(TIME_FACTORS), {"Model": knn["algorithm"]}
        by_matrix = {name: runs[n * size : (n + 1) * size] for n, name in enumerate(matrices)}
        cosines = dict(zip(TIME_FACTORS, by_matrix["cosine"], strict=True))
        by_factor = {factor: format_change(run.gain) for factor, run in cosines.items()}
        base_recall = runs[0].gain.metrics["recall"]
        means = {
            name: f"{statistics.mean(map(get_recall, matrix_runs)) / base_recall - 1:+.0%}"
            for name, matrix_runs in by_matrix.items()
        }
        yield "Segmentation by factor and matrix", row | by_factor | means

        factor = max(cosines, key=lambda name: get_recall(cosines[name]))
        best = cosines[factor]
        [time_split_run] = evaluate(
            models=[best.config],
            protocol={"kind": "time_split", "test_ratio": 0.2, "max_cases": MAX_CASES},
        ).runs
        row |= {"Best factor": factor, "cosine": format_change(best.gain)}
        for name, control in best.controls.items():
            row[name] = f"{control.metrics['recall'] / base_recall - 1:+.0%}"
        row["cosine over ones"] = format_change(best.controls["ones"])
        row["Time split: cosine"] = format_change(time_split_run.gain)
        row["Time split: over ones"] = format_change(time_split_run.controls["ones"])
        yield "Bagging", row


def run_campos(log: Interactions, evaluate: Evaluate) -> Rows:
    if log.rating is None:
        return
    rating_knn = {"algorithm": "rating_knn", "fill": False}
    # In a log without tags, ratings are used as reviews.
    review_event_types = [TAG] if log.event_type is not None else ["view"]
    review_knn = {"algorithm": "review_knn", "fill": False, "event_types": review_event_types}
    strategies = {
        "Baseline, k = 3": rating_knn | {"k": 3},
        "Simple, k = 20": rating_knn,
        "Simple, k = 50": rating_knn | {"k": 50},
        "Time-biased, 1 month": rating_knn | {"window_days": 30},
        "Time-biased, 4 months": rating_knn | {"window_days": 120},
        "Periodic, 1 month": rating_knn | {"window_days": 30, "previous_years": 1},
        "Periodic, 2 months": rating_knn | {"window_days": 60, "previous_years": 1},
        "Reviews, 1 week": review_knn,
        "Reviews, 4 weeks": review_knn | {"window_days": 28},
        "Popular, 7-day half-life": {"algorithm": "popular", "half_life_days": 7},
    }
    first, last = float(log.time.min()), float(log.time.max())
    window = {"kind": "window", "start": last - WINDOW_FRACTION * (last - first), "end": last + 1}
    plan = {"protocol": window, "n": 1_000, "cutoffs": [5], "metric": "ndcg"}
    report = evaluate(plan, models=list(strategies.values()))
    metrics = {"MAP": "map", "P@5": "precision@5", "AUC": "auc", "NDCG": "ndcg"}
    for name, run in zip(strategies, report.runs, strict=True):
        row = {"Strategy": name, "Users": f"{run.cases:,}"}
        row |= {heading: f"{run.metrics[metric]:.4f}" for heading, metric in metrics.items()}
        is_time_biased = run.gain and run.config["algorithm"] == "rating_knn"
        row["NDCG over simple"] = format_change(run.gain) if is_time_biased else ""
        yield "Campos et al.", row


def get_base_configs(log: Interactions) -> list[dict[str, Any]]:
    """Enables `repeats` if most events are repeats, because recall would otherwise be near 0."""
    repeats = ctxrec.describe(log)["repeat_share"] > 0.5
    return [
        {"algorithm": algorithm, "fill": False, "repeats": repeats}
        for algorithm in ("item_knn", "user_knn")
    ]


def create_thesis_protocol(log: Interactions) -> dict[str, Any]:
    """Holds out 10% of users per fold, with enough folds for TARGET_CASE_COUNT cases."""
    folds = min(math.ceil(TARGET_CASE_COUNT / (len(log.users) / 10)), MAX_FOLDS)
    return {"kind": "leave_last_out", "folds": folds, "max_cases": MAX_CASES}


def get_recall(run: Run) -> float:
    return run.metrics["recall"]


def format_half_life(run: Run) -> str:
    return f"{run.config['decay']['half_life_days']:g} d"


def format_baseline_cells(run: Run) -> dict[str, str]:
    return {"Test cases": f"{run.cases:,}", "Base recall@5": f"{run.gain.metrics['recall']:.4f}"}


def format_change(comparison: Comparison) -> str:
    """Formats the difference, in bold if its confidence interval excludes zero."""
    text = (
        f"{comparison.value:+.4f}" if comparison.relative is None else f"{comparison.relative:+.0%}"
    )
    return text if comparison.outcome == "cannot tell" else f"**{text}**"


def read_log(directory: Path, name: str, with_tags: bool) -> Interactions:
    paths = [
        directory / f"{name}.csv.gz",
        *(directory.glob(f"{name}_tags.csv.gz") if with_tags else ()),
    ]
    convert_options = csv.ConvertOptions(
        column_types={"user_id": pa.string(), "item_id": pa.string()}
    )
    tables = [csv.read_csv(path, convert_options=convert_options) for path in paths]
    events = pa.concat_tables(tables, promote_options="permissive")
    columns = {"user_id", "item_id", "timestamp", "rating", "event_type"} & {*events.column_names}
    return ctxrec.read(events.select(sorted(columns)), timezone=ZONES.get(name, "UTC"))


def main() -> None:
    experiments = {"decay": run_decay, "segmentation": run_segmentation, "campos": run_campos}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a directory of NAME.csv.gz logs")
    parser.add_argument("--logs", nargs="+", metavar="NAME", default=list(ZONES))
    parser.add_argument("--only", nargs="+", choices=experiments, default=list(experiments))
    parser.add_argument("--resume", type=Path, help="directory for checkpoints")
    options = parser.parse_args()
    tables = defaultdict(list)
    for name in options.logs:
        for experiment in options.only:
            started = time.process_time()
            log = read_log(options.data, name, with_tags=experiment == "campos")
            evaluate = partial(ctxrec.evaluate, log, store=options.resume)
            for title, row in experiments[experiment](log, evaluate):
                tables[title].append({"Log": name} | row)
            cpu_seconds = time.process_time() - started
            print(f"{name}, {experiment}: {cpu_seconds:.0f} CPU-seconds", file=sys.stderr)
    for title, rows in tables.items():
        print(f"\n## {title}\n\n| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|")
        for row in rows:
            print(f"| {' | '.join(row.values())} |")


if __name__ == "__main__":
    main()
