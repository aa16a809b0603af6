"""`updates`: a model that follows the test period of a time split."""

from dataclasses import replace

import numpy as np
import pytest

import ctxrec
from tests.support.logs import DAY, START, create_log, generate_genre_log
from tests.support.trec import evaluate_and_export

CUT = START + 60 * DAY
TRENDING = {"algorithm": "popular", "half_life_days": 1}


def generate_news_events(seed):
    """Returns (user, item, time) tuples with tied times, and items that are read for three days."""
    rng = np.random.default_rng(seed)
    days = np.sort(rng.integers(160, size=500)) / 2
    return [
        (f"u{rng.integers(60)}", f"i{int(day) + rng.integers(3)}", START + day * DAY)
        for day in days.tolist()
    ]


@pytest.mark.parametrize(
    ("config", "update_count"),
    [
        (TRENDING, 1),
        (TRENDING, 7),
        (TRENDING, 1_000),
        ({"algorithm": "user_knn"}, 4),
        ({"algorithm": "auto"}, 4),
    ],
)
def test_rankings_equal_those_of_model_updated_with_earlier_events(config, update_count):
    events = generate_news_events(seed=update_count)
    protocol = {"kind": "time_split", "cut": CUT, "updates": update_count}
    report, rankings, targets = evaluate_and_export(create_log(*events), config, protocol)

    test_events = sorted((e for e in events if e[2] >= CUT), key=lambda e: (e[2], e[0]))
    update_times = {
        test_events[index * len(test_events) // (update_count + 1)][2]
        for index in range(1, update_count + 1)
    }
    model = replace(ctxrec.fit(config, create_log(*(e for e in events if e[2] < CUT))), log=None)
    model_time, hits = CUT, []
    for number, (user, item, time) in enumerate(test_events, 1):
        if time in update_times and (added := [e for e in events if model_time <= e[2] < time]):
            model, model_time = model.update(create_log(*added)), time
        history = [{"item_id": i, "timestamp": t} for u, i, t in events if u == user and t < time]
        expected = [each.item_id for each in model.recommend(user, 5, at=time, history=history)]
        assert rankings[f"{user}:1:{number}"] == expected
        assert list(targets[f"{user}:1:{number}"]) == [item]
        hits.append(item in expected)
    assert report.runs[0].metrics["recall"] == pytest.approx(np.mean(hits))


def test_update_excludes_the_target_and_later_events():
    """Each test item occurs at one time only, so any hit is a leak."""
    training = [(f"u{n}", "old", n) for n in range(5)]
    test = [(f"v{n}-{copy}", f"new{n}", 10 + n) for n in range(30) for copy in range(3)]
    protocol = {"kind": "time_split", "cut": 10, "updates": 1_000, "folds": 2}
    report = ctxrec.evaluate(
        create_log(*training, *test), models=[TRENDING], protocol=protocol, n=50
    )
    assert report.runs[0].metrics["recall"] == 0
    assert report.runs[0].metrics["coverage"] > 0.7


def test_swept_updates_score_the_same_sampled_cases():
    protocol = {"kind": "time_split", "cut": CUT, "max_cases": 80}
    log, grid = create_log(*generate_news_events(0)), {"protocol.updates": [0, 20]}
    report = ctxrec.evaluate(log, models=[TRENDING], protocol=protocol, grid=grid)
    frozen, updated = (split.model_dump(exclude={"protocol"}) for split in report.splits)
    assert frozen == updated
    [frozen], [updated] = (report.rows([f"protocol.updates={count}"]) for count in (0, 20))
    assert updated["recall.low"] > frozen["recall.high"]


def test_default_fields_are_omitted_from_report():
    report = ctxrec.evaluate(generate_genre_log(users=40), models=[TRENDING], protocol="time_split")
    for field in ("updates", "target_event_types"):
        assert field not in report.model_dump_json()
