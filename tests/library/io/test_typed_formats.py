"""Hidden sheets of a workbook, and decimal columns of a Parquet file."""

import io
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_read_only_on_request(load, state):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name in ("old", "current"):
        sheet = book.create_sheet(name)
        sheet.append(["user_id", "item_id"])
        sheet.append(["u1", name])
    book.active, book["old"].sheet_state = 1, state
    book.save(file)
    assert load(file.getvalue()).events[0]["item_id"] == "current"
    assert load(file.getvalue(), sheet="old").events[0]["item_id"] == "old"


@pytest.mark.parametrize(
    ("ids", "scale"),
    [(["12", "100", "1.5", "9" * 25], 9), (["0", "120", "0.00000001"], 9), (["100", "0"], 0)],
)
def test_decimal_id_has_no_padding_zeros(load, ids, scale):
    column, file = pa.array(map(Decimal, ids), pa.decimal128(38, scale)), io.BytesIO()
    parquet.write_table(pa.table({"user_id": column, "item_id": column}), file)
    events = load(file.getvalue()).events
    assert [event["user_id"] for event in events] == [event["item_id"] for event in events] == ids
