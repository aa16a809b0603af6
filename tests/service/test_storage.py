"""Deleting a dataset, retention and compaction: which rows remain, and the size on disk."""

import asyncio
import random
from contextlib import nullcontext
from datetime import timedelta
from importlib.resources import files

import asyncpg
import httpx2
import pytest
from alembic import command
from alembic.config import Config

from ctxrec_service.datasets import changes, compaction, repository, retention
from ctxrec_service.datasets.compaction import compact_events, measure_storage
from ctxrec_service.datasets.retention import delete_expired_events
from ctxrec_service.db.database import get_raw_connection, open_database
from ctxrec_service.db.migrate import migrate
from ctxrec_service.db.timeouts import JOB_TIMEOUTS
from tests.support.pgbouncer import PGBOUNCER, run_pgbouncer
from tests.support.polling import wait_until
from tests.support.processes import run_sql

DATASET_ID = 1
INSERT_EVENTS = """
    INSERT INTO events (dataset_id, id, time, user_id, item_id, event_type)
    SELECT $1, id, time, 'u' || id % 997, 'i' || id, 'view'
    FROM unnest($2::bigint[], $3::float8[]) generated(id, time)"""


def run_with_database(url, function):
    async def run():
        async with open_database(url, timeouts=JOB_TIMEOUTS) as database:
            return await function(database)

    return asyncio.run(run())


async def call_in_transaction(database, function, *arguments):
    async with database.engine.begin() as connection:
        return await function(connection, *arguments)


async def add_events(database, ids, times=None, dataset_id=DATASET_ID):
    """By default, an event's time is its id."""
    async with database.engine.begin() as transaction:
        connection = await get_raw_connection(transaction)
        await connection.execute(INSERT_EVENTS, dataset_id, ids, times or ids)
        await changes.record_change(connection, dataset_id, "added", len(ids), ids)


async def list_events(database):
    return await database.pool.fetch("SELECT * FROM events ORDER BY dataset_id, id")


async def sweep_all(database):
    """Returns the number of batches."""
    batch_count = 0
    while await call_in_transaction(database, repository.sweep_deleted_events):
        batch_count += 1
    return batch_count


def ignore_progress(_):
    pass


def test_sweep_deletes_only_the_deleted_datasets_events(database_url, monkeypatch):
    monkeypatch.setattr(repository, "SWEEP_BATCH_SIZE", 4)

    async def check(database):
        for first_id in (1, 2**32, 2**33):
            await add_events(database, range(first_id, first_id + 5), [1] * 5)
        await call_in_transaction(database, repository.delete_dataset, "default")
        await add_events(database, range(1, 3), dataset_id=DATASET_ID + 1)
        assert await sweep_all(database) > 1
        assert [row["dataset_id"] for row in await list_events(database)] == [DATASET_ID + 1] * 2

    run_with_database(database_url, check)


@pytest.mark.parametrize("revision", ["0004", "0015"])
def test_migration_queues_orphaned_events(database_url, revision):
    def upgrade(connection):
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(files("ctxrec_migrations")))
        command.upgrade(config, revision)

    async def install(database):
        async with database.engine.begin() as connection:
            await connection.run_sync(upgrade)
        for dataset_id in (DATASET_ID, 5, 9):
            await database.pool.fetch(INSERT_EVENTS, dataset_id, [1, 2], [1, 2])

    async def check(database):
        assert await sweep_all(database) == 2
        assert await delete_expired_events(database, DATASET_ID, 2) == 1
        rows = await list_events(database)
        assert [(row["dataset_id"], row["id"]) for row in rows] == [(DATASET_ID, 2)]

    run_sql(database_url, "DROP SCHEMA ctxrec CASCADE")
    run_sql(database_url, "CREATE SCHEMA ctxrec")
    run_with_database(database_url, install)
    migrate(database_url)
    run_with_database(database_url, check)


def test_retention_matches_a_filter_by_time(database_url, monkeypatch):
    """Events arrive late, imports commit out of id order, times change, and changes are pruned."""
    monkeypatch.setattr(retention, "BLOCKS_PER_BATCH", 2)
    monkeypatch.setattr(changes, "CHANGE_RETENTION", timedelta(0))
    rng = random.Random(0)
    id_ranges = [range(start, start + 150) for start in range(1, 6_000, 150)]
    rng.shuffle(id_ranges)

    async def check(database):
        expected = {}
        for cutoff in range(10, 210, 10):
            for ids in (id_ranges.pop(), id_ranges.pop()):
                low = rng.choice([0, cutoff, 500])
                times = [rng.randrange(low, low + 100) for _ in ids]
                await add_events(database, ids, times)
                expected |= zip(ids, times, strict=True)
            if (action := rng.randrange(4)) == 0:
                await call_in_transaction(database, changes.prune_changes)
            elif action == 1:
                event_id = max(expected, key=expected.get)
                expected[event_id] = 0
                await database.pool.fetch("UPDATE events SET time = 0 WHERE id = $1", event_id)
                await changes.record_change(database.pool, DATASET_ID, "corrected")
            expired_ids = {event_id for event_id, time in expected.items() if time < cutoff}
            assert await delete_expired_events(database, DATASET_ID, cutoff) == len(expired_ids)
            expected = {key: time for key, time in expected.items() if key not in expired_ids}
            assert {row["id"]: row["time"] for row in await list_events(database)} == expected
        dataset = await call_in_transaction(database, repository.get_dataset_by_id, DATASET_ID)
        assert dataset.event_count == len(expected)

    run_with_database(database_url, check)


