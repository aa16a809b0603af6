"""Keyset pagination: the cursor encodes the last key of the previous page."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Query
from sqlalchemy import ColumnElement, RowMapping, Select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.errors import InputError

MAX_PAGE_ROWS = 10_000
MAX_PAGE_CHARACTERS = 32 * 2**20
_ROWS_PER_FETCH = 200


@dataclass(frozen=True)
class Page:
    """The `cursor` and `limit` parameters of a request."""

    cursor: str | None
    limit: int

    async def fetch(
        self,
        connection: AsyncConnection,
        query: Select[*tuple[Any, ...]],
        key: ColumnElement[Any],
        *,
        descending: bool = False,
        large_column: str | None = None,
    ) -> tuple[list[RowMapping], str | None]:
        """Returns the page's rows, and the next cursor or None on the last page.

        Args:
            key: The sort key: a unique text or integer column that `query` selects.
            large_column: A text column. The page ends early once it exceeds MAX_PAGE_CHARACTERS.

        Raises:
            InputError: The cursor is invalid.
        """
        if self.cursor:
            last_key = _decode_cursor(self.cursor, key)
            query = query.where(key < last_key if descending else key > last_key)
        query = query.order_by(key.desc() if descending else key).limit(self.limit + 1)
        if large_column is None:
            rows = list((await connection.execute(query)).mappings())
            has_more = len(rows) > self.limit
        else:
            rows, is_truncated = await _fetch_until_full(connection, query, large_column)
            has_more = is_truncated or len(rows) > self.limit
        if not has_more:
            return rows, None
        return rows[:-1], urlsafe_b64encode(str(rows[-2][key]).encode()).decode().rstrip("=")


async def _fetch_until_full(
    connection: AsyncConnection, query: Select[*tuple[Any, ...]], large_column: str
) -> tuple[list[RowMapping], bool]:
    """Returns the rows, and whether the last one is the first beyond MAX_PAGE_CHARACTERS."""
    # After a bulk load, stale statistics would make the planner read and sort every row.
    await connection.exec_driver_sql("SET LOCAL enable_sort = off")
    rows, character_count = [], 0
    async with connection.stream(query.execution_options(yield_per=_ROWS_PER_FETCH)) as result:
        async for partition in result.mappings().partitions():
            for row in partition:
                rows.append(row)
                if character_count > MAX_PAGE_CHARACTERS:
                    return rows, True
                character_count += len(row[large_column])
    return rows, False


def _decode_cursor(cursor: str, key: ColumnElement[Any]) -> int | str:
    try:
        text = urlsafe_b64decode(cursor + "==").decode()
        if key.type.python_type is int:
            if 0 <= int(text) < 2**63:
                return int(text)
        elif text and "\0" not in text:
            return text
    except ValueError:
        pass
    raise InputError(
        f"cursor: invalid value {cursor[:80]!r}; pass next_cursor from the previous response"
    )


async def _get_page(
    cursor: Annotated[str | None, Query(description="`next_cursor` of the previous page")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_ROWS, description="Rows per page")] = 100,
) -> Page:
    return Page(cursor, limit)


Paging = Annotated[Page, Depends(_get_page)]
