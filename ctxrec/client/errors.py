"""The client's exceptions."""

from typing import Any

from ctxrec.client.types import Job
from ctxrec.errors import format_error_detail


class ClientError(Exception):
    """The base class of the client's exceptions."""


class ApiError(ClientError):
    """The service returned an error: `status` is the HTTP status, `detail` the body's detail."""

    def __init__(self, status: int, detail: Any) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail

    def __str__(self) -> str:
        return f"{format_error_detail(self.detail)} (HTTP {self.status})"


class UnreachableError(ClientError):
    """No response was received, after any retries that were safe."""


class JobError(ClientError):
    """`job` failed or was cancelled."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        outcome = "was cancelled" if self.job["status"] == "cancelled" else "failed"
        cause = f": {self.job['error']}" if self.job["error"] else ""
        return f"{self.job['kind']} job {self.job['id']} {outcome}{cause}"


class WaitTimeoutError(JobError, TimeoutError):
    """`wait` timed out. The job continues."""

    def __str__(self) -> str:
        return f"{self.job['kind']} job {self.job['id']} is still {self.job['status']}"
