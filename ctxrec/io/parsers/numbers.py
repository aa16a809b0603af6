"""Parses numbers with a decimal point or comma, and thousands separators."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.kernels.arrays import Float64Array

_MISSING_WORDS = {"", "na", "n/a", "nan", "null", "none", "\\n", "-", "#n/a", "<na>"}
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_GROUPED_NUMBER = re.compile(r"([+-]?[1-9]\d{0,2}([ ',.])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_WITH_MARK = re.compile(r"[+-]?[\d.,' ]*([.,])\d+")


def infer_decimal_mark(texts: Iterable[str]) -> str | None:
    """Returns the most frequent decimal mark in unambiguous texts (`4,5`, but not `1,234`)."""
    mark_counts: Counter[str] = Counter()
    for text in texts:
        if not is_ambiguous_number(text) and (match := _NUMBER_WITH_MARK.fullmatch(text)):
            if text.count(match[1]) == 1:
                mark_counts[match[1]] += 1
            elif _GROUPED_NUMBER.fullmatch(text):  # excludes dates and version numbers
                mark_counts[".,".replace(match[1], "")] += 1
    return max(mark_counts, key=mark_counts.__getitem__, default=None)


def is_ambiguous_number(text: str) -> bool:
    """Whether the mark may be a decimal mark or a thousands separator, as in `1,234`."""
    return bool(_AMBIGUOUS_NUMBER.fullmatch(text))


def parse_number(text: str | None, decimal_comma: bool = False) -> float:
    """Returns NaN for a missing value, and raises ValueError for an invalid one.

    `decimal_comma` reads the ambiguous `1,234` as 1.234; without it, that text is invalid.
    """
    text = unicodedata.normalize("NFKC", text or "").strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _MISSING_WORDS:
        return math.nan
    if not _PLAIN_NUMBER.fullmatch(text) and (grouped := _GROUPED_NUMBER.fullmatch(text)):
        integer_part, mark, fraction = grouped.groups()
        if mark != "," or fraction or integer_part.count(",") > 1:
            text = f"{integer_part.replace(mark, '')}.{fraction or 0}"
        elif not decimal_comma:
            raise ValueError("may have a decimal comma or a thousands separator")
    text = text.replace(",", ".")
    if not _PLAIN_NUMBER.fullmatch(text) or math.isinf(number := float(text)):
        raise ValueError("is not a number")
    return number


def parse_number_with_mark(text: str, mark: str) -> float:
    """As `parse_number`, but the decimal `mark` decides an ambiguous text such as `1,234`."""
    if is_ambiguous_number(text) and mark not in text:
        text = re.sub("[.,]", "", text)
    return parse_number(text, decimal_comma=True)


def parse_numbers(
    texts: pa.Array, decimal_comma: bool = False
) -> tuple[Float64Array, dict[str, str]]:
    """Returns the numbers (NaN if missing or invalid), and each invalid text's error message."""
    encoded = pc.dictionary_encode(texts, null_encoding="encode")
    numbers = np.full(len(encoded.dictionary), np.nan)
    errors = {}
    for code, text in enumerate(encoded.dictionary.to_pylist()):
        try:
            numbers[code] = parse_number(text, decimal_comma)
        except ValueError as error:
            errors[text] = str(error)
    return numbers[encoded.indices.to_numpy()], errors


def try_cast_to_float(column: pa.Array) -> Float64Array | None:
    """Casts the column to float64; returns None if any value is not a plain number or null."""
    try:
        column[:1].cast(pa.float64(), safe=False)  # a cast that fails is slow
        numbers = column.cast(pa.float64(), safe=False)
    except pa.ArrowException:
        return None
    return np.array(numbers.to_numpy(zero_copy_only=False), np.float64)
