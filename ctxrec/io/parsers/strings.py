"""Converts columns of any type to Arrow strings, and tests their values."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.data.strings import to_string
from ctxrec.kernels.arrays import BoolArray

# Database spellings of a missing value. `NA` is excluded: it is a country code, or an id.
NULL_WORDS = ["", "NULL", "null", "\\N"]
# Patterns whose group is an id, each with an example. pandas saves an integer column as 17850.0
# if any cell is empty, and exports for Excel write ="007" to keep leading zeros.
WRAPPED_IDS = {r"^(0|[1-9]\d{0,14})\.0$": "12.0", r'^="([^"]*)"$': '="12"'}
_SURROGATE = re.compile("[\ud800-\udfff]")


def get_value_types(values: list[Any]) -> set[type]:
    """Returns the types of the values that are not None."""
    return set(map(type, values)) - {type(None)}


def to_string_column(values: list[Any], types: set[type] | None = None) -> pa.Array:
    """Converts Python values to an Arrow string column, by the rules of `to_string`.

    `types` is their `get_value_types`, if the caller has it.
    """
    types = get_value_types(values) if types is None else types
    try:
        if types <= {str}:
            return pa.array(values, pa.string())
        if types <= {int, float}:
            return cast_to_strings(pa.array(values, pa.float64() if float in types else pa.int64()))
        if types <= {dict, list}:
            documents = [None if value is None else orjson.dumps(value) for value in values]
            return pa.array(documents, pa.string())
    except OverflowError, TypeError, ValueError:
        pass  # an integer over 64 bits, or a lone surrogate
    return _convert_each_value(values)


def _convert_each_value(values: list[Any]) -> pa.Array:
    """A lone surrogate is not valid UTF-8. It becomes a NUL, which rejects its row."""
    texts = map(to_string, values)
    return pa.array([text and _SURROGATE.sub("\0", text) for text in texts], pa.string())


def cast_to_strings(column: pa.Array) -> pa.Array:
    """Converts an Arrow column of any type to strings."""
    data_type = column.type
    if pa.types.is_string(data_type):
        return column
    if pa.types.is_dictionary(data_type):
        return cast_to_strings(column.dictionary).take(column.indices)
    if pa.types.is_floating(data_type):
        encoded = column.dictionary_encode()
        # Parsed from text, so that a float32 4.1 does not become 4.0999999.
        shortest_texts = encoded.dictionary.cast(pa.string()).to_pylist()
        float64_values = encoded.dictionary.cast(pa.float64()).to_pylist()
        values = [
            value if value.is_integer() else float(text)
            for text, value in zip(shortest_texts, float64_values, strict=True)
        ]
        return _convert_each_value(values).take(encoded.indices)
    if pa.types.is_decimal(data_type):
        return _format_decimals(column)
    if not pa.types.is_nested(data_type) and not isinstance(data_type, pa.BaseExtensionType):
        with suppress(pa.ArrowException):  # bytes that are not text
            return column.cast(pa.string())
    return to_string_column(column.to_pylist(maps_as_pydicts="lossy"))


def _format_decimals(column: pa.Array) -> pa.Array:
    """Strips the zeros that pad a value to the type's scale: 12.000000000 is `12`."""
    texts = column.cast(pa.string())
    if pc.match_substring(texts, "E").true_count:  # Arrow writes a zero of scale 9 as 0E-9
        values = column.to_pylist()
        texts = pa.array([None if value is None else f"{value:f}" for value in values], pa.string())
    return pc.replace_substring_regex(texts, r"\.0*$|(\.\d*[1-9])0+$", r"\1")


def to_mask(flags: pa.Array) -> BoolArray:
    """Converts Arrow booleans to a NumPy mask; null is False."""
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False), np.bool_)


def replace_with_null(texts: pa.Array, words: list[str]) -> pa.Array:
    """Replaces each value that is in `words` with null."""
    if texts.null_count == len(texts):
        return texts
    is_listed = pc.is_in(texts, options=_get_lookup_options(tuple(words)))
    return pc.if_else(is_listed, None, texts) if is_listed.true_count else texts


@lru_cache(maxsize=32)
def _get_lookup_options(words: tuple[str, ...]) -> pc.SetLookupOptions:
    """For a webhook's few rows, creating these takes longer than the lookup."""
    return pc.SetLookupOptions(pa.array(words))


def to_join_keys(ids: pa.Array) -> pa.Array:
    """Returns keys that match rows of one file by id: `704`, `704.0` and `="704"` are equal."""
    # The regexes are slow, and most columns need neither.
    if pc.or_(pc.ends_with(ids, ".0"), pc.starts_with(ids, "=")).true_count:
        for pattern in WRAPPED_IDS:
            ids = pc.replace_substring_regex(ids, pattern, r"\1")
    return ids


def to_slugs(names: pa.Array) -> pa.Array:
    """Converts product names as Shopify does for handles: `Men's Café Mug` is `mens-cafe-mug`."""
    texts = pc.utf8_normalize(pc.utf8_lower(names), "NFD")
    texts = pc.replace_substring_regex(texts, r"""([a-z])\pM+|['"\x{2019}]""", r"\1")
    texts = pc.replace_substring_regex(pc.utf8_normalize(texts, "NFC"), r"[^\pL\pM\pN_]+", "-")
    return replace_with_null(pc.utf8_trim(texts, "-"), [""])


def all_match(texts: pa.Array, pattern: str) -> bool:
    """Whether at least one value is not missing, and every such value matches `pattern`."""
    return bool(
        pc.all(pc.match_substring_regex(replace_with_null(texts, NULL_WORDS), pattern)).as_py()
    )


def find_nul_characters(texts: pa.Array) -> BoolArray:
    """Returns a mask of the values that contain a NUL character."""
    data = texts.buffers()[2]
    if data is None or np.frombuffer(data, np.uint8).all():
        return np.zeros(len(texts), np.bool_)
    return to_mask(pc.match_substring(texts, "\0"))
