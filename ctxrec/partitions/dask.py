"""Partitions in the memory of Dask workers, which spill them to their own disks.

Dask cannot recompute data that a client sent. So each partition keeps the steps that derive it
from the client's copy on disk, and they run again if its worker is lost.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from ctxrec.partitions.base import ClosedError, Partitions, Task
from ctxrec.partitions.cluster import WORKER_LOSS_ERRORS, connect_to_scheduler, wait_for_worker
from ctxrec.partitions.packing import Packed, pack, unpack

_MAX_ATTEMPTS = 5
# Bounds the results that wait on the workers for this process to fetch them.
_PENDING_TASKS_PER_THREAD = 2


class _Cluster:
    def __init__(self, scheduler: str, source: Partitions[Any]) -> None:
        self.scheduler, self.client = scheduler, connect_to_scheduler(scheduler)
        self.source = source
        self.is_closed = False
        weakref.finalize(self, self.client.close)
        wait_for_worker(self.client, scheduler)

    def require_open(self) -> None:
        if self.is_closed:
            raise ClosedError

    def scatter_value(self, value: object) -> Any:
        # The scheduler assigns successive calls to its workers round-robin.
        return self.client.scatter([pack(value)], hash=False)[0]


class DaskPartitions[T](Partitions[T]):
    """Lazy: a partition is sent or computed when a task first needs it."""

    def __init__(self, cluster: _Cluster, length: int, submit: Callable[[int, bool], Any]) -> None:
        """`submit(index, is_retry)` returns the future of a packed partition."""
        self._cluster, self._length, self._submit = cluster, length, submit
        self._futures: dict[int, Any] = {}

    @classmethod
    def distribute(cls, source: Partitions[T], scheduler: str) -> DaskPartitions[T]:
        """Raises ClusterUnavailableError if `scheduler` is unreachable or has no workers."""
        cluster = _Cluster(scheduler, source)
        return cls(cluster, len(source), lambda index, _: cluster.scatter_value(source.get(index)))

    def __len__(self) -> int:
        return self._length

    def get(self, index: int) -> T:
        for attempt in count(1):
            with suppress(*WORKER_LOSS_ERRORS if attempt < _MAX_ATTEMPTS else ()):
                value: T = unpack(self._get_future(index, is_retry=attempt > 1).result())
                break
            wait_for_worker(self._cluster.client, self._cluster.scheduler)
        return value

    def map[**P, R](
        self, task: Task[T, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> DaskPartitions[R]:
        cluster, call = self._cluster, (task, args, kwargs)
        calls = DaskPartitions[Any](cluster, 1, lambda _, __: cluster.scatter_value(call))

        def submit(index: int, is_retry: bool) -> Any:
            inputs = calls._get_future(0, is_retry), self._get_future(index, is_retry)
            return cluster.client.submit(_run_task, *inputs, pure=False)

        return DaskPartitions(cluster, len(self), submit)

    def collect[**P, R](
        self, task: Task[T, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> Iterator[R]:
        self._cluster.require_open()
        results, unsubmitted = self.map(task, *args, **kwargs), deque(range(len(self)))
        thread_count = sum(self._cluster.client.nthreads().values()) or 1
        for index in range(len(self)):
            while unsubmitted and unsubmitted[0] < index + _PENDING_TASKS_PER_THREAD * thread_count:
                with suppress(*WORKER_LOSS_ERRORS):  # `get` submits it again
                    results._get_future(unsubmitted.popleft(), is_retry=False)
            yield results.get(index)
            del results._futures[index]

    def close(self) -> None:
        self._cluster.is_closed = True
        self._cluster.client.close()
        self._cluster.source.close()

    def _get_future(self, index: int, is_retry: bool) -> Any:
        self._cluster.require_open()
        if is_retry or index not in self._futures:
            self._futures[index] = self._submit(index, is_retry)
        return self._futures[index]


def _run_task(call: Packed, partition: Packed) -> Packed:
    task, args, kwargs = unpack(call)
    return pack(task(unpack(partition), *args, **kwargs))
