"""The interface through which a fit reads its data, and its implementation in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, Concatenate

from ctxrec.errors import InputError

type Task[T, **P, R] = Callable[Concatenate[T, P], R]
"""A function of one partition. It must be importable by name, and must not modify its inputs."""


class ClosedError(InputError):
    def __init__(self) -> None:
        super().__init__("the log is closed; read it, or its users, only inside its `with` block")


class Partitions[T](ABC):
    """A non-empty sequence of values. Results come in partition order, wherever tasks run."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get(self, index: int) -> T:
        """Loads one partition into this process."""

    @abstractmethod
    def map[**P, R](self, task: Task[T, P, R], *args: P.args, **kwargs: P.kwargs) -> Partitions[R]:
        """Returns the result of `task` for each partition, stored where the partitions are."""

    @abstractmethod
    def collect[**P, R](
        self, task: Task[T, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> Iterator[R]:
        """Yields the result of `task` for each partition."""

    @abstractmethod
    def close(self) -> None:
        """Frees the partitions now, rather than when this object is collected."""

    def sum[**P, R](self, task: Task[T, P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Returns the sum of the results of `task`. Tuples and lists are added elementwise."""
        return reduce(_add, self.collect(task, *args, **kwargs))


class MemoryPartitions[T](Partitions[T]):
    def __init__(self, *values: T) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def get(self, index: int) -> T:
        return self._values[index]

    def map[**P, R](self, task: Task[T, P, R], *args: P.args, **kwargs: P.kwargs) -> Partitions[R]:
        return MemoryPartitions(*self.collect(task, *args, **kwargs))

    def collect[**P, R](
        self, task: Task[T, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> Iterator[R]:
        return (task(value, *args, **kwargs) for value in self._values)

    def close(self) -> None:
        self._values = ()


def _add(left: Any, right: Any) -> Any:
    if isinstance(left, tuple | list):
        return type(left)(map(_add, left, right, strict=True))
    return left + right
