"""Finds the nested list that holds a file's items or events."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from ctxrec.errors import InputError
from ctxrec.io.column_aliases import (
    ELEMENT_MARKER,
    EMAIL_ALIASES,
    EVENT_ALIASES,
    ITEM_LIST_PATTERN,
    ORDER_ALIASES,
    normalize_name,
)
from ctxrec.io.event_layouts import EventLayout
from ctxrec.io.formats.records import build_value_chunk, transpose_records
from ctxrec.io.formats.table import Chunk, Table, format_columns
from ctxrec.io.nested_lists import find_list_columns, sample_elements
from ctxrec.io.options import ReadOptions
from ctxrec.limits import MAX_NESTED_LIST_DEPTH

_SAMPLE_LISTS = 50
_ID_LIST = re.compile(rf"{ITEM_LIST_PATTERN}|(item|product)ids|skus", re.IGNORECASE)
_ITEM_NAMES = frozenset(EVENT_ALIASES["item_id"])
_EVENT_NAMES = frozenset((*EVENT_ALIASES["user_id"], *EMAIL_ALIASES, *ORDER_ALIASES))


class _Candidate(NamedTuple):
    path: str
    has_users: bool


def find_list_path(
    table: Table, sample: Chunk, layout: EventLayout | None, options: ReadOptions
) -> str | None:
    """Returns the list to expand, such as `items` or `orders[].items`, or None.

    Raises InputError if several lists qualify, or if `options.list_column` names none.
    """
    if options.list_column:
        return _validate_path(options.list_column, table, sample)
    if options.list_column == "" or options.kind not in (None, "events"):
        return None
    if layout:
        present = (name for name in layout.list_columns if find_list_columns(sample, name))
        if name := next(present, None):
            return name
        if layout.is_event_stream:  # in JSON, the list may first occur after the sample
            return None if table.column_names else layout.list_columns[0]
    has_users = bool(options.user_column) or _has_any_name(sample.columns, _EVENT_NAMES)
    item_names = {normalize_name(options.item_column)} if options.item_column else _ITEM_NAMES
    candidates = _find_candidates(sample, item_names)
    lacks_items = has_users and not candidates and not _has_any_name(sample.columns, item_names)
    if lacks_items and _has_empty_lists(sample):
        later_candidates = (_find_candidates(chunk, item_names) for chunk in table.iter_chunks())
        candidates = next(filter(None, later_candidates), [])
    paths = [candidate.path for candidate in candidates if has_users or candidate.has_users]
    if len(paths) > 1:
        raise InputError(
            f"any of {format_columns(paths)} may be the list of events: "
            "choose one with the option `list_column`"
        )
    return next(iter(paths), None)


def split_list_path(path: str) -> list[str]:
    """Returns the column to expand at each level: `orders`, then `orders[].items`."""
    parts = path.split(ELEMENT_MARKER)
    return [ELEMENT_MARKER.join(parts[:count]) for count in range(1, len(parts) + 1)]


def _validate_path(path: str, table: Table, sample: Chunk) -> str:
    columns = split_list_path(path.removesuffix("[]"))
    if len(columns) > MAX_NESTED_LIST_DEPTH:
        raise InputError(f"the option `list_column` nests over {MAX_NESTED_LIST_DEPTH} lists")
    chunks = [sample] if table.column_names else table.iter_chunks()
    if not any(find_list_columns(chunk, columns[0]) for chunk in chunks):
        raise InputError(f"there is no list {columns[0]!r}, only {format_columns(sample.columns)}")
    return columns[-1]


def _has_any_name(columns: Iterable[str], names: Iterable[str]) -> bool:
    return not set(map(normalize_name, columns)).isdisjoint(names)


def _has_empty_lists(sample: Chunk) -> bool:
    return any(pc.equal(sample.get_strings(name), "[]").true_count for name in sample.columns)


def _find_candidates(chunk: Chunk, item_names: Iterable[str], depth: int = 1) -> list[_Candidate]:
    candidates = []
    for column in chunk.columns:
        elements = sample_elements(chunk, column, _SAMPLE_LISTS)
        if not elements or _has_sibling_item_column(chunk, column, item_names):
            continue
        records = [element for element in elements if type(element) is dict]
        if not records:
            if _ID_LIST.fullmatch(normalize_name(column.rpartition(".")[2])):
                candidates.append(_Candidate(column, False))
            continue
        cells = transpose_records(records)
        cells = {f"{column}{ELEMENT_MARKER}{key}": values for key, values in cells.items()}
        has_users = _has_any_name(cells, _EVENT_NAMES)
        inner_candidates = []
        if depth < MAX_NESTED_LIST_DEPTH:
            inner = build_value_chunk(cells, np.arange(len(records)), 0, [])
            inner_candidates = _find_candidates(inner, item_names, depth + 1)
        candidates += [_Candidate(c.path, c.has_users or has_users) for c in inner_candidates]
        if not inner_candidates and _has_any_name(cells, item_names):
            candidates.append(_Candidate(column, has_users))
    return candidates


def _has_sibling_item_column(chunk: Chunk, list_column: str, item_names: Iterable[str]) -> bool:
    """Whether most rows with a list have an item id beside it, so that the list is a detail."""
    has_list = pc.match_substring_regex(chunk.get_strings(list_column), r"^\[[^\]]")
    return any(
        2 * pc.and_(has_list, chunk.get_trimmed(column).is_valid()).true_count > has_list.true_count
        for column in chunk.columns
        if column != list_column and normalize_name(column) in item_names
    )
