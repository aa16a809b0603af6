"""`parallel_map` keeps order, reports errors, and allows nested and concurrent calls."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctxrec.kernels.parallel import parallel_map


def test_nested_and_concurrent_calls_run_each_argument_once_in_order():
    def square_slowly(value):
        calls.append(value)
        time.sleep(value % 3 / 2_000)
        return value**2

    def compute_squares(start):
        rows = [range(first, first + 5) for first in range(start, start + 50, 5)]
        return parallel_map(lambda row: parallel_map(square_slowly, row), rows)

    calls = []
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(compute_squares, range(0, 200, 50)))
    assert [value for rows in tables for row in rows for value in row] == [n**2 for n in range(200)]
    assert sorted(calls) == list(range(200))


@pytest.mark.parametrize("failing_index", [0, 1, 5])
def test_error_in_any_thread_reaches_caller(failing_index):
    def divide(index):
        time.sleep(0.002)
        return 1 / (index - failing_index)

    with pytest.raises(ZeroDivisionError):
        parallel_map(divide, range(6))
