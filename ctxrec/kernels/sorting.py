"""Counting sort by group, and stable sorts within groups."""

import numpy as np

from ctxrec.kernels.arrays import Float64Array, Int32Array, Int64Array
from ctxrec.kernels.jit import kernel, u32


@kernel
def count_codes(codes: Int32Array, size: int) -> Int64Array:
    """Equals `np.bincount(codes, minlength=size)`, without a 64-bit copy of `codes`."""
    counts = np.zeros(size, np.int64)
    for code in codes:
        counts[u32(code)] += 1
    return counts


@kernel
def argsort_by_group(group: Int32Array, indptr: Int64Array) -> Int32Array:
    """Counting sort: returns the stable argsort of `group`, given each group's `indptr`."""
    cursor = indptr[:-1].copy()
    order = np.empty(len(group), np.int32)
    for row in range(len(group)):
        order[cursor[group[row]]] = row
        cursor[group[row]] += 1
    return order


@kernel
def sort_groups(
    order: Int32Array, time: Float64Array, indptr: Int64Array, first_group: int, stop_group: int
) -> None:
    """Stably sorts `order` and `time` (events,) by time within each group, in place."""
    for group in range(first_group, stop_group):
        start, stop = indptr[group], indptr[group + 1]
        remaining_moves = 32 * (stop - start)
        for row in range(start + 1, stop):
            timestamp, source, index = time[row], order[row], row
            while index > start and time[index - 1] > timestamp:
                time[index], order[index] = time[index - 1], order[index - 1]
                index -= 1
            time[index], order[index] = timestamp, source
            remaining_moves -= row - index
            if remaining_moves < 0:
                _merge_sort(order[start:stop], time[start:stop])
                break


@kernel
def _merge_sort(order: Int32Array, time: Float64Array) -> None:
    """The fallback where insertion sort would be quadratic. `np.argsort` compiles slowly."""
    size, width = len(time), 1
    merged_order, merged_time = np.empty_like(order), np.empty_like(time)
    while width < size:
        for start in range(0, size, 2 * width):
            middle, stop = min(start + width, size), min(start + 2 * width, size)
            left, right = start, middle
            for index in range(start, stop):
                if right == stop or (left < middle and time[left] <= time[right]):
                    source, left = left, left + 1
                else:
                    source, right = right, right + 1
                merged_order[index], merged_time[index] = order[source], time[source]
        for index in range(size):
            order[index], time[index] = merged_order[index], merged_time[index]
        width *= 2
