"""Queries on the `api_keys` table. Only the digest of a key is stored."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import asyncpg
from sqlalchemy import RowMapping, delete, exists, func, insert, select, text
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.auth.schemas import Key, KeyPage, KeyRequest
from ctxrec_service.datasets.repository import block_dataset_deletion, create_unknown_dataset_error
from ctxrec_service.db.database import Database
from ctxrec_service.db.pagination import Page
from ctxrec_service.db.tables.keys import api_keys
from ctxrec_service.errors import ConflictError, NotFoundError

MAX_KEYS = 1_000
_LISTED_COLUMNS = api_keys.c["id", "name", "scope", "dataset", "created_at", "public_options"]
_SELECT_GRANTS = """
    SELECT id, digest, scope, dataset, public_options::text, token_secret FROM api_keys
    ORDER BY created_at DESC"""
_SELECT_ALIASES = """
    SELECT ARRAY(
        SELECT alias FROM user_aliases
        WHERE dataset_id = (SELECT id FROM datasets WHERE name = $1) AND alias = ANY($2))"""
_QUERY_TIMEOUT_SECONDS = 5


async def fetch_key_digests(database: Database) -> list[asyncpg.Record]:
    """Returns every key's digest and permissions, newest first."""
    return await database.pool.fetch(_SELECT_GRANTS)


async def check_merged_users(database: Database, dataset: str, user_ids: list[str]) -> list[bool]:
    """Returns whether each of `user_ids` is an alias of another user."""
    aliases = await database.pool.fetchval(
        _SELECT_ALIASES, dataset, user_ids, timeout=_QUERY_TIMEOUT_SECONDS
    )
    return [user_id in aliases for user_id in user_ids]


async def fetch_key_page(connection: AsyncConnection, page: Page) -> KeyPage:
    rows, cursor = await page.fetch(connection, select(*_LISTED_COLUMNS), api_keys.c.id)
    return KeyPage(keys=list(map(_to_key, rows)), next_cursor=cursor)


def _to_key(row: RowMapping) -> Key:
    fields = dict(row)
    return Key(**(fields.pop("public_options") or {}), **fields)


@asynccontextmanager
async def lock_keys(
    database: Database, has_configured_key: bool, dataset: str | None = None
) -> AsyncIterator[AsyncConnection]:
    """Yields a transaction that has exclusive write access to `api_keys`.

    Args:
        has_configured_key: Whether CTXREC_API_KEY is set.
        dataset: A dataset to lock against deletion until the commit.

    Raises:
        NotFoundError: `dataset` does not exist.
        ConflictError: The transaction would leave no unrestricted admin key. It is rolled back.
    """
    async with database.engine.begin() as connection:
        if dataset is not None and not await block_dataset_deletion(connection, name=dataset):
            raise create_unknown_dataset_error(dataset)
        await connection.execute(text("LOCK api_keys IN EXCLUSIVE MODE"))
        yield connection
        has_admin_key = exists().where(api_keys.c.scope == "admin", api_keys.c.dataset.is_(None))
        if not (has_configured_key or await connection.scalar(select(has_admin_key))):
            raise ConflictError(
                "No key would be able to manage keys. First create a key with scope admin and "
                "no dataset, or set CTXREC_API_KEY"
            )


async def insert_key(
    connection: AsyncConnection,
    request: KeyRequest,
    key_id: str,
    digest: bytes,
    token_secret: str | None,
) -> Key:
    """Stores a key, inside `lock_keys`. Raises ConflictError if MAX_KEYS keys exist."""
    key_count = await connection.scalar(select(func.count()).select_from(api_keys)) or 0
    if key_count >= MAX_KEYS:
        raise ConflictError(f"The limit of {MAX_KEYS} API keys is reached; revoke one first")
    options = request.get_public_options()
    values = request.model_dump(include={"scope", "name", "dataset"}) | {
        "id": key_id,
        "digest": digest,
        "public_options": options and options.model_dump(),
        "token_secret": token_secret,
    }
    result = await connection.execute(insert(api_keys).values(values).returning(*_LISTED_COLUMNS))
    return _to_key(result.mappings().one())


async def delete_key(connection: AsyncConnection, key_id: str) -> None:
    """Deletes a key, inside `lock_keys`. Raises NotFoundError if it does not exist."""
    result = await connection.execute(delete(api_keys).where(api_keys.c.id == key_id))
    if not result.rowcount:
        # The value is not echoed: it may be a whole key, sent by mistake.
        raise NotFoundError("key_id: no API key has this id")
