"""Catalogue revisions, which tell every process when its in-memory catalogue is stale.

A change writes its items with a new revision, and publishes it by setting `catalogues.revision`,
which every later response must reflect. A small change does both in one transaction. A large one
takes seconds to index, so it is staged: it commits its items, processes preload them while they
serve the previous revision, and only then is it published and acknowledged.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import func, select, text, update
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.datasets.repository import Dataset, get_dataset_by_name
from ctxrec_service.db.database import Database
from ctxrec_service.db.tables.items import catalogues
from ctxrec_service.errors import NotFoundError

# How often each API process checks for staged revisions.
PRELOAD_INTERVAL_SECONDS = 0.5
PRELOAD_TIMEOUT_SECONDS = 50
_LOCK_POLL_INTERVAL_SECONDS = 0.05
_LOAD_LOCK_CLASS = int.from_bytes(b"cat")

_LOCK_CATALOGUE = text("""
    INSERT INTO catalogues (dataset_id, revision)
    SELECT id, 0 FROM datasets WHERE id = :dataset_id FOR KEY SHARE
    ON CONFLICT (dataset_id) DO UPDATE SET revision = catalogues.revision
    RETURNING dataset_id""")
_SELECT_REVISIONS = """
    SELECT dataset_id, revision, greatest(revision, (
        SELECT max(revision) FROM items WHERE dataset_id = catalogues.dataset_id
    )), pruned_revision
    FROM catalogues WHERE dataset_id = ANY($1::int[])"""


class CatalogueRevisions(NamedTuple):
    dataset_id: int
    published: int
    latest: int
    """The latest committed revision. It exceeds `published` while a change is staged."""
    pruned: int
    """The latest revision whose tombstones have been removed."""


@dataclass
class CatalogueChange:
    """An open transaction that writes items at `revision`."""

    connection: AsyncConnection
    dataset: Dataset
    revision: int
    is_staged: bool = False
    """Set by the writer if the change is large."""


async def read_catalogue_revisions(
    database: Database, dataset_ids: list[int]
) -> list[CatalogueRevisions]:
    """Returns the revisions of those datasets that have a catalogue."""
    rows = await database.pool.fetch(_SELECT_REVISIONS, dataset_ids)
    return [CatalogueRevisions(*row) for row in rows]


async def get_catalogue_revisions(
    connection: AsyncConnection, dataset_id: int
) -> CatalogueRevisions:
    """Returns the revisions in the transaction of `connection`; all 0 without a catalogue."""
    row = (await connection.exec_driver_sql(_SELECT_REVISIONS, ([dataset_id],))).first()
    return CatalogueRevisions._make(row) if row else CatalogueRevisions(dataset_id, 0, 0, 0)


async def lock_catalogue(connection: AsyncConnection, dataset_id: int) -> CatalogueRevisions:
    """Blocks other writers until the transaction ends, so that revisions rise in commit order.

    Raises:
        NotFoundError: The dataset has been deleted.
    """
    if await connection.scalar(_LOCK_CATALOGUE, {"dataset_id": dataset_id}) is None:
        raise NotFoundError("The dataset has been deleted")
    # A separate statement, whose snapshot includes the items of the lock's previous holder.
    return await get_catalogue_revisions(connection, dataset_id)


async def publish_revision(connection: AsyncConnection, dataset_id: int, revision: int) -> None:
    await connection.execute(
        update(catalogues)
        .where(catalogues.c.dataset_id == dataset_id, catalogues.c.revision < revision)
        .values(revision=revision)
    )


async def acquire_load_lock(connection: AsyncConnection, dataset_id: int) -> None:
    """Delays the publication of a staged revision until this transaction ends."""
    await connection.execute(
        select(func.pg_advisory_xact_lock_shared(_LOAD_LOCK_CLASS, dataset_id))
    )


@asynccontextmanager
async def change_catalogue(database: Database, dataset_name: str) -> AsyncIterator[CatalogueChange]:
    """Opens a change, which is committed and published when the block exits without an error.

    Raises:
        NotFoundError: The dataset does not exist.
    """
    change = None
    while change is None:
        async with database.engine.begin() as connection:
            dataset = await get_dataset_by_name(connection, dataset_name)
            revisions = await lock_catalogue(connection, dataset.id)
            # Publishing a new revision would also publish another writer's staged one, so that
            # one is completed first. This also recovers from a writer that crashed.
            if revisions.latest == revisions.published:
                change = CatalogueChange(connection, dataset, revisions.latest + 1)
                yield change
                if not change.is_staged:
                    await publish_revision(connection, dataset.id, change.revision)
                    return
        staged_revision = change.revision if change else revisions.latest
        await _wait_for_preloads(database, dataset.id)
        async with database.engine.begin() as connection:
            await publish_revision(connection, dataset.id, staged_revision)


async def _wait_for_preloads(database: Database, dataset_id: int) -> None:
    """Waits until no process is loading the catalogue, for at most PRELOAD_TIMEOUT_SECONDS."""
    deadline = time.monotonic() + PRELOAD_TIMEOUT_SECONDS
    # Every process starts its preload within one interval; the second is a margin.
    await asyncio.sleep(2 * PRELOAD_INTERVAL_SECONDS)
    try_lock = select(func.pg_try_advisory_xact_lock(_LOAD_LOCK_CLASS, dataset_id))
    while time.monotonic() < deadline:
        async with database.engine.begin() as connection:
            if await connection.scalar(try_lock):
                return
        await asyncio.sleep(_LOCK_POLL_INTERVAL_SECONDS)
