"""Degenerate settings under which a k-NN model must equal a simpler one."""

import pytest

import ctxrec
from tests.library.helpers import (
    DAY,
    SETTINGS,
    START,
    build_log,
    generate_events,
    get_scores,
    normalize_scores,
)

EVENTS = generate_events(1)
AT = START + 201 * DAY

parametrize_algorithm = pytest.mark.parametrize("algorithm", ["item_knn", "user_knn"])
parametrize_apply_to = pytest.mark.parametrize("apply_to", ["history", "matrix", "both"])


def fit_and_score(algorithm, events=EVENTS, context=None, settings=SETTINGS, **config):
    config = {"algorithm": algorithm, "k": 50, "fill": False, **config}
    model = ctxrec.fit(config, build_log(events, settings), validate=False)
    scores = get_scores(model, "u1", at=AT, context=context)
    assert scores
    return normalize_scores(scores)


def is_close(actual, expected):
    return actual == pytest.approx(expected, rel=1e-5)


@parametrize_algorithm
@parametrize_apply_to
@pytest.mark.parametrize("function", ["exponential", "gaussian", "linear"])
@pytest.mark.parametrize("end_of_time", ["user", "global"])
def test_infinite_half_life_equals_no_decay(algorithm, apply_to, function, end_of_time):
    decay = {
        "function": function,
        "half_life_days": 1e15,
        "apply_to": apply_to,
        "end_of_time": end_of_time,
    }

    assert is_close(fit_and_score(algorithm, decay=decay), fit_and_score(algorithm))
    assert not is_close(
        fit_and_score(algorithm, decay={**decay, "half_life_days": 90}), fit_and_score(algorithm)
    )


@parametrize_algorithm
def test_exponential_history_decay_is_independent_of_end_of_time(algorithm):
    assert is_close(
        fit_and_score(algorithm, decay={"half_life_days": 20, "end_of_time": "user"}),
        fit_and_score(algorithm, decay={"half_life_days": 20, "end_of_time": "global"}),
    )


@parametrize_algorithm
@parametrize_apply_to
@pytest.mark.parametrize("similarity", ["cosine", "scaled", "identity", "ones"])
@pytest.mark.parametrize("factor", ["random", "device", "missing_key"])
def test_single_segment_equals_base_model(algorithm, apply_to, similarity, factor):
    events = [{**event, "context": {"device": "tv"}} for event in EVENTS]
    segmentation = {"factor": factor, "segments": 1, "similarity": similarity, "apply_to": apply_to}

    actual = fit_and_score(algorithm, events, {"device": "tv"}, segmentation=segmentation)

    assert is_close(actual, fit_and_score(algorithm))


@parametrize_algorithm
@parametrize_apply_to
@pytest.mark.parametrize("context", [None, {"device": "watch"}])
def test_missing_or_unknown_context_weights_segments_equally(algorithm, apply_to, context):
    segmentation = {"factor": "device", "apply_to": apply_to}

    assert is_close(
        fit_and_score(algorithm, context=context, segmentation=segmentation),
        fit_and_score(algorithm, segmentation={**segmentation, "similarity": "ones"}),
    )


@parametrize_algorithm
@parametrize_apply_to
def test_custom_matrix_is_indexed_by_label_with_targets_as_rows(algorithm, apply_to):
    custom_matrix = {"labels": ["tv", "phone", "desk"], "matrix": [[0, 1, 0], [0, 0, 1], [1, 1, 1]]}

    def score_with(similarity, device):
        segmentation = {"factor": "device", "similarity": similarity, "apply_to": apply_to}
        return fit_and_score(algorithm, context={"device": device}, segmentation=segmentation)

    assert is_close(score_with(custom_matrix, "tv"), score_with("identity", "phone"))
    assert is_close(score_with(custom_matrix, "desk"), score_with("ones", "desk"))


@parametrize_algorithm
def test_random_segments_are_determined_by_seed(algorithm):
    def score_with_seed(seed):
        return fit_and_score(algorithm, segmentation={"factor": "random", "seed": seed})

    assert is_close(score_with_seed(1), score_with_seed(1))
    assert not is_close(score_with_seed(1), score_with_seed(2))


@parametrize_algorithm
def test_weight_of_two_equals_two_events(algorithm):
    purchases = [event for event in EVENTS if event["event_type"] == "purchase"]

    assert is_close(
        fit_and_score(algorithm, settings={"event_weights": {"purchase": 2}}),
        fit_and_score(algorithm, EVENTS + purchases, settings={}),
    )


def test_infinite_window_equals_no_window():
    windowed = fit_and_score("rating_knn", window_days=1e15, previous_years=2)

    assert is_close(windowed, fit_and_score("rating_knn"))


def test_context_key_keeps_100_most_frequent_values():
    cities = [f"c{row % 100}" for row in range(200)] + ["rare", "rarer", None]
    events = [{**e, "context": {"city": c}} for e, c in zip(EVENTS, cities, strict=False)]
    events = [{**event, "event_type": "view"} for event in events]
    config = {"algorithm": "item_knn", "segmentation": {"factor": "city", "apply_to": "history"}}

    model = ctxrec.fit(config, build_log(events))

    assert set(model.similarity().labels) == {*cities[:100], "(other)", "(none)"}
    rare, rarer, unknown = (
        get_scores(model, "u1", context={"city": c}) for c in ("rare", "rarer", "?")
    )
    assert rare == rarer != unknown
