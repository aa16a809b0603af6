"""Merges the rows of a file that share an item id."""

from typing import Any

import numpy as np
import pyarrow as pa

from ctxrec.data.catalogue import Item
from ctxrec.limits import MAX_ATTRIBUTES, MAX_FILTER_TERMS


class ItemMerger:
    """Merges rows across chunks. It buffers an item only until its last row is read."""

    def __init__(self, ids: pa.ChunkedArray, has_variants: bool) -> None:
        """`ids` has the item id of each row. `has_variants` selects `_merge_variant`."""
        codes = ids.fill_null("").dictionary_encode().combine_chunks().indices.to_numpy()
        last_rows = np.zeros(len(codes), np.int64)
        np.maximum.at(last_rows, codes, np.arange(len(codes)))
        self._last_rows = last_rows[codes]
        self._merge = _merge_variant if has_variants else _merge_update
        self._pending: dict[str, tuple[int, Item]] = {}
        self._row_offset = 0

    def add_row(self, row: int, item: Item) -> None:
        """`row` is an index into the current chunk. Raises ValueError past `MAX_ATTRIBUTES`."""
        last_row = int(self._last_rows[self._row_offset + row])
        if previous := self._pending.get(item.item_id):
            last_row = max(last_row, previous[0])
            item = item.model_copy(update=self._merge(previous[1], item))
        self._pending[item.item_id] = last_row, item

    def finish_chunk(self, row_count: int) -> list[Item]:
        """Returns the items that no later row adds to."""
        self._row_offset += row_count
        complete = [item for row, item in self._pending.values() if row < self._row_offset]
        for item in complete:
            del self._pending[item.item_id]
        return complete


def _get_set_fields(item: Item) -> dict[str, Any]:
    return {name: getattr(item, name) for name in item.model_fields_set}


def _merge_update(earlier: Item, later: Item) -> dict[str, Any]:
    """The later row takes precedence, field by field and attribute by attribute."""
    fields = _get_set_fields(earlier) | _get_set_fields(later)
    if "attributes" in fields:
        fields["attributes"] = validate_attribute_count(earlier.attributes | later.attributes)
    return fields


def _merge_variant(earlier: Item, later: Item) -> dict[str, Any]:
    """The first row takes precedence, but an attribute lists every variant's values."""
    fields = _get_set_fields(later) | _get_set_fields(earlier)
    if "available" in earlier.model_fields_set & later.model_fields_set:
        fields["available"] = earlier.available or later.available
    if "attributes" in fields:
        attributes: dict[str, Any] = dict(earlier.attributes)
        for name, value in later.attributes.items():
            if attributes.setdefault(name, value) != value:
                values = dict.fromkeys(_as_list(attributes[name]) + _as_list(value))
                attributes[name] = list(values)[:MAX_FILTER_TERMS]
        fields["attributes"] = validate_attribute_count(attributes)
    return fields


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def validate_attribute_count(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns `attributes`. Raises ValueError if there are more than MAX_ATTRIBUTES."""
    if len(attributes) > MAX_ATTRIBUTES:
        raise ValueError(f"the item has more than {MAX_ATTRIBUTES} attributes")
    return attributes
