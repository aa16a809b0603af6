"""The `/keys` routes: create, list and revoke API keys."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from fastapi import APIRouter, FastAPI

from ctxrec_service.auth.key_cache import ApiKeyCache, hash_key, wait_for_cache_expiry
from ctxrec_service.auth.public import routes as public
from ctxrec_service.auth.repository import (
    check_merged_users,
    delete_key,
    fetch_key_page,
    insert_key,
    lock_keys,
)
from ctxrec_service.auth.schemas import KeyPage, KeyRequest, NewKey
from ctxrec_service.db.pagination import Paging
from ctxrec_service.http.batching import Batcher
from ctxrec_service.http.dependencies import AppDatabase, AppSettings, Transaction
from ctxrec_service.http.permissions import DatasetScope, requires


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.key_cache = ApiKeyCache(app.state.database, app.state.settings)
    # Concurrent requests of visitors share one query.
    app.state.merge_checker = Batcher(partial(check_merged_users, app.state.database), max_size=256)
    yield


router = APIRouter(tags=["keys"], lifespan=_lifespan)
router.include_router(public.router)


@router.post("/keys", status_code=201)
@requires("admin", DatasetScope.GLOBAL)
async def create_key(request: KeyRequest, database: AppDatabase, settings: AppSettings) -> NewKey:
    """Creates an API key. Every replica accepts it by the time of the response."""
    key_id = secrets.token_hex(4)
    key = f"ctx_{key_id}_{secrets.token_urlsafe(32)}"
    token_secret = secrets.token_urlsafe(32) if request.scope == "public" else None
    async with lock_keys(database, bool(settings.api_key), request.dataset) as connection:
        stored = await insert_key(connection, request, key_id, hash_key(key.encode()), token_secret)
    await wait_for_cache_expiry()
    return NewKey(**stored.model_dump(), key=key, token_secret=token_secret)


@router.get("/keys")
@requires("admin", DatasetScope.GLOBAL)
async def list_keys(connection: Transaction, page: Paging) -> KeyPage:
    """Lists the stored API keys, without their secrets."""
    return await fetch_key_page(connection, page)


@router.delete("/keys/{key_id}", status_code=204)
@requires("admin", DatasetScope.GLOBAL)
async def revoke_key(key_id: str, database: AppDatabase, settings: AppSettings) -> None:
    """Revokes an API key. Every replica rejects it by the time of the response."""
    async with lock_keys(database, bool(settings.api_key)) as connection:
        await delete_key(connection, key_id)
    await wait_for_cache_expiry()
