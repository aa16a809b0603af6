"""`target_event_types` under each protocol."""

import numpy as np
import pytest

import ctxrec
from tests.support.logs import create_log
from tests.support.trec import evaluate_and_export

POPULAR = {"algorithm": "popular"}
CUT, END = 200, 260
PROTOCOLS = [
    {"kind": "leave_last_out", "test_users": [f"u{n}" for n in range(20)]},
    {"kind": "last_of_each_user"},
    {"kind": "time_split", "cut": CUT},
    {"kind": "window", "start": CUT, "end": END},
]
parametrize_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda p: p["kind"])


def generate_events(seed):
    """Every event has its own item, so an item id identifies an event."""
    rng = np.random.default_rng(seed)
    types = rng.choice(["view", "view", "view", "Purchase", "purchase"], 300).tolist()
    return [(f"u{rng.integers(40)}", f"i{time}", time, types[time]) for time in range(300)]


@parametrize_protocol
@pytest.mark.parametrize("seed", range(3))
def test_targets_are_the_events_of_the_types(protocol, seed):
    events = generate_events(seed)
    purchases = [event for event in events if event[3] != "view"]
    first_times = {user: time for user, _, time, _ in reversed(events)}
    last_purchases = {u: (item, t) for u, item, t, _ in purchases if t > first_times[u]}
    expected, training_count = {
        "leave_last_out": (
            {item for user, (item, _) in last_purchases.items() if int(user[1:]) < 20},
            None,
        ),
        "last_of_each_user": (
            {item for item, _ in last_purchases.values()},
            sum(time < last_purchases.get(user, (0, np.inf))[1] for user, _, time, _ in events),
        ),
        "time_split": ({item for _, item, time, _ in purchases if time >= CUT}, CUT),
        "window": ({item for _, item, time, _ in purchases if CUT <= time < END}, CUT),
    }[protocol["kind"]]
    report, _, targets = evaluate_and_export(
        create_log(*events), POPULAR, protocol | {"target_event_types": ["PURCHASE"]}
    )
    assert {item for items in targets.values() for item in items} == expected
    assert training_count is None or report.splits[0].training_events == [training_count]


@parametrize_protocol
def test_absent_types_error_names_requested_and_actual_types(protocol):
    protocol = protocol | {"target_event_types": ["order"]}
    with pytest.raises(
        ctxrec.InputError, match=r"target_event_types: .*'order'.*'purchase', 'view'"
    ):
        ctxrec.evaluate(create_log(*generate_events(0)), models=[POPULAR], protocol=protocol)


def test_context_ablation_has_the_same_target_types():
    events = [(user, item, time * 600, type_) for user, item, time, type_ in generate_events(0)]
    protocol = {"target_event_types": ["purchase"]}
    report = ctxrec.evaluate(
        create_log(*events), models=[POPULAR], protocol=protocol, factors=["hour"]
    )
    assert report.verdict_split.cases == sum(type_ != "view" for *_, type_ in events[240:])
