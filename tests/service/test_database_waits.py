"""Database operations fail promptly during a fault, and slow but healthy ones do not."""

import asyncio
import io
import time
from contextlib import AsyncExitStack
from dataclasses import replace

import asyncpg
import pytest
from sqlalchemy import text

from benchmarks.database_faults import DatabaseProxy, pause_server
from ctxrec_service import tasks  # noqa: F401 (registers the job types)
from ctxrec_service.db.database import DATABASE_ERRORS, is_disconnection, is_outage, open_database
from ctxrec_service.db.migrate import migrate
from ctxrec_service.db.timeouts import JOB_TIMEOUTS, SERVICE_TIMEOUTS
from ctxrec_service.exports.formats import FORMATS
from ctxrec_service.exports.repository import SOURCES
from ctxrec_service.interactions.repository import EventBatch
from ctxrec_service.interactions.schemas import Event
from ctxrec_service.interactions.writer import EventWriter
from ctxrec_service.jobs import leases
from ctxrec_service.jobs.queue import enqueue_job
from ctxrec_service.models.snapshot import load_snapshot
from tests.support.processes import run_sql

SHORT_TIMEOUTS = replace(SERVICE_TIMEOUTS, connect=2, stall=1, outage=2)
LOCK_STATEMENT = "SELECT pg_advisory_xact_lock(7)"


@pytest.fixture
def proxy(database_url):
    with DatabaseProxy(database_url) as running:
        yield running


async def gather_results(*operations):
    """Unlike asyncio.timeout, this also fails when a cancellation hangs."""
    futures = [asyncio.ensure_future(operation) for operation in operations]
    _, pending = await asyncio.wait(futures, timeout=60)
    assert not pending
    return [future.exception() or future.result() for future in futures]


async def query_after_cancellation(connection):
    with pytest.raises(TimeoutError):
        await connection.fetch("SELECT 1", timeout=0.1)
    await connection.fetch("SELECT 2")


async def close_then_query(connection):
    await connection.close()
    await connection.fetch("SELECT 1")


async def ignore_rows(_):
    pass


RAW_OPERATIONS = [
    lambda connection: connection.fetch("SELECT $1::int", 1),
    lambda connection: connection.execute("COMMIT"),
    lambda connection: connection.copy_from_query("SELECT 1", output=ignore_rows),
    # More than the socket buffers hold.
    lambda connection: connection.copy_to_table("lines", source=io.BytesIO(b"line\n" * 2**22)),
    lambda connection: connection.add_listener("channel", print),
    query_after_cancellation,
    close_then_query,
]
ENGINE_OPERATIONS = [
    lambda connection: connection.execute(text("SELECT 2")),
    lambda connection: connection.commit(),
    lambda connection: connection.rollback(),
]


@pytest.mark.parametrize("fault", ["silent", "paused"])
def test_every_operation_fails_as_outage_and_pools_recover(fault, proxy, postgres, database_url):
    run_sql(database_url, "CREATE TABLE lines (line text)")

    async def run():
        async with (
            open_database(proxy.url, 8, timeouts=SHORT_TIMEOUTS) as database,
            AsyncExitStack() as stack,
        ):
            operations = []
            for operation in RAW_OPERATIONS:
                connection = await stack.enter_async_context(database.pool.acquire())
                await connection.execute("BEGIN; SELECT pg_advisory_xact_lock_shared(7)")
                operations.append(operation(connection))
            for operation in ENGINE_OPERATIONS:
                connection = await stack.enter_async_context(database.engine.connect())
                await connection.execute(text("SELECT pg_advisory_xact_lock_shared(7)"))
                operations.append(operation(connection))
            if fault == "silent":
                proxy.silence_connections()
                errors = await gather_results(*operations)
            else:
                with pause_server(postgres.process.pid):
                    queued = [database.pool.fetch("SELECT 1") for _ in range(200)]
                    errors = await gather_results(*operations, *queued)
            for error in errors:
                assert isinstance(error, DATABASE_ERRORS) and is_outage(error), errors
            assert all(map(is_disconnection, errors[: len(operations)])), errors
            await asyncio.sleep(1.1)  # connecting fails fast for a second
            # The old sessions' locks are released too.
            assert await database.pool.execute(LOCK_STATEMENT, timeout=30) == "SELECT 1"
            async with database.engine.connect() as connection:
                assert await connection.scalar(text("SELECT 3")) == 3

    asyncio.run(run())


