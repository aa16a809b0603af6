"""FastAPI dependencies for the settings, the database and a transaction."""

from collections.abc import AsyncIterator
from typing import Annotated, cast

from fastapi import Depends, Request
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec_service.db.database import Database
from ctxrec_service.settings import Settings


async def _get_settings(request: Request) -> Settings:
    return cast(Settings, request.app.state.settings)


async def _get_database(request: Request) -> Database:
    return cast(Database, request.app.state.database)


AppSettings = Annotated[Settings, Depends(_get_settings)]
AppDatabase = Annotated[Database, Depends(_get_database)]


async def _begin_transaction(database: AppDatabase) -> AsyncIterator[AsyncConnection]:
    async with database.engine.begin() as connection:
        yield connection


# With scope="function", the transaction commits before the response is sent.
Transaction = Annotated[AsyncConnection, Depends(_begin_transaction, scope="function")]
