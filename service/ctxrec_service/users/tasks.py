"""The purge job: removes an erased user or a context key from all derived data."""

import json

from ctxrec_service.contexts.tasks import purge_profiles
from ctxrec_service.datasets.repository import get_dataset_by_id
from ctxrec_service.datasets.stats import purge_stats
from ctxrec_service.evaluations.erasure import purge_evaluation_context, purge_evaluations
from ctxrec_service.imports.erasure import purge_import_context, purge_imports
from ctxrec_service.imports.repository import wait_for_earlier_imports
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.files import read_file
from ctxrec_service.jobs.registry import job_type
from ctxrec_service.models.erasure import purge_models
from ctxrec_service.recommendations.tasks import purge_exports
from ctxrec_service.users.repository import USERS_FILE, remove_context_key


@job_type("purge", queue="erasure", input_files=(USERS_FILE,), is_limited=False)
async def run_purge(job: JobContext) -> dict[str, int]:
    """Purges the context key in the job's parameters, or else the users in its file."""
    if "context_key" in job.params:
        return await _purge_context_key(job, job.params["context_key"])
    return await _purge_users(job)


async def _purge_users(job: JobContext) -> dict[str, int]:
    chunks = [chunk async for chunk in read_file(job.database, job.id, USERS_FILE)]
    user_ids: list[str] = json.loads(b"".join(chunks))
    await purge_models(job, job.params["revision"])
    job.report_progress(0.6)
    await purge_stats(job.database, job.dataset_id, job.params["revision"])
    await purge_profiles(job)
    await purge_evaluations(job, user_ids)
    await purge_exports(job, user_ids)
    job.report_progress(0.9)
    await purge_imports(job, user_ids)
    return {"deleted": job.params["deleted"]}


async def _purge_context_key(job: JobContext, key: str) -> dict[str, int]:
    """Removes `key` from events and derived data. `updated` counts this attempt's events."""
    earlier_imports = await wait_for_earlier_imports(job)
    updated_count = await remove_context_key(job.database, job.dataset_id, key)
    job.report_progress(0.4)
    async with job.database.engine.connect() as connection:
        revision = (await get_dataset_by_id(connection, job.dataset_id)).revision
    await purge_models(job, revision)
    job.report_progress(0.9)
    await purge_stats(job.database, job.dataset_id, revision)
    await purge_profiles(job)
    await purge_evaluation_context(job, key)
    await purge_import_context(job, earlier_imports, key)
    return {"updated": updated_count}
