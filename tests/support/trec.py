"""Reads an evaluation's lists and targets back from its TREC export."""

import io
from collections import defaultdict
from urllib.parse import unquote

import ctxrec
from ctxrec.evaluation.trec import write_trec


def evaluate_and_export(log, config, protocol):
    """Returns the report, the ranking of each query, and the relevance grades of each query."""
    report = ctxrec.evaluate(log, models=[config], protocol=protocol, controls=False)
    run, qrels = io.BytesIO(), io.BytesIO()
    write_trec(log, report, 1, run, qrels)
    rankings, targets = defaultdict(list), defaultdict(dict)
    for query, _, item, *_ in map(str.split, run.getvalue().decode().splitlines()):
        rankings[query].append(unquote(item))
    for query, _, item, grade in map(str.split, qrels.getvalue().decode().splitlines()):
        targets[query][unquote(item)] = int(grade)
    return report, dict(rankings), dict(targets)
