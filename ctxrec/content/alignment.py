"""A catalogue's content, by a model's item indices."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ctxrec.content.item_content import ItemContent
from ctxrec.kernels.arrays import Float32Array, Float64Array, Int32Array


@dataclass(frozen=True, eq=False)
class AlignedContent:
    content: ItemContent
    row_by_item: Int32Array
    """Each item's row of `content`, or -1. The last entry stands for every unknown item."""
    item_by_row: Int32Array
    get_row_numbers: Callable[[str], Float64Array]
    """Returns a numeric attribute by row."""

    @classmethod
    def create(
        cls,
        content: ItemContent,
        item_by_row: Int32Array,
        item_count: int,
        get_row_numbers: Callable[[str], Float64Array],
    ) -> AlignedContent:
        row_by_item = np.full(item_count + 1, -1, np.int32)
        row_by_item[item_by_row] = np.where(content.has_content, np.arange(len(item_by_row)), -1)
        return cls(content, row_by_item, item_by_row, get_row_numbers)

    @property
    def item_count(self) -> int:
        return len(self.row_by_item) - 1

    def get_numbers(self, attribute: str) -> Float64Array:
        """Returns a numeric attribute by item; NaN where an item has none."""
        numbers = np.full(self.item_count, np.nan)
        numbers[self.item_by_row] = self.get_row_numbers(attribute)
        return numbers

    def get_rows(self, items: Int32Array) -> Int32Array:
        return self.row_by_item.take(items, mode="clip")

    def compute_similarities(self, items: Int32Array, other_items: Int32Array) -> Float32Array:
        """Returns (items, other_items) in 0 to 1. Either terms or embeddings can make it high."""
        content, rows, other_rows = self.content, self.get_rows(items), self.get_rows(other_items)
        by_terms = content.compute_term_similarities(rows, other_rows)
        if not content.embedding_length:
            return by_terms
        by_embedding = content.get_embeddings(rows) @ content.get_embeddings(other_rows).T
        combined: Float32Array = np.sqrt(1 - (1 - by_terms**2) * (1 - by_embedding.clip(0) ** 2))
        return np.nan_to_num(combined)
