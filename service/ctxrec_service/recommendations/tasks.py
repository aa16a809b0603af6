"""The job that exports every user's recommendations as JSON Lines, and the purge of exports."""

import tempfile
from collections.abc import Collection
from contextlib import closing
from typing import IO, Any

import orjson

from ctxrec_service.datasets.repository import get_dataset_by_id
from ctxrec_service.db.database import Database, open_pools
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.registry import job_type
from ctxrec_service.recommendations import exports, repository
from ctxrec_service.recommendations.recommender import BatchSnapshot, Recommender
from ctxrec_service.recommendations.schemas import EXPORT_JOB_KIND, RecommendationRequest


@job_type(EXPORT_JOB_KIND, queue="transfer")
async def run_export(job: JobContext) -> dict[str, Any]:
    """Exports with the ListOptions in `job.params`; returns the user count, versions and URL."""
    session = repository.HISTORY_SESSION_SETTINGS
    with tempfile.TemporaryFile() as file:
        async with open_pools(job.database.watchdog, session=session) as history_database:
            with closing(Recommender(job.database, history_database, job.settings)) as recommender:
                versions = await _write_responses(job, recommender, history_database, file)
                await recommender.impression_counter.flush(job.database)
        async with job.database.engine.begin() as connection:
            result = {
                "users": await exports.store_export(connection, job.dataset_id, job.id, file),
                "versions": versions,
                "url": f"/recommendations/exports/{job.id}",
            }
            await job.mark_succeeded(connection, result)
    return result


async def _write_responses(
    job: JobContext, recommender: Recommender, history_database: Database, file: IO[bytes]
) -> dict[str, int]:
    """Writes a line per user to `file`, and returns the version number of each model used."""
    async with job.database.engine.connect() as connection:
        dataset = await get_dataset_by_id(connection, job.dataset_id)
    template = RecommendationRequest.model_validate(job.params)
    snapshot = BatchSnapshot()
    processed_event_count = 0
    async for event_counts in exports.iterate_users(history_database, dataset.id):
        requests = [template.model_copy(update={"user_id": user_id}) for user_id in event_counts]
        chunks = recommender.rank_batch(dataset.name, requests, snapshot, is_export=True)
        responses = [pending.finalize() async for chunk in chunks for pending in chunk]
        for user_id, response in zip(event_counts, responses, strict=True):
            del response["next_cursor"]
            file.write(orjson.dumps({"user_id": user_id, **response}) + b"\n")
        processed_event_count += sum(event_counts.values())
        job.report_progress(0.9 * min(1, processed_event_count / max(1, dataset.event_count)))
    return {name: model.version_number for name, model in snapshot.models.items()}


async def purge_exports(job: JobContext, user_ids: Collection[str]) -> None:
    """Deletes the lines of the erased `user_ids` from the dataset's stored exports."""
    async with job.database.engine.begin() as connection:
        await exports.delete_export_lines(connection, job.dataset_id, user_ids)
