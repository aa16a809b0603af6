"""Infers the type of each item attribute column: number, boolean, list or string."""

import math
import re
from collections.abc import Callable
from functools import partial

from pydantic_core import from_json

from ctxrec.data.catalogue import MAX_TEXT_LENGTH
from ctxrec.data.strings import to_string
from ctxrec.io.column_aliases import get_column_key
from ctxrec.io.formats.table import Chunk, Table
from ctxrec.io.parsers.numbers import (
    infer_decimal_mark,
    is_ambiguous_number,
    parse_number_with_mark,
)
from ctxrec.io.schema_inference import ColumnMapping

Converter = Callable[[str], object]

_SAMPLE_CELLS = 1_000
_IDENTIFIER = re.compile(r"0\d|\d+e\d+$|\d{16}", re.IGNORECASE)
_CURRENCY = re.compile(r"^[$€£]\s*|\s*[$€£]$|\s(USD|EUR|GBP|CAD|AUD|CHF|JPY|SEK|PLN|BRL|INR)$")


class AttributeReader:
    def __init__(self, table: Table, mapping: ColumnMapping) -> None:
        self._table, self._mapping = table, mapping
        self._converters: dict[str, Converter] = {}
        # Formats with typed numbers (no separator) were converted to strings with a decimal point.
        self._decimal_mark = None if table.separator else "."

    def read(self, chunk: Chunk) -> dict[str, list[object]]:
        """Returns each attribute's values by row; None for an empty cell."""
        return {
            get_column_key(column): self._read_column(chunk, column)
            for column in self._mapping.extra_columns
        }

    def _read_column(self, chunk: Chunk, column: str) -> list[object]:
        cells = chunk.get_cells(column, self._table.is_verbatim)
        if column not in self._converters and any(cells):
            self._converters[column] = self._infer_converter(chunk, column)
        converted = {
            cell: cell and try_convert(self._converters[column], cell) for cell in set(cells)
        }
        values: list[object] = list(map(converted.__getitem__, cells))
        if self._table.format.startswith("json"):
            # A JSON value that is not a string keeps its own type, if an attribute can have it.
            for row, json_value in enumerate(chunk.json_values.get(column, [])):
                if not isinstance(json_value, str | None):
                    is_supported = _is_attribute_value(json_value)
                    values[row] = json_value if is_supported else to_string(json_value)
        for row, value in enumerate(values):
            if isinstance(value, str) and len(value) > MAX_TEXT_LENGTH:
                values[row] = None
                self._mapping.add_note(
                    f"In {column!r}, cells over {MAX_TEXT_LENGTH:,} characters are omitted."
                )
        return values

    def _infer_converter(self, chunk: Chunk, column: str) -> Converter:
        """Returns the first converter that accepts at least 90% of the sampled cells, or `str`."""
        sample = self._sample_cells(chunk, column)
        column_mark = infer_decimal_mark(sample)
        # JSON strings stay strings, except decimals such as "19.90", which shop APIs quote.
        if self._table.format.startswith("json") and not column_mark:
            return str
        mark = column_mark or self._infer_file_decimal_mark(chunk)
        parse_quantity = partial(_parse_quantity, mark=mark)
        for convert in (parse_quantity, _parse_true_false, parse_scalar_list):
            unconverted = [cell for cell in sample if isinstance(try_convert(convert, cell), str)]
            if len(unconverted) > 0.1 * len(sample):
                continue
            if unconverted:
                self._mapping.add_note(
                    f"In {column!r}, unparsed cells such as {unconverted[0]!r:.64} stay text."
                )
            if not column_mark and (example := next(filter(is_ambiguous_number, sample), None)):
                self._mapping.add_note(
                    f"In {column!r}, {example} is read as {parse_quantity(example)}."
                )
            return convert
        return str

    def _infer_file_decimal_mark(self, chunk: Chunk) -> str:
        """Infers the decimal mark from all attribute columns, or else from the separator."""
        if self._decimal_mark is None:
            cells = (
                cell
                for column in self._mapping.extra_columns
                for cell in self._sample_cells(chunk, column)
            )
            self._decimal_mark = infer_decimal_mark(cells) or self._table.default_decimal_mark
        return self._decimal_mark

    def _sample_cells(self, chunk: Chunk, column: str) -> list[str]:
        cells = list(filter(None, chunk.get_cells(column, self._table.is_verbatim)))
        return [_CURRENCY.sub("", cell) for cell in cells[:_SAMPLE_CELLS]]


def try_convert(convert: Converter, text: str) -> object:
    """Returns `convert(text)`, or `text` if the conversion fails."""
    try:
        return convert(text)
    except ValueError, KeyError:
        return text


def parse_scalar_list(text: str) -> list[object]:
    """Parses a JSON list of scalars. Raises ValueError for anything else."""
    values = from_json(text, allow_inf_nan=False) if text.startswith("[") else None
    if not isinstance(values, list) or not _is_attribute_value(values):
        raise ValueError("not a list")
    return values


def _parse_quantity(text: str, mark: str) -> float | None:
    text = _CURRENCY.sub("", text)
    if _IDENTIFIER.match(text):
        raise ValueError("an identifier such as 007, not a number")
    number = parse_number_with_mark(text, mark)
    if math.isnan(number):
        return None
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _parse_true_false(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


def _is_attribute_value(value: object) -> bool:
    values = value if isinstance(value, list) else [value]
    return all(isinstance(element, str | int | float) for element in values)
