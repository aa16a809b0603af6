"""User attributes from files, data frames and dicts."""

import pyarrow as pa
import pytest

import ctxrec
from ctxrec.inputs import to_user_attributes

EXPECTED = {"7": {"country": "DE", "age": 34}, "8": {"country": "FR"}}


def test_every_source_gives_same_attributes(tmp_path):
    path = tmp_path / "users.csv"
    path.write_text("Customer ID;Country;Age\n7;ES;1\n7;DE;34\n8;FR;\n9;;\n")
    columns = {"user_id": [7, 8], "country": ["DE", "FR"], "age": [34, None]}
    dicts = [
        {"user_id": 7, "attributes": EXPECTED["7"]},
        {"user_id": "8", "attributes": {"country": "FR", "age": None}},
        {"user_id": "8"},
        {"user_id": "9", "attributes": None},
    ]
    for source in (path, str(path), columns, pa.table(columns), dicts, EXPECTED):
        assert to_user_attributes(source) == EXPECTED


@pytest.mark.parametrize("entry", ["u1", {"user_id": "u1", "age": 3}, {"attributes": {}}])
def test_invalid_entry_is_named(entry):
    with pytest.raises(ctxrec.InputError, match=r"users\[0\]"):
        to_user_attributes([entry])


def test_personal_data_is_omitted_unless_requested(load):
    text = "user_id,First Name,contact,Phone,country\nu1,Ann,ann@example.com,12,DE\n"
    summary = load(text).summary
    assert summary.preview == [{"user_id": "u1", "attributes": {"country": "DE"}}]
    assert "'First Name', 'contact', 'Phone'" in summary.notes[0]
    assert load(text, context=["Phone"]).summary.preview[0]["attributes"] == {"phone": 12}


@pytest.mark.parametrize(
    "text",
    [
        "user_id,thing\nu1,a\nu2,b\n",
        "user_id,thing,country\nu1,a,DE\nu1,b,DE\n",
        "user_id,thing,country,timestamp\nu1,a,DE,2024-03-15\n",
    ],
)
def test_events_with_unknown_item_column_are_not_read_as_users(load, text):
    with pytest.raises(ctxrec.InputError, match=r"item_column.*set `kind` to users"):
        load(text)


def test_blank_and_total_rows_are_not_users(load):
    loaded = load("user_id,age\nu1,3\n,\n  \n,\nu2,4\nTotal,7\n")
    assert [user["user_id"] for user in loaded.summary.preview] == ["u1", "u2"]
    assert list(loaded.rejected.values()) == ["the row is a header or a total, not a user"]
