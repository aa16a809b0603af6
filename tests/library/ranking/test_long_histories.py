"""Encoded history columns behave as lists do, and give the same recommendations."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctxrec
from ctxrec.ranking.filters import Filters
from ctxrec.ranking.history_columns import (
    MIN_ENCODED_LENGTH,
    EncodedColumn,
    convert_columns,
    extend_column,
)
from ctxrec.ranking.request import History, Request
from ctxrec.ranking.user_history import HistoryEvent, get_user_history, merge_events
from tests.library.helpers import DAY, START, build_log, generate_events

integers = st.lists(st.integers(0, 5), max_size=8)
bounds = st.none() | st.integers(-10, 20)


@given(integers, integers, bounds, bounds)
def test_encoded_column_equals_list(values, tail, start, stop):
    column = extend_column(EncodedColumn.from_values(values), tail)[start:stop]
    expected = (values + tail)[start:stop]
    assert list(column) == expected
    assert [column[row] for row in range(-len(column), len(column))] == 2 * expected
    converted = convert_columns([[1], column, [2]], lambda part: -np.array(part, int))
    assert converted.tolist() == [-1, *(-value for value in expected), -2]


@pytest.mark.parametrize(
    "config",
    [
        {"algorithm": "auto"},
        {"algorithm": "item_knn", "segmentation": {"factor": "device", "apply_to": "history"}},
    ],
)
def test_encoded_history_gives_the_results_of_lists(config):
    events = generate_events(0, users=8, items=300)
    long_events = generate_events(1, items=600, count=MIN_ENCODED_LENGTH + 100)
    log = build_log(events + [event | {"user_id": "long"} for event in long_events])
    model = ctxrec.fit({**config, "repeats": {"view": True}}, build_log(events))
    encoded = get_user_history(log, "long", True)
    assert isinstance(encoded.item_ids, EncodedColumn)
    decoded = History(*map(list, encoded))
    duplicate = HistoryEvent(*(column[-5] for column in decoded))
    added = [duplicate, HistoryEvent("i7", START + 190 * DAY, "purchase", None, {"device": "tv"})]
    pairs = [(encoded, decoded), (merge_events(encoded, added), merge_events(decoded, added))]
    assert len(pairs[1][0].times) == len(encoded.times) + 1
    request = Request(n=50, at=START + 200 * DAY, context={"device": "tv"})
    requests = [
        request,
        replace(request, at=START + 100 * DAY),
        replace(request, similar_to=["i3"]),
        replace(request, filters=Filters(max_impressions={"count": 1, "days": 30})),
    ]
    for pair in pairs:
        actual, expected = (
            model.recommend_batch([request, *(replace(r, history=history) for r in requests)])
            for history in pair
        )
        assert actual == expected
        assert "model" in actual[1].sources
