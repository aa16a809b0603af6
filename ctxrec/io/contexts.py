"""Builds each row's context as JSON text. Each distinct context is validated and encoded once."""

import unicodedata
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json, to_json

from ctxrec.data.strings import normalize_context
from ctxrec.io.column_aliases import get_column_key
from ctxrec.io.formats.table import Chunk
from ctxrec.io.parsers.strings import NULL_WORDS
from ctxrec.io.row_errors import RowErrors
from ctxrec.kernels.arrays import Array
from ctxrec.limits import MAX_CONTEXT_KEYS, MAX_ID_LENGTH

CONTEXT_TYPE = pa.dictionary(pa.int32(), pa.string())


def read_contexts(
    chunk: Chunk,
    json_column: str | None,
    key_columns: list[str],
    is_verbatim: bool,
    errors: RowErrors,
) -> pa.Array:
    """Returns each row's context as dictionary-encoded JSON; null if it is empty or invalid.

    `json_column` has JSON objects, and each of `key_columns` has the values of one key. Invalid
    rows are added to `errors`.
    """
    if json_column is None and not key_columns:
        return pa.nulls(len(chunk), CONTEXT_TYPE)
    columns = [chunk.get_strings(name) for name in [json_column, *key_columns]]
    codes, example_rows = _encode_rows(columns)
    keys = tuple(map(get_column_key, key_columns))
    json_codes: dict[str, int] = {}
    json_code_by_row_code = np.full(len(example_rows), -1, np.int32)
    reasons = {}
    distinct_rows = zip(*(column.take(example_rows).to_pylist() for column in columns), strict=True)
    for code, cells in enumerate(distinct_rows):
        try:
            if text := _build_context_json(keys, cells, is_verbatim):
                json_code_by_row_code[code] = json_codes.setdefault(text, len(json_codes))
        except ValueError as error:
            reasons[code] = str(error)
    if reasons:
        errors.add_cells(np.isin(codes, list(reasons)), pa.array(codes), reasons.__getitem__)
    indices = json_code_by_row_code[codes]
    return pa.DictionaryArray.from_arrays(
        pa.array(indices, mask=indices < 0), pa.array(list(json_codes), pa.string())
    )


def _encode_rows(columns: list[pa.Array]) -> tuple[Array, Array]:
    """Returns a code for each row, equal for equal rows, and one row index for each code."""
    codes, code_count = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        if column.null_count < len(column):
            encoded = pc.dictionary_encode(column, null_encoding="encode")
            pairs = codes * len(encoded.dictionary) + encoded.indices.to_numpy()
            encoded_pairs = pa.array(pairs).dictionary_encode()
            codes = encoded_pairs.indices.to_numpy().astype(np.int64)
            code_count = len(encoded_pairs.dictionary)
    example_rows = np.zeros(code_count if len(codes) else 0, np.int64)
    example_rows[codes] = np.arange(len(codes))
    return codes, example_rows


@lru_cache(maxsize=8_192)
def _build_context_json(
    keys: tuple[str, ...], cells: tuple[str | None, ...], is_verbatim: bool
) -> str | None:
    """`cells` is the JSON object, then the value of each of `keys`. Raises ValueError."""
    context = {}
    for key, cell in zip(keys, cells[1:], strict=True):
        if cell and (is_verbatim or (cell := cell.strip()) not in NULL_WORDS):
            context[key] = cell if is_verbatim else unicodedata.normalize("NFC", cell)
    fields = parse_json_object("context", cells[0])
    for key, value in fields.items():
        if isinstance(value, dict | list):
            raise ValueError(f"context {key!r:.64} is not text, a number or a boolean")
    context |= normalize_context(fields)
    if len(context) > MAX_CONTEXT_KEYS:
        raise ValueError(f"context has more than {MAX_CONTEXT_KEYS} keys")
    for key, text in context.items():
        if not key or max(len(key), len(text)) > MAX_ID_LENGTH:
            raise ValueError(
                f"context {key!r:.64} has an empty key, or is over {MAX_ID_LENGTH} characters"
            )
        if "\0" in key or "\0" in text:
            raise ValueError(f"context {key!r:.64} contains a NUL or invalid Unicode")
    return to_json(dict(sorted(context.items()))).decode() if context else None


def parse_json_object(field: str, text: str | None) -> dict[str, object]:
    """Returns {} for a missing value. Raises ValueError, naming `field`, for a non-object."""
    if text is None or text.strip() in NULL_WORDS:
        return {}
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"{field} {text!r:.64} is not a JSON object")
    return value
