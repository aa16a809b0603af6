"""Computes and caches factor profiles: in the request for a small dataset, otherwise in a job."""

import asyncio
import time

from ctxrec.data.partitioned import Log
from ctxrec.data.typical_items import find_typical_items
from ctxrec.errors import InputError
from ctxrec.fitting import compute_context_similarity
from ctxrec_service.contexts import repository
from ctxrec_service.contexts.schemas import FactorProfile, TypicalItem
from ctxrec_service.datasets.interaction_loader import load_log
from ctxrec_service.datasets.repository import Dataset
from ctxrec_service.db.database import Database
from ctxrec_service.errors import UnavailableError
from ctxrec_service.settings import Settings

MAX_TYPICAL_ITEMS = 50
JOB_TIMEOUT_SECONDS = 50
_POLL_INTERVAL_SECONDS = 0.1


async def get_profile(
    database: Database, dataset: Dataset, factor: str, top_items: float
) -> FactorProfile:
    """Returns the cached profile of `factor`, computing it if it is missing or stale.

    Args:
        top_items: The fraction of most popular items on which contexts are compared.

    Raises:
        InputError: The dataset has no such factor.
        UnavailableError: The job has not produced the profile within JOB_TIMEOUT_SECONDS.
    """
    async with database.engine.begin() as connection:
        if profile := await repository.find_profile(connection, dataset, factor, top_items):
            return profile
    if dataset.event_count <= repository.MAX_SMALL_DATASET_EVENTS:
        return await refresh_profile(database, dataset.id, factor, top_items)
    deadline = time.monotonic() + JOB_TIMEOUT_SECONDS
    # A job that was already running may have read the events before their latest change.
    # A second job cannot have.
    for _ in range(2):
        async with database.engine.begin() as connection:
            job_id = await repository.enqueue_profile_job(connection, dataset.id, factor, top_items)
        await _wait_for_job(database, job_id, deadline)
        async with database.engine.begin() as connection:
            if profile := await repository.find_profile(connection, dataset, factor, top_items):
                return profile
    raise UnavailableError(
        f"Job {job_id} has not computed the profile of {factor!r} yet; try again shortly"
    )


async def refresh_profile(
    database: Database,
    dataset_id: int,
    factor: str,
    top_items: float,
    settings: Settings | None = None,
) -> FactorProfile:
    """Computes the profile from all of the dataset's events, and caches it."""
    dataset, interactions = await load_log(database, dataset_id, settings)
    profile = await asyncio.to_thread(_compute_profile, interactions, factor, top_items)
    async with database.engine.begin() as connection:
        await repository.store_profile(connection, dataset, factor, top_items, profile)
    return profile


async def _wait_for_job(database: Database, job_id: int, deadline: float) -> None:
    while time.monotonic() < deadline:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        async with database.engine.connect() as connection:
            job = await repository.find_job_outcome(connection, job_id)
        if job and job.result and job.result["refusal"]:
            raise InputError(job.result["refusal"])
        if job is None or job.finished_at:
            return


def _compute_profile(interactions: Log, factor: str, top_items: float) -> FactorProfile:
    cosine = compute_context_similarity(interactions, factor, "cosine", top_items)
    scaled = compute_context_similarity(interactions, factor, "scaled", top_items)
    typical_items = find_typical_items(interactions, factor, cosine.labels, MAX_TYPICAL_ITEMS)
    return FactorProfile(
        labels=cosine.labels,
        matrices={"cosine": cosine.matrix.tolist(), "scaled": scaled.matrix.tolist()},
        typical={
            label: [TypicalItem(**item._asdict()) for item in items]
            for label, items in typical_items.items()
        },
    )
