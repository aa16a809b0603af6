"""The `/users` routes."""

from typing import Annotated

import orjson
from fastapi import APIRouter, Body, Query, Response
from pydantic import Field

from ctxrec.limits import MAX_FILTER_TERMS
from ctxrec_service.datasets.aliases import merge_users
from ctxrec_service.datasets.dependencies import CurrentDataset
from ctxrec_service.db.pagination import Paging
from ctxrec_service.http.dependencies import Transaction
from ctxrec_service.http.permissions import requires
from ctxrec_service.http.routing import RawBodyRoute, document_body_as, validate_array
from ctxrec_service.http.schemas import Id
from ctxrec_service.jobs.schemas import set_location_header
from ctxrec_service.users.repository import erase_user, list_users, upsert_users
from ctxrec_service.users.schemas import (
    MAX_BATCH_USERS,
    Erasure,
    Merge,
    Merged,
    UserChange,
    UserPage,
    UserReceipt,
)

router = APIRouter(tags=["users"])
_raw_body_router = APIRouter(route_class=RawBodyRoute)

_UserChanges = Annotated[list[UserChange], Field(max_length=MAX_BATCH_USERS)]
_USER_IDS_QUERY = Query(
    alias="user_id", max_length=MAX_FILTER_TERMS, description="A user or an alias. May be repeated"
)


@_raw_body_router.put("/users")
@requires("write")
async def put_users(
    changes: Annotated[bytes, document_body_as(_UserChanges), Body()],
    connection: Transaction,
    dataset: CurrentDataset,
) -> UserReceipt:
    """Atomically inserts users or replaces their attributes. Later responses reflect the change."""
    chunks = validate_array(
        lambda document: UserChange.model_validate(document).to_user(), changes, MAX_BATCH_USERS
    )
    return UserReceipt(accepted=await upsert_users(connection, dataset.id, chunks))


router.include_router(_raw_body_router)


@router.get("/users", response_model=UserPage)
@requires("read")
async def get_users(
    dataset: CurrentDataset,
    connection: Transaction,
    page: Paging,
    user_ids: Annotated[list[Id] | None, _USER_IDS_QUERY] = None,
) -> Response:
    """Lists the users that were put or imported, in order of `user_id`."""
    rows, next_cursor = await list_users(connection, dataset.id, page, user_ids)
    users = [{"user_id": r["user_id"], "attributes": orjson.Fragment(r["json"])} for r in rows]
    content = orjson.dumps({"users": users, "next_cursor": next_cursor})
    return Response(content, media_type="application/json")


@router.delete("/users", status_code=202)
@requires("admin")
async def delete_user(
    user_id: Annotated[Id, Query(description="The user, or any of their aliases")],
    connection: Transaction,
    dataset: CurrentDataset,
    response: Response,
) -> Erasure:
    """Erases the user's events and attributes at once, and starts a job that purges derived data.

    An unknown user is also a 202, with `found` false, so the request can be repeated.
    """
    erasure = await erase_user(connection, dataset.id, user_id)
    set_location_header(erasure, response)
    return erasure


@router.post(
    "/users/merge", responses={409: {"description": "`source` is an alias of another user"}}
)
@requires("write")
async def merge_user(merge: Merge, connection: Transaction, dataset: CurrentDataset) -> Merged:
    """Moves the events and attributes of `source` to `target`, and makes `source` its alias."""
    user_id, moved = await merge_users(connection, dataset.id, merge.source, merge.target)
    return Merged(user_id=user_id, moved=moved)
