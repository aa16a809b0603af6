"""Polling for conditions, and inspection of service processes."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

# Long enough for the first run to compile the kernels.
TIMEOUT_SECONDS = 240


def wait_until(condition, seconds=TIMEOUT_SECONDS):
    """Polls `condition()` until it is truthy and returns it; fails after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met after {seconds} s"
        time.sleep(0.05)
    return result


def list_job_processes(service):
    """Returns the job processes, which alone set `oom_score_adj` to 1000."""
    jobs = []
    for process in service.list_processes():
        with suppress(OSError):
            if Path(f"/proc/{process.pid}/oom_score_adj").read_text().strip() == "1000":
                jobs.append(process)
    return jobs


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
