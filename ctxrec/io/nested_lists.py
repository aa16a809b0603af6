"""Expands a nested list of items or events: each element becomes a row, with its parent's cells.

The key `sku` of the list `items` becomes the column `items[].sku`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from ctxrec.io.column_aliases import ELEMENT_MARKER, normalize_path
from ctxrec.io.formats.records import CHUNK_RECORDS, Record, build_value_chunk, transpose_records
from ctxrec.io.formats.table import Chunk, MalformedRow, Table, TableView, check_column_count
from ctxrec.io.parsers.strings import NULL_WORDS
from ctxrec.kernels.arrays import Array
from ctxrec.limits import MAX_EXPANDED_ROW_BYTES, MAX_NESTED_LIST_LENGTH

# `line_item_2` holds one element, and `Product Item 2 SKU` one key of an element.
_NUMBERED_COLUMN = re.compile(r"(?P<name>\D+)(?P<number>\d{1,5})[\W_]*(?P<key>.*)", re.DOTALL)
_FIRST_KEY = re.compile(r"\w{1,40}:")
_CELL_OVERHEAD_BYTES = 8
_NO_ELEMENTS: list[Record] = [{}]


class ExpandedTable(TableView):
    """A row with an empty list stays one row. A row with an invalid list is a malformed row."""

    def __init__(self, table: Table, list_column: str) -> None:
        super().__init__(table)
        self.column_names, self._list_column = [], list_column

    def iter_chunks(self) -> Iterator[Chunk]:
        for chunk in self._table.iter_chunks():
            yield from expand_chunk(chunk, self._list_column)


def find_list_columns(chunk: Chunk, name: str) -> dict[str, tuple[int, str] | None]:
    """Returns the column `name`, or else the columns numbered after it with (number, key)."""
    path = normalize_path(name)
    if columns := [column for column in chunk.columns if normalize_path(column) == path]:
        return dict.fromkeys(columns)
    matches = filter(None, map(_NUMBERED_COLUMN.fullmatch, chunk.columns))
    return {
        match[0]: (int(match["number"]), match["key"])
        for match in matches
        if normalize_path(match["name"]) == path
    }


def expand_chunk(chunk: Chunk, list_column: str) -> Iterator[Chunk]:
    """Yields the expanded rows, in chunks of bounded size."""
    source_columns = find_list_columns(chunk, list_column)
    if not source_columns or not len(chunk):
        yield chunk
        return
    lists, reasons = read_lists(chunk, source_columns)
    parents = chunk.drop_columns(source_columns)
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    counts = np.maximum(lengths, 1)
    sizes = counts * _measure_rows(parents)
    limit = f"{MAX_EXPANDED_ROW_BYTES // 2**20} MiB"
    for row in np.flatnonzero((sizes > MAX_EXPANDED_ROW_BYTES) & (counts > 1)).tolist():
        reasons[row] = f"expands its row to more than {limit}"
    for row in np.flatnonzero(lengths > MAX_NESTED_LIST_LENGTH).tolist():
        reasons[row] = (
            f"has {lengths[row]:,} elements, over the limit of {MAX_NESTED_LIST_LENGTH:,}"
        )
    for row in reasons:
        lists[row], counts[row], sizes[row] = [], 0, 0
    malformed_rows = chunk.malformed_rows + _describe_rows(chunk, list_column, reasons)
    load = np.cumsum(counts / CHUNK_RECORDS + sizes / (4 * MAX_EXPANDED_ROW_BYTES)).astype(int)
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(load)) + 1).tolist(), len(chunk)]):
        rows = np.repeat(np.arange(start, stop), counts[start:stop])
        records = [
            element if type(element) is dict else {"item_id": element}
            for row in range(start, stop)
            if row not in reasons
            for element in lists[row] or _NO_ELEMENTS
        ]
        indices = np.arange(len(rows)) - np.searchsorted(rows, rows)
        expanded = _join_elements(parents.take(rows), records, list_column, malformed_rows)
        expanded.element_suffixes = _append_indices(expanded, indices, lengths[rows] > 0)
        malformed_rows = []
        yield expanded


def _join_elements(
    parents: Chunk, records: list[Record], list_column: str, malformed_rows: list[MalformedRow]
) -> Chunk:
    """The elements' columns come first, so that they take precedence in schema inference."""
    cells = {
        f"{list_column}{ELEMENT_MARKER}{key}": values
        for key, values in transpose_records(records).items()
    }
    check_column_count(len(cells) + len(parents.columns))
    chunk = build_value_chunk(cells, parents.line_numbers, parents.progress, malformed_rows)
    chunk.columns |= parents.columns
    chunk.json_values |= parents.json_values
    chunk.non_id_masks |= parents.non_id_masks
    chunk.element_suffixes = parents.element_suffixes
    return chunk


