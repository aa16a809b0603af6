"""Reads each event's `value`: a line's total, or its price times its quantity.

The columns keep any other role, so a value never changes an event's type, rating or identity.
"""

import math
import re
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.io.column_aliases import ELEMENT_MARKER, normalize_name
from ctxrec.io.event_layouts import select_columns
from ctxrec.io.formats.table import Chunk, Table
from ctxrec.io.parsers.numbers import infer_decimal_mark, parse_number_with_mark, try_cast_to_float
from ctxrec.io.reversals import QUANTITY_COLUMN
from ctxrec.io.row_errors import RowErrors
from ctxrec.io.schema_inference import RATING_TYPE_PATTERN, ColumnMapping, resolve_column
from ctxrec.kernels.arrays import Float64Array
from ctxrec.limits import MAX_EVENT_VALUE

# Column names, as `normalize_name` returns them. Totals are listed most explicit first.
_TOTAL_COLUMNS = [
    re.compile(r"(event)?value"),
    re.compile(r"(line|item|lineitem|row|product)(revenue|total|value|amount)|extendedprice"),
    re.compile(r"(net|gross|total)?(revenue|sales)(amount|value)?"),
    re.compile(r"(net|total|purchase)?(sub)?total|(net|total|purchase)?amount|total(price|value)"),
]
_PRICE_COLUMN = re.compile(
    r"(unit|item|lineitem|product|sales?|selling)?price(perunit|each)?|itemcost"
)
_CURRENCY_COLUMN = re.compile(r"(order)?currency(code)?")
_CURRENCY = re.compile(r"[A-Z]{0,2}[$€£¥₹₩₽₺]|^[A-Z]{3}\s|\s([A-Z]{3}|kr\.?|zł)$")
_SAMPLE_CELLS = 1_000
_HINT = "See the option `value_column`."
_CURRENCY_NOTE = f"No values are read, because the file has several currencies. {_HINT}"


