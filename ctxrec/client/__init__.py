"""A typed HTTP client for the service, sync and async. It imports neither NumPy nor Numba."""

from ctxrec.client.admin import AdminOperations
from ctxrec.client.errors import ApiError, ClientError, JobError, UnreachableError, WaitTimeoutError
from ctxrec.client.evaluations import EvaluationOperations
from ctxrec.client.ingestion import IngestionOperations
from ctxrec.client.jobs import JobOperations
from ctxrec.client.recommendations import RecommendationOperations
from ctxrec.client.scenarios import ScenarioOperations
from ctxrec.client.transports import AsyncTransport, SyncTransport

__all__ = [
    "ApiError",
    "AsyncClient",
    "Client",
    "ClientError",
    "JobError",
    "UnreachableError",
    "WaitTimeoutError",
]


class _Operations(
    IngestionOperations,
    RecommendationOperations,
    ScenarioOperations,
    JobOperations,
    EvaluationOperations,
    AdminOperations,
):
    pass


class Client(SyncTransport, _Operations):
    """A synchronous client for one dataset of a service. It is thread-safe."""


class AsyncClient(AsyncTransport, _Operations):
    """`Client` for asyncio: await its methods, and iterate paginated ones with `async for`."""
