"""The train/test split of each protocol, and the absence of target leakage."""

from dataclasses import replace

import numpy as np
import pytest

import ctxrec
from ctxrec.data.vocabulary import Vocabulary
from tests.support.logs import (
    CONFIGS,
    DAY,
    START,
    create_log,
    generate_genre_columns,
    generate_genre_log,
)
from tests.support.trec import evaluate_and_export

POPULAR = {"algorithm": "popular"}
CUT = START + 500 * DAY
PROTOCOLS = [
    {"kind": "leave_last_out", "test_ratio": 0.3, "folds": 1},
    {"kind": "last_of_each_user"},
    {"kind": "time_split", "cut": CUT},
    {"kind": "window", "start": CUT, "end": CUT + 100 * DAY},
]
parametrize_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda p: p["kind"])


def compute_reference_split(log, protocol, test_users):
    """Returns the training rows, and the (user id, history rows, target row) of each test case."""
    kind, training, cases = protocol["kind"], [], []
    for user, user_id in enumerate(log.users.ids):
        rows = list(range(log.indptr[user], log.indptr[user + 1]))
        before = [row for row in rows if log.time[row] < CUT]
        if kind == "time_split":
            training += before
            for row in rows[len(before) :]:
                cases.append((user_id, [r for r in rows if log.time[r] < log.time[row]], row))
        elif kind == "window":
            training += before
            if any(CUT <= log.time[row] < protocol["end"] for row in rows):
                cases.append((user_id, before, None))
        elif len(rows) > 1 and (kind == "last_of_each_user" or user_id in test_users):
            training += rows[:-1] if kind == "last_of_each_user" else []
            cases.append((user_id, rows[:-1], rows[-1]))
        elif len(rows) > 1 or kind == "last_of_each_user":
            training += rows
    return training, cases


def to_events(log, rows):
    devices = log.context["device"].to_strings()
    return [
        {
            "item_id": log.items.ids[log.item[row]],
            "timestamp": log.time[row],
            "rating": float(log.rating[row]),
            "context": {"device": devices[row]},
        }
        for row in rows
    ]


@parametrize_protocol
@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["algorithm"])
def test_rankings_equal_those_of_model_fitted_on_training_events(protocol, config):
    log = generate_genre_log(users=70, sessions=2)
    report, rankings, targets = evaluate_and_export(log, config, protocol)
    training, cases = compute_reference_split(
        log, protocol, {query.split(":")[0] for query in targets}
    )
    events = to_events(log, training)
    training_log = ctxrec.Interactions.from_arrays(
        [log.users.ids[user] for user in log.user[training]],
        [event["item_id"] for event in events],
        log.time[training],
        ratings=log.rating[training],
        context={"device": [event["context"]["device"] for event in events]},
    )
    model, recalls = replace(ctxrec.fit(config, training_log), log=None), []
    assert report.runs[0].cases == len(cases)
    assert report.splits[0].training_events == [len(training_log)]
    for case_number, (user_id, history, row) in enumerate(cases, 1):
        target = {"timestamp": CUT, "context": {}} if row is None else to_events(log, [row])[0]
        request = {"at": target["timestamp"], "context": target["context"]}
        served = model.recommend(user_id, 5, history=to_events(log, history), **request)
        query, served = f"{user_id}:1:{case_number}", [entry.item_id for entry in served]
        assert rankings.get(query, []) == served
        assert row is None or list(targets[query]) == [target["item_id"]]
        recalls.append(len(targets[query].keys() & served) / len(targets[query]))
    assert report.runs[0].metrics["recall"] == pytest.approx(np.mean(recalls))


@parametrize_protocol
@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config["algorithm"])
def test_rankings_are_independent_of_targets(protocol, config):
    """Under time_split, a target is in the history of its own user's later cases only."""
    log = generate_genre_log(users=150)
    _, rankings, targets = evaluate_and_export(log, config, protocol)
    test_users = {query.split(":")[0] for query in targets}
    _, cases = compute_reference_split(log, protocol, test_users)
    rows = [row for *_, row in cases]
    if protocol["kind"] == "window":
        rows = np.flatnonzero(log.time >= CUT)
    # Replace half of the targets with a known item, and half with a new item at index 0.
    item, rating = log.item + 1, log.rating.copy()
    item[rows], rating[rows] = np.arange(len(rows)) % 2 * 7, 5
    items = Vocabulary(["brand new", *log.items.ids])
    changed = replace(log, item=item, rating=rating, items=items, item_count=len(items))
    _, new_rankings, new_targets = evaluate_and_export(changed, config, protocol)

    unaffected_queries = [
        f"{user_id}:1:{case_number}"
        for case_number, (user_id, history, _) in enumerate(cases, 1)
        if not set(history) & set(rows)
    ]
    assert new_targets != targets
    assert sum(query in rankings for query in unaffected_queries) > 20
    actual = [new_rankings.get(query) for query in unaffected_queries]
    assert actual == [rankings.get(query) for query in unaffected_queries]
    assert (len(unaffected_queries) < len(cases)) == (protocol["kind"] == "time_split")


