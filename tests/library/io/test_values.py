"""Event values from totals, or from prices and quantities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctxrec


def create_csv(header, *rows, separator=","):
    """All rows are lines of one order, each with another item."""
    lines = [f"u|i{index}|1700000000|7|{row}" for index, row in enumerate(rows)]
    return "\n".join([f"user|item|time|order_id|{header}", *lines]).replace("|", separator)


def get_values(result):
    return [event.get("value") for event in result.events]


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        ("Revenue", ["12.5", "", "3"], [12.5, None, 3]),
        ("Quantity|UnitPrice", ["6|2.55", "-1|4", "|2"], [15.3, -4, None]),
        ("price", ["3", "4"], [3, 4]),
        ("qty|price|Line Total", ["2|5|9", "1|5|5"], [9, 5]),
        ("Total|Lineitem quantity|Lineitem price", ["25|2|10", "|1|5"], [20, 5]),
        ("total|qty|price", ["25|2|10", "25|1|5"], [20, 5]),
        (
            "amount",
            ['"$1,299.50"', '"1,200"', "(3.00)", "8 USD", "free"],
            [1299.5, 1200, -3, 8, None],
        ),
        ("value", ["1e300", "inf", "1", "2", "3"], [None, None, 1, 2, 3]),
        ("value", ["red", "green"], [None, None]),
    ],
)
def test_value_is_inferred_and_rejects_no_row(load, header, rows, expected):
    assert get_values(load(create_csv(header, *rows))) == expected


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("total", ["25", "25"]),
        ("price|amount", ["10|2", "5|1"]),
        ("price|sale_price|qty", ["10|9|2", "5|4|1"]),
        ("revenue|currency", ["10|EUR", "1500|JPY"]),
    ],
)
def test_ambiguous_columns_give_note_and_no_value(load, header, rows):
    result = load(create_csv(header, *rows))
    assert get_values(result) == [None, None]
    assert "value_column" in " ".join(result.summary.notes)


def test_explicit_column_rejects_invalid_cell(load):
    result = load(create_csv("paid|total", "5|1", "free|2", "5|3"), value_column="Paid")
    assert get_values(result) == [5, 5]
    assert result.rejected[3].startswith("value 'free' is not a number")


def test_event_value_column_is_rating_or_value_by_event_type(load):
    events = load(create_csv("EVENT_TYPE|EVENT_VALUE", "rating|4", "purchase|30")).events
    actual = [(event.get("rating"), event.get("value")) for event in events]
    assert actual == [(4, None), (None, 30)]


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 10**7)), min_size=1, max_size=5))
def test_european_prices_times_quantities_equal_integer_arithmetic(load, lines):
    def format_price(cents):
        return f"{cents // 100:,}".replace(",", ".") + f",{cents % 100:02} €"

    rows = (f"{quantity}|{format_price(cents)}" for quantity, cents in lines)
    values = get_values(load(create_csv("Menge|Price", *rows, separator=";")))
    assert values == pytest.approx([quantity * cents / 100 for quantity, cents in lines])


def test_read_keeps_values_aligned_and_ignores_them_for_duplicates():
    columns = {"user": list("baaa"), "item": list("xyzz"), "time": [1e9, 1.2e9, 1.1e9, 1.1e9]}
    log = ctxrec.read(columns | {"value": [1, None, 3, 4]})
    np.testing.assert_array_equal(log.value, [3, np.nan, 1])
    np.testing.assert_array_equal(log.take(np.array([0, 2])).value, [3, 1])
    assert ctxrec.read(columns).value is None
    with pytest.raises(ctxrec.InputError, match="values: row 0"):
        ctxrec.Interactions.from_arrays(["u"], ["i"], [1e9], values=[np.inf])
