"""Soak test: checks that memory, disk and open files do not grow under continuous rebuilds."""

import argparse
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import Service, get_memory_bytes, run_temporary_service
from benchmarks.traffic import LIVE, Traffic
from tests.support.processes import run_sql

MB = 2**20
SAMPLE_COUNT = 60
# Events older than this are deleted, so that the data itself does not grow.
WINDOW_SECONDS = 20
# From the second quarter of the run to the last, a value may grow by 10% plus its tolerance.
TOLERANCES = {"memory MB": 20, "cache MB": 5, "database MB": 20, "open files": 10}


def sample_resource_usage(service: Service) -> dict[str, float]:
    [(database_bytes,)] = run_sql(
        service.database_url, "SELECT pg_database_size(current_database())"
    )
    open_file_count = 0
    for process in service.process.list_processes():
        with suppress(psutil.NoSuchProcess):
            open_file_count += process.num_fds()
    return {
        "memory MB": get_memory_bytes(service.process.process.pid) / MB,
        "cache MB": _get_directory_bytes(service.directory / "cache") / MB,
        "database MB": database_bytes / MB,
        "open files": open_file_count,
    }


def _get_directory_bytes(directory: Path) -> int:
    total = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def run_soak_test(seconds: float) -> list[str]:
    """Returns the failed checks."""
    with run_temporary_service() as service:
        traffic = Traffic([service.url], seed=0)
        traffic.prepare()

        def delete_old_events() -> None:
            before = time.time() - WINDOW_SECONDS
            traffic.try_request("DELETE", "/interactions", params={**LIVE, "before": before})
            time.sleep(WINDOW_SECONDS / 2)

        samples = []
        steps = [traffic.post_with_retries, traffic.rebuild, traffic.evaluate, delete_old_events]
        with traffic.run_in_background([*steps, traffic.recommend, traffic.recommend]):
            for _ in range(SAMPLE_COUNT):
                time.sleep(seconds / SAMPLE_COUNT)
                samples.append(sample_resource_usage(service))
        version_count = traffic.retry_request("GET", "/models/default", params=LIVE)["version"]

    print(f"{len(traffic.job_ids)} jobs, {version_count} rebuilds, {dict(traffic.statuses)}")
    print(f"{'Median by quarter':<18}" + "".join(f"{n:>9}" for n in range(1, 5)))
    problems = traffic.problems
    for name, tolerance in TOLERANCES.items():
        values, quarter = [entry[name] for entry in samples], SAMPLE_COUNT // 4
        medians = [
            statistics.median(values[n : n + quarter]) for n in range(0, SAMPLE_COUNT, quarter)
        ]
        print(f"{name:<18}" + "".join(f"{median:>9.1f}" for median in medians))
        if medians[3] > 1.1 * medians[1] + tolerance:
            problems.append(f"{name} grew from {medians[1]:.1f} to {medians[3]:.1f}")
    return problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    sys.exit("\n".join(run_soak_test(parser.parse_args().seconds)) or None)
