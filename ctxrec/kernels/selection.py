"""The rules by item that scorers share, and the exclusions of each query."""

from typing import NamedTuple

import numpy as np

from ctxrec.kernels.arrays import Array, BoolArray, Float64Array, Int32Array, Int64Array
from ctxrec.kernels.jit import inline_kernel, kernel, u32


class CompiledRules(NamedTuple):
    """A request's rules as arrays by item index. An empty array means no rule."""

    allowed: BoolArray
    boost: Float64Array
    fill_order: Int32Array
    """The allowed items, in the order of the popular fill."""
    may_skip_items: bool = False
    """Whether a cap, a pin or diversity can bring an item below the top n into the list."""
    has_candidates: bool = False
    """Whether the request has `candidates`, all of which must be scored."""


class RankedLists(NamedTuple):
    """Row q has `length[q]` items, in the order of the list."""

    item: Int32Array
    score: Float64Array
    length: Int32Array
    source: Array
    """(queries, depth) int8: the codes in list_assembly.py."""


@inline_kernel
def is_allowed(allowed: BoolArray, excluded_mask: BoolArray, item: int) -> bool:
    return not excluded_mask[item] and (
        len(allowed) == 0 or (item < len(allowed) and allowed[item])
    )


@inline_kernel
def set_mask(
    excluded_mask: BoolArray, indptr: Int64Array, items: Int32Array, query: int, value: bool
) -> None:
    for entry in range(indptr[query], indptr[query + 1]):
        excluded_mask[items[entry]] = value


@kernel
def filter_items(items: Int32Array, mask: BoolArray) -> Int32Array:
    """Returns `items[mask[items]]`, in a fraction of NumPy's time."""
    selected, count = np.empty(len(items), np.int32), 0
    for item in items:
        selected[count] = item
        count += mask[u32(item)]
    return selected[:count].copy()


@kernel
def find_excluded_items(
    start: Int64Array,
    stop: Int64Array,
    at: Float64Array,
    item: Int32Array,
    time: Float64Array,
    event_type_codes: Int32Array,
    exclusion_seconds: Float64Array,
    request_indptr: Int64Array,
    request_items: Int32Array,
) -> tuple[Int64Array, Int32Array]:
    """Returns (indptr, items): each query's exclusions, from its request and its history.

    Query q's history is rows `start[q]:stop[q]`. An event excludes its item while its age at
    `at[q]` is below its type's `exclusion_seconds`.
    """
    indptr, total = np.zeros(len(start) + 1, np.int64), len(request_items)
    for query in range(len(start)):
        total += stop[query] - start[query]
    excluded_items, nnz = np.empty(total, np.int32), 0
    for query in range(len(start)):
        for row in range(start[query], stop[query]):
            if (
                max(at[query] - time[row], 0)
                < exclusion_seconds[event_type_codes[row] if len(event_type_codes) else -1]
            ):
                excluded_items[nnz] = item[row]
                nnz += 1
        if len(request_items):
            for entry in range(request_indptr[query], request_indptr[query + 1]):
                excluded_items[nnz] = request_items[entry]
                nnz += 1
        indptr[query + 1] = nnz
    return indptr, excluded_items[:nnz]
