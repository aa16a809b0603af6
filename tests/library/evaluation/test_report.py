"""A report's comparisons, breakdowns and best run, recomputed from the exported rankings."""

import io
from collections import defaultdict
from datetime import UTC, datetime

import numpy as np
import pytest

import ctxrec
from ctxrec.evaluation.trec import write_trec
from tests.support.logs import generate_genre_columns, generate_genre_log

COLUMNS = generate_genre_columns(device_effect=0.8)
LOG = ctxrec.Interactions.from_arrays(**COLUMNS)
PROTOCOL = {"test_ratio": 0.5, "folds": 1}
EMPTY_LISTS = {"algorithm": "rating_knn", "min_overlap": 10_000, "fill": False}
SEGMENTED = {
    "algorithm": "item_knn",
    "k": 30,
    "decay": {"half_life_days": 400},
    "segmentation": {"factor": "device", "similarity": "scaled"},
}


def compute_hits_by_user(config):
    report = ctxrec.evaluate(LOG, models=[config], protocol=PROTOCOL, controls=False)
    run, qrels = io.BytesIO(), io.BytesIO()
    write_trec(LOG, report, 1, run, qrels)
    recommended = {tuple(line.split()[:3:2]) for line in run.getvalue().decode().splitlines()}
    targets = [tuple(line.split()[:3:2]) for line in qrels.getvalue().decode().splitlines()]
    return {query.split(":")[0]: float((query, item) in recommended) for query, item in targets}


@pytest.fixture(scope="module")
def segmented_report():
    return ctxrec.evaluate(LOG, models=[SEGMENTED], protocol=PROTOCOL)


def test_segmentation_is_compared_with_base_model_and_both_controls(segmented_report):
    [run], hits = segmented_report.runs, np.array(list(compute_hits_by_user(SEGMENTED).values()))
    random_segmentation = {"factor": "random", "segments": 2, "similarity": "ones"}
    for comparison, baseline_config in [
        (run.gain, {"algorithm": "item_knn", "k": 30}),
        (
            run.controls["ones"],
            SEGMENTED | {"segmentation": {"factor": "device", "similarity": "ones"}},
        ),
        (run.controls["random"], SEGMENTED | {"segmentation": random_segmentation}),
    ]:
        baseline_hits = np.array(list(compute_hits_by_user(baseline_config).values()))
        assert comparison.metrics["recall"] == pytest.approx(baseline_hits.mean())
        assert comparison.value == pytest.approx((hits - baseline_hits).mean())
        assert comparison.relative == pytest.approx(hits.mean() / baseline_hits.mean() - 1)
        # The critical value is 1.96 for one comparison, and 2.39 for three independent ones.
        standard_error = (hits - baseline_hits).std() / len(hits) ** 0.5
        assert 2 < (comparison.high - comparison.value) / standard_error < 2.5
        assert comparison.outcome == "better"
    assert segmented_report.comparisons == 3


def test_results_are_broken_down_by_history_length_and_context(segmented_report):
    events = defaultdict(list)
    columns = COLUMNS["user_ids"], COLUMNS["timestamps"], COLUMNS["context"]["device"]
    for user, time, device in zip(*columns, strict=True):
        events[user].append((time, device))
    groups = defaultdict(list)
    for user, hit in compute_hits_by_user(SEGMENTED).items():
        *history, (time, device) = sorted(events[user], key=lambda event: event[0])
        length_bins = [(1, "1"), (4, "2-4"), (9, "5-9"), (49, "10-49")]
        length_bin = next(name for max_length, name in length_bins if len(history) <= max_length)
        groups["length", length_bin].append(hit)
        groups["device", device].append(hit)
        groups["month", str(datetime.fromtimestamp(time, UTC).month)].append(hit)
    [run], [split] = segmented_report.runs, segmented_report.splits
    means = {"length": run.by_history_length, **run.by_context}
    counts = {"length": split.cases_by_history_length, **split.cases_by_context}
    assert len(groups) == 4 + 2 + 12
    for (breakdown, label), group_hits in groups.items():
        expected = (np.mean(group_hits), len(group_hits))
        assert (means[breakdown][label], counts[breakdown][label]) == pytest.approx(expected)


def test_pareto_front_contains_non_dominated_runs():
    models = [{"algorithm": "item_knn"}, {"algorithm": "user_knn"}]
    runs = ctxrec.evaluate(LOG, models=models, grid={"k": [1, 3, 10, 100]}, protocol=PROTOCOL).runs
    points = [(run.metrics["recall"], run.metrics["coverage"]) for run in runs]
    is_on_front = [
        not any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in points) for p in points
    ]
    assert [run.pareto for run in runs] == is_on_front
    assert 1 < sum(is_on_front) < len(runs)


def test_held_out_score_is_free_of_selection_bias():
    """Random segmentations are equally accurate, so the best run's gain is selection bias."""
    models = [
        {"algorithm": "item_knn", "segmentation": {"factor": "random", "seed": seed}}
        for seed in range(16)
    ]
    models.append(EMPTY_LISTS)  # significantly worse, so that there is a `winner`
    selection_gains, held_out_gains = [], []
    for seed in range(8):
        log = generate_genre_log(users=300, seed=seed)
        report = ctxrec.evaluate(log, models=models, protocol=PROTOCOL, controls=False)
        winner, recalls = report.winner, [run.metrics["recall"] for run in report.runs[:-1]]
        mean_of_halves = (winner.chosen_on.value + winner.held_out.value) / 2
        assert mean_of_halves == pytest.approx(recalls[winner.number - 1], abs=0.003)
        selection_gains.append(winner.chosen_on.value - np.mean(recalls))
        held_out_gains.append(winner.held_out.value - np.mean(recalls))
    assert np.mean(selection_gains) > 0.03 > 0.02 > np.mean(held_out_gains)


def test_true_improvement_has_significant_held_out_gain():
    grid = {"segmentation.similarity": ["ones", "scaled"]}
    winner = ctxrec.evaluate(LOG, models=[SEGMENTED], grid=grid, protocol={"folds": 10}).winner
    assert (winner.number, winner.held_out_gain.outcome) == (2, "better")
    assert winner.tied_with == []


def test_equally_accurate_runs_have_no_winner():
    grid = {"segmentation.factor": ["random"], "segmentation.seed": list(range(4))}
    for seed in range(5):
        log = generate_genre_log(users=300, seed=seed)
        report = ctxrec.evaluate(log, grid=grid, protocol=PROTOCOL, controls=False)
        assert report.winner is None
        assert "No winner" in str(report)


def test_winner_lists_the_runs_that_it_is_tied_with():
    models = [{"algorithm": "popular"}, SEGMENTED, SEGMENTED | {"k": 31}]
    report = ctxrec.evaluate(LOG, models=models, protocol=PROTOCOL, controls=False)
    assert sorted([report.winner.number, *report.winner.tied_with]) == [2, 3]
    assert "No single winner" in str(report)
    assert "Winner" not in str(report)


def test_only_significant_gains_are_printed_as_percentages():
    models = [SEGMENTED, {"algorithm": "item_knn", "decay": {"half_life_days": 5_000}}]
    report = ctxrec.evaluate(LOG, models=models, protocol=PROTOCOL)
    significant, insignificant = (run.gain for run in report.runs)
    assert f"{significant.relative:+.1%} *" in str(report)
    assert f"{insignificant.value:+.4f}" in str(report)
    assert f"{insignificant.relative:+.1%}" not in str(report)