def _append_indices(chunk: Chunk, indices: Array, is_element: Array) -> pa.Array:
    texts = pa.array(indices, mask=~is_element).cast(pa.string())
    suffixes = pc.binary_join_element_wise("", texts, ":").fill_null("")
    if chunk.element_suffixes is None:
        return suffixes
    return pc.binary_join_element_wise(chunk.element_suffixes, suffixes, "")


def _measure_rows(chunk: Chunk) -> Array:
    """Returns each row's size in bytes. A typed column counts with its mean size."""
    sizes = np.full(len(chunk), _CELL_OVERHEAD_BYTES * len(chunk.columns), np.int64)
    for column in chunk.columns.values():
        if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            sizes += pc.binary_length(column).fill_null(0).to_numpy()
        else:
            sizes += column.nbytes // len(chunk)
    return sizes


def _describe_rows(chunk: Chunk, list_column: str, reasons: dict[int, str]) -> list[MalformedRow]:
    if not reasons:
        return []
    invalid = chunk.take(np.array(list(reasons)))
    cells = (invalid.get_strings(name).fill_null("") for name in invalid.columns)
    texts = pc.binary_join_element_wise(*cells, ",").to_pylist()
    messages = (f"the list {list_column!r:.64} {reason}" for reason in reasons.values())
    return list(zip(invalid.line_numbers.tolist(), messages, texts, strict=True))


def read_lists(
    chunk: Chunk, columns: dict[str, tuple[int, str] | None]
) -> tuple[list[list[Any]], dict[int, str]]:
    """Returns each row's elements, and the error of each row whose list is invalid.

    `columns` is a result of `find_list_columns`.
    """
    lists: list[list[Any]] = [[] for _ in range(len(chunk))]
    reasons: dict[int, str] = {}
    numbered: dict[int, dict[int, Record]] = defaultdict(lambda: defaultdict(dict))
    for column, position in columns.items():
        for row, value in enumerate(_get_values(chunk, column)):
            if not value:
                continue
            if position and position[1]:
                numbered[row][position[0]][position[1]] = value
                continue
            try:
                lists[row] += value if type(value) is list else _parse_list(value, column)
            except ValueError as error:
                reasons[row] = str(error)
    for row, elements in numbered.items():
        lists[row] += elements.values()
    return lists, reasons


def _get_values(chunk: Chunk, name: str) -> list[Any]:
    if name in chunk.json_values:
        return chunk.json_values[name]
    column = chunk.columns[name]
    if pa.types.is_nested(column.type):
        return list(column.to_pylist(maps_as_pydicts="lossy"))
    return list(chunk.get_strings(name).to_pylist())


def _parse_list(value: object, column: str) -> list[Any]:
    """Parses JSON text, or `sku:a|quantity:1;sku:b|quantity:2`. Raises ValueError."""
    if isinstance(value, str):
        text = value.strip()
        if text in NULL_WORDS or text == column:  # the latter is a repeated header
            return []
        if first_key := _FIRST_KEY.match(text):
            elements = re.split(rf";\s?(?={first_key[0]})", text)
            return list(map(_parse_pairs, elements))
        try:
            value = from_json(text)
        except ValueError:
            raise ValueError(f"is not valid JSON: {text!r:.64}") from None
    if not isinstance(value, list | dict):
        raise ValueError(f"is not a list: {value!r:.64}")
    return value if isinstance(value, list) else [value]


def _parse_pairs(text: str) -> Record:
    pairs = (part.partition(":") for part in text.split("|"))
    return {key.strip(): value.strip() for key, separator, value in pairs if separator}


def sample_elements(chunk: Chunk, column: str, count: int) -> list[Any]:
    """Returns elements of the first `count` non-empty JSON or Arrow lists in `column`."""
    cells = chunk.get_column(column)
    if pa.types.is_nested(cells.type) or pa.types.is_string_view(cells.type):
        cells = chunk.get_strings(column)
    if not pa.types.is_string(cells.type) and not pa.types.is_large_string(cells.type):
        return []
    is_list = pc.and_(pc.starts_with(cells, "["), pc.not_equal(cells, "[]"))
    if not is_list.true_count:
        return []
    texts = cells.filter(is_list)[:count]
    sample = Chunk({column: texts}, np.arange(len(texts)), 0)
    return list(chain.from_iterable(row[:count] for row in read_lists(sample, {column: None})[0]))
