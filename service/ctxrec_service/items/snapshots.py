"""Stores a large catalogue's index, which a process loads far faster than it indexes the items."""

import asyncio
import io
from typing import NamedTuple

from sqlalchemy import delete, func, insert, select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.ranking.catalogue_index import Catalogue
from ctxrec_service.datasets.repository import block_dataset_deletion
from ctxrec_service.db.tables.items import (
    catalogue_snapshot_chunks,
    catalogue_snapshots,
    catalogues,
    items,
)

# Fewer changed items than either limit are indexed about as fast as a snapshot loads.
MIN_CHANGED_ITEMS, _MIN_CHANGED_FRACTION = 5_000, 0.05
_CHUNK_BYTES = 2**20
_WRITE_LOCK_CLASS = int.from_bytes(b"snp")


class SnapshotHeader(NamedTuple):
    revision: int = 0
    item_count: int = 0


async def get_snapshot_header(connection: AsyncConnection, dataset_id: int) -> SnapshotHeader:
    """Revision 0 means that there is no snapshot that this process can read and update."""
    query = select(*catalogue_snapshots.c["revision", "item_count"]).where(
        catalogue_snapshots.c.dataset_id == dataset_id,
        catalogue_snapshots.c.format == Catalogue.format_version,
        catalogues.c.dataset_id == dataset_id,
        catalogue_snapshots.c.revision >= catalogues.c.pruned_revision,
    )
    return SnapshotHeader(*(await connection.execute(query)).first() or ())


async def has_many_changes(
    connection: AsyncConnection, dataset_id: int, revision: int, item_count: int
) -> bool:
    """Returns whether indexing the changes after `revision` costs more than loading a snapshot."""
    limit = max(MIN_CHANGED_ITEMS, int(item_count * _MIN_CHANGED_FRACTION))
    changes = select(items.c.revision).where(
        items.c.dataset_id == dataset_id, items.c.revision > revision
    )
    count_query = select(func.count()).select_from(changes.limit(limit).subquery())
    return await connection.scalar(count_query) == limit


async def is_snapshot_due(connection: AsyncConnection, dataset_id: int) -> bool:
    header = await get_snapshot_header(connection, dataset_id)
    return await has_many_changes(connection, dataset_id, *header)


async def read_snapshot(connection: AsyncConnection, dataset_id: int) -> Catalogue:
    """Reads it in one query. Outside `Database.snapshot`, it may be newer than its header."""
    chunks, file = catalogue_snapshot_chunks, io.BytesIO()
    query = select(chunks.c.data).where(chunks.c.dataset_id == dataset_id)
    query = query.order_by(chunks.c.position).execution_options(yield_per=1)
    async with connection.stream_scalars(query) as result:
        async for chunk in result:
            file.write(chunk)
    file.seek(0)
    return await asyncio.to_thread(Catalogue.load, file)


async def write_snapshot(
    connection: AsyncConnection, dataset_id: int, revision: int, catalogue: Catalogue | None
) -> None:
    """Replaces the stored snapshot, unless that is at `revision` or later."""
    catalogue = catalogue or Catalogue([])
    await asyncio.to_thread(catalogue.save, file := io.BytesIO())
    if not await block_dataset_deletion(connection, id=dataset_id):
        return
    await connection.execute(select(func.pg_advisory_xact_lock(_WRITE_LOCK_CLASS, dataset_id)))
    if (await get_snapshot_header(connection, dataset_id)).revision >= revision:
        return
    await connection.execute(delete(catalogue_snapshots).filter_by(dataset_id=dataset_id))
    await connection.execute(
        insert(catalogue_snapshots).values(
            dataset_id=dataset_id,
            revision=revision,
            format=Catalogue.format_version,
            item_count=catalogue.item_count,
        )
    )
    content, statement = file.getbuffer(), insert(catalogue_snapshot_chunks)
    for position, start in enumerate(range(0, len(content), _CHUNK_BYTES)):
        data = content[start : start + _CHUNK_BYTES]
        await connection.execute(
            statement, {"dataset_id": dataset_id, "position": position, "data": data}
        )
