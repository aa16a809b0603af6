"""Dictionary-encoded columns, with which a long history costs no Python object per event."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, overload

import numpy as np

from ctxrec.kernels.arrays import Array, Int32Array

MIN_ENCODED_LENGTH = 2_000
"""For a shorter history, lists are about as fast."""


@dataclass(frozen=True, eq=False, slots=True)
class EncodedColumn[T](Sequence[T]):
    """The values `labels[codes]`, followed by `tail`. Slices and extensions share the labels."""

    codes: Int32Array
    labels: Any
    """A list, an array or a `Vocabulary`. It may have labels that no code refers to."""
    tail: Sequence[T] = ()

    @classmethod
    def from_values(
        cls, values: Iterable[T], get_key: Callable[[T], Hashable] | None = None
    ) -> EncodedColumn[T]:
        """Values with equal keys share a label. By default, a value is its own key."""
        values = list(values)
        keys: list[Any] = list(map(get_key, values)) if get_key else values
        labels = dict(zip(keys, values, strict=True))
        index = dict(zip(labels, range(len(labels)), strict=True))
        return cls(np.fromiter(map(index.get, keys), np.int32, len(keys)), list(labels.values()))

    @classmethod
    def from_labels(cls, labels: Any) -> EncodedColumn[T]:
        """Returns the column that has each of `labels` once, in order."""
        return cls(np.arange(len(labels), dtype=np.int32), labels)

    def __len__(self) -> int:
        return len(self.codes) + len(self.tail)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> EncodedColumn[T]: ...
    def __getitem__(self, index: int | slice) -> Any:
        """A slice must have a step of 1."""
        count = len(self.codes)
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self))
            tail = self.tail[max(start - count, 0) : max(stop - count, 0)]
            return EncodedColumn(self.codes[start:stop], self.labels, tail)
        row = range(len(self))[index]
        return self.labels[self.codes[row]] if row < count else self.tail[row - count]

    def __iter__(self) -> Iterator[T]:
        if isinstance(self.labels, np.ndarray):
            return chain(self.labels[self.codes].tolist(), self.tail)
        return chain(map(self.labels.__getitem__, self.codes.tolist()), self.tail)


def fill_column[T](column: Sequence[T] | None, length: int, fill_value: T) -> Sequence[T]:
    """Returns `column`, or `length` times `fill_value` if it is None."""
    if column is not None:
        return column
    if length < MIN_ENCODED_LENGTH:
        return [fill_value] * length
    return EncodedColumn(np.zeros(length, np.int32), [fill_value])


def extend_column[T](column: Sequence[T], values: Iterable[T]) -> Sequence[T]:
    """Returns a new column: `column`, followed by `values`."""
    if isinstance(column, EncodedColumn):
        return EncodedColumn(column.codes, column.labels, [*column.tail, *values])
    return [*column, *values]


def convert_columns(columns: Iterable[Sequence[Any]], convert: Callable[[Any], Array]) -> Array:
    """Returns `convert` of the concatenated `columns`. It converts a label only once."""
    parts: list[Array] = []
    values: list[Any] = []
    for column in columns:
        if type(column) is EncodedColumn:
            parts += convert(values), convert(column.labels).take(column.codes)
            values = list(column.tail)
        else:
            values += column
    return np.concatenate([*parts, convert(values)]) if parts else convert(values)
