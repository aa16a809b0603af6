"""Runs statements that PostgreSQL rejects inside a transaction, such as VACUUM."""

import asyncio
from typing import cast

from ctxrec_service.db.database import Database, RawConnection
from ctxrec_service.db.sql_text import build_settings_sql

_POLL_SECONDS = 0.2
# Every role may read these columns. Autovacuum has no `usesysid`, and retains no rows.
_HAS_OLDER_SNAPSHOT = """
    SELECT EXISTS (
        SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND usesysid IS NOT NULL AND pid <> pg_backend_pid()
            AND greatest(age(backend_xmin), age(backend_xid)) > age($1::text::xid))"""


async def execute_outside_transaction(database: Database, statement: str) -> None:
    """Runs `statement`, whose names must be schema-qualified, and closes the connection.

    Behind a pooler, the server's `statement_timeout` applies: a setting would reach other clients.
    """
    async with database.pool.acquire() as proxy:
        connection = cast(RawConnection, proxy)
        if connection.pooled_protocol:
            connection.disable_pooling()
            # The watchdog finds the backend by this setting, which PgBouncer tracks per client.
            settings = {"application_name": connection.session_name}
        else:
            version = connection.get_server_version().major
            settings = database.watchdog.timeouts.get_settings(version)
        try:
            await connection.execute(build_settings_sql(settings, is_local=False))
            await connection.execute(statement)
        finally:
            connection.terminate()


async def wait_for_older_snapshots(database: Database) -> None:
    """Returns when no session can see the rows that were deleted before this call."""
    [(transaction_id,)] = await database.pool.fetch("SELECT pg_current_xact_id()::xid::text")
    while (await database.pool.fetch(_HAS_OLDER_SNAPSHOT, transaction_id))[0][0]:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