def test_repeated_expiry_reads_only_the_affected_blocks(database_url):
    def count_rows_read():
        sessions = "SELECT FROM pg_stat_activity WHERE datname = current_database()"
        wait_until(lambda: len(run_sql(database_url, sessions)) == 1)  # each reports as it exits
        query = """SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables
            WHERE relname = 'events'"""
        return run_sql(database_url, query)[0][0]

    def expire(cutoff):
        return run_with_database(
            database_url, lambda database: delete_expired_events(database, DATASET_ID, cutoff)
        )

    run_with_database(database_url, lambda database: add_events(database, range(1, 20_000)))
    assert expire(0) == 0
    assert (initial_count := count_rows_read()) >= 19_999
    run_with_database(database_url, lambda database: add_events(database, range(20_000, 20_010)))
    assert expire(11) == 10
    assert count_rows_read() - initial_count < 2 * retention.BLOCK_SIZE


@pytest.fixture
def small_compactions(monkeypatch):
    monkeypatch.setattr(compaction, "MIN_EXCESS_BYTES", 2**17)
    monkeypatch.setattr(compaction, "MOVED_PAGES_PER_BATCH", 8)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_compaction_shrinks_files_and_preserves_rows(
    create_shared_database, small_compactions, is_pooled
):
    """The role is minimal. The remaining rows are at the end, in pages that are partly empty."""
    if is_pooled and not PGBOUNCER:
        pytest.skip("pgbouncer is not installed")
    _, _, url = create_shared_database(["CREATE SCHEMA ctxrec AUTHORIZATION {name}"])
    migrate(url)

    async def check(database):
        ids = range(1, 20_000)
        await add_events(database, ids, [n if n % 3 else 0 for n in ids])
        full = await database.run_transaction(measure_storage)
        assert not full.needs_compaction
        await delete_expired_events(database, DATASET_ID, 14_000)
        assert (await database.run_transaction(measure_storage)).needs_compaction
        expected = await list_events(database)
        result = await compact_events(database, ignore_progress)
        assert await list_events(database) == expected
        compacted = await database.run_transaction(measure_storage)
        assert not compacted.needs_compaction
        assert result == {"bytes_before": full.file_bytes, "bytes_after": compacted.file_bytes}
        assert compacted.file_bytes < 1.3 * full.file_bytes * len(expected) / len(ids)

    with run_pgbouncer(url, "transaction") if is_pooled else nullcontext(url) as service_url:
        run_with_database(service_url, check)


def test_compaction_waits_for_snapshots_and_locked_rows(database_url, small_compactions):
    async def check(database):
        await add_events(database, range(1, 10_000))
        async with database.snapshot() as snapshot:
            await get_raw_connection(snapshot)
            await delete_expired_events(database, DATASET_ID, 8_000)
            task = asyncio.create_task(compact_events(database, ignore_progress))
            assert not (await asyncio.wait([task], timeout=0.5))[0]
            writer = await database.engine.connect()
            await writer.exec_driver_sql("DELETE FROM events WHERE id = 9990")
        assert not (await asyncio.wait([task], timeout=0.7))[0]
        await writer.commit()
        await writer.close()
        result = await task
        assert result["bytes_after"] < 0.3 * result["bytes_before"]
        actual_ids = [row["id"] for row in await list_events(database)]
        assert actual_ids == [n for n in range(8_000, 10_000) if n != 9_990]

    run_with_database(database_url, check)


def test_compaction_drops_the_index_of_an_interrupted_rebuild(database_url):
    async def check(database):
        async with database.engine.begin() as writer, database.pool.acquire() as connection:
            await writer.exec_driver_sql("DELETE FROM events")
            await connection.execute("SET statement_timeout = '200ms'")
            with pytest.raises(asyncpg.QueryCanceledError):
                await connection.execute("REINDEX INDEX CONCURRENTLY events_by_user")
        assert (await database.run_transaction(measure_storage)).needs_compaction
        await compact_events(database, ignore_progress)
        assert not await database.pool.fetch("SELECT FROM pg_index WHERE NOT indisvalid")

    run_with_database(database_url, check)


def test_deleting_a_large_dataset_starts_a_compaction(api, server, server_database_url):
    """Wide rows make up most of the shared table."""
    query = "SELECT id FROM datasets WHERE name = $1"
    [(dataset_id,)] = run_sql(server_database_url, query, api.dataset)
    statement = """
        INSERT INTO events (dataset_id, id, time, user_id, item_id, event_type)
        SELECT $1, n, n, 'u', repeat('i', 200), 'view' FROM generate_series(1, $2) n"""
    run_sql(server_database_url, statement, dataset_id, repository.SWEEP_BATCH_SIZE + 1)
    api.delete(f"/datasets/{api.dataset}").raise_for_status()

    def has_compacted():
        url = f"{server.url}/jobs?kind=compact&status=succeeded"
        results = (job["result"] for job in httpx2.get(url, verify=False).json()["jobs"])
        return any(result["bytes_before"] - result["bytes_after"] > 20e6 for result in results)

    wait_until(has_compacted, 60)
