"""Micro-batching: concurrent requests share one query, transaction or model call."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from math import inf

# A request takes two iterations of the event loop from its socket to a queue. Without this wait,
# requests that arrive together are split into several batches, each with its own fixed cost.
_LINGER_ITERATIONS = 2


class BatchItemError(Exception):
    """The input at `index` of a batch fails with `error`; the batch is retried without it."""

    def __init__(self, index: int, error: Exception) -> None:
        self.index = index
        self.error = error


class Batcher[Key: Hashable, Input, Output]:
    """Queues inputs by key, and processes each queue in batches, in order of arrival.

    It uses no timer: a batch consists of the inputs submitted within a few iterations of the event
    loop, or during the key's previous batch. A batch always starts after its inputs were submitted.

    Args:
        process: Returns one output per input of a batch. Its exception fails every input,
            unless it is a BatchItemError or `should_isolate` accepts it.
        max_size: The maximum total size of a batch. A larger input is a batch of its own.
        get_size: Returns the size of an input.
        should_isolate: Returns whether a single input may have caused an exception, in which
            case each input is retried alone.
        serial: Whether a batch waits for the previous batch of its key.
    """

    def __init__(
        self,
        process: Callable[[Key, list[Input]], Awaitable[Sequence[Output]]],
        *,
        max_size: float = inf,
        get_size: Callable[[Input], int] = lambda _: 1,
        should_isolate: Callable[[Exception], bool] = lambda _: False,
        serial: bool = True,
    ) -> None:
        self._process = process
        self._max_size = max_size
        self._get_size = get_size
        self._should_isolate = should_isolate
        self._serial = serial
        self._queues: dict[Key, deque[tuple[Input, asyncio.Future[Output]]]] = {}
        # The event loop holds only weak references to tasks.
        self._tasks: set[asyncio.Task[object] | None] = set()

    def submit(self, key: Key, value: Input) -> asyncio.Future[Output]:
        """Returns the future output of `value`. Cancelling it does not affect the batch."""
        loop = asyncio.get_running_loop()
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = deque()
            self._tasks.add(loop.create_task(self._drain_queue(key)))
        future: asyncio.Future[Output] = loop.create_future()
        queue.append((value, future))
        return future

    async def _drain_queue(self, key: Key) -> None:
        queue = self._queues[key]
        try:
            while queue:
                for _ in range(_LINGER_ITERATIONS):
                    await asyncio.sleep(0)
                if not self._serial and self._queues.get(key) is queue:
                    del self._queues[key]
                batch = [queue.popleft()]
                size = self._get_size(batch[0][0])
                while queue and (size := size + self._get_size(queue[0][0])) <= self._max_size:
                    batch.append(queue.popleft())
                await self._run_batch(key, batch)
        finally:
            if self._queues.get(key) is queue:
                del self._queues[key]
            self._tasks.discard(asyncio.current_task())

    async def _run_batch(self, key: Key, batch: list[tuple[Input, asyncio.Future[Output]]]) -> None:
        while batch:
            try:
                outputs = await self._process(key, [value for value, _ in batch])
            except BatchItemError as failure:
                _set_exception(batch.pop(failure.index)[1], failure.error)
                continue
            except Exception as error:
                if len(batch) > 1 and self._should_isolate(error):
                    for entry in batch:
                        await self._run_batch(key, [entry])
                else:
                    for _, future in batch:
                        _set_exception(future, error)
            else:
                for (_, future), output in zip(batch, outputs, strict=True):
                    if not future.done():
                        future.set_result(output)
            return


def _set_exception[Output](future: asyncio.Future[Output], error: Exception) -> None:
    if not future.done():
        future.set_exception(error)
