"""Pins, caps and diversity against a reference that works on the unfiltered ranking."""

import math
from collections import Counter
from datetime import date
from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctxrec
from ctxrec.ranking.filters import Filters
from ctxrec.ranking.request import Request
from ctxrec.ranking.user_history import get_user_history
from tests.library.helpers import build_log, generate_events, get_item_ids

ITEM_COUNT = 150
CATALOGUE = {
    f"i{n}": {
        "item_id": f"i{n}",
        "categories": [f"c{n % 9}"],
        "attributes": {"brand": [n % 5, n % 7]} | ({"parent": n // 3} if n % 10 else {}),
        "available": n != 4,
    }
    for n in range(ITEM_COUNT)
}
ALGORITHMS = ["item_knn", "popular", "rating_knn"]


@cache
def fit_model(algorithm):
    events = generate_events(0, users=60, items=ITEM_COUNT, count=900)
    log = build_log([event | {"event_type": "view"} for event in events])
    return ctxrec.fit({"algorithm": algorithm}, log).with_items(CATALOGUE.values())


def list_groups(item_id, rules):
    """Returns {(attribute, value): cap} for the capped groups of an item."""
    item, groups = CATALOGUE.get(item_id, {"attributes": {}, "categories": []}), {}
    for name, cap in rules["max_per_attribute"].items():
        values = item["attributes"].get(name, [])
        groups |= {(name, each): cap for each in (values if isinstance(values, list) else [values])}
    if cap := rules.get("max_per_category"):
        groups |= {(None, category): cap for category in item["categories"]}
    return groups


@cache
def compute_similarities():
    """Returns the cosine of each pair of catalogue ids."""
    catalogue = fit_model("popular").catalogue
    rows = np.arange(ITEM_COUNT, dtype=np.int32)
    by_terms = catalogue.content.compute_term_similarities(rows, rows)
    return {
        (f"i{a}", f"i{b}"): (float(by_terms[a, b]) + (a % 9 == b % 9)) / 2
        for a, b in product(range(ITEM_COUNT), repeat=2)
    }


def compute_reference_list(ranking, rules, n):
    pins = sorted((pin["position"], pin["item_id"]) for pin in rules["pins"])
    pins = [pin for pin in pins if pin[1] != "i4"]
    counts = Counter(
        group
        for position, item_id in pins
        for group in list_groups(item_id, rules)
        if group[0] or position <= n
    )
    remaining = [entry for entry in ranking if entry.item_id not in dict(pins).values()]
    selected, diversity = [], rules["diversity"]

    def compute_cost(rank):
        pairs = product([remaining[rank].item_id], selected[-10:])
        similarity = sum(compute_similarities().get(pair, 0) for pair in pairs)
        return (1 - diversity) * math.sqrt(rank / 100) + diversity * similarity

    while len(selected) < n:
        remaining = [
            entry
            for entry in remaining
            if all(counts[group] < cap for group, cap in list_groups(entry.item_id, rules).items())
        ]
        if pins and (pins[0][0] <= len(selected) + 1 or not remaining):
            selected.append(pins.pop(0)[1])
        elif remaining:
            window_length = sum(entry.source == remaining[0].source for entry in remaining[:100])
            selected.append(remaining.pop(min(range(window_length), key=compute_cost)).item_id)
            counts.update(list(list_groups(selected[-1], rules)))
        else:
            break
    return selected


PINS = st.lists(
    st.fixed_dictionaries(
        {
            "item_id": st.sampled_from(["launch", *(f"i{n}" for n in range(12))]),
            "position": st.integers(1, 25),
        }
    ),
    max_size=4,
    unique_by=(lambda pin: pin["item_id"], lambda pin: pin["position"]),
)
CROSS_PAGE_RULES = {
    "pins": PINS,
    "max_per_attribute": st.dictionaries(st.sampled_from(["brand", "parent"]), st.integers(1, 6)),
    "diversity": st.sampled_from([0, 0.13, 0.41, 0.9]),
}
USERS = st.sampled_from(["u1", "u2", "u3", "unknown"])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=25)
@given(
    rules=st.fixed_dictionaries(CROSS_PAGE_RULES, optional={"max_per_category": st.integers(1, 3)}),
    user_id=USERS,
    n=st.integers(1, 30),
)
def test_list_batch_explanations_and_why_not_match_reference(algorithm, rules, user_id, n):
    model = fit_model(algorithm)
    expected = compute_reference_list(model.recommend(user_id, 500), rules, n)
    actual = model.recommend(user_id, n, filters=rules, explain=True)
    assert get_item_ids(actual) == expected
    table = model.recommend_many(["u9", user_id], n, filters=rules).to_pylist()
    assert [(row["item_id"], row["source"]) for row in table if row["user_id"] == user_id] == [
        (entry.item_id, entry.source) for entry in actual
    ]
    pinned_ids = {pin["item_id"] for pin in rules["pins"]}
    request = create_request(model, user_id, rules, n=n)
    for rank, entry in enumerate(actual, 1):
        assert (entry.source == "pinned") == (entry.item_id in pinned_ids)
        assert sum(reason["contribution"] for reason in entry.because) == pytest.approx(entry.score)
        if rank == len(actual) or entry.source == "pinned":
            assert model.why_not(request, entry.item_id) == ("recommended", rank)


def create_request(model, user_id, rules, **fields):
    history = get_user_history(model.log, user_id, True)
    return Request(user_id, history, filters=Filters.model_validate(rules), **fields)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=25)
