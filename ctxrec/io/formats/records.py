"""Transposes JSON objects into the columns of a chunk."""

from itertools import chain, repeat
from typing import Any

import numpy as np

from ctxrec.io.column_aliases import normalize_name
from ctxrec.io.formats.table import (
    CHUNK_ROWS,
    Chunk,
    MalformedRow,
    check_column_count,
    make_unique_names,
)
from ctxrec.io.parsers.strings import get_value_types, to_string_column
from ctxrec.kernels.arrays import Array

Record = dict[str, Any]

CHUNK_RECORDS = CHUNK_ROWS // 4
"""Bounds a chunk's memory, since every record gets a cell for every key of any record."""
UNFLATTENED_KEYS = ("context", "attributes")
_NON_ID_TYPES = frozenset({list, dict, bool})


def build_value_chunk(
    cells: dict[str, list[Any]],
    line_numbers: Array,
    progress: float,
    malformed_rows: list[MalformedRow],
) -> Chunk:
    """Returns a chunk of the JSON values in `cells`, which has one list per column."""
    chunk = Chunk({}, line_numbers, progress, malformed_rows)
    for name, values in zip(make_unique_names(list(cells)), cells.values(), strict=True):
        types = get_value_types(values)
        chunk.columns[name] = to_string_column(values, types)
        if types - {str}:
            chunk.json_values[name] = values
        if types & _NON_ID_TYPES:
            is_non_id = map(_NON_ID_TYPES.__contains__, map(type, values))
            chunk.non_id_masks[name] = np.fromiter(is_non_id, np.bool_, len(values))
    return chunk


def transpose_records(records: list[Record]) -> dict[str, list[Any]]:
    """`{"user": {"id": 1}}` gives the column `user.id`, and `ID` is merged with `id`."""
    cells: dict[str, list[Any]] = {}
    first_key_by_name: dict[str, str] = {}
    for key in _collect_keys(records):
        column = list(map(dict.get, records, repeat(key)))
        name = first_key_by_name.setdefault(normalize_name(key) or key, key)
        if name in cells and all(None in pair for pair in zip(cells[name], column, strict=True)):
            cells[name] = [b if a is None else a for a, b in zip(cells[name], column, strict=True)]
        elif normalize_name(key) not in UNFLATTENED_KEYS and _has_objects(key, column):
            objects = [value if type(value) is dict else {} for value in column]
            subkeys = _collect_keys(objects)
            check_column_count(len(cells) + len(subkeys))
            for subkey in subkeys:
                cells[f"{key}.{subkey}"] = list(map(dict.get, objects, repeat(subkey)))
        else:
            cells[key] = column
    return cells


def _has_objects(key: str, values: list[Any]) -> bool:
    """Whether the values are objects. PHP writes an empty one as `[]`."""
    types = get_value_types(values)
    if types == {dict} or dict not in types:
        return types == {dict}
    # One message with malformed `properties` must not hide those of the others.
    return key == "properties" or all(
        type(value) is dict or value in (None, []) for value in values
    )


def _collect_keys(records: list[Record]) -> list[str]:
    keys = list(dict.fromkeys(chain.from_iterable(records)))
    check_column_count(len(keys))
    return keys