def test_target_is_last_positive_interaction_and_later_events_are_held_out():
    log = create_log(
        *[("a", "x", 1), ("a", "y", 2), ("a", "tied", 2), ("a", "tied", 3, "return")],
        *[("b", "x", 1), ("b", "y", 2), ("b", "x", 3), ("b", "seen", 4, "impression")],
        *[("c", "x", 1), ("d", "x", 1, "dislike"), ("d", "y", 2, "dislike")],
        event_weights={"impression": 0},
    )
    report, rankings, targets = evaluate_and_export(log, POPULAR, "last_of_each_user")
    assert (targets, rankings) == ({"a:1:1": {"tied": 1}, "b:1:2": {"x": 1}}, {})
    split = report.splits[0]
    assert (split.tied, split.repeats, split.unknown, split.training_events) == (1, 1, 1, [7])
    assert sorted(split.left_out.values()) == [2, 2]
    assert (report.runs[0].cases, report.runs[0].metrics["recall"]) == (2, 0)
    with_repeats = ctxrec.evaluate(
        log, models=[POPULAR | {"repeats": True}], protocol="last_of_each_user"
    )
    assert (with_repeats.runs[0].metrics["recall"], with_repeats.runs[0].unreachable) == (0.5, 0)


def test_window_relevance_is_latest_rating_in_window():
    log = create_log(
        *[("a", "old", 9, "view", 5), ("a", "x", 10, "view", 5), ("a", "x", 11, "view", 2.5)],
        *[("a", "x", 12), ("a", "unrated", 13), ("a", "late", 20), ("a", "zero", 14, "view", 0)],
        *[("b", "y", 12), ("b", "y", 13, "return"), ("new user", "a/b ü", 15)],
    )
    report, _, targets = evaluate_and_export(
        log, POPULAR, {"kind": "window", "start": 10, "end": 20}
    )
    assert targets == {"a:1:1": {"x": 5, "unrated": 2}, "new%20user:1:2": {"a/b ü": 2}}
    assert report.splits[0].cases_by_history_length == {"0": 1, "1": 1}


def test_test_users_selects_held_out_users():
    protocol = {"test_users": ["u1", "u2", "unknown"]}
    report, _, targets = evaluate_and_export(generate_genre_log(users=30), POPULAR, protocol)
    assert list(targets) == ["u1:1:1", "u2:1:2"]
    assert report.splits[0].left_out["test_users that the log lacks"] == 1


def test_folds_use_consecutive_seeds_or_rolling_cuts():
    log = generate_genre_log(users=400)

    def evaluate_protocol(**protocol):
        return ctxrec.evaluate(log, models=[POPULAR], protocol=protocol)

    single_fold_recalls = [
        evaluate_protocol(seed=seed, folds=1).runs[0].metrics["recall"] for seed in (4, 5, 6)
    ]
    assert evaluate_protocol(seed=4, folds=3).runs[0].by_fold == single_fold_recalls
    assert len(set(single_fold_recalls)) > 1

    single_cut, rolling = (
        evaluate_protocol(kind="time_split", folds=folds).splits[0] for folds in (1, 4)
    )
    assert rolling.cases == single_cut.cases == round(len(log) / 10)
    assert (rolling.cuts[0], sorted(set(rolling.cuts))) == (single_cut.cuts[0], rolling.cuts)
    assert np.diff(rolling.training_events) == pytest.approx(single_cut.cases / 4, abs=1)
    assert not [note for note in single_cut.notes if "later events" in note]
    assert [note for note in evaluate_protocol().splits[0].notes if "later events" in note]

    sampled = evaluate_protocol(kind="time_split", max_cases=50).splits[0]
    assert sampled.cases == 50
    assert sampled.left_out == {"cases beyond max_cases": single_cut.cases - 50}


def test_report_is_independent_of_event_order_without_ties():
    columns = generate_genre_columns(users=200)
    columns["timestamps"] = columns["timestamps"] + np.arange(len(columns["user_ids"])) / 1e4
    del columns["context"]
    logs = [
        ctxrec.Interactions.from_arrays(
            **{name: column[::step] for name, column in columns.items()}
        )
        for step in (1, -1)
    ]
    forward_report, reversed_report = (
        ctxrec.evaluate(log, models=[{"algorithm": "item_knn"}]) for log in logs
    )
    assert forward_report.runs == reversed_report.runs
    assert forward_report.data == reversed_report.data


@pytest.mark.parametrize(
    ("events", "protocol", "message"),
    [
        ([("a", "x", 1), ("b", "x", 2)], "leave_last_out", "no cases.*users with one event: 2"),
        ([("a", "x", 1), ("a", "y", 2)], "leave_last_out", "no training events.*held out"),
        ([("a", "x", 1)], "last_of_each_user", "no cases"),
        ([("a", "x", 1), ("a", "y", 1)], "time_split", "no training events.*log runs from"),
        ([("a", "x", 1)], {"kind": "time_split", "cut": "2020-01-01"}, "no cases.*1970"),
        ([("a", "x", 1)], {"kind": "window", "start": 5, "end": 9}, "no cases.*log runs from"),
        ([("a", "x", 1)], {"kind": "window", "start": 9, "end": 5}, "end must come after"),
        ([("a", "x", 1)], {"kind": "window", "start": "soon", "end": 5}, "protocol.start"),
    ],
)
def test_empty_split_error_names_the_cause(events, protocol, message):
    with pytest.raises(ctxrec.InputError, match=message):
        ctxrec.evaluate(create_log(*events), protocol=protocol)
