"""Partitions in a temporary file, each memory-mapped only while a task reads it."""

import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import Any

import numpy as np

from ctxrec.errors import InputError
from ctxrec.partitions.base import ClosedError, Partitions, Task
from ctxrec.partitions.packing import pack, unpack

# Memory grows with this. A task's kernels use all cores; a second task overlaps serial steps.
_CONCURRENT_TASKS = 2
# By default, each mapping holds a file descriptor. Windows has no limit on those, and no `trackfd`.
_MAP_OPTIONS: dict[str, Any] = {"access": mmap.ACCESS_COPY} | (
    {"trackfd": False} if os.name == "posix" else {}
)


class DiskPartitions[T](Partitions[T]):
    """The file has no name, so its space is freed even if the process is killed."""

    def __init__(self, directory: Path | None, values: Iterable[T] = ()) -> None:
        self.directory = directory
        with self._report_errors():
            self._file = TemporaryFile(buffering=0, prefix="ctxrec-", dir=directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._extents: list[tuple[int, int]] = []
        for value in values:
            self.append(value)
            del value

    def append(self, value: T) -> None:
        """Raises InputError if the disk is full."""
        end = self._file.seek(0, os.SEEK_END)
        offset, packed = self._file.seek(end + -end % mmap.ALLOCATIONGRANULARITY), pack(value)
        with self._report_errors():
            packed.tofile(self._file)
        self._extents.append((offset, packed.nbytes))

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            directory = self.directory or gettempdir()
            raise InputError(f"cannot write a temporary file in {directory}: {error}") from None

    def close(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._extents)

    def get(self, index: int) -> T:
        if self._file.closed:
            raise ClosedError
        offset, size = self._extents[index]
        buffer = mmap.mmap(self._file.fileno(), size, offset=offset, **_MAP_OPTIONS)
        value: T = unpack(np.frombuffer(buffer, np.int64))
        return value

    def map[**P, R](
        self, task: Task[T, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> DiskPartitions[R]:
        return DiskPartitions(self.directory, self.collect(task, *args, **kwargs))

    def collect[**P, R](
        self, task: Task[T, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> Iterator[R]:
        return run_tasks(lambda index: task(self.get(index), *args, **kwargs), range(len(self)))


def run_tasks[A, R](task: Callable[[A], R], arguments: Iterable[A]) -> Iterator[R]:
    """Yields the result for each of `arguments`, with a bounded number of them in memory."""
    with ThreadPoolExecutor(_CONCURRENT_TASKS, "ctxrec-partition") as executor:
        yield from executor.map(task, arguments, buffersize=_CONCURRENT_TASKS)
