"""Order exports: order ids, returns, refunds and cancellations."""

import pytest

from ctxrec.io.options import ReadOptions
from ctxrec.io.reader import open_reader


def read_events(source, **options):
    with open_reader(source, ReadOptions(**options)) as reader:
        return [event for batch in reader for event in batch.events.to_pylist()]


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("order_id", {}),
        ("InvoiceNo", {}),
        ("Transaction ID", {}),
        ("Order #", {}),
        ("Beleg", {"order_column": "Beleg"}),
    ],
)
def test_order_id_is_read_and_is_not_context(column, options):
    # Six users share each order id, which would qualify another column as context.
    columns = {"user": list(range(18)), "sku": ["a"] * 18, column: ["7", "8", ""] * 6}
    events = read_events(columns, **options)
    assert [event["order_id"] for event in events] == ["7", "8", None] * 6
    assert {event["context"] for event in events} == {None}


def test_name_is_the_order_id_only_beside_line_items():
    assert (
        read_events({"user": ["u"], "Lineitem sku": ["a"], "Name": ["#1"]})[0]["order_id"] == "#1"
    )
    assert read_events({"user": ["u"], "sku": ["a"], "Name": ["Ann"]})[0]["order_id"] is None


def read_types(**columns):
    row_count = len(next(iter(columns.values())))
    source = {"user": ["u"] * row_count, "sku": ["a"] * row_count} | columns
    return [event["event_type"] for event in read_events(source, event_type="purchase")]


@pytest.mark.parametrize(
    ("column", "regular", "reversed_", "expected"),
    [
        ("Quantity", 6, -6, "return"),
        ("Lineitem quantity", "-0", "(2)", "return"),
        ("Menge", "1", "1,5-", "return"),
        ("InvoiceNo", "700", "C701", "return"),
        ("Invoice", "INV-0007", "CN-0002", "return"),
        ("Document type", "Invoice", "Credit Memo", "return"),
        ("Line total", "$9.00", "-$9.00", "refund"),
        ("Financial Status", "partially_refunded", "refunded", "refund"),
        ("Financial Status", "paid", "Voided", "cancel"),
        ("status", "wc-completed", "wc-cancelled", "cancel"),
        ("Order Status", "Not cancelled", "CANCELED", "cancel"),
        ("Cancelled at", "0000-00-00 00:00:00", "2024-03-05 10:00:00 -0400", "cancel"),
        ("is_returned", False, True, "return"),
    ],
)
def test_reversed_line_gets_its_event_type(column, regular, reversed_, expected):
    types = read_types(date=["2024-03-01"] * 3, **{column: [regular, reversed_, regular]})
    assert types == ["purchase", expected, "purchase"]


@pytest.mark.parametrize(
    "columns",
    [
        {"order_id": ["C1", "C2"]},
        {"amount": ["-5.00", "-7.50"]},
        {"subscription_status": ["active", "cancelled"]},
        {"return_date": ["2024-03-04", ""], "date": ["2024-03-01"] * 2},
    ],
)
def test_similarly_named_columns_do_not_mark_reversals(columns):
    assert read_types(**columns) == ["purchase", "purchase"]


def test_only_purchase_types_are_overridden():
    types = read_types(event=["Purchase", "remove_from_cart", "Credit note"], qty=[-1, -1, 1])
    assert types == ["return", "remove_from_cart", "return"]


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("Financial Status", ["", "refunded", "paid", "", ""], "refund"),
        ("Status", ["", "cancelled", "complete", "", ""], "cancel"),
        ("Cancelled at", ["", "2024-03-05", "", "", ""], "cancel"),
    ],
)
def test_order_status_applies_to_all_its_lines(column, cells, expected):
    types = read_types(order_id=list("11221"), date=["2024-03-01"] * 5, **{column: cells})
    assert types == [expected, expected, "purchase", "purchase", expected]


def test_status_of_single_lines_is_not_inherited():
    types = read_types(order_id=list("1122"), status=["returned", "", "", ""])
    assert types == ["return", "purchase", "purchase", "purchase"]


def test_order_status_crosses_chunks():
    statuses = ["refunded", *["paid"] * 99_999, ""]
    source = {"user": ["u"] * 100_001, "sku": ["a"] * 100_001, "payment_status": statuses}
    with open_reader(source | {"order_id": ["1", *["2"] * 99_999, "1"]}) as reader:
        assert [batch.events["event_type"][0].as_py() for batch in reader] == ["refund", "refund"]


@pytest.mark.parametrize(
    "order_ids",
    [
        ["704", "704.0", "705", "705.0"],
        ["704.0", "704", "705.0", "705"],
        ["704.0", "704.0", "705.0", "705.0"],
        ['="704"', '="704"', '="705"', '="705"'],
        ['="704"', "704.0", "705", '="705"'],
    ],
)
@pytest.mark.parametrize("column", ["Financial Status", "Status"])
def test_order_status_is_inherited_across_id_spellings(load, column, order_ids):
    rows = zip(order_ids, ["refunded", "", "paid", ""], strict=True)
    text = "".join(f"u,a,{order_id},{status}\n" for order_id, status in rows)
    events = load(f"user,sku,order_id,{column}\n{text}", event_type="purchase").events
    assert [event["event_type"] for event in events] == ["refund", "refund", "purchase", "purchase"]
