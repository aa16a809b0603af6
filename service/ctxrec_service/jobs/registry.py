"""The registry of job types, and the concurrency limit of each queue."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

QueueName = Literal[
    "build", "refresh", "transfer", "erasure", "evaluation", "statistics", "compaction"
]
type Handler = Callable[[Any], Awaitable[Any]]

# Jobs that one worker runs at once, so that a long job in one queue never delays another queue.
# Background jobs are counted separately, against the same limits.
CONCURRENCY_LIMITS: dict[QueueName, int] = {
    "build": 2,
    "refresh": 1,
    "transfer": 2,
    "erasure": 2,
    "evaluation": 1,
    "statistics": 2,
    "compaction": 1,
}

# The job parameter that marks an automatic job as one that a user waits for.
URGENT = "urgent"


@dataclass(frozen=True)
class JobType:
    handler: Handler
    queue: QueueName
    input_files: tuple[str, ...]
    retention: timedelta
    is_limited: bool
    is_background: bool
    on_abandon: Callable[..., Awaitable[None]] | None


JOB_TYPES: dict[str, JobType] = {}
"""Keyed by the job's stored `kind`. Importing `ctxrec_service.tasks` populates it."""


def job_type[F: Handler](
    kind: str,
    *,
    queue: QueueName,
    input_files: tuple[str, ...] = (),
    retention: timedelta = timedelta(days=7),
    is_limited: bool = True,
    is_background: bool = False,
    on_abandon: Callable[..., Awaitable[None]] | None = None,
) -> Callable[[F], F]:
    """Registers the decorated function as the handler of jobs of this `kind`.

    Args:
        kind: The name in the database and in the API.
        queue: The queue whose concurrency limit the job counts against.
        input_files: The job's files that are deleted as soon as it ends.
        retention: How long the job and its other files are kept after it ends.
        is_limited: Whether a full queue rejects the job.
        is_background: Whether it runs at low priority, unless it has the parameter URGENT.
        on_abandon: Awaited with (connection, params, error) in the transaction that fails or
            cancels the job.
    """

    def register(handler: F) -> F:
        JOB_TYPES[kind] = JobType(
            handler, queue, input_files, retention, is_limited, is_background, on_abandon
        )
        return handler

    return register


def get_kinds(queue: QueueName) -> list[str]:
    """Returns the kinds of job that run in `queue`."""
    return [kind for kind, entry in JOB_TYPES.items() if entry.queue == queue]
