"""A short run of `benchmarks.fuzz`."""

from benchmarks.fuzz import run_fuzzer


def test_generated_requests_cause_no_server_error():
    assert run_fuzzer(max_examples=4, seed=0, phases="examples,fuzzing") == []