@given(rules=st.fixed_dictionaries(CROSS_PAGE_RULES), user_id=USERS, n=st.integers(1, 9))
def test_pages_concatenate_to_the_long_list(algorithm, rules, user_id, n):
    model, served = fit_model(algorithm), []
    for _ in range(4):
        [page] = model.recommend_batch([create_request(model, user_id, rules, n=n, served=served)])
        served = served + page.item_ids
    assert served == get_item_ids(model.recommend(user_id, 4 * n, filters=rules))


@pytest.mark.parametrize(
    ("options", "is_included"),
    [
        ({"history": ["i7"]}, True),
        ({"history": ["i7"], "exclude_event_types": ["view"]}, False),
        ({"history": [{"item_id": "i7", "event_type": "dislike"}]}, False),
        ({"exclude": ["i7"]}, False),
        ({"similar_to": ["i7"]}, False),
        ({"candidates": ["i1", "i2"]}, False),
        ({"candidates": ["i1", "i7"]}, True),
        ({"categories": ["c1"]}, False),
        ({"categories": ["c1", "c7"]}, True),
    ],
)
def test_pin_obeys_filters_and_exclusions_but_not_repeats(options, is_included):
    options = dict(options)
    rules = {
        "pins": [{"item_id": "i7", "position": 2}],
        "categories": options.pop("categories", []),
    }
    item_ids = get_item_ids(fit_model("item_knn").recommend(filters=rules, **options))
    assert item_ids[1] == "i7" if is_included else "i7" not in item_ids


def test_pins_follow_their_schedule_in_the_time_zone_of_the_log():
    pins = [
        {"item_id": "spring", "position": 1, "from": date(2030, 3, 1), "until": "2030-06-01"},
        {"item_id": 7, "position": 1, "from": "2030-05-31T22:00Z"},
    ]
    times = ["2030-02-28T22:59Z", "2030-02-28T23:00Z", "2030-05-31T21:59Z", "2030-05-31T22:00Z"]
    model = fit_model("popular")
    first_ids = [model.recommend(at=at, filters={"pins": pins})[0].item_id for at in times]
    assert first_ids == [model.recommend()[0].item_id, "spring", "spring", "7"]


@pytest.mark.parametrize(
    ("second_pin", "message"),
    [
        ({"item_id": "b", "position": 1}, "entries 0 and 1 both have position 1"),
        ({"item_id": "a", "position": 2, "until": "2031-01-01"}, "both have item_id 'a'"),
        ({"item_id": "b", "position": 2, "from": 9, "until": 9}, "until must be later"),
        ({"item_id": "b", "position": 2, "from": "soon"}, "'soon' is not a time"),
        ({"item_id": "b", "position": 0}, "pins.1.position"),
    ],
)
def test_invalid_pins_are_rejected(second_pin, message):
    with pytest.raises(ctxrec.InputError, match=message):
        fit_model("popular").recommend(
            filters={"pins": [{"item_id": "a", "position": 1}, second_pin]}
        )
