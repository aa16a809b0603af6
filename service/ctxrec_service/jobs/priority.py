"""The scheduling priority of a job's process."""

import contextlib
import os
import time
from pathlib import Path

BACKGROUND_NICENESS = 10
# Linux allows unprivileged processes one autogroup change per 100 ms, across the machine.
_AUTOGROUP_RETRY_SECONDS, _AUTOGROUP_ATTEMPTS = 0.1, 5


def set_job_priority(*, is_background: bool) -> None:
    """Makes the OOM killer prefer this process, and lowers a background job's CPU priority."""
    with contextlib.suppress(OSError):  # Linux only
        Path("/proc/self/oom_score_adj").write_text("1000")
    if is_background:
        os.nice(BACKGROUND_NICENESS)
        _lower_session_priority()


def _lower_session_priority() -> None:
    """With autogroup scheduling, `nice` counts only among the processes of one session."""
    os.setsid()
    with contextlib.suppress(OSError):
        for _ in range(_AUTOGROUP_ATTEMPTS):
            with contextlib.suppress(BlockingIOError):
                Path("/proc/self/autogroup").write_text(str(BACKGROUND_NICENESS))
                return
            time.sleep(_AUTOGROUP_RETRY_SECONDS)
