"""The connection to a Dask scheduler, whose workers have the same ctxrec installed."""

from concurrent.futures import CancelledError
from typing import Any

from ctxrec.errors import InputError

WORKER_LOSS_ERRORS = (CancelledError, OSError)
"""What a future raises if data that it depends on was lost with a worker."""
_CONNECT_TIMEOUT_SECONDS = 15
_WORKER_TIMEOUT_SECONDS = 120


class ClusterUnavailableError(InputError):
    """The scheduler cannot be reached, or has no workers."""


def connect_to_scheduler(scheduler: str) -> Any:
    """Returns a `distributed.Client` that the caller must close."""
    try:
        from distributed import Client
    except ImportError:
        message = "a Dask scheduler needs the extra `ctxrec[dask]` installed"
        raise ClusterUnavailableError(message) from None
    try:
        return Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        message = f"cannot reach the Dask scheduler at {scheduler}: {error}"
        raise ClusterUnavailableError(message) from None


def wait_for_worker(client: Any, scheduler: str) -> None:
    try:
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise ClusterUnavailableError(f"the Dask scheduler at {scheduler} has no workers") from None
