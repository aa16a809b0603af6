"""Dictionary-encoded string columns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctxrec.data.strings import to_string
from ctxrec.errors import InputError
from ctxrec.kernels.arrays import Array, Int32Array

MISSING = -1


@dataclass(frozen=True, eq=False)
class Categorical:
    codes: Int32Array
    """MISSING where a row has no value."""
    labels: list[str]

    @classmethod
    def from_values(cls, values: Any) -> Categorical:
        """Encodes a list, or a NumPy, pandas or Arrow column. Integers are read as their digits."""
        if isinstance(values, Categorical):
            return values
        # PyArrow takes 0.1 s to import, and is not needed for serving.
        import pyarrow as pa

        try:
            column = values if isinstance(values, pa.ChunkedArray) else _to_arrow(values)
        except pa.ArrowException, OverflowError:
            return cls.from_strings(map(to_string, values))
        column = column.dictionary_encode()
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        codes = np.require(column.indices.cast(pa.int32()).fill_null(MISSING), requirements="W")
        if pa.types.is_float64(column.dictionary.type):
            # Arrow would write 1e+15 for an integer, and 1e-7 where `to_string` writes 1e-07.
            values = cls.from_strings(map(to_string, column.dictionary.to_pylist()))
            return cls(np.append(values.codes, np.int32(MISSING))[codes], values.labels)
        try:
            labels = column.dictionary.cast(pa.large_string()).to_pylist()
        except pa.ArrowException:
            raise InputError(f"values of type {column.dictionary.type} are not text") from None
        return cls(codes, labels)

    @classmethod
    def from_strings(cls, strings: Iterable[str | None]) -> Categorical:
        index: dict[str | None, int] = {None: MISSING}
        codes = [index.setdefault(text, len(index) - 1) for text in strings]
        return cls(np.array(codes, np.int32), [text for text in index if text is not None])

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Array | slice) -> Categorical:
        return Categorical(self.codes[rows], self.labels)

    def to_strings(self) -> list[str | None]:
        labels = [*self.labels, None]
        return [labels[code] for code in self.codes.tolist()]

    def count_labels(self) -> Array:
        """Returns the row count of each label."""
        return np.bincount(self.codes + 1, minlength=len(self.labels) + 1)[1:]

    def recode(self, index: Mapping[str, int], other: int, missing: int) -> Int32Array:
        """Maps each row through `index`: to `other` for an unlisted label, `missing` for none."""
        table = np.array([*(index.get(label, other) for label in self.labels), missing], np.int32)
        return table[self.codes]

    def sort_labels(self) -> Categorical:
        """Returns the column with only its used labels, sorted, so codes ignore row order."""
        used_mask = np.zeros(len(self.labels) + 1, np.bool_)
        used_mask[self.codes] = True
        used_codes = sorted(np.flatnonzero(used_mask[:-1]).tolist(), key=self.labels.__getitem__)
        table = np.full(len(used_mask), MISSING, np.int32)
        table[used_codes] = np.arange(len(used_codes), dtype=np.int32)
        return Categorical(table[self.codes], [self.labels[code] for code in used_codes])


def _to_arrow(values: Any) -> Any:
    import pyarrow as pa

    return values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
