"""An incrementally updated catalogue index matches a naive loop over its items."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxrec.data.catalogue import Item
from ctxrec.ranking.catalogue_index import CATEGORY_COLUMN, Catalogue
from ctxrec.ranking.filters import Selector

IDS = st.sampled_from("abcdef")
SCALARS = st.sampled_from([True, False, 0, 1, 1.0, -1, -2, 2.5, 2**60, 2**60 + 1, "1", "red", ""])
VALUES = SCALARS | st.lists(SCALARS, max_size=3)
ATTRIBUTE_NAMES = st.sampled_from(["size", "colour"])
CATEGORIES = st.lists(st.sampled_from("xyz"), max_size=3)
TIMESTAMPS = st.none() | st.sampled_from([1.0, 2.0, 3.0])
ITEMS = st.builds(
    Item,
    item_id=IDS,
    title=st.none() | st.sampled_from(["Tent", "Stove"]),
    categories=CATEGORIES,
    attributes=st.dictionaries(ATTRIBUTE_NAMES, VALUES),
    available=st.booleans(),
    available_from=TIMESTAMPS,
    available_until=TIMESTAMPS,
)
CONDITIONS = VALUES | st.sampled_from([{"min": 1}, {"max": 0}, {"min": -1, "max": 2.5}])
WHERE = st.dictionaries(
    ATTRIBUTE_NAMES, CONDITIONS | st.fixed_dictionaries({"not": CONDITIONS}), min_size=1
)
UPDATES = st.lists(st.tuples(st.lists(ITEMS, max_size=5), st.lists(IDS, max_size=2)), max_size=4)


def to_list(value):
    return value if isinstance(value, list) else [value]


def matches_condition(values, condition):
    if isinstance(condition, dict) and "not" in condition:
        return not matches_condition(values, condition["not"])
    if isinstance(condition, dict):
        low, high = condition.get("min", -math.inf), condition.get("max", math.inf)
        return any(type(value) in (int, float) and low <= value <= high for value in values)
    return any(
        value == expected and isinstance(value, bool) == isinstance(expected, bool)
        for value in values
        for expected in to_list(condition)
    )


def assert_matches_reference(catalogue, items, where, categories):
    entries = [items.get(item_id) for item_id in catalogue.ids]
    assert set(items) <= set(catalogue.ids)
    assert catalogue.get_titles([*catalogue.ids, "?"]) == [e and e.title for e in [*entries, None]]
    assert catalogue.match(Selector(where=where, categories=categories)).tolist() == [
        entry is not None
        and (not categories or bool(set(categories) & set(entry.categories)))
        and all(
            matches_condition(to_list(entry.attributes.get(name, [])), term)
            for name, term in where.items()
        )
        for entry in entries
    ]
    for at in (0.5, 1, 2, 3):
        assert catalogue.get_availability_mask(at).tolist() == [
            e is None
            or (e.available and (e.available_from or 0) <= at < (e.available_until or math.inf))
            for e in entries
        ]
    timestamps = {
        timestamp
        for e in items.values()
        if e.available
        for timestamp in (e.available_from, e.available_until)
    }
    assert catalogue.availability_changes == sorted(timestamps - {None})
    rows = catalogue.get_value_matrix(
        CATEGORY_COLUMN, np.arange(len(entries), dtype=np.int32), len(entries)
    )
    assert np.diff(rows.indptr).tolist() == [len(set(e.categories)) if e else 0 for e in entries]


@settings(max_examples=100)
@given(st.lists(ITEMS, max_size=6), UPDATES, WHERE, CATEGORIES)
def test_every_catalogue_version_matches_reference(initial_items, updates, where, categories):
    states = [(Catalogue(initial_items), {item.item_id: item for item in initial_items})]
    for added, removed in updates:
        catalogue, items = states[-1]
        items = {item_id: item for item_id, item in items.items() if item_id not in removed}
        items |= {item.item_id: item for item in added}
        states.append((catalogue.with_changes(added, removed), items))
    for catalogue, items in states:
        assert_matches_reference(catalogue, items, where, categories)
