"""A thread pool for kernels, and per-thread scratch buffers.

Numba's own thread pool is not used, because it is unsafe under concurrent calls and after a fork.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import numpy as np

from ctxrec.kernels.arrays import Array, Int64Array
from ctxrec.resources import get_cpu_count, limit_thread_pools

limit_thread_pools()

THREAD_COUNT = int(os.environ.get("NUMBA_NUM_THREADS") or get_cpu_count())
# With fewer entries per thread, dispatch costs more than parallelism saves.
_MIN_ENTRIES_PER_THREAD = 20_000

_thread_local = threading.local()


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(
        THREAD_COUNT - 1, "ctxrec", lambda: setattr(_thread_local, "is_parallel", True)
    )


os.register_at_fork(after_in_child=_get_executor.cache_clear)


def parallel_map[T, R](function: Callable[[T], R], arguments: Iterable[T]) -> list[R]:
    """Returns `function` of each argument, computed on all cores. Nested calls run serially.

    The caller is one of the threads. If it only waited, the scheduler would often wake two of the
    pool's threads on one core, and leave the caller's core idle for milliseconds.
    """
    arguments = list(arguments)
    if len(arguments) < 2 or THREAD_COUNT < 2 or getattr(_thread_local, "is_parallel", False):
        return [function(argument) for argument in arguments]
    futures = [_get_executor().submit(function, argument) for argument in arguments[1:]]
    _thread_local.is_parallel = True
    try:
        results = {0: function(arguments[0])}
        for index, future in enumerate(futures, 1):
            if future.cancel():
                results[index] = function(arguments[index])
    except BaseException:
        for future in futures:
            future.cancel()
        raise
    finally:
        _thread_local.is_parallel = False
    return [
        results[index] if index in results else futures[index - 1].result()
        for index in range(len(arguments))
    ]


def partition_rows(indptr: Int64Array, max_parts: int = THREAD_COUNT) -> list[tuple[int, int]]:
    """Returns at most `max_parts` (start, stop) row ranges with similar entry counts."""
    max_parts = max(1, min(max_parts, int(indptr[-1]) // _MIN_ENTRIES_PER_THREAD))
    boundaries = np.searchsorted(
        indptr, np.arange(1, max_parts) * (indptr[-1] / max_parts)
    ).tolist()
    return list(pairwise([0, *boundaries, len(indptr) - 1]))


def get_scratch_buffer(name: str, size: int, dtype: type = np.float64) -> Array:
    """Returns this thread's zeroed buffer `name`, of at least `size` elements.

    Kernels must leave it zeroed. All callers that share a `name` must pass the same `dtype`.
    """
    array: Array | None = _thread_local.__dict__.get(name)
    if array is None or len(array) < size:
        array = _thread_local.__dict__[name] = np.zeros(size + size // 8 + 64, dtype)
    return array
