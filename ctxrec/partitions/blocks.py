"""Splits the rows of a result into blocks whose partial sums from all partitions fit in memory."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_BLOCK_BYTES = 2**30


def split_into_blocks(row_bytes: NDArray[Any]) -> list[tuple[int, int]]:
    """Returns (start, stop) ranges that cover the rows, given an upper bound on each row's size."""
    offsets = np.cumsum(row_bytes) - row_bytes
    starts = np.flatnonzero(np.diff(offsets // MAX_BLOCK_BYTES)) + 1
    return list(pairwise([0, *starts.tolist(), len(row_bytes)]))
