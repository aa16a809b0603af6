"""Reads and writes catalogue items. A deleted item remains as a tombstone until it is pruned."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import orjson
from sqlalchemy import Text, cast, func, select, text, update
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.catalogue import Item
from ctxrec.errors import InputError
from ctxrec_service.datasets.changes import count_attribute_writes
from ctxrec_service.db.database import get_raw_connection
from ctxrec_service.db.pagination import Page
from ctxrec_service.db.tables.items import items
from ctxrec_service.items.revisions import lock_catalogue, publish_revision
from ctxrec_service.items.search import build_category_condition, build_search_condition

# The fixed cost of indexing an item, in units of one attribute value.
_ITEM_INDEX_COST = 5

# Unchanged rows keep their revision, so sending a whole catalogue again causes no reload.
_UPSERT_ITEMS = text("""
    WITH changed AS (
        INSERT INTO items (dataset_id, item_id, document, revision)
        SELECT :dataset_id, document ->> 'item_id', document, :revision
        FROM jsonb_array_elements(CAST(CAST(:documents AS text) AS jsonb)) document
        ON CONFLICT (dataset_id, item_id) DO UPDATE
        SET document = items.document || excluded.document, revision = excluded.revision,
            deleted_at = NULL
        WHERE items.document <> items.document || excluded.document
        RETURNING document)
    SELECT count(*), coalesce(sum(
        jsonb_array_length(jsonb_path_query_array(document, '$.attributes.*[*]'))
        + coalesce(jsonb_array_length(document -> 'categories'), 0)
        + coalesce(length(document ->> 'description'), 0) / 100
        + CASE WHEN jsonb_typeof(document -> 'embedding') = 'array'
            THEN jsonb_array_length(document -> 'embedding') / 10 ELSE 0 END), 0)
    FROM changed""")

# Each branch reads one entry of the index items_by_embedding_length.
_SELECT_EXTREME_EMBEDDINGS = text("""
    WITH lengths AS NOT MATERIALIZED (
        SELECT item_id, jsonb_array_length(document -> 'embedding') AS length FROM items
        WHERE dataset_id = :dataset_id AND jsonb_typeof(document -> 'embedding') = 'array')
    (SELECT * FROM lengths ORDER BY length LIMIT 1)
    UNION ALL (SELECT * FROM lengths ORDER BY length DESC LIMIT 1)""")

_PRUNE_TOMBSTONES = text("""
    WITH pruned AS (
        DELETE FROM items WHERE (dataset_id, item_id) IN (
            SELECT dataset_id, item_id FROM items JOIN catalogues USING (dataset_id)
            WHERE deleted_at < now() - interval '1 day' FOR UPDATE OF catalogues SKIP LOCKED)
        AND deleted_at IS NOT NULL
        RETURNING dataset_id, revision)
    UPDATE catalogues SET pruned_revision = greatest(pruned_revision, newest.revision)
    FROM (SELECT dataset_id, max(revision) AS revision FROM pruned GROUP BY dataset_id) newest
    WHERE catalogues.dataset_id = newest.dataset_id""")


class ItemWrite(NamedTuple):
    changed_count: int
    index_cost: int
    """In attribute values. It includes unchanged fields, because processes reload whole items."""


async def write_items(
    connection: AsyncConnection, dataset_id: int, revision: int, changes: Sequence[Item]
) -> ItemWrite:
    """Inserts items, or updates the fields that are set. A later change takes precedence."""
    documents: dict[str, dict[str, Any]] = {}
    for item in changes:
        documents.setdefault(item.item_id, {}).update(item.model_dump(exclude_unset=True))
    parameters = {
        "dataset_id": dataset_id,
        "revision": revision,
        "documents": orjson.dumps(list(documents.values())).decode(),
    }
    item_count, value_count = (await connection.execute(_UPSERT_ITEMS, parameters)).one()
    return ItemWrite(item_count, int(item_count * _ITEM_INDEX_COST + value_count))


async def upsert_items(
    connection: AsyncConnection, dataset_id: int, changes: Sequence[Item]
) -> int:
    """Calls `write_items` with a new revision, and returns the count of changed items."""
    revision = (await lock_catalogue(connection, dataset_id)).latest + 1
    write = await write_items(connection, dataset_id, revision, changes)
    await publish_revision(connection, dataset_id, revision)
    return write.changed_count


async def finish_writes(connection: AsyncConnection, dataset_id: int, changed_count: int) -> None:
    """Call it last in a transaction. Raises InputError if two embeddings differ in length."""
    if changed_count:
        await validate_embedding_lengths(connection, dataset_id)
        raw_connection = await get_raw_connection(connection)
        await count_attribute_writes(raw_connection, dataset_id, "items", changed_count)


async def validate_embedding_lengths(connection: AsyncConnection, dataset_id: int) -> None:
    result = await connection.execute(_SELECT_EXTREME_EMBEDDINGS, {"dataset_id": dataset_id})
    rows = result.all()
    if len({length for _, length in rows}) > 1:
        lengths = " and ".join(f"{length} for item {item_id!r}" for item_id, length in rows)
        raise InputError(
            f"embedding: the length would be {lengths}, but must be the same for all items. "
            "To change the length, replace every embedding in one import, or reset them to null."
        )


async def delete_items(
    connection: AsyncConnection, dataset_id: int, revision: int, item_ids: Sequence[str]
) -> int:
    """Replaces the items by tombstones, and returns how many existed."""
    statement = (
        update(items)
        .where(items.c.dataset_id == dataset_id, items.c.item_id.in_(item_ids))
        .where(items.c.deleted_at.is_(None))
        .values(document={}, revision=revision, deleted_at=func.now())
    )
    return (await connection.execute(statement)).rowcount


async def prune_tombstones(connection: AsyncConnection) -> None:
    """Removes tombstones older than a day, and advances each catalogue's `pruned_revision`."""
    await connection.execute(_PRUNE_TOMBSTONES)


async def list_item_documents(
    connection: AsyncConnection,
    dataset_id: int,
    page: Page,
    item_ids: list[str] | None,
    search: str | None,
    category: str | None,
) -> tuple[list[str], str | None]:
    """Returns a page of the items that match every condition, as JSON, and the next cursor."""
    query = select(items.c.item_id, cast(items.c.document, Text).label("json")).where(
        items.c.dataset_id == dataset_id, items.c.deleted_at.is_(None)
    )
    if item_ids:
        query = query.where(items.c.item_id.in_(item_ids))
    if search:
        query = query.where(build_search_condition(search))
    if category:
        query = query.where(build_category_condition(category))
    rows, next_cursor = await page.fetch(connection, query, items.c.item_id, large_column="json")
    return [row["json"] for row in rows], next_cursor


async def get_titles(
    connection: AsyncConnection, dataset_id: int, item_ids: Collection[str]
) -> dict[str, str]:
    """Returns titles by item id, omitting items that have no title."""
    title = items.c.document["title"].astext
    query = select(items.c.item_id, title).where(
        items.c.dataset_id == dataset_id,
        items.c.item_id.in_(item_ids),
        items.c.deleted_at.is_(None),
        title.is_not(None),
    )
    return {row[0]: row[1] for row in await connection.execute(query)}
