"""Routes that upsert, list and delete catalogue items."""

import asyncio
from typing import Annotated

import orjson
from fastapi import APIRouter, Body, Query, Response
from pydantic import Field

from ctxrec.limits import MAX_FILTER_TERMS, MAX_ID_LENGTH
from ctxrec_service.datasets.dependencies import CurrentDataset
from ctxrec_service.db.pagination import Paging
from ctxrec_service.http.dependencies import AppDatabase, Transaction
from ctxrec_service.http.permissions import requires
from ctxrec_service.http.routing import RawBodyRoute, document_body_as, validate_array
from ctxrec_service.http.schemas import DEFAULT_DATASET, DatasetName, Deletion
from ctxrec_service.items import repository
from ctxrec_service.items.revisions import change_catalogue
from ctxrec_service.items.schemas import (
    MAX_BATCH_ITEMS,
    ItemChange,
    ItemPage,
    ItemReceipt,
    StoredItem,
)
from ctxrec_service.items.validation import ItemBatchValidator

# A change that costs more to index is staged. The unit is one attribute value.
MAX_UNSTAGED_INDEX_COST = 250_000
# Each distinct category or attribute name costs at most this many values.
_NAME_INDEX_COST = 50

router = APIRouter(tags=["items"], route_class=RawBodyRoute)

_ItemChanges = Annotated[list[ItemChange], Field(max_length=MAX_BATCH_ITEMS)]
_ITEM_IDS_QUERY = Query(alias="item_id", max_length=MAX_FILTER_TERMS, description="May be repeated")


@router.put("/items")
@requires("write")
async def put_items(
    changes: Annotated[bytes, document_body_as(_ItemChanges), Body()],
    database: AppDatabase,
    dataset: DatasetName = DEFAULT_DATASET,
) -> ItemReceipt:
    """Atomically inserts items or updates the given fields. Later responses reflect the change."""
    async with change_catalogue(database, dataset) as change:
        validator = ItemBatchValidator(change.dataset.settings.zone)
        changed_count = index_cost = 0
        async for chunk in validate_array(validator.validate_item, changes, MAX_BATCH_ITEMS):
            write = await repository.write_items(
                change.connection, change.dataset.id, change.revision, chunk
            )
            changed_count += write.changed_count
            index_cost += write.index_cost
        await repository.finish_writes(change.connection, change.dataset.id, changed_count)
        if index_cost:
            index_cost += len(validator.names) * _NAME_INDEX_COST
        change.is_staged = index_cost > MAX_UNSTAGED_INDEX_COST
    return ItemReceipt(accepted=validator.item_count)


@router.get("/items", response_model=ItemPage)
@requires("read")
async def list_items(
    dataset: CurrentDataset,
    connection: Transaction,
    page: Paging,
    item_ids: Annotated[list[str] | None, _ITEM_IDS_QUERY] = None,
    search: Annotated[
        str | None,
        Query(
            max_length=MAX_ID_LENGTH, description="A case-insensitive substring of a title or id"
        ),
    ] = None,
    category: Annotated[
        str | None, Query(description="A category, including its subcategories")
    ] = None,
) -> Response:
    """Lists the catalogue's items in order of `item_id`."""
    documents, next_cursor = await repository.list_item_documents(
        connection, dataset.id, page, item_ids, search, category
    )
    content = await asyncio.to_thread(_serialize_page, documents, next_cursor)
    return Response(content, media_type="application/json")


def _serialize_page(documents: list[str], next_cursor: str | None) -> bytes:
    """Serializes an ItemPage, with only one item at a time as Python objects."""
    fragments = [
        orjson.Fragment(StoredItem.model_validate_json(document).model_dump_json())
        for document in documents
    ]
    return orjson.dumps({"items": fragments, "next_cursor": next_cursor})


@router.delete("/items")
@requires("write")
async def delete_items(
    item_ids: Annotated[list[str], _ITEM_IDS_QUERY],
    database: AppDatabase,
    dataset: DatasetName = DEFAULT_DATASET,
) -> Deletion:
    """Deletes catalogue entries. To hide an item that has events, set `available` to false."""
    async with change_catalogue(database, dataset) as change:
        deleted_count = await repository.delete_items(
            change.connection, change.dataset.id, change.revision, item_ids
        )
    return Deletion(deleted=deleted_count)
