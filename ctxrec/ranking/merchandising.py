"""Compiles caps and diversity into the arrays from which lists are assembled."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ctxrec.kernels.arrays import CSRMatrix, Int32Array, expand_row_indices, lengths_to_indptr
from ctxrec.kernels.list_assembly import Merchandising
from ctxrec.ranking.catalogue_index import CATEGORY_COLUMN, Catalogue
from ctxrec.ranking.filters import Filters

_NO_OFFSETS, _NO_INDICES = np.zeros(1, np.int64), np.empty(0, np.int32)
NO_MERCHANDISING = Merchandising(
    pin_items=_NO_INDICES,
    pin_positions=_NO_INDICES,
    group_indptr=_NO_OFFSETS,
    groups=_NO_INDICES,
    group_limits=_NO_INDICES,
    page_group_count=0,
    feature_indptr=_NO_OFFSETS,
    features=_NO_INDICES,
    feature_values=np.empty(0, np.float32),
    feature_count=0,
    diversity=0.0,
)
_MAX_CACHED_GROUPINGS = 16


class MerchandisingCompiler:
    """For one catalogue, whose entries have `catalogue_indices` among `item_count` items."""

    def __init__(
        self,
        catalogue: Catalogue,
        catalogue_indices: Int32Array,
        item_count: int,
        build_vectors: Callable[[], CSRMatrix],
    ) -> None:
        self._catalogue, self._catalogue_indices = catalogue, catalogue_indices
        self._item_count, self._build_vectors = item_count, build_vectors
        self._groupings: dict[tuple[str, ...], tuple[CSRMatrix, list[int]]] = {}

    def compile(self, filters: Filters) -> Merchandising:
        """Returns the caps and the diversity of `filters`, without its pins."""
        merchandising = NO_MERCHANDISING
        limits = {CATEGORY_COLUMN: filters.max_per_category} if filters.max_per_category else {}
        if limits := limits | (filters.max_per_attribute or {}):
            groups, group_counts = self._get_groups(tuple(limits))
            merchandising = merchandising._replace(
                group_indptr=groups.indptr,
                groups=groups.indices,
                group_limits=np.repeat(np.array([*limits.values()], np.int32), group_counts),
                page_group_count=group_counts[0] if filters.max_per_category else 0,
            )
        if filters.diversity:
            vectors, feature_count = self._vectors
            merchandising = merchandising._replace(
                feature_indptr=vectors.indptr,
                features=vectors.indices,
                feature_values=vectors.data,
                feature_count=feature_count,
                diversity=float(filters.diversity),
            )
        return merchandising

    def _get_groups(self, names: tuple[str, ...]) -> tuple[CSRMatrix, list[int]]:
        """Returns the (items, values of the attributes `names`) pattern, and the count of each."""
        if (grouping := self._groupings.get(names)) is None:
            if len(self._groupings) >= _MAX_CACHED_GROUPINGS:
                self._groupings.clear()
            alignment = self._catalogue_indices, self._item_count
            patterns = [self._catalogue.get_value_matrix(name, *alignment) for name in names]
            grouping = self._groupings[names] = _stack_columns(patterns)
        return grouping

    @cached_property
    def _vectors(self) -> tuple[CSRMatrix, int]:
        vectors = self._build_vectors()
        return vectors, int(vectors.indices.max(initial=0)) + 1


def _stack_columns(patterns: Sequence[CSRMatrix]) -> tuple[CSRMatrix, list[int]]:
    """Returns `patterns` concatenated horizontally, and the column count of each."""
    column_counts = [int(pattern.indices.max(initial=-1)) + 1 for pattern in patterns]
    offsets = lengths_to_indptr(column_counts).tolist()
    rows = np.concatenate([expand_row_indices(pattern.indptr) for pattern in patterns])
    columns = np.concatenate(
        [pattern.indices + offset for pattern, offset in zip(patterns, offsets, strict=False)]
    )
    indptr = np.sum([pattern.indptr for pattern in patterns], axis=0)
    return CSRMatrix(indptr, columns[np.argsort(rows, kind="stable")], np.empty(0)), column_counts
