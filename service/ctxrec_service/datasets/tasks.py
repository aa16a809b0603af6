"""Background maintenance of datasets: statistics, retention, cleanup and compaction."""

import time
from datetime import timedelta

from sqlalchemy import exists, select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.times import DAY
from ctxrec_service.datasets.changes import prune_changes
from ctxrec_service.datasets.compaction import compact_events, measure_storage
from ctxrec_service.datasets.impressions import expire_impression_counts, expire_impressions
from ctxrec_service.datasets.repository import (
    get_all_datasets,
    get_dataset_by_id,
    sweep_deleted_events,
)
from ctxrec_service.datasets.retention import delete_expired_events
from ctxrec_service.datasets.stats import (
    MAX_INLINE_STATS_EVENTS,
    get_stored_stats,
    is_obsolete,
    is_refresh_due,
    refresh_stats,
)
from ctxrec_service.db.database import get_raw_connection
from ctxrec_service.db.tables.datasets import deleted_datasets
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.periodic import periodic_task
from ctxrec_service.jobs.queue import UNFINISHED, enqueue_unless_recent
from ctxrec_service.jobs.registry import URGENT, job_type

EXPIRY_INTERVAL = timedelta(hours=1)
# A smaller expiry leaves the check for compaction to the periodic task.
_LARGE_EXPIRY_EVENTS = 50_000


@periodic_task("queue_dataset_upkeep", seconds=3)
async def enqueue_maintenance_jobs(connection: AsyncConnection) -> None:
    """Enqueues the statistics and retention jobs that are due."""
    datasets = await get_all_datasets(connection)
    large_datasets = [
        dataset for dataset in datasets if dataset.event_count > MAX_INLINE_STATS_EVENTS
    ]
    stored = await get_stored_stats(connection, large_datasets)
    for dataset in large_datasets:
        if is_refresh_due(dataset, stored.get(dataset.id)):
            params: dict[str, int] = {URGENT: is_obsolete(dataset, stored.get(dataset.id))}
            await enqueue_unless_recent(connection, "describe", dataset.id, timedelta(0), params)
    for dataset in datasets:
        if (days := dataset.settings.retention_days) and dataset.event_count:
            await enqueue_unless_recent(
                connection, "expire", dataset.id, EXPIRY_INTERVAL, {"days": days}
            )


@job_type(
    "describe",
    queue="statistics",
    is_background=True,
    retention=timedelta(hours=1),
    is_limited=False,
)
async def run_describe(job: JobContext) -> dict[str, int]:
    """Refreshes the dataset's statistics."""
    return {"events": (await refresh_stats(job.database, job.dataset_id, job.settings))["events"]}


@job_type("expire", queue="erasure", retention=timedelta(days=1), is_limited=False)
async def run_expire(job: JobContext) -> dict[str, int]:
    """Deletes the events that are older than the dataset's `retention_days`."""
    async with job.database.engine.connect() as connection:
        days = (await get_dataset_by_id(connection, job.dataset_id)).settings.retention_days
    if days is None:
        return {"deleted": 0}
    cutoff = time.time() - days * DAY
    result = {"deleted": await delete_expired_events(job.database, job.dataset_id, cutoff)}
    async with job.database.engine.begin() as connection:
        await job.mark_succeeded(connection, result)
        if result["deleted"] >= _LARGE_EXPIRY_EVENTS:
            await enqueue_compaction_if_due(connection)
    return result


@periodic_task("sweep_deleted_events", seconds=5)
async def sweep_deleted_datasets(connection: AsyncConnection) -> float | None:
    """Deletes the events of deleted datasets, in consecutive batches. Compaction follows."""
    if not await sweep_deleted_events(connection):
        return None
    await enqueue_compaction_if_due(connection)
    return 0


@periodic_task("expire_impressions", seconds=5)
async def sweep_expired_impressions(connection: AsyncConnection) -> float | None:
    return 0 if await expire_impressions(connection) else None


@periodic_task("queue_compaction", seconds=600)
async def enqueue_compaction_if_due(connection: AsyncConnection) -> None:
    """Does nothing during a bulk deletion, or an import, whose uncommitted rows look deleted."""
    is_changing = exists(deleted_datasets.select()) | exists().where(
        UNFINISHED, jobs.c.status == "running", jobs.c.kind.in_(["import", "expire", "compact"])
    )
    if await connection.scalar(select(is_changing)):
        return
    if (await measure_storage(await get_raw_connection(connection))).needs_compaction:
        await enqueue_unless_recent(connection, "compact", None, timedelta(0), {}, key="compact")


@job_type("compact", queue="compaction", retention=timedelta(days=1), is_limited=False)
async def run_compact(job: JobContext) -> dict[str, int]:
    """Shrinks the files of the `events` table, which all datasets share."""
    return await compact_events(job.database, job.report_progress)


periodic_task("prune_changes", seconds=600)(prune_changes)
periodic_task("expire_impression_counts", seconds=600)(expire_impression_counts)
