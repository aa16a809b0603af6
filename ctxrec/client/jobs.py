"""Client operations on jobs."""

import time
from collections.abc import Callable

from ctxrec.client.base import BaseClient, PagedQuery, RequestFlow, Sleep, quote_segment
from ctxrec.client.errors import JobError, WaitTimeoutError
from ctxrec.client.transports import operation, paginated
from ctxrec.client.types import Job

_MIN_POLL_SECONDS = 0.03
_MAX_POLL_SECONDS = 1.0


class JobOperations(BaseClient):
    @paginated
    def jobs(self, *, kind: str | None = None, status: str | None = None) -> PagedQuery[Job]:
        """Yields the dataset's jobs, newest first."""
        return PagedQuery("/jobs", "jobs", {"kind": kind, "status": status})

    @operation
    def get_job(self, job_id: str) -> RequestFlow[Job]:
        """Returns a job's status, progress, and result or error."""
        return self._fetch_job(job_id)

    @operation
    def cancel_job(self, job_id: str) -> RequestFlow[Job]:
        """Cancels a job. A finished job is unchanged."""
        return self._request("POST", f"/jobs/{quote_segment(job_id)}/cancel", dataset_scoped=False)

    @operation
    def wait(
        self,
        job: Job | str,
        *,
        timeout: float | None = None,
        on_progress: Callable[[float], None] | None = None,
    ) -> RequestFlow[Job]:
        """Polls `job` until it succeeds, and returns it. `on_progress` receives 0 to 1.

        Raises `JobError` if it fails or is cancelled, and `WaitTimeoutError` after `timeout`
        seconds.
        """
        start_time = time.monotonic()
        while True:
            job = yield from self._fetch_job(job if isinstance(job, str) else job["id"])
            if on_progress:
                on_progress(job["progress"])
            if job["status"] == "succeeded":
                return job
            if job["status"] not in ("queued", "running"):
                raise JobError(job)
            elapsed = time.monotonic() - start_time
            if timeout is not None and elapsed >= timeout:
                raise WaitTimeoutError(job)
            # Polling adds at most 10% to the wait.
            yield Sleep(min(max(elapsed / 10, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))

    def _fetch_job(self, job_id: str) -> RequestFlow[Job]:
        return self._request("GET", f"/jobs/{quote_segment(job_id)}", dataset_scoped=False)
