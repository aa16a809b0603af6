"""Array type aliases, the CSR matrix that kernels take, and index helpers."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]
Float64Array = NDArray[np.float64]
Float32Array = NDArray[np.float32]
BoolArray = NDArray[np.bool_]
Array = NDArray[Any]


class CSRMatrix(NamedTuple):
    """Compressed sparse rows: row r is `indptr[r]:indptr[r + 1]` of `indices` and `data`.

    A named tuple, because Numba cannot take SciPy's class. The column count is not stored.
    """

    indptr: Int64Array
    indices: Int32Array
    data: Array

    @classmethod
    def from_rows(cls, rows: list[tuple[Int32Array, Array]]) -> CSRMatrix:
        """The inverse of `get_row`."""
        indptr = lengths_to_indptr([len(indices) for indices, _ in rows])
        return cls(indptr, *map(np.concatenate, zip(*rows, strict=True)))

    @property
    def row_count(self) -> int:
        return len(self.indptr) - 1

    def get_row(self, row: int) -> tuple[Int32Array, Array]:
        """Returns views of the column indices and the values of `row`."""
        span = slice(self.indptr[row], self.indptr[row + 1])
        return self.indices[span], self.data[span]

    def slice_rows(self, start: int, stop: int) -> CSRMatrix:
        """Returns rows `start:stop`, without copying their entries."""
        span = slice(self.indptr[start], self.indptr[stop])
        return CSRMatrix(
            self.indptr[start : stop + 1] - span.start, self.indices[span], self.data[span]
        )


def lengths_to_indptr(lengths: Array | list[int]) -> Int64Array:
    """Returns the cumulative sum of `lengths`, with a leading 0."""
    indptr = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=indptr[1:])
    return indptr


def expand_row_indices(indptr: Int64Array) -> Int32Array:
    """Returns the row index of each entry of a CSR matrix."""
    return np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), indptr[1:] - indptr[:-1])


def pad_array(values: Array, length: int, fill_value: float = 0) -> Array:
    """Returns `values`, extended with `fill_value` along the first axis to `length`."""
    if len(values) >= length:
        return values
    tail = np.full((length - len(values), *values.shape[1:]), fill_value, values.dtype)
    return np.concatenate([values, tail])
