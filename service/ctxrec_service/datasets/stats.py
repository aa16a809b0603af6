"""Dataset statistics: computed within the request for a small dataset, and by a job otherwise."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Row, delete, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.partitioned import Log
from ctxrec.data.statistics import compute_statistics
from ctxrec_service.datasets.changes import build_invalidated_condition
from ctxrec_service.datasets.interaction_loader import load_log
from ctxrec_service.datasets.repository import Dataset, block_dataset_deletion
from ctxrec_service.datasets.schemas import Stats
from ctxrec_service.db.database import Database
from ctxrec_service.db.tables.datasets import dataset_changes, dataset_stats
from ctxrec_service.settings import Settings

# The maximum number of events that one request loads to refresh statistics.
MAX_INLINE_STATS_EVENTS = 250_000
# Additions and merges arrive continuously, so statistics may lag them, with `current` false.
_IS_INVALIDATED = build_invalidated_condition(
    dataset_stats, dataset_changes.c.kind.not_in(["added", "merged", "users", "attributes"])
)


async def get_stats(database: Database, requested: list[Dataset]) -> list[Stats]:
    """Returns each dataset's statistics, refreshing stale ones within MAX_INLINE_STATS_EVENTS."""
    async with database.engine.connect() as connection:
        stored = await get_stored_stats(connection, requested)
    event_budget = MAX_INLINE_STATS_EVENTS
    results = []
    for dataset in requested:
        row = stored.get(dataset.id)
        is_current = row is not None and row.revision >= dataset.revision
        statistics = {**row.stats, "computed_at": row.computed_at} if row else {}
        if not is_current and dataset.event_count <= event_budget:
            event_budget -= dataset.event_count
            statistics, is_current = await refresh_stats(database, dataset.id), True
        results.append(
            Stats(**{**statistics, "events": dataset.event_count, "current": is_current})
        )
    return results


async def get_stored_stats(
    connection: AsyncConnection, requested: list[Dataset]
) -> dict[int, Row[Any]]:
    """Returns the rows by dataset id, except those invalidated by a deletion or settings change."""
    query = select(dataset_stats).where(
        dataset_stats.c.dataset_id.in_([dataset.id for dataset in requested]), ~_IS_INVALIDATED
    )
    return {row.dataset_id: row for row in await connection.execute(query)}


def is_refresh_due(dataset: Dataset, stored: Row[Any] | None) -> bool:
    """Whether `stored` is obsolete, or is stale and older than the refresh interval.

    The interval is one minute per three million events, and at least one minute.
    """
    if stored is None:
        return True
    interval = timedelta(minutes=max(1, dataset.event_count / 3e6))
    is_expired = datetime.now(UTC) - stored.computed_at > interval
    return bool(stored.revision < dataset.revision and (is_expired or is_obsolete(dataset, stored)))


def is_obsolete(dataset: Dataset, stored: Row[Any] | None) -> bool:
    """Whether there are no statistics, or the event count has changed by more than 10%."""
    if stored is None:
        return True
    return bool(abs(dataset.event_count - stored.stats["events"]) > dataset.event_count / 10)


async def refresh_stats(
    database: Database, dataset_id: int, settings: Settings | None = None
) -> dict[str, Any]:
    """Loads all events, then computes, stores and returns their statistics."""
    dataset, interactions = await load_log(database, dataset_id, settings)
    return await _compute_and_store(database, dataset, interactions)


async def purge_stats(database: Database, dataset_id: int, revision: int) -> None:
    """Deletes statistics older than `revision`, whose context values may be personal data."""
    statement = delete(dataset_stats).filter_by(dataset_id=dataset_id)
    async with database.engine.begin() as connection:
        await connection.execute(statement.where(dataset_stats.c.revision < revision))


async def store_stats_if_due(database: Database, dataset: Dataset, interactions: Log) -> None:
    """Refreshes the statistics from `interactions`, for a job that has already loaded them all."""
    async with database.engine.connect() as connection:
        stored = await get_stored_stats(connection, [dataset])
    if is_refresh_due(dataset, stored.get(dataset.id)):
        await _compute_and_store(database, dataset, interactions)


async def _compute_and_store(
    database: Database, dataset: Dataset, interactions: Log
) -> dict[str, Any]:
    statistics = await asyncio.to_thread(compute_statistics, interactions)
    values = {"revision": dataset.revision, "stats": statistics, "computed_at": datetime.now(UTC)}
    async with database.engine.begin() as connection:
        if await block_dataset_deletion(connection, id=dataset.id):
            await connection.execute(
                insert(dataset_stats)
                .values(dataset_id=dataset.id, **values)
                .on_conflict_do_update(
                    index_elements=["dataset_id"],
                    set_=values,
                    where=dataset_stats.c.revision < dataset.revision,
                )
            )
    return {**statistics, "computed_at": values["computed_at"]}
