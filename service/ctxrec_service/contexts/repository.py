"""The database cache of factor profiles, and the jobs that compute them."""

from datetime import timedelta
from typing import Any

from sqlalchemy import Row, bindparam, delete, func, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.contexts.schemas import FactorProfile
from ctxrec_service.datasets.changes import build_invalidated_condition
from ctxrec_service.datasets.repository import Dataset
from ctxrec_service.db.tables.contexts import context_profiles
from ctxrec_service.db.tables.datasets import dataset_changes
from ctxrec_service.db.tables.imports import imports
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.jobs.queue import UNFINISHED, enqueue_job

PROFILE_JOB_KIND = "profile"
MAX_SMALL_DATASET_EVENTS = 50_000
# A larger dataset's profile may miss posted events, up to this fraction of events and this age.
MAX_STALE_FRACTION = 0.02
MAX_STALE_AGE = timedelta(minutes=10)

_IS_IMPORT = dataset_changes.c.first_event_id.in_(
    select(imports.c.first_event_id).where(imports.c.dataset_id == bindparam("dataset_id"))
)
_INVALIDATED = build_invalidated_condition(
    context_profiles, dataset_changes.c.kind.not_in(["added", "users", "attributes"]) | _IS_IMPORT
)


async def find_profile(
    connection: AsyncConnection, dataset: Dataset, factor: str, top_items: float
) -> FactorProfile | None:
    """Returns the cached profile, or None if it is missing or too stale for `dataset`."""
    is_valid = context_profiles.c.revision >= dataset.revision
    if dataset.event_count > MAX_SMALL_DATASET_EVENTS:
        is_valid |= (
            (context_profiles.c.events >= int((1 - MAX_STALE_FRACTION) * dataset.event_count))
            & (context_profiles.c.computed_at > func.now() - MAX_STALE_AGE)
            & ~_INVALIDATED
        )
    query = select(context_profiles.c.profile).filter_by(
        dataset_id=bindparam("dataset_id"), factor=factor, top_items=top_items
    )
    profile = await connection.scalar(query.where(is_valid), {"dataset_id": dataset.id})
    return None if profile is None else FactorProfile(**profile)


async def store_profile(
    connection: AsyncConnection,
    dataset: Dataset,
    factor: str,
    top_items: float,
    profile: FactorProfile,
) -> None:
    values = {
        "revision": dataset.revision,
        "events": dataset.event_count,
        "settings": dataset.settings.model_dump(mode="json"),
        "profile": profile.model_dump(),
        "computed_at": func.now(),
    }
    await connection.execute(
        insert(context_profiles)
        .values(dataset_id=dataset.id, factor=factor, top_items=top_items, **values)
        .on_conflict_do_update(constraint=context_profiles.primary_key, set_=values)
    )


async def delete_profiles(connection: AsyncConnection, dataset_id: int) -> None:
    await connection.execute(delete(context_profiles).filter_by(dataset_id=dataset_id))


async def delete_expired_profiles(connection: AsyncConnection, retention: timedelta) -> None:
    await connection.execute(
        delete(context_profiles).where(context_profiles.c.computed_at < func.now() - retention)
    )


async def enqueue_profile_job(
    connection: AsyncConnection, dataset_id: int, factor: str, top_items: float
) -> int:
    """Returns the id of the profile's queued or running job, enqueuing one if there is none."""
    key = f"profile {dataset_id} {top_items} {factor}"
    job_id = await connection.scalar(select(jobs.c.id).where(UNFINISHED, jobs.c.key == key))
    if job_id is None:
        params = {"factor": factor, "top_items": top_items}
        job_id = (await enqueue_job(connection, PROFILE_JOB_KIND, dataset_id, params, key=key)).id
    return int(job_id)


async def find_job_outcome(connection: AsyncConnection, job_id: int) -> Row[Any, Any] | None:
    """Returns the job's `result` and `finished_at`, or None if it has been deleted."""
    query = select(jobs.c.result, jobs.c.finished_at).filter_by(id=job_id)
    return (await connection.execute(query)).first()
