"""Updates a process's in-memory catalogue incrementally, from the items that have changed."""

import asyncio
from typing import NamedTuple

from sqlalchemy import Text, cast, func, literal_column, select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.catalogue import Item
from ctxrec.ranking.catalogue_index import Catalogue
from ctxrec_service.db.tables.items import items
from ctxrec_service.items.revisions import get_catalogue_revisions
from ctxrec_service.items.snapshots import get_snapshot_header, has_many_changes, read_snapshot

FETCH_BATCH_ROWS = 1_000
MAX_BUFFERED_CHARACTERS = 2**27
MIN_REMOVED_ROWS_TO_COMPACT = 10_000


class LoadedCatalogue(NamedTuple):
    revision: int
    catalogue: Catalogue | None


NO_CATALOGUE = LoadedCatalogue(0, None)


async def load_catalogue(
    connection: AsyncConnection, dataset_id: int, cached: LoadedCatalogue
) -> LoadedCatalogue:
    """Returns `cached` updated to the latest revision.

    `connection` must be from `Database.snapshot`, or hold the lock of `lock_catalogue`.
    """
    revisions = await get_catalogue_revisions(connection, dataset_id)
    if revisions.latest in (0, cached.revision):
        return cached
    if cached.revision < revisions.pruned:
        cached = NO_CATALOGUE
    header = await get_snapshot_header(connection, dataset_id)
    if header.revision > cached.revision and await has_many_changes(
        connection, dataset_id, cached.revision, header.item_count
    ):
        cached = LoadedCatalogue(header.revision, await read_snapshot(connection, dataset_id))
    catalogue = await _load_changes(connection, dataset_id, cached)
    if _needs_compaction(catalogue):
        catalogue = await _load_changes(connection, dataset_id, NO_CATALOGUE)
    return LoadedCatalogue(revisions.latest, catalogue)


async def _load_changes(
    connection: AsyncConnection, dataset_id: int, cached: LoadedCatalogue
) -> Catalogue | None:
    created_at = func.jsonb_build_object(
        literal_column("'created_at'"), func.extract("epoch", items.c.created_at)
    )
    query = select(
        items.c.item_id, cast(items.c.document.op("||")(created_at), Text), items.c.deleted_at
    ).where(items.c.dataset_id == dataset_id, items.c.revision > cached.revision)
    documents: list[str] = []
    removed_ids: list[str] = []
    catalogue, character_count = cached.catalogue, 0
    async with connection.stream(query.execution_options(yield_per=FETCH_BATCH_ROWS)) as result:
        async for rows in result.partitions():
            documents += [document for _, document, deleted_at in rows if deleted_at is None]
            removed_ids += [item_id for item_id, _, deleted_at in rows if deleted_at is not None]
            character_count += sum(len(document) for _, document, _ in rows)
            if character_count > MAX_BUFFERED_CHARACTERS:
                catalogue = await _apply_changes(catalogue, documents, removed_ids)
                documents, removed_ids, character_count = [], [], 0
    if documents or removed_ids:
        catalogue = await _apply_changes(catalogue, documents, removed_ids)
    return catalogue


async def _apply_changes(
    catalogue: Catalogue | None, documents: list[str], removed_ids: list[str]
) -> Catalogue:
    changed_items = map(Item.model_validate_json, documents)
    update = (catalogue or Catalogue([])).with_changes
    return await asyncio.to_thread(update, changed_items, removed_ids)


def _needs_compaction(catalogue: Catalogue | None) -> bool:
    """Returns whether most rows belong to removed items, which only a full reload frees."""
    if catalogue is None:
        return False
    item_count = catalogue.item_count
    return len(catalogue.ids) - item_count > max(item_count, MIN_REMOVED_ROWS_TO_COMPACT)
