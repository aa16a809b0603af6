"""How many folds `leave_last_out` draws, and how they affect confidence intervals."""

import pytest

import ctxrec
from tests.support.logs import create_log, generate_genre_log
from tests.support.trec import evaluate_and_export

POPULAR = {"algorithm": "popular"}


def create_two_event_log(user_count):
    events = [
        (f"u{n}", f"i{n * (step + 1) % 9}", step) for n in range(user_count) for step in (0, 1)
    ]
    return create_log(*events)


@pytest.mark.parametrize(
    ("user_count", "protocol", "fold_count", "case_count"),
    [
        (3, {}, 3, 3),
        (1_083, {}, 10, 1_080),
        (1_086, {}, 10, 1_086),
        (7_000, {}, 3, 2_100),
        (20_000, {}, 1, 2_000),
        (1_000, {"test_ratio": 0.01}, 20, 200),
        (1_000, {"test_ratio": 0.9}, 1, 900),
        (1_000, {"max_cases": 350}, 3, 300),
        (1_000, {"max_cases": 50}, 1, 50),
        (1_000, {"folds": 1}, 1, 100),
        (1_000, {"folds": 4, "disjoint": True}, 4, 400),
        (1_000, {"test_users": ["u1", "u2"]}, 1, 2),
    ],
)
def test_folds_are_drawn_until_there_are_enough_cases(user_count, protocol, fold_count, case_count):
    report = ctxrec.evaluate(create_two_event_log(user_count), models=[POPULAR], protocol=protocol)
    [split] = report.splits
    assert (split.protocol.folds, split.cases, split.users) == (fold_count, case_count, case_count)


def test_too_many_disjoint_folds_error_names_the_cause():
    protocol = {"folds": 11, "disjoint": True}
    with pytest.raises(ctxrec.InputError, match=r"fold 11 .*disjoint folds hold every"):
        ctxrec.evaluate(create_two_event_log(100), models=[POPULAR], protocol=protocol)


def test_stored_plan_and_resolved_protocol_repeat_the_evaluation():
    log = generate_genre_log(users=100)
    report, _, targets = evaluate_and_export(log, POPULAR, {})
    assert len({query.split(":")[0] for query in targets}) == report.runs[0].cases > 90
    stored = report.model_dump(mode="json")
    for overrides in ({}, {"protocol": stored["splits"][0]["protocol"]}):
        assert ctxrec.evaluate(log, stored["plan"], **overrides).runs == report.runs


def test_single_default_fold_shares_checkpoints_with_explicit_one(tmp_path):
    log = create_two_event_log(20_000)
    for protocol in ({"folds": 1}, {}):
        ctxrec.evaluate(log, models=[POPULAR], protocol=protocol, store=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


def test_redrawn_users_do_not_narrow_the_interval():
    def compute_width(**protocol):
        report = ctxrec.evaluate(log, models=[POPULAR], protocol={"test_ratio": 0.5, **protocol})
        low, high = report.runs[0].intervals["recall"]
        return high - low

    # Five items are far more popular than the rest, so every fold has the same ranking.
    items = [f"top{n % 5}" if n % 3 else f"rare{n}" for n in range(800)]
    log = create_log(*((f"u{n // 2}", item, n) for n, item in enumerate(items)))
    # Ten independent cases per user would divide the width by three.
    assert compute_width(folds=20) > 0.9 * compute_width()
