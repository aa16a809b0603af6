"""Loads a dataset's interactions at the current revision, or at an earlier watermark."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import exists, select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.partitioned import Log, PartitionedLog
from ctxrec.data.users import UserAttributes
from ctxrec.fitting import uses_attributes
from ctxrec.partitions.cluster import ClusterUnavailableError
from ctxrec.ranking.catalogue_index import Catalogue
from ctxrec_service.datasets.interaction_loader import (
    find_id_ranges_at,
    load_interactions,
    read_log,
)
from ctxrec_service.datasets.repository import Dataset, get_dataset_by_id
from ctxrec_service.datasets.user_attributes import load_user_attributes
from ctxrec_service.db.database import Database
from ctxrec_service.db.tables.datasets import dataset_changes
from ctxrec_service.items.loader import NO_CATALOGUE, load_catalogue
from ctxrec_service.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Watermark:
    """Identifies the events stored at a dataset revision."""

    revision: int
    highest_event_id: int
    """Still excludes later events after the revision's change row has been pruned."""


@dataclass(frozen=True)
class Snapshot:
    """A dataset's interactions up to `watermark`."""

    dataset: Dataset
    """Its state when the interactions were read, which may be later than `watermark`."""
    watermark: Watermark
    interactions: Log

    @property
    def data_through(self) -> float | None:
        """The timestamp of the newest event, or None if there are no events."""
        return self.interactions.max_timestamp if len(self.interactions) else None


async def load_attributes(
    database: Database, dataset_id: int, algorithm: str | None = None
) -> tuple[Catalogue | None, dict[str, UserAttributes]]:
    """Loads the current catalogue and user attributes, unless `algorithm` ignores them."""
    if algorithm and not uses_attributes(algorithm):
        return None, {}
    async with database.snapshot() as connection:
        catalogue = (await load_catalogue(connection, dataset_id, NO_CATALOGUE)).catalogue
        return catalogue, await load_user_attributes(connection, dataset_id)


async def load_snapshot(
    database: Database, dataset_id: int, settings: Settings | None = None
) -> Snapshot:
    """Loads all current events. With `settings`, a large log is partitioned as they say."""
    async with database.snapshot() as connection:
        dataset = await get_dataset_by_id(connection, dataset_id)
        watermark = await _get_watermark(connection, dataset)
        finish_log = await read_log(connection, dataset, settings)
    log = await asyncio.to_thread(_build_and_distribute, finish_log, settings)
    return Snapshot(dataset, watermark, log)


async def load_added_events(
    database: Database, dataset_id: int, after: int, max_event_count: int
) -> Snapshot | None:
    """Loads the events added after revision `after`.

    Returns None if a change row is pruned, or the dataset has more than `max_event_count` events.
    """
    has_next_change = exists().where(
        dataset_changes.c.dataset_id == dataset_id, dataset_changes.c.revision == after + 1
    )
    async with database.snapshot() as connection:
        dataset = await get_dataset_by_id(connection, dataset_id)
        if dataset.event_count > max_event_count:
            return None
        if dataset.revision > after and not await connection.scalar(select(has_next_change)):
            return None
        interactions = await load_interactions(connection, dataset_id, after=after)
        return Snapshot(dataset, await _get_watermark(connection, dataset), interactions)


async def load_snapshot_at(
    database: Database, dataset_id: int, watermark: Watermark, settings: Settings | None = None
) -> Snapshot:
    """Loads the events that were stored at `watermark` and have not been deleted since."""
    async with database.snapshot() as connection:
        dataset = await get_dataset_by_id(connection, dataset_id)
        ranges = await find_id_ranges_at(
            connection, dataset_id, watermark.revision, watermark.highest_event_id
        )
        finish_log = await read_log(connection, dataset, settings, ranges)
    log = await asyncio.to_thread(_build_and_distribute, finish_log, settings)
    return Snapshot(dataset, watermark, log)


def _build_and_distribute(finish_log: Callable[[], Log], settings: Settings | None) -> Log:
    """Without the cluster a build is only slower, so it does not fail while that is down."""
    log = finish_log()
    if settings and settings.dask_scheduler and isinstance(log, PartitionedLog):
        try:
            return log.distribute(settings.dask_scheduler)
        except ClusterUnavailableError as error:
            logger.warning("The build runs without Dask: %s", error)
    return log


async def _get_watermark(connection: AsyncConnection, dataset: Dataset) -> Watermark:
    query = select(dataset_changes.c.highest_event_id).where(
        dataset_changes.c.dataset_id == dataset.id, dataset_changes.c.revision == dataset.revision
    )
    return Watermark(dataset.revision, await connection.scalar(query) or 0)
