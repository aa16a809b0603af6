"""Nested lists in any layout, with a reference implementation of expansion and merging."""

import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxrec.data.users import resolve_merges
from ctxrec.errors import InputError
from ctxrec.limits import MAX_NESTED_LIST_LENGTH
from tests.support.exports import to_csv, to_json_lines

IDS = st.text('ab07é,"|:;[{ ', max_size=4).map("x{}y".format)
SESSIONS = st.lists(
    st.fixed_dictionaries(
        {
            "user_id": st.none() | IDS,
            "anonymous_id": IDS.map("v{}".format),
            "events": st.lists(
                st.fixed_dictionaries({"sku": IDS, "ts": st.integers(10**9, 16 * 10**8)}),
                max_size=4,
            ),
        }
    ),
    min_size=1,
    max_size=6,
).filter(lambda sessions: any(session["events"] for session in sessions))
WRITERS = [
    to_json_lines,
    lambda rows: json.dumps({"data": rows}, indent=1),
    lambda rows: to_csv([row | {"events": json.dumps(row["events"])} for row in rows]),
    pa.Table.from_pylist,
]


def list_pairs(result):
    return [(event["user_id"], event["item_id"]) for event in result.events]


@settings(max_examples=40)
@given(SESSIONS, st.sampled_from(WRITERS))
def test_every_format_gives_one_event_per_element(load, sessions, write):
    result = load(write(sessions))
    assert [(e["user_id"], e["item_id"], e["timestamp"]) for e in result.events] == [
        (session["user_id"] or session["anonymous_id"], event["sku"], event["ts"])
        for session in sessions
        for event in session["events"]
    ]
    assert result.summary.skipped == sum(not session["events"] for session in sessions)
    linked = [(s["anonymous_id"], s["user_id"]) for s in sessions if s["user_id"]]
    assert (result.merges, result.rejected) == (dict(reversed(linked)), {})


@given(st.dictionaries(st.sampled_from("abcdef"), st.sampled_from("abcdef")), st.integers(0, 6))
def test_merges_match_sequential_merging_however_they_are_split(merges, split):
    expected = {}
    for source, target in merges.items():
        target = expected.get(target, target)
        if source != target:
            expected = {k: target if v == source else v for k, v in expected.items()}
            expected[source] = target
    pairs = list(merges.items())
    stored = resolve_merges(dict(pairs[:split]), {})
    added = resolve_merges(dict(pairs[split:]), stored)
    assert {k: added.get(v, v) for k, v in stored.items()} | added == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"items": ["a", "b"]},
        {"products": [{"id": "a"}, {"id": "b"}]},
        {"cart": {"items": [{"product": {"id": "a"}}, {"product": {"id": "b"}}]}},
        {"orders": [{"items": [{"sku": "a"}]}, {"items": []}, {"items": [{"sku": "b"}]}]},
    ],
)
def test_list_shapes(load, fields):
    result = load(json.dumps({"user_id": "u"} | fields))
    assert (list_pairs(result), result.rejected) == ([("u", "a"), ("u", "b")], {})


def test_list_may_first_have_elements_after_the_first_chunk(load):
    empty = '{"user_id": "u", "items": []}\n'
    result = load(empty * 26_000 + '{"user_id": "v", "items": [{"sku": "a"}]}\n')
    assert (list_pairs(result), result.line_numbers) == ([("v", "a")], [26_001])


def test_list_beside_an_item_or_in_a_catalogue_is_not_expanded(load):
    event = {"user_id": "u", "item_id": "a", "shown": [{"item_id": "b"}]}
    assert list_pairs(load(to_json_lines([event] * 2))) == [("u", "a")] * 2
    products = [{"id": name, "title": name, "variants": [{"sku": "s"}]} for name in "ab"]
    assert [item["item_id"] for item in load(to_json_lines(products)).items] == ["a", "b"]


def test_several_lists_name_the_option(load):
    text = json.dumps({"user_id": "u", "viewed": [{"sku": "a"}], "bought": [{"sku": "b"}]})
    with pytest.raises(InputError, match=r"'viewed', 'bought'.*`list_column`"):
        load(text)
    assert list_pairs(load(text, list_column="bought")) == [("u", "b")]
    with pytest.raises(InputError, match="there is no list 'sold'"):
        load(text, list_column="sold")


def test_invalid_lists_are_reported_with_their_lines(load):
    lists = [
        [{"sku": name} for name in "abcdefg"],
        [{"sku": "h"}, {"sku": None}, {"sku": True}],
        "[{",
        7,
        ["x"] * (MAX_NESTED_LIST_LENGTH + 1),
    ]
    rows = [{"user_id": "u", "items": items} for items in lists]
    rows.append({"user_id": "u", "note": "n" * 50_000, "items": ["x"] * 1_000})
    result = load(to_json_lines(rows))
    assert [item_id for _, item_id in list_pairs(result)] == list("abcdefgh")
    assert result.summary.rejected == 6
    assert result.rejected | {2: ""} == {
        2: "",
        3: "the list 'items' is not valid JSON: '[{'",
        4: "the list 'items' is not a list: 7",
        5: "the list 'items' has 10,001 elements, over the limit of 10,000",
        6: "the list 'items' expands its row to more than 16 MiB",
    }
