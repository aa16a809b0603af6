"""The catalogue, indexed for filtering and by content."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import compress, count
from typing import IO, Any
from weakref import WeakKeyDictionary

import numpy as np

from ctxrec.content.alignment import AlignedContent
from ctxrec.content.batch import ContentBatch
from ctxrec.content.item_content import ItemContent
from ctxrec.data.archive import (
    FORMAT_VERSION,
    join_arrays,
    read_archive,
    split_arrays,
    write_archive,
)
from ctxrec.data.catalogue import Item, list_ancestors, normalize_path
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.kernels.arrays import (
    Array,
    BoolArray,
    CSRMatrix,
    Float64Array,
    Int32Array,
    lengths_to_indptr,
)
from ctxrec.ranking.attribute_column import (
    EMPTY_COLUMN,
    AttributeColumn,
    AttributeValue,
    hash_values,
)
from ctxrec.ranking.filters import Condition, Not, Range, Selector

# Categories are stored like an attribute, under a name that no attribute can have.
CATEGORY_COLUMN = ""
# Likewise the ancestors of an item's category paths that are not among its categories.
_ANCESTORS = "\0"
_Alignment = tuple[Vocabulary | None, Int32Array]
_UNBOUNDED_WINDOW = (-np.inf, np.inf)


class Catalogue:
    """Immutable. Masks are in the order of `ids`."""

    format_version = FORMAT_VERSION
    """That of the files that `save` writes."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.ids: list[str] = []
        self.in_catalogue: BoolArray = np.empty(0, np.bool_)
        """False for a removed item, which keeps its row but matches no filter."""
        self.availability_changes: list[float] = []
        """The sorted times at which any item's availability changes."""
        self.category_names: frozenset[str] = frozenset()
        """The categories that some item has, ancestors included."""
        self.folded_category_names: dict[str, str] = {}
        """The same, keyed by their case-folded form."""
        self.created_at: Float64Array = np.empty(0)
        """Infinite where it is unknown."""
        self.content = ItemContent()
        self._rows: dict[str, int] = {}
        self._titles: list[str | None] = []
        self._available_from, self._available_until = np.empty(0), np.empty(0)
        self._attributes: dict[str, AttributeColumn] = {}
        self._alignments: WeakKeyDictionary[Vocabulary, _Alignment] = WeakKeyDictionary()
        self._apply(_ItemColumns(items, ()))

    def __getstate__(self) -> dict[str, object]:
        """Weak references cannot be pickled, which Dask does to move a model between workers."""
        return vars(self) | {"_alignments": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _alignments=WeakKeyDictionary())

    def get_state(self) -> dict[str, Any]:
        """Returns arrays and JSON values, for `from_state`."""
        return {
            "ids": self.ids,
            "titles": self._titles,
            "in_catalogue": self.in_catalogue,
            "created_at": self.created_at,
            "windows": np.column_stack([self._available_from, self._available_until]),
            "category_names": sorted(self.category_names),
            "attributes": sorted(self._attributes.items()),
            "content": self.content.get_state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Catalogue:
        catalogue = cls([])
        catalogue.ids, catalogue._titles = state["ids"], state["titles"]
        catalogue._rows = dict(zip(catalogue.ids, count()))
        catalogue.in_catalogue, catalogue.created_at = state["in_catalogue"], state["created_at"]
        catalogue._set_windows(np.arange(len(catalogue.ids), dtype=np.int32), state["windows"])
        catalogue._set_category_names(state["category_names"])
        catalogue._attributes = {name: AttributeColumn(*a) for name, a in state["attributes"]}
        catalogue.content = ItemContent.from_state(state["content"])
        return catalogue

    def save(self, file: IO[bytes]) -> None:
        arrays: dict[str, Array] = {}
        write_archive(file, split_arrays(self.get_state(), arrays), arrays)

    @classmethod
    def load(cls, file: IO[bytes]) -> Catalogue:
        return cls.from_state(join_arrays(*read_archive(file)))

    @property
    def item_count(self) -> int:
        """Excludes removed items."""
        return int(np.count_nonzero(self.in_catalogue))

    def with_changes(self, items: Iterable[Item], removed: Iterable[str] = ()) -> Catalogue:
        """Returns a copy with `items` upserted and `removed` deleted. Unchanged data is shared."""
        catalogue = copy(self)
        catalogue._alignments = self._alignments.copy()
        catalogue._apply(_ItemColumns(items, [id_ for id_ in removed if id_ in self._rows]))
        return catalogue

    def align_content(self, model_items: Vocabulary) -> AlignedContent:
        """Returns the items' content, by the item indices of `align_with`."""
        items, positions = self.align_with(model_items)
        return AlignedContent.create(self.content, positions, len(items), self.get_numbers)

    def align_with(self, model_items: Vocabulary) -> tuple[Vocabulary, Int32Array]:
        """Returns `model_items` extended by the catalogue, and each catalogue item's index in it.

        The result is cached, so after a change only the new items are looked up.
        """
        extended, positions = self._alignments.get(model_items, (None, np.empty(0, np.int32)))
        items, new_ids = model_items if extended is None else extended, self.ids[len(positions) :]
        items = items.extend(new_ids)
        new_positions = np.fromiter(map(items.index.__getitem__, new_ids), np.int32)
        positions = np.concatenate([positions, new_positions])
        # A value that references its weak key would never be collected.
        self._alignments[model_items] = None if items is model_items else items, positions
        return items, positions

    def get_titles(self, item_ids: Iterable[str]) -> list[str | None]:
        return [None if row is None else self._titles[row] for row in map(self._rows.get, item_ids)]

    def get_available_from(self) -> Float64Array:
        """Infinite for an entry that has no `available_from`, or is unavailable."""
        return self._available_from

    def get_availability_mask(self, at: float) -> BoolArray:
        return (self._available_from <= at) & (at < self._available_until)

    def match(self, selector: Selector) -> BoolArray | None:
        """Returns the mask of items that match `selector`, or None if it has no condition."""
        masks = [
            self._match_condition(name, condition)
            for name, condition in (selector.where or {}).items()
        ]
        if selector.categories:
            paths: list[AttributeValue] = list(map(normalize_path, selector.categories))
            masks.append(
                self._match_condition(CATEGORY_COLUMN, paths)
                | self._match_condition(_ANCESTORS, paths)
            )
        return np.logical_and.reduce(masks) if masks else None

    def get_value_matrix(self, name: str, positions: Int32Array, item_count: int) -> CSRMatrix:
        """Returns the (item_count, values of `name`) pattern, with its entries at `positions`."""
        column = self._attributes.get(name, EMPTY_COLUMN)
        keys, values = np.unique(column.keys, return_inverse=True)
        # A list attribute may repeat a value.
        pairs = np.unique(positions[column.rows].astype(np.int64) * len(keys) + values)
        items, values = np.divmod(pairs, max(len(keys), 1))
        indptr = lengths_to_indptr(np.bincount(items, minlength=item_count))
        return CSRMatrix(indptr, values.astype(np.int32), np.empty(0))

    def get_numbers(self, name: str) -> Float64Array:
        """Returns each item's number for the attribute: the mean of a list, NaN if it has none."""
        column = self._attributes.get(name, EMPTY_COLUMN)
        column, item_count = column.take(~np.isnan(column.numbers)), len(self.ids)
        counts = np.bincount(column.rows, minlength=item_count)
        sums = np.bincount(column.rows, column.numbers, item_count)
        return np.where(counts > 0, sums / counts.clip(1), np.nan)

    def has_attribute(self, name: str) -> bool:
        return name in self._attributes

    def list_attribute_names(self) -> Iterator[str]:
        return (name for name in self._attributes if name not in (CATEGORY_COLUMN, _ANCESTORS))

    def _match_condition(self, name: str, condition: Condition) -> BoolArray:
        attribute, item_count = self._attributes.get(name, EMPTY_COLUMN), len(self.ids)
        if isinstance(condition, Not):
            return self.in_catalogue & ~self._match_condition(name, condition.condition)
        if isinstance(condition, Range):
            low = -np.inf if condition.min is None else condition.min
            high = np.inf if condition.max is None else condition.max
            return attribute.match_range(low, high, item_count)
        return attribute.match_values(
            condition if isinstance(condition, list) else [condition], item_count
        )

    def _apply(self, entries: _ItemColumns) -> None:
        """Replaces fields rather than mutating them, because other catalogues may share them."""
        last_entries = {item_id: entry for entry, item_id in enumerate(entries.ids)}
        if new_ids := [item_id for item_id in last_entries if item_id not in self._rows]:
            self._rows = self._rows.copy()
            self._rows.update(zip(new_ids, count(len(self.ids))))
            self.ids, self._titles = self.ids + new_ids, self._titles + [None] * len(new_ids)
        entry_rows = np.array([self._rows[item_id] for item_id in entries.ids], np.int32)
        entry_indices = np.array(list(last_entries.values()), np.int32)
        rows = entry_rows[entry_indices]
        self.in_catalogue = self._copy_and_set(
            self.in_catalogue, rows, entry_indices >= entries.removed_count
        )
        self._set_titles(rows.tolist(), [entries.titles[entry] for entry in last_entries.values()])
        created_at = np.array(entries.created_at)[entry_indices]
        self.created_at = self._copy_and_set(self.created_at, rows, created_at)
        self._set_windows(rows, np.array(entries.windows).reshape(-1, 2)[entry_indices])
        self.content = self.content.with_changes(
            entries.content, entry_indices, rows, len(self.ids)
        )
        entry_mask = np.zeros(len(entry_rows), np.bool_)
        entry_mask[entry_indices] = True
        rows.sort()
        attributes, previous = {}, self._attributes
        for name in self._attributes.keys() | entries.values.keys():
            column = AttributeColumn.from_values(*entries.values.pop(name, ([], [])))
            column = column._replace(rows=entry_rows[column.rows]).take(entry_mask[column.rows])
            attributes[name] = self._attributes.get(name, EMPTY_COLUMN).replace_rows(rows, column)
        self._attributes = {
            name: attribute for name, attribute in attributes.items() if len(attribute.rows)
        }
        if not all(
            attributes.get(name) is previous.get(name) for name in (CATEGORY_COLUMN, _ANCESTORS)
        ):
            names = sorted(self.category_names | entries.category_names)
            keys = [
                attributes.get(name, EMPTY_COLUMN).keys for name in (CATEGORY_COLUMN, _ANCESTORS)
            ]
            is_used = np.isin(hash_values(names), np.concatenate(keys))
            self._set_category_names(list(compress(names, is_used)))

    def _set_category_names(self, names: list[str]) -> None:
        self.category_names = frozenset(names)
        self.folded_category_names = {name.casefold(): name for name in names}

    def _set_titles(self, rows: list[int], titles: list[str | None]) -> None:
        if [self._titles[row] for row in rows] != titles:
            self._titles = self._titles.copy()
            for row, title in zip(rows, titles, strict=True):
                self._titles[row] = title

    def _set_windows(self, rows: Int32Array, windows: Float64Array) -> None:
        existing_rows = rows[rows < len(self._available_from)]
        timestamps = np.concatenate(
            [
                windows.ravel(),
                self._available_from[existing_rows],
                self._available_until[existing_rows],
            ]
        )
        self._available_from = self._copy_and_set(self._available_from, rows, windows[:, 0])
        self._available_until = self._copy_and_set(self._available_until, rows, windows[:, 1])
        if np.isfinite(timestamps).any():
            timestamps = np.concatenate([self._available_from, self._available_until])
            self.availability_changes = np.unique(timestamps[np.isfinite(timestamps)]).tolist()

    def _copy_and_set(self, column: Array, rows: Int32Array, values: Array) -> Array:
        column = np.concatenate([column, np.empty(len(self.ids) - len(column), column.dtype)])
        column[rows] = values
        return column


class _ItemColumns:
    """Items as columns, read in one pass so that the objects need not all be in memory."""

    def __init__(self, items: Iterable[Item], removed: Sequence[str]) -> None:
        self.removed_count = len(removed)
        """The count of leading entries that stand for removed items."""
        self.ids = list(removed)
        self.titles: list[str | None] = [None] * len(removed)
        self.created_at = array("d", [np.inf] * len(removed))
        self.windows = array("d", _UNBOUNDED_WINDOW * len(removed))
        self.values: dict[str, tuple[list[int], list[AttributeValue]]] = defaultdict(
            lambda: ([], [])
        )
        self.category_names: set[str] = set()
        self.content = ContentBatch(len(removed))
        for entry, item in enumerate(items, len(removed)):
            self.content.add(item)
            self.ids.append(item.item_id)
            self.titles.append(item.title)
            self.created_at.append(np.inf if item.created_at is None else item.created_at)
            self.windows.extend(_get_availability_window(item))
            self._add_categories(entry, item.categories)
            for name, value in item.attributes.items():
                self._add(name, entry, value if isinstance(value, list) else [value])

    def _add_categories(self, entry: int, categories: list[str]) -> None:
        paths = dict.fromkeys(map(normalize_path, categories))
        self._add(CATEGORY_COLUMN, entry, list(paths))
        if ancestors := [path for path in list_ancestors(paths) if path not in paths]:
            self._add(_ANCESTORS, entry, ancestors)
        self.category_names.update(paths, ancestors)

    def _add(self, name: str, entry: int, new_values: Sequence[AttributeValue]) -> None:
        entries, values = self.values[name]
        entries += [entry] * len(new_values)
        values += new_values


def _get_availability_window(item: Item) -> tuple[float, float]:
    start = -np.inf if item.available_from is None else item.available_from
    end = np.inf if item.available_until is None else item.available_until
    return (start, end) if item.available else (np.inf, -np.inf)
