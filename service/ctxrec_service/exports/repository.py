"""Reads a dataset's events or users for export, one page at a time."""

import asyncio
import io
from collections.abc import AsyncIterator
from typing import Literal, NamedTuple

import pyarrow as pa

from ctxrec.io.csv_escaping import EXPORT_COLUMNS, USER_EXPORT_COLUMNS
from ctxrec_service.datasets.changes import LAST_EVENT_ID
from ctxrec_service.db.copy import parse_copy_csv
from ctxrec_service.db.database import Database
from ctxrec_service.errors import NotFoundError

PAGE_SIZE = 20_000

SourceName = Literal["events", "users"]


class ExportSource(NamedTuple):
    page_query: str
    """Selects the rows of dataset $1 after the key $2, with their `key` as text. $3 is the highest
    event id at the start."""
    first_key: str
    types: dict[str, pa.DataType]
    continuation: tuple[str, str] | None = None
    """The `page_query` and `first_key` of further rows."""


_TIMESTAMP = """to_char(to_timestamp(time) AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')"""
_IMPRESSION_PAGE = f"""
    SELECT *, json_build_array(user_id, time, item_id)::text AS key, {_TIMESTAMP} AS timestamp,
        text 'impression' AS event_type, NULL AS rating, NULL AS context, NULL AS order_id,
        NULL AS value
    FROM impressions
    WHERE dataset_id = $1 AND $3::bigint IS NOT NULL AND (user_id, time, item_id)
        > ($2::text::json ->> 0, ($2::text::json ->> 1)::float8, $2::text::json ->> 2)
    ORDER BY user_id, time, item_id LIMIT {PAGE_SIZE}"""

SOURCES: dict[SourceName, ExportSource] = {
    "events": ExportSource(
        f"""SELECT *, id::text AS key, {_TIMESTAMP} AS timestamp
            FROM events WHERE dataset_id = $1 AND id > $2::text::bigint AND id <= $3
            ORDER BY id LIMIT {PAGE_SIZE}""",
        "0",
        dict.fromkeys(EXPORT_COLUMNS, pa.string())
        | {"rating": pa.float64(), "value": pa.float64()},
        (_IMPRESSION_PAGE, '["", 0, ""]'),
    ),
    "users": ExportSource(
        f"""SELECT *, user_id AS key FROM users
            WHERE dataset_id = $1 AND user_id > $2 AND $3::bigint IS NOT NULL
            ORDER BY user_id LIMIT {PAGE_SIZE}""",
        "",
        dict.fromkeys(USER_EXPORT_COLUMNS, pa.string()),
    ),
}


def stream_column_pages(
    database: Database, dataset_id: int, source: ExportSource, types: dict[str, pa.DataType]
) -> AsyncIterator[pa.Table]:
    """Yields tables of the source's columns, parsed as `types`."""
    return _stream_pages(database, dataset_id, source, ", ".join(types), types)


def stream_json_pages(
    database: Database, dataset_id: int, source: ExportSource
) -> AsyncIterator[pa.Table]:
    """Yields tables with the one column `row`: a JSON object without its null fields."""
    fields = ", ".join(source.types)
    column = f"(SELECT json_strip_nulls(row_to_json(fields)) FROM (SELECT {fields}) fields)"
    return _stream_pages(database, dataset_id, source, column, {"row": pa.binary()})


async def _stream_pages(
    database: Database,
    dataset_id: int,
    source: ExportSource,
    columns: str,
    types: dict[str, pa.DataType],
) -> AsyncIterator[pa.Table]:
    """Omits the events added after the start. Holds no connection between pages.

    Raises NotFoundError at the end if the dataset was deleted in the meantime.
    """
    last_id = await database.pool.fetchval(LAST_EVENT_ID, dataset_id)
    page_query, last_key, _, continuation = source
    while True:
        # The prefix keeps a key from starting with a byte order mark, which the CSV parser strips.
        query = f"SELECT '-' || key, {columns} FROM ({page_query}) page"
        buffer = io.BytesIO()
        # In a transaction, the server's statement_timeout does not apply.
        async with database.pool.acquire() as connection, connection.transaction():
            await connection.copy_from_query(
                query, dataset_id, last_key, last_id, output=buffer, format="csv"
            )
        if not buffer.tell():
            if continuation is None:
                break
            (page_query, last_key), continuation = continuation, None
            continue
        page = await asyncio.to_thread(
            parse_copy_csv, buffer.getvalue(), {"key": pa.string(), **types}
        )
        last_key = page["key"][-1].as_py()[1:]
        yield page.drop_columns("key")
    if await database.pool.fetchval(LAST_EVENT_ID, dataset_id) is None:
        # Aborts the response, so that a truncated download does not look complete.
        raise NotFoundError("The dataset has been deleted")
