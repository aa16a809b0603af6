"""Streaming top-k selection, by packed keys or by a heap. Ties go to the lower column or key.

A packed key is a positive float64 whose low mantissa bits hold its column. Keys are appended
without branching, and a full buffer is partitioned back to k. The heap keeps values exact.
"""

import numpy as np

from ctxrec.kernels.arrays import Array, Int64Array
from ctxrec.kernels.jit import i64, inline_kernel, u64

PackedKeys = Int64Array
MIN_VALUE = 1e-305
"""The smallest value that can be packed; subnormal numbers have too few mantissa bits."""
# Rounding also keeps floating-point error from breaking ties.
_MIN_ROUNDED_BITS = 12


def get_column_mask(column_count: int) -> int:
    """Returns the mask of the low bits that hold the column in a packed key."""
    return (1 << max(column_count.bit_length(), _MIN_ROUNDED_BITS)) - 1


def get_buffer_capacity(k: int) -> int:
    """Returns the length of a buffer that is partitioned back to `k` keys when full."""
    return k + max(k // 2, 14)


@inline_kernel
def pack_key(value: float, column: int, mask: int) -> int:
    return ((i64(np.float64(value).view(np.int64)) + (mask >> 1)) | mask) - i64(column)


@inline_kernel
def unpack_value(key: int, mask: int) -> float:
    return float(np.int64(key & ~mask).view(np.float64))


@inline_kernel
def get_min_matching_value(key: int, mask: int) -> float:
    """Returns the lowest value that rounds to the value in `key`."""
    return float(np.int64((key & ~mask) - (mask >> 1)).view(np.float64))


@inline_kernel
def unpack_column(key: int, mask: int) -> int:
    return ~key & mask


@inline_kernel
def partition_top_k(keys: PackedKeys, start: int, stop: int, k: int) -> int:
    """Quickselect: moves the `k` highest of `keys[start:stop]` first; returns their minimum."""
    kth_index, one = start + k - 1, u64(1)
    while stop - start > 1:
        middle, last = u64((start + stop) >> 1), u64(stop - 1)
        pivot, keys[middle], boundary = keys[middle], keys[last], u64(start)
        for index in range(u64(start), last):
            key = keys[index]
            keys[index], keys[boundary] = keys[boundary], key
            boundary += one * u64(key > pivot)
        keys[last], keys[boundary] = keys[boundary], pivot
        if i64(boundary) == kth_index:
            break
        start, stop = (
            (start, i64(boundary)) if i64(boundary) > kth_index else (i64(boundary) + 1, stop)
        )
    return i64(keys[kth_index])


@inline_kernel
def count_greater(keys: PackedKeys, start: int, stop: int, key: int) -> int:
    """Counts the keys above `key`. It vectorizes, so it is faster than sorting a short list."""
    count = 0
    for index in range(u64(start), u64(stop)):
        count += keys[index] > key
    return count


@inline_kernel
def _is_worse(value: float, key: int, other_value: float, other_key: int) -> bool:
    return (value < other_value) | ((value == other_value) & (key > other_key))


@inline_kernel
def _sift_down(values: Array, keys: Array, size: int, value: float, key: int) -> None:
    index = 0
    while 2 * index + 1 < size:
        child = 2 * index + 1
        if child + 1 < size:
            child += _is_worse(values[child + 1], keys[child + 1], values[child], keys[child])
        if not _is_worse(values[child], keys[child], value, key):
            break
        values[index], keys[index] = values[child], keys[child]
        index = child
    values[index], keys[index] = value, key


@inline_kernel
def heap_push(values: Array, keys: Array, size: int, value: float, key: int) -> int:
    """Pushes onto a min-heap of capacity `len(values)`, evicting the worst. Returns the size."""
    if size == len(values):
        if _is_worse(values[0], keys[0], value, key):
            _sift_down(values, keys, size, value, key)
        return size
    index = size
    while index > 0 and _is_worse(value, key, values[(index - 1) >> 1], keys[(index - 1) >> 1]):
        values[index], keys[index] = values[(index - 1) >> 1], keys[(index - 1) >> 1]
        index = (index - 1) >> 1
    values[index], keys[index] = value, key
    return size + 1


@inline_kernel
def heap_sort(values: Array, keys: Array, size: int) -> None:
    """Sorts the first `size` entries of a heap in place, best first."""
    for last in range(size - 1, 0, -1):
        value, key = values[last], keys[last]
        values[last], keys[last] = values[0], keys[0]
        _sift_down(values, keys, last, value, key)
