"""Item k-NN, user k-NN and `popular`, compared with reference implementations."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

import ctxrec
from tests.library import reference_knn as reference
from tests.library.helpers import (
    DAY,
    START,
    build_log,
    generate_events,
    get_scores,
    normalize_scores,
)

APPLY_TO = st.sampled_from(["history", "matrix", "both"])
DECAYS = st.fixed_dictionaries(
    {
        "function": st.sampled_from(["exponential", "gaussian", "linear"]),
        "half_life_days": st.sampled_from([25, 60, 400]),
        "apply_to": APPLY_TO,
        "end_of_time": st.sampled_from(["user", "global"]),
    }
)
SEGMENTATIONS = st.fixed_dictionaries(
    {
        "factor": st.sampled_from(["hour", "daytime", "day_of_week", "month", "season", "device"]),
        "similarity": st.sampled_from(["cosine", "scaled", "identity", "ones"]),
        "apply_to": APPLY_TO,
        "top_items": st.sampled_from([1.0, 0.5]),
    }
)
BASE_CONFIGS = st.sampled_from(
    [
        {"algorithm": "item_knn", "k": 3},
        {"algorithm": "item_knn", "k": 50},
        {"algorithm": "item_knn", "k": 50, "normalize": False},
        {"algorithm": "user_knn", "k": 3},
        {"algorithm": "user_knn", "k": 50},
    ]
)


@settings(max_examples=150, deadline=None)
@given(
    BASE_CONFIGS,
    st.none() | DECAYS,
    st.none() | SEGMENTATIONS,
    st.integers(0, 20),
    st.integers(90, 260),
)
def test_scores_match_reference(base, decay, segmentation, seed, day):
    config = {**base, "decay": decay, "segmentation": segmentation, "fill": False}
    events, at, context = generate_events(seed), START + day * DAY + 3_600 * seed, {"device": "tv"}
    try:
        expected = reference.compute_scores(config, events, "u1", at, context)
    except reference.TopKTieError:
        reject()
    for event in events:
        if event["user_id"] == "u1" and event["timestamp"] <= at:
            expected.pop(event["item_id"], None)

    actual = get_scores(ctxrec.fit(config, build_log(events)), "u1", at=at, context=context)

    assert normalize_scores(actual) == pytest.approx(
        normalize_scores(expected), rel=1e-4, abs=1e-12
    )


def test_parallel_item_cosines_match_matrix_product():
    rng = np.random.default_rng(0)
    users = rng.integers(9_000, size=90_000)
    items = (1_500 * rng.random(90_000) ** 3).astype(int)
    matrix = csr_array((np.ones(len(users)), (users, items)))
    products = (matrix.T @ matrix).toarray()
    cosines = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    np.fill_diagonal(cosines, 0)
    log = ctxrec.Interactions.from_arrays(users, items, np.zeros(len(users)))

    model = ctxrec.fit({"algorithm": "item_knn", "k": 7, "normalize": False, "fill": False}, log)

    for item in range(0, 1_500, 13):
        actual = get_scores(model, history=[item])
        assert list(actual.values()) == pytest.approx(np.sort(cosines[item])[:-8:-1], rel=1e-5)
        expected = cosines[item, list(map(int, actual))]
        assert list(actual.values()) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("half_life", [None, 0.5, 30])
def test_popular_sums_decayed_weights(half_life):
    events = generate_events(3)
    config = {"algorithm": "popular", "half_life_days": half_life, "fill": False}
    expected = Counter()
    for event in reference.filter_positive(events):
        age = (START + 200 * DAY - event["timestamp"]) / DAY
        expected[event["item_id"]] += event["weight"] * 0.5 ** (age / (half_life or np.inf))

    scores = get_scores(ctxrec.fit(config, build_log(events)))
    assert normalize_scores(scores) == pytest.approx(normalize_scores(expected))


def test_popular_partial_fit_equals_full_fit():
    events = [event for event in generate_events(4) if event["event_type"] != "return"]
    events.append({**events[0], "item_id": "brand-new", "timestamp": START + 201 * DAY})
    config = {"algorithm": "popular", "half_life_days": 9}

    updated = ctxrec.fit(config, build_log(events[:100])).update(build_log(events[100:]))

    assert get_scores(updated) == pytest.approx(get_scores(ctxrec.fit(config, build_log(events))))


@pytest.mark.parametrize("algorithm", ["item_knn", "user_knn"])
@pytest.mark.parametrize("function", ["exponential", "gaussian"])
def test_history_decay_does_not_underflow(algorithm, function):
    decay = {"function": function, "half_life_days": 0.5, "end_of_time": "global"}
    log = build_log(generate_events(5))
    history = [{"item_id": "i1", "timestamp": START}]
    undecayed_model = ctxrec.fit({"algorithm": algorithm, "fill": False}, log)

    model = ctxrec.fit({"algorithm": algorithm, "decay": decay, "fill": False}, log)

    actual = get_scores(model, history=history, at=START + 900 * DAY)
    assert actual
    assert actual == pytest.approx(get_scores(undecayed_model, history=history))


def test_matrix_decay_does_not_underflow():
    times = [START] * 2 + [START + 365 * DAY] * 2
    log = ctxrec.Interactions.from_arrays(list("aabb"), list("wxyz"), times)
    decay = {"half_life_days": 0.5, "apply_to": "matrix", "end_of_time": "global"}

    model = ctxrec.fit({"algorithm": "item_knn", "decay": decay, "fill": False}, log)

    assert get_scores(model, history=["w"]) == pytest.approx({"x": 1})


def test_user_knn_matches_matrix_product_at_scale():
    rng = np.random.default_rng(0)
    users, items = np.arange(400_000) % 70_000, rng.integers(300, size=400_000)
    weights = {str(event_type): weight for event_type, weight in enumerate(1 + rng.random(500))}
    event_types = rng.integers(500, size=len(users))
    matrix = csr_array((np.array([*weights.values()])[event_types], (users, items)))
    norms = np.sqrt((matrix * matrix).sum(axis=1))
    log = ctxrec.Interactions.from_arrays(
        users,
        items,
        np.zeros(len(users)),
        event_types=event_types,
        settings={"event_weights": weights},
    )

    model = ctxrec.fit({"algorithm": "user_knn", "k": 9, "repeats": True, "fill": False}, log)

    for user in range(0, 70_000, 3_333):
        similarity = matrix @ matrix[[user]].toarray()[0] / norms
        similarity[user] = 0
        neighbours = np.argsort(-similarity)[:9]
        expected = similarity[neighbours] @ matrix[neighbours] / similarity[neighbours].sum()
        expected_scores = {str(item): expected[item] for item in np.flatnonzero(expected)}
        assert get_scores(model, user) == pytest.approx(expected_scores, rel=1e-5)


def test_binary_equals_fit_on_deduplicated_events():
    events = generate_events(0)
    unique_events = {(event["user_id"], event["item_id"]): event for event in events}
    config = {"algorithm": "item_knn", "k": 50, "fill": False}

    def fit_and_score(events, **overrides):
        columns = ([event[name] for event in events] for name in ("user_id", "item_id"))
        log = ctxrec.Interactions.from_arrays(*columns, np.zeros(len(events)))
        return get_scores(ctxrec.fit(config | overrides, log), history=[events[0]["item_id"]])

    expected = fit_and_score(list(unique_events.values()))
    assert fit_and_score(events, binary=True) == pytest.approx(expected)
    assert fit_and_score(events) != pytest.approx(fit_and_score(events, binary=True))
    with pytest.raises(ctxrec.InputError, match="would discard decay"):
        fit_and_score(events, binary=True, decay={"half_life_days": 1, "apply_to": "both"})
