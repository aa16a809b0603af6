"""Histories given as data frames, and filters with names that the catalogue lacks."""

import warnings
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pytest

import ctxrec
from ctxrec.data.catalogue import Item
from ctxrec.ranking.filter_warnings import FilterWarning


@pytest.fixture(scope="module")
def model():
    items = ["tent", "mat", "tent", "lamp", *["book", "pen"] * 3]
    log = {"user": list("aabbccddee"), "item": items, "time": [1_700_000_000] * 10}
    entry = {"item_id": "mat", "categories": ["Camping > Beds"], "attributes": {"price": 30}}
    return ctxrec.fit({"algorithm": "item_knn"}, log).with_items([entry])


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pa.table, dict])
def test_history_frame_equals_list_of_events(model, create_frame):
    columns = {"StockCode": ["tent", "book"], "date": ["2024-03-15", "2024-03-17"]}
    expected = model.recommend(history=["tent"], at="2024-03-16")
    assert expected[0].source == "model"
    assert model.recommend(history=create_frame(columns), at="2024-03-16") == expected
    columns = {"user_id": ["z"], "item_id": ["tent"]}
    assert model.recommend(history=create_frame(columns), at="2024-03-16") == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"user": ["a", "b"], "item": ["tent", "mat"]}, "'user' has 2 users"),
        ({"item": ["tent", "mat", None], "rating": [1, 2, 3]}, "row 3: item_id is empty"),
        ({"thing": ["tent"]}, "no column was found for item_id"),
    ],
)
def test_invalid_history_frame_is_rejected(model, columns, message):
    with pytest.raises(ctxrec.InputError, match=message):
        model.recommend(history=pd.DataFrame(columns))


def test_frame_is_rejected_as_list_of_ids(model):
    with pytest.raises(ctxrec.InputError, match="not a data frame"):
        model.recommend(exclude=pd.DataFrame({"item": ["tent"]}))


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"where": {"prise": {"max": 50}}}, "attribute 'prise'; did you mean 'price'"),
        ({"categories": ["camping"]}, "category 'camping'; did you mean 'Camping'"),
        ({"categories": ["Toys"]}, "category 'Toys'$"),
    ],
)
def test_unknown_filter_name_is_reported(model, filters, message):
    with pytest.warns(FilterWarning, match=message):
        assert model.recommend(filters=filters) == []


def test_valid_filter_without_matches_does_not_warn(model):
    with warnings.catch_warnings(action="error"):
        assert model.recommend(filters={"categories": ["Camping"], "where": {"price": 1}}) == []


def test_renamed_category_is_reported(model):
    catalogue = model.catalogue.with_changes([Item(item_id="mat", categories=["CAMPING"])])
    with pytest.warns(FilterWarning, match="did you mean 'CAMPING'"):
        replace(model, catalogue=catalogue).recommend(filters={"categories": ["Camping"]})