class ValueReader:
    """`fields` maps `value` to its column, and `quantity` too if the value is their product."""

    def __init__(self, table: Table, mapping: ColumnMapping, explicit_column: str | None) -> None:
        self._table, self._mapping, self.fields = table, mapping, mapping.value_fields
        self._is_explicit = explicit_column is not None
        if explicit_column:
            self.fields["value"] = resolve_column(explicit_column, mapping.columns)
        self._seen_columns: set[str] = set()
        self._decimal_marks: dict[str, str] = {}

    def read(self, chunk: Chunk, errors: RowErrors) -> pa.Array:
        """An invalid cell rejects its row only if the column was set explicitly."""
        if not self._is_explicit and not self._seen_columns.issuperset(chunk.columns):
            self._seen_columns.update(chunk.columns)
            if self._has_layout_columns(chunk):
                self._assign_layout_columns(chunk)
            elif not self.fields:
                self._infer_columns(chunk)
        if not self.fields:
            return pa.nulls(len(chunk), pa.float64())
        column = self.fields["value"]
        values = self._parse_field(chunk, "value")
        if "quantity" in self.fields:
            quantities = self._parse_field(chunk, "quantity")
            if "quantity" in self._mapping.fallbacks:  # a layout's quantity is optional
                quantities = np.where(np.isnan(quantities), 1, quantities)
            with np.errstate(over="ignore", invalid="ignore"):
                values = np.round(values * quantities, 8)
        if self._mapping.has_event_values and column == self._mapping.fields.get("rating"):
            types = chunk.get_strings(self._mapping.fields["event_type"]).fill_null("")
            values[np.asarray(pc.match_substring_regex(types, RATING_TYPE_PATTERN))] = np.nan
        if (invalid_mask := np.abs(values) > MAX_EVENT_VALUE).any():
            reason = f"is not a number within ±{MAX_EVENT_VALUE:,.0f}"
            if self._is_explicit:
                cells = chunk.get_strings(column)
                errors.add_cells(invalid_mask, cells, lambda text: f"value {text!r:.64} {reason}")
            else:
                self._mapping.add_note(f"An event has no value if its {column!r:.64} {reason}.")
        return pa.array(values, mask=np.isnan(values) | invalid_mask)

    def _has_layout_columns(self, chunk: Chunk) -> bool:
        return bool(select_columns(chunk.columns, self._mapping.fallbacks.get("value", ())))

    def _assign_layout_columns(self, chunk: Chunk) -> None:
        if not self.fields and self._has_several_currencies(chunk):
            self._mapping.add_note(_CURRENCY_NOTE)
            del self._mapping.fallbacks["value"]
            return
        for field in ("value", "quantity"):
            for column in select_columns(chunk.columns, self._mapping.fallbacks[field]):
                self.fields.setdefault(field, column)
        self._mapping.add_note(self._describe_product())

    def _describe_product(self) -> str:
        return f"An event's value is {' times '.join(map(repr, self.fields.values()))}."

    def _parse_field(self, chunk: Chunk, field: str) -> Float64Array:
        """Returns each row's first number among the field's columns."""
        names = self._mapping.fallbacks.get(field, ())
        column, *others = select_columns(chunk.columns, names) or [self.fields[field]]
        numbers = self._parse_column(chunk, column)
        for other in others:
            numbers = np.where(np.isnan(numbers), self._parse_column(chunk, other), numbers)
        return numbers

    def _has_several_currencies(self, chunk: Chunk) -> bool:
        columns = (c for c in chunk.columns if _CURRENCY_COLUMN.fullmatch(normalize_name(c)))
        return any(map(self._has_several_labels, columns))

    def _infer_columns(self, chunk: Chunk) -> None:
        # An amount beside a nested list is that of all its elements.
        prefix = f"{self._mapping.list_column}{ELEMENT_MARKER}" if self._mapping.list_column else ""
        names = {c: normalize_name(c) for c in chunk.columns if c.startswith(prefix)}

        def find_numeric(pattern: re.Pattern[str]) -> list[str]:
            matches = (column for column, name in names.items() if pattern.fullmatch(name))
            return [column for column in matches if self._is_numeric(chunk, column)]

        totals = [column for pattern in _TOTAL_COLUMNS for column in find_numeric(pattern)]
        prices, quantities = find_numeric(_PRICE_COLUMN), find_numeric(QUANTITY_COLUMN)
        if not totals and not prices:
            return
        line_totals = [column for column in totals if not self._is_order_total(column)]
        line_totals.sort(key=lambda column: "subtotal" in names[column])  # before discounts
        if self._has_several_currencies(chunk):
            note = _CURRENCY_NOTE
        elif prices and not quantities and [names[c] for c in line_totals] == ["amount"]:
            note = f"No values are read, because {line_totals[0]!r} may be a quantity. {_HINT}"
        elif line_totals:
            self.fields["value"] = line_totals[0]
            return
        elif len(prices) == 1 and len(quantities) <= 1:
            self.fields |= zip(("value", "quantity"), (*prices, *quantities), strict=False)
            note = self._describe_product()
        elif prices:
            columns = ", ".join(map(repr, prices + quantities))
            note = f"No values are read, because the columns {columns} are ambiguous. {_HINT}"
        else:
            note = f"No values are read, because {totals[0]!r} is the total of an order. {_HINT}"
        self._mapping.add_note(note)

    def _is_numeric(self, chunk: Chunk, column: str) -> bool:
        if self._mapping.is_export:
            return True
        texts = chunk.get_trimmed(column).drop_null()[:_SAMPLE_CELLS].to_pylist()
        mark = self._get_decimal_mark(chunk, column)
        return 2 * sum(math.isfinite(_parse_amount(text, mark)) for text in texts) > len(texts)

    def _has_several_labels(self, column: str) -> bool:
        labels: set[str] = set()
        for chunk in self._table.iter_chunks():
            labels.update(pc.utf8_upper(chunk.get_trimmed(column).drop_null().unique()).to_pylist())
        return len(labels) > 1

    def _is_order_total(self, column: str) -> bool:
        """Whether nearly all orders of several items repeat one number, or have it on one line."""
        fields = self._mapping.fields
        if "order_id" not in fields or self._mapping.is_export or self._mapping.list_column:
            return False
        cells = {"order": fields["order_id"], "item": fields["item_id"], "total": column}
        # Two chunks, because a small file's last line may be in the second.
        lines = pa.concat_tables(
            pa.table({name: chunk.get_trimmed(source) for name, source in cells.items()})
            for chunk in islice(self._table.iter_chunks(), 2)
        )
        orders = (
            lines.filter(lines["order"].is_valid())
            .group_by("order", use_threads=False)
            .aggregate([("item", "count_distinct"), ("total", "count_distinct")])
        )
        total_counts = orders["total_count_distinct"].to_numpy()
        total_counts = total_counts[orders["item_count_distinct"].to_numpy() > 1]
        return bool(np.count_nonzero(total_counts == 1) > 0.9 * np.count_nonzero(total_counts))

    def _get_decimal_mark(self, chunk: Chunk, column: str) -> str:
        if column not in self._decimal_marks:
            texts = chunk.get_trimmed(column).drop_null().unique()[:_SAMPLE_CELLS].to_pylist()
            mark = infer_decimal_mark(_CURRENCY.sub("", text).strip() for text in texts)
            self._decimal_marks[column] = mark or self._table.default_decimal_mark
        return self._decimal_marks[column]

    def _parse_column(self, chunk: Chunk, column: str) -> Float64Array:
        """Returns NaN for an empty cell, and infinity for an invalid one."""
        mark, cells = self._get_decimal_mark(chunk, column), chunk.get_trimmed(column)
        if mark == "." and (numbers := try_cast_to_float(cells)) is not None:
            return numbers
        encoded = pc.dictionary_encode(cells, null_encoding="encode")
        amounts = [_parse_amount(text or "", mark) for text in encoded.dictionary.to_pylist()]
        return np.take(np.array(amounts, np.float64), np.asarray(encoded.indices))


def _parse_amount(text: str, mark: str) -> float:
    """Parses `$1,299.50`, `12,5 €` or the accountant's `(3.00)`; infinity if `text` is invalid."""
    text = _CURRENCY.sub("", text).strip().removeprefix("'")
    if text.startswith("(") and text.endswith(")"):
        text = f"-{text[1:-1]}"
    try:
        return parse_number_with_mark(text, mark)
    except ValueError:
        return math.inf
