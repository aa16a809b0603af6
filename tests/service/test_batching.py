"""The Batcher behind history queries, model calls and event writes."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxrec_service.http.batching import Batcher, BatchItemError


def run_batcher(inputs, process_values, **options):
    """Submits the (key, value) `inputs` at once; returns the outputs and the processed batches."""
    batches = []

    async def process(key, values):
        batches.append((key, values))
        await asyncio.sleep(0)
        return process_values(values)

    async def submit_all():
        batcher = Batcher(process, **options)
        futures = [batcher.submit(key, value) for key, value in inputs]
        return await asyncio.gather(*futures, return_exceptions=True)

    return asyncio.run(submit_all()), batches


def invert_values(values):
    return [1 / value for value in values]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 12))), st.booleans())
def test_batches_preserve_order_and_respect_max_size(inputs, serial):
    outputs, batches = run_batcher(inputs, invert_values, max_size=10, get_size=int, serial=serial)
    assert outputs == [1 / value for _, value in inputs]
    assert all(len(values) == 1 or sum(values) <= 10 for _, values in batches)
    processed = [(key, value) for key, values in batches for value in values]
    assert sorted(processed, key=lambda pair: pair[0]) == sorted(inputs, key=lambda pair: pair[0])


@pytest.mark.parametrize(("isolate", "failure_count"), [(False, 3), (True, 1)])
def test_exception_fails_whole_batch_unless_isolated(isolate, failure_count):
    inputs = [("a", 1), ("a", 0), ("a", 2)]
    outputs, _ = run_batcher(inputs, invert_values, should_isolate=lambda _: isolate)
    assert sum(isinstance(output, ZeroDivisionError) for output in outputs) == failure_count


def test_batch_item_error_retries_remaining_inputs_together():
    error = ValueError()

    def reject_zero(values):
        if 0 in values:
            raise BatchItemError(values.index(0), error)
        return values

    outputs, batches = run_batcher([("a", 1), ("a", 0), ("a", 2)], reject_zero)
    assert outputs == [1, error, 2]
    assert batches == [("a", [1, 0, 2]), ("a", [1, 2])]


@pytest.mark.parametrize(("serial", "expected"), [(True, [[1]]), (False, [[1], [2, 3]])])
def test_running_batch_delays_next_batch_only_if_serial(serial, expected):
    async def run_scenario():
        batches, released = [], asyncio.Event()

        async def process(_, values):
            batches.append(values)
            await released.wait()
            return values

        batcher = Batcher(process, serial=serial)
        first = batcher.submit("a", 1)
        await asyncio.sleep(0.01)
        cancelled, last = batcher.submit("a", 2), batcher.submit("a", 3)
        await asyncio.sleep(0.01)
        assert batches == expected
        cancelled.cancel()
        released.set()
        assert await asyncio.gather(first, last) == [1, 3]

    asyncio.run(run_scenario())


@pytest.mark.parametrize("serial", [True, False])
def test_inputs_of_consecutive_iterations_share_a_batch(serial):
    async def submit_all():
        async def get_batch_sizes(_, values):
            return [len(values)] * len(values)

        batcher, futures = Batcher(get_batch_sizes, serial=serial), []
        for value in range(3):
            futures.append(batcher.submit("a", value))
            await asyncio.sleep(0)
        return await asyncio.gather(*futures)

    assert asyncio.run(submit_all()) == [3, 3, 3]
