"""The `/interactions` routes: post, list and delete events."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, FastAPI, Query, Response
from pydantic import Field, TypeAdapter
from starlette.datastructures import State

from ctxrec.errors import InputError
from ctxrec.limits import MAX_BATCH_EVENTS
from ctxrec_service.datasets.dependencies import CurrentDataset
from ctxrec_service.datasets.repository import get_dataset_by_name
from ctxrec_service.db.pagination import Paging
from ctxrec_service.http.dependencies import AppDatabase, Transaction
from ctxrec_service.http.direct_route import DirectRoute
from ctxrec_service.http.permissions import requires
from ctxrec_service.http.routing import process_body, read_json, validate_content
from ctxrec_service.http.schemas import DEFAULT_DATASET, DatasetName, Deletion, Id, parse_time_field
from ctxrec_service.interactions.repository import (
    EventBatch,
    delete_matching_events,
    get_event_page,
)
from ctxrec_service.interactions.schemas import Event, EventPage, Receipt
from ctxrec_service.interactions.writer import EventWriter
from ctxrec_service.jobs.queue import enqueue_job
from ctxrec_service.jobs.schemas import Job, set_location_header
from ctxrec_service.monitoring.metrics import count_events

_EVENT_LIST: TypeAdapter[list[Event]] = TypeAdapter(
    Annotated[list[Event], Field(max_length=MAX_BATCH_EVENTS, fail_fast=True)]
)
_POST_CONTENT = {
    "schema": {
        "oneOf": [
            Event.model_json_schema(),
            {"type": "array", "items": Event.model_json_schema(), "maxItems": MAX_BATCH_EVENTS},
        ]
    },
    "example": {"user_id": "u1", "item_id": "tent-2", "event_type": "purchase", "event_id": "e81"},
}


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.event_writer = EventWriter(app.state.database)
    yield


router = APIRouter(tags=["interactions"], lifespan=_lifespan)
direct_router = APIRouter(tags=["interactions"], route_class=DirectRoute)


@direct_router.post(
    "/interactions",
    response_model=Receipt,
    responses={
        409: {"description": "An `event_id` is reused with different fields"},
        422: {"description": "An event is invalid; `loc` names its row and field"},
    },
    openapi_extra={
        "requestBody": {"required": True, "content": {"application/json": _POST_CONTENT}}
    },
)
@requires("write")
async def post_interactions(state: State, dataset: str, request: bytes) -> object:
    """Stores one event, or an array of events atomically. A 200 means that they are committed."""
    writer: EventWriter = state.event_writer
    receipt = await writer.write(dataset, await process_body(_parse_events, request))
    count_events(receipt.accepted, receipt.duplicates)
    return receipt.model_dump()


def _parse_events(body: bytes) -> EventBatch:
    content = read_json(body)
    if isinstance(content, list):
        return EventBatch(
            validate_content(_EVENT_LIST.validate_python, content, "body"), is_array=True
        )
    return EventBatch([validate_content(Event.model_validate, content, "body")], is_array=False)


@router.get("/interactions")
@requires("read")
async def list_interactions(
    connection: Transaction,
    dataset: CurrentDataset,
    page: Paging,
    user_id: Annotated[Id | None, Query(description="Only this user's events")] = None,
) -> EventPage:
    """Lists the stored events in arrival order."""
    rows, cursor = await get_event_page(connection, dataset.id, page, user_id)
    return EventPage.model_validate({"events": rows, "next_cursor": cursor})


@router.delete("/interactions")
@requires("admin")
async def delete_interactions(
    database: AppDatabase,
    name: DatasetName = DEFAULT_DATASET,
    event_id: Annotated[Id | None, Query(description="The event with this id")] = None,
    import_id: Annotated[Id | None, Query(description="The events that this job imported")] = None,
    before: Annotated[str | None, Query(description="The events before this time")] = None,
) -> Deletion:
    """Deletes the events that match all of `event_id`, `import_id` and `before` that are set."""
    async with database.engine.connect() as connection:
        dataset = await get_dataset_by_name(connection, name)
    if event_id is None and import_id is None and before is None:
        raise InputError("At least one of event_id, import_id and before is required")
    cutoff = None if before is None else parse_time_field("before", before, dataset.settings.zone)
    deleted_count = await delete_matching_events(
        database, dataset.id, event_id=event_id, import_id=import_id, before=cutoff
    )
    return Deletion(deleted=deleted_count)


@router.delete("/interactions/context", status_code=202)
@requires("admin")
async def delete_context_key(
    key: Annotated[Id, Query(description="The context key, in its exact spelling")],
    connection: Transaction,
    dataset: CurrentDataset,
    response: Response,
) -> Job:
    """Starts a job that removes the key from every event, model and report. No event is deleted."""
    params = {"context_key": key}
    job = await enqueue_job(connection, "purge", dataset.id, params, key=f"purge:{dataset.id}")
    return set_location_header(job, response)
