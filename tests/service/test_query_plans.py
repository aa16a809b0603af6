"""A post reads few rows, even if PostgreSQL cached its plans while the tables were empty."""

import asyncio

import pytest

from ctxrec_service.db.database import open_database
from ctxrec_service.interactions.repository import EventBatch, insert_batches
from ctxrec_service.interactions.schemas import Event

STORED_COUNT = 2_000
COUNT_ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE relnamespace = current_schema()::regnamespace"""


@pytest.mark.parametrize("event_type", ["view", "impression"])
@pytest.mark.parametrize("id_field", [None, "event_id", "order_id"])
@pytest.mark.parametrize("is_analyzed", [False, True])
def test_post_does_not_scan_dataset(database_url, event_type, id_field, is_analyzed):
    async def post(connection, numbers):
        """Returns the number of rows that the post read."""
        fields = {"item_id": "i", "timestamp": 1_700_000_000, "event_type": event_type}
        events = [
            Event(user_id=number, **fields, **({id_field: str(number)} if id_field else {}))
            for number in numbers
        ]
        async with connection.transaction():
            initial_count = await connection.fetchval(COUNT_ROWS_READ)
            await insert_batches(connection, "default", [EventBatch(events, is_array=True)])
            return await connection.fetchval(COUNT_ROWS_READ) - initial_count

    async def count_rows_read():
        async with open_database(database_url) as database, database.pool.acquire() as connection:
            if is_analyzed:
                await connection.execute("VACUUM ANALYZE")
            for number in range(8):  # PostgreSQL caches a plan after five executions
                await post(connection, [number])
                await post(connection, [number])
            await post(connection, range(STORED_COUNT))
            return [await post(connection, [STORED_COUNT]) for _ in ("new", "duplicate")]

    assert 0 < max(asyncio.run(count_rows_read())) < STORED_COUNT / 10
