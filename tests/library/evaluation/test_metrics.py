"""The metrics, compared with trec_eval and with naive reference implementations."""

import io
from collections import Counter

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import ctxrec
from ctxrec.evaluation.splitting import NoCasesError
from ctxrec.evaluation.trec import write_trec
from tests.support.logs import DAY, START, create_log, generate_genre_log

WINDOW = {"kind": "window", "start": START + 500 * DAY, "end": START + 700 * DAY}
TREC_NAMES = {"recall": "recall", "precision": "P", "map": "map_cut", "ndcg": "ndcg_cut"}


def export_trec(log, report):
    run, qrels = io.BytesIO(), io.BytesIO()
    write_trec(log, report, 1, run, qrels)
    run, qrels = (file.getvalue().decode().splitlines() for file in (run, qrels))
    return pytrec_eval.parse_run(run), pytrec_eval.parse_qrel(qrels)


@pytest.mark.parametrize("fill", [True, False])
@pytest.mark.parametrize(
    "protocol", [WINDOW, {"folds": 2}, {"kind": "time_split", "folds": 3}, "last_of_each_user"]
)
def test_metrics_match_trec_eval_on_exported_files(protocol, fill):
    log, config = generate_genre_log(users=300), {"algorithm": "item_knn", "k": 4, "fill": fill}
    report = ctxrec.evaluate(log, models=[config], protocol=protocol, cutoffs=[1, 10, 1000])
    run, qrels = export_trec(log, report)
    actual = report.runs[0].metrics
    assert len(qrels) == report.runs[0].cases
    assert 0 < actual["recall"] < actual["recall@10"]
    for cutoff, suffix in [(5, ""), (1, "@1"), (10, "@10"), (1000, "@1000")]:
        names = {name: f"{trec_name}_{cutoff}" for name, trec_name in TREC_NAMES.items()}
        names["mrr"] = "recip_rank"
        truncated_run = {
            query: dict(list(scores.items())[:cutoff]) for query, scores in run.items()
        }
        expected = (
            pytrec_eval.RelevanceEvaluator(qrels, set(names.values()))
            .evaluate(truncated_run)
            .values()
        )
        for name, trec_name in names.items():
            # trec_eval skips a query with an empty ranking, which ctxrec counts as a miss.
            assert actual[name + suffix] == pytest.approx(
                sum(result[trec_name] for result in expected) / len(qrels)
            )


EVENTS = st.tuples(st.sampled_from("abcde"), st.sampled_from("pqrstuvw"), st.integers(0, 19))


@settings(max_examples=60)
@given(st.lists(EVENTS, min_size=8, max_size=40), st.booleans(), st.booleans(), st.integers(1, 9))
def test_auc_coverage_and_popularity_bias_match_reference(events, repeats, fill, n):
    log, config = create_log(*events), {"algorithm": "item_knn", "repeats": repeats, "fill": fill}
    protocol = {"kind": "window", "start": 12, "end": 20}
    try:
        report = ctxrec.evaluate(log, models=[config], protocol=protocol, n=n, cutoffs=[9])
    except NoCasesError:
        reject()
    run, qrels = export_trec(log, report)
    training_counts = Counter(item for _, item, time in events if time < 12)
    aucs = []
    recommended_items = []
    for query, targets in qrels.items():
        ranked = list(run.get(query, {}))[:n]
        recommended_items += ranked
        seen = {item for user, item, time in events if user == query[0] and time < 12}
        negatives = set(log.items.ids) - targets.keys() - (set() if repeats else seen)
        ranks = {item: ranked.index(item) if item in ranked else 99 for item in log.items.ids}
        pairs = [
            np.sign(ranks[other_item] - ranks[target])
            for target in targets
            for other_item in negatives
        ]
        aucs.append((np.mean(pairs) + 1) / 2 if pairs else 0.5)
    popularity_percentiles = [
        np.mean(
            [
                (np.sign(training_counts[item] - training_counts[other_item]) + 1) / 2
                for other_item in training_counts.elements()
            ]
        )
        for item in recommended_items
    ]
    metrics = report.runs[0].metrics
    assert metrics["auc"] == pytest.approx(np.mean(aucs))
    assert metrics["coverage"] == pytest.approx(len(set(recommended_items)) / len(log.items))
    assert metrics["popularity_bias"] == pytest.approx(np.mean(popularity_percentiles or [0]))