def test_slow_operations_survive_client_and_server_timeouts(database_url):
    [(name,)] = run_sql(database_url, "SELECT current_database()")
    run_sql(database_url, "CREATE TABLE lines (line text)")
    for setting in ("statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout"):
        run_sql(database_url, f"ALTER DATABASE {name} SET {setting} = '300ms'")
    with pytest.raises(asyncpg.QueryCanceledError):
        run_sql(database_url, "SELECT pg_sleep(1)")
    seconds = 3.5

    async def produce_lines():
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            yield b"line\n"

    async def hold_lock(connection):
        await connection.execute(LOCK_STATEMENT)
        await asyncio.sleep(seconds)
        return await connection.execute("SELECT 1")

    async def run():
        async with (
            open_database(database_url, 8, timeouts=SHORT_TIMEOUTS) as database,
            open_database(database_url, timeouts=JOB_TIMEOUTS) as job_database,
        ):

            async def run_transaction(operation):
                async with database.pool.acquire() as connection, connection.transaction():
                    return await operation(connection)

            async def run_snapshot():
                async with database.snapshot() as connection:
                    return await connection.scalar(text(f"SELECT 4 FROM pg_sleep({seconds})"))

            operations = [
                hold_lock,
                wait_for_lock,
                lambda connection: connection.copy_to_table("lines", source=produce_lines()),
                lambda connection: connection.copy_from_query(
                    "SELECT 1", output=lambda _: asyncio.sleep(seconds)
                ),
            ]
            return await gather_results(
                *map(run_transaction, operations),
                run_snapshot(),
                job_database.pool.fetch("SELECT 5 FROM pg_sleep(1)"),
            )

    async def wait_for_lock(connection):
        await asyncio.sleep(0.3)
        return await connection.execute(LOCK_STATEMENT)

    assert asyncio.run(run()) == ["SELECT 1", "SELECT 1", "COPY 10", "COPY 1", 4, [(5,)]]


def test_blocked_event_loop_is_not_an_outage(database_url):
    async def run():
        async with open_database(database_url, timeouts=SHORT_TIMEOUTS) as database:
            # Blocks the loop for longer than every timeout, while a probe is due.
            asyncio.get_running_loop().call_later(1.1, time.sleep, 2.2)
            return await database.pool.fetchval("SELECT 1 FROM pg_sleep(3.5)")

    assert asyncio.run(run()) == 1


def test_loads_exports_and_migrations_override_short_statement_timeout(database_url):
    [(name,)] = run_sql(database_url, "SELECT current_database()")
    events = [Event(user_id="u", item_id=f"i{index}", timestamp=1e9) for index in range(3)]

    async def run():
        async with open_database(database_url) as database:
            await EventWriter(database).write("default", EventBatch(events, is_array=True))
        blocker = await asyncpg.connect(database_url)
        await blocker.execute(f"ALTER DATABASE {name} SET statement_timeout = '200ms'")
        # The locks make each statement slow, whatever the speed of the machine.
        await blocker.execute("BEGIN; LOCK events, ctxrec_schema_version")
        async with (
            open_database(database_url) as database,
            open_database(database_url, timeouts=JOB_TIMEOUTS) as job_database,
        ):

            async def export_events():
                chunks = FORMATS["jsonl"].stream(database, 1, SOURCES["events"])
                return b"".join([chunk async for chunk in chunks])

            asyncio.get_running_loop().call_later(1, blocker.terminate)
            snapshot, exported, _ = await asyncio.gather(
                load_snapshot(job_database, 1),
                export_events(),
                asyncio.to_thread(migrate, database_url),
            )
        assert len(snapshot.interactions) == exported.count(b"\n") == 3

    asyncio.run(run())


