"""The job that computes a factor profile, and the removal of cached profiles."""

from datetime import timedelta

from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.errors import InputError
from ctxrec_service.contexts import repository
from ctxrec_service.contexts.profiles import refresh_profile
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.periodic import periodic_task
from ctxrec_service.jobs.registry import job_type

PROFILE_RETENTION = timedelta(days=1)


@job_type(repository.PROFILE_JOB_KIND, queue="statistics", retention=timedelta(hours=1))
async def run_profile(job: JobContext) -> dict[str, str | None]:
    """Caches a profile. The result's `refusal` is the message of an InputError, or None."""
    factor, top_items = job.params["factor"], job.params["top_items"]
    try:
        await refresh_profile(job.database, job.dataset_id, factor, top_items, job.settings)
    except InputError as error:
        return {"refusal": str(error)}
    return {"refusal": None}


async def purge_profiles(job: JobContext) -> None:
    """Deletes the dataset's cached profiles, which may derive from erased data."""
    async with job.database.engine.begin() as connection:
        await repository.delete_profiles(connection, job.dataset_id)


@periodic_task("prune_profiles", seconds=600)
async def prune_profiles(connection: AsyncConnection) -> None:
    await repository.delete_expired_profiles(connection, PROFILE_RETENTION)
