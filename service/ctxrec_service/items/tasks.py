"""Background maintenance of catalogues: stored snapshots, and the removal of tombstones."""

from datetime import timedelta

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.tables.items import catalogues
from ctxrec_service.items.loader import NO_CATALOGUE, load_catalogue
from ctxrec_service.items.repository import prune_tombstones
from ctxrec_service.items.snapshots import is_snapshot_due, write_snapshot
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.periodic import periodic_task
from ctxrec_service.jobs.queue import enqueue_unless_recent
from ctxrec_service.jobs.registry import job_type

# Limits the write-ahead log of a catalogue that changes continuously.
SNAPSHOT_INTERVAL = timedelta(minutes=15)


@periodic_task("queue_catalogue_snapshots", seconds=60)
async def enqueue_snapshot_jobs(connection: AsyncConnection) -> None:
    for dataset_id in (await connection.scalars(select(catalogues.c.dataset_id))).all():
        if await is_snapshot_due(connection, dataset_id):
            await enqueue_unless_recent(
                connection, "index_catalogue", dataset_id, SNAPSHOT_INTERVAL, {}
            )


@job_type(
    "index_catalogue",
    queue="statistics",
    is_background=True,
    retention=timedelta(hours=1),
    is_limited=False,
)
async def run_index_catalogue(job: JobContext) -> dict[str, int]:
    """Stores a snapshot of the catalogue's latest revision."""
    async with job.database.snapshot() as connection:
        revision, catalogue = await load_catalogue(connection, job.dataset_id, NO_CATALOGUE)
    async with job.database.engine.begin() as connection:
        await write_snapshot(connection, job.dataset_id, revision, catalogue)
    return {"items": catalogue.item_count if catalogue else 0}


@periodic_task("prune_deleted_items", seconds=600)
async def prune_deleted_items(connection: AsyncConnection) -> None:
    await prune_tombstones(connection)