def test_only_sessions_of_finished_attempts_are_terminated(database_url):
    async def run():
        async with open_database(database_url) as database:
            async with database.engine.begin() as connection:
                await enqueue_job(connection, "build", 1, {"model_id": 1})
                released = await leases.claim_job(connection, ["build"], [])
                await leases.release_lease(connection, released)
                current = await leases.claim_job(connection, ["build"], [])
            [(oid,)] = await database.pool.fetch("SELECT current_schema()::regnamespace::oid")
            sessions = []
            for name in (
                f"{released.application_name} ({oid}/a)",
                f"{current.application_name} ({oid}/b)",
                f"ctxrec ({oid}/c)",
                f"{released.application_name} ({oid + 1}/d)",  # another installation
            ):
                settings = {"application_name": name}
                sessions.append(await asyncpg.connect(database_url, server_settings=settings))
                await sessions[-1].execute("BEGIN")
            await sessions[0].execute(LOCK_STATEMENT)
            async with database.engine.begin() as connection:
                await leases.terminate_orphaned_sessions(connection)
            assert await sessions[1].execute(LOCK_STATEMENT, timeout=30) == "SELECT 1"
            assert [await session.fetchval("SELECT 2") for session in sessions[2:]] == [2, 2]
            for session in sessions:
                session.terminate()

    asyncio.run(run())


@pytest.mark.parametrize(("is_interruption", "expected_attempts"), [(False, 5), (True, 20)])
def test_interruptions_have_higher_attempt_limit(database_url, is_interruption, expected_attempts):
    failure = leases.Failure("Cause.", is_retryable=True, is_interruption=is_interruption)

    async def run():
        async with open_database(database_url) as database, database.engine.begin() as connection:
            await enqueue_job(connection, "build", 1, {"model_id": 1})
            while attempt := await leases.claim_job(connection, ["build"], []):
                await leases.fail_attempt(connection, attempt, failure)
                await connection.execute(text("UPDATE jobs SET due_at = now()"))

    asyncio.run(run())
    assert run_sql(database_url, "SELECT status, error FROM jobs") == [
        ("failed", f"Gave up after {expected_attempts} attempts. Cause.")
    ]


def test_read_only_error_replaces_connections_of_both_pools(proxy):
    write_statement = "UPDATE datasets SET name = name"

    async def run():
        async with open_database(proxy.url) as database:
            proxy.is_read_only = True
            await asyncio.gather(*(database.pool.execute("SELECT 1") for _ in range(4)))
            async with database.engine.connect():
                pass
            proxy.is_read_only = False
            with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
                await database.pool.execute(write_statement)
            await asyncio.gather(*(database.pool.execute(write_statement) for _ in range(4)))
            async with database.engine.begin() as connection:
                await connection.execute(text(write_statement))

    asyncio.run(run())


async def open_job_session(database, database_url, lease_hours):
    """Returns a running attempt, and a session of it that has locked the job's row."""
    insert_job = """INSERT INTO jobs (dataset_id, kind, params, status, attempt, due_at)
        VALUES (1, 'import', '{}', 'running', 1, now() + $1 * interval '1 hour') RETURNING id"""
    job_id = await database.pool.fetchval(insert_job, lease_hours)
    [(oid, schema)] = await database.pool.fetch(
        "SELECT oid, nspname FROM pg_namespace WHERE nspname = current_schema()"
    )
    attempt = leases.JobAttempt(job_id, "import", 1, {}, number=1, failures=0)
    name = f"{attempt.application_name} ({oid}/0123456789ab)"
    session = await asyncpg.connect(database_url, server_settings={"application_name": name})
    await session.execute(f"BEGIN; SELECT FROM {schema}.jobs WHERE id = {job_id} FOR UPDATE")
    return attempt, session


def test_abandoned_session_that_locks_its_job_is_terminated(database_url, monkeypatch):
    monkeypatch.setattr(leases, "ABANDONED_SESSION_SECONDS", 0)

    async def is_terminated(lease_hours):
        async with open_database(database_url) as database:
            _, session = await open_job_session(database, database_url, lease_hours)
            async with database.engine.begin() as connection:
                await leases.terminate_orphaned_sessions(connection)
            await asyncio.sleep(1)
            is_closed = session.is_closed()
            session.terminate()
            return is_closed

    assert [asyncio.run(is_terminated(hours)) for hours in (1, -1)] == [False, True]


def test_failing_an_attempt_does_not_wait_for_its_own_session(database_url):
    async def run():
        async with open_database(database_url) as database:
            attempt, _ = await open_job_session(database, database_url, lease_hours=1)
            _, other_session = await open_job_session(database, database_url, lease_hours=1)
            async with asyncio.timeout(10), database.engine.begin() as connection:
                await leases.fail_attempt(connection, attempt, leases.Failure("lost", True))
            await other_session.execute("COMMIT")
            await other_session.close()
            return await database.pool.fetch("SELECT status FROM jobs ORDER BY id")

    assert [row["status"] for row in asyncio.run(run())] == ["queued", "running"]
