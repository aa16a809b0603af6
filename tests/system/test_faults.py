"""A short run of `benchmarks.fault_injection`."""

import socket

from benchmarks.fault_injection import run_faults
from benchmarks.traffic import Traffic


def test_no_fault_causes_lost_events_duplicates_or_missing_responses():
    assert run_faults(count=8, seed=0) == []


def test_connection_error_counts_as_no_response_outside_expected_downtime():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        traffic = Traffic([url], seed=0)
        with traffic.expect_downtime(url):
            traffic.try_request("GET", "/health/live")
        assert traffic.problems == []
        traffic.try_request("GET", "/health/live")
    assert traffic.no_response_count == len(traffic.problems) == 1
