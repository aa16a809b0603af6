"""The values of one catalogue attribute, as hashes and numbers."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

import numpy as np

from ctxrec.kernels.arrays import Array, BoolArray, Float64Array, Int32Array

AttributeValue = bool | int | float | str


def hash_values(values: Iterable[AttributeValue]) -> Array:
    """Returns 64-bit hashes, equal in all processes. `2.0` equals `2`; `true` is not `1`."""
    return np.fromiter(map(_hash_value, values), np.uint64)


def _hash_value(value: AttributeValue) -> int:
    text = (value if isinstance(value, str) else f"\0{_normalize_number(value)}").encode()
    return crc32(text) << 32 | crc32(text[::-1])


def _normalize_number(number: bool | int | float) -> bool | int | float:
    return int(number) if isinstance(number, float) and number.is_integer() else number


class AttributeColumn(NamedTuple):
    """One entry per (item, value), sorted by the item's row."""

    rows: Int32Array
    keys: Array
    numbers: Float64Array
    """NaN where the value is not a number."""

    @classmethod
    def from_values(cls, rows: list[int], values: list[AttributeValue]) -> AttributeColumn:
        numbers = [np.nan if isinstance(value, str | bool) else value for value in values]
        hash_once = lru_cache(maxsize=None, typed=True)(_hash_value)
        keys = np.fromiter(map(hash_once, values), np.uint64)
        return cls(np.array(rows, np.int32), keys, np.array(numbers, np.float64))

    def take(self, entries: Array) -> AttributeColumn:
        return AttributeColumn(self.rows[entries], self.keys[entries], self.numbers[entries])

    def replace_rows(self, rows: Int32Array, new: AttributeColumn) -> AttributeColumn:
        """Returns the column with the entries of the ascending `rows` replaced by `new`."""
        starts, ends = (np.searchsorted(self.rows, rows, side) for side in ("left", "right"))
        counts = ends - starts
        old_entries = np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())
        new = new.take(np.argsort(new.rows, kind="stable"))
        has_same_rows = np.array_equal(self.rows[old_entries], new.rows)
        if has_same_rows and np.array_equal(self.keys[old_entries], new.keys):
            return self
        positions = np.searchsorted(np.delete(self.rows, old_entries), new.rows)

        def splice(old_values: Array, new_values: Array) -> Array:
            return np.insert(np.delete(old_values, old_entries), positions, new_values)

        return AttributeColumn(*map(splice, self, new, strict=True))

    def match_values(self, values: Iterable[AttributeValue], item_count: int) -> BoolArray:
        return self._to_item_mask(np.isin(self.keys, hash_values(values)), item_count)

    def match_range(self, low: float, high: float, item_count: int) -> BoolArray:
        return self._to_item_mask((self.numbers >= low) & (self.numbers <= high), item_count)

    def _to_item_mask(self, entries: BoolArray, item_count: int) -> BoolArray:
        mask = np.zeros(item_count, np.bool_)
        mask[self.rows[entries]] = True
        return mask


EMPTY_COLUMN = AttributeColumn.from_values([], [])
