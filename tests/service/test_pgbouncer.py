"""The service through a real PgBouncer."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import asyncpg
import httpx2
import pytest
from sqlalchemy import text

from benchmarks.database_faults import DatabaseProxy
from ctxrec_service.db.database import DATABASE_ERRORS, is_disconnection, open_database
from ctxrec_service.db.migrate import migrate
from ctxrec_service.db.timeouts import SERVICE_TIMEOUTS
from ctxrec_service.interactions.repository import EventBatch
from ctxrec_service.interactions.schemas import Event
from ctxrec_service.interactions.writer import EventWriter
from tests.service.shop import KNN, create_shop_events, get_json, get_recommended_ids, put_items
from tests.support.pgbouncer import PGBOUNCER, run_pgbouncer
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.processes import ServiceProcess, run_sql

pytestmark = pytest.mark.skipif(not PGBOUNCER, reason="pgbouncer is not installed")

SHORT_TIMEOUTS = replace(SERVICE_TIMEOUTS, stall=1, outage=1.5)
SELECT_SETTINGS = "SELECT name, setting FROM pg_settings WHERE name <> 'application_name'"


def test_service_runs_in_shared_database_with_minimal_role(create_shared_database, tmp_path):
    statements = [
        "CREATE TABLE public.items AS SELECT 'kept' AS sku",
        "CREATE SCHEMA ctxrec AUTHORIZATION {name}",
    ]
    _, admin_url, role_url = create_shared_database(statements)
    rows = [f"{e['user_id']},{e['item_id']},{e['timestamp']}" for e in create_shop_events()]
    without_orders = "\n".join(["user_id,item_id,timestamp", *rows[:20]])
    with_orders = "\n".join(["user_id,item_id,timestamp,order_id", *(f"{r},7" for r in rows)])
    with (
        # Round robin gives consecutive transactions different backends.
        run_pgbouncer(role_url, "transaction", server_round_robin=1, default_pool_size=6) as url,
        ServiceProcess(
            "serve", "--port", "0", "--data-dir", tmp_path, env={"CTXREC_DATABASE_URL": url}
        ) as service,
        httpx2.Client(base_url=service.url, timeout=TIMEOUT_SECONDS) as api,
    ):

        def get_job_result(response):
            path = f"/jobs/{get_json(response)['id']}"
            wait_until(lambda: get_json(api.get(path))["status"] not in ("queued", "running"))
            job = get_json(api.get(path))
            assert (job["status"], job["error"]) == ("succeeded", None)
            return job["result"]

        get_json(api.put("/datasets/default", json={"rebuild_after_seconds": None}))
        assert get_job_result(api.post("/imports", content=without_orders))["accepted"] == 20
        result = get_job_result(api.post("/imports", content=with_orders))
        assert (result["accepted"], result["duplicates"]) == (len(rows) - 20, 20)
        for tier in ("gold", "silver"):
            get_json(api.put("/users", json=[{"user_id": "u", "attributes": {"tier": tier}}]))
        assert get_json(api.get("/users"))["users"][0]["attributes"] == {"tier": "silver"}
        put_items(api, [{"item_id": "stove", "title": "Stove \u2013 small"}])
        get_job_result(api.put("/models/default", json=KNN))
        for user_id in map(str, range(10)):
            get_json(api.post("/interactions", json={"user_id": user_id, "item_id": "tent"}))
            assert get_recommended_ids(api, user_id=user_id, n=1) == ["stove"]
        assert api.get("/exports").text.count("\n") == len(rows) + 10
        assert '"level":"error"' not in service.output.lower().replace(" ", "")
    assert run_sql(admin_url, "TABLE public.items") == [("kept",)]
    assert not run_sql(admin_url, "SELECT relname FROM pg_class WHERE relpersistence = 'u'")


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_statements_and_settings_survive_backend_resets(database_url, mode):
    # Another client's DEALLOCATE ALL has the same effect as this reset after each transaction.
    with run_pgbouncer(database_url, mode, server_reset_query_always=1) as url:

        async def run():
            async with open_database(url, session={"work_mem": "7MB"}) as database:
                writer = EventWriter(database)
                query = "SELECT current_setting('work_mem'), count(*) + $1 FROM events"
                for count in range(1, 4):
                    events = [Event(user_id="u", item_id=str(count))]
                    await writer.write("default", EventBatch(events, is_array=True))
                    assert await database.pool.fetch(query, 0) == [("7MB", count)]
                    with pytest.raises(asyncpg.DataError):
                        await database.pool.fetch(query, "not a number")
                    async with database.snapshot() as connection:
                        rows = await connection.execute(text(query.replace("$1", "0")))
                        assert rows.all() == [("7MB", count)]

        asyncio.run(run())


def test_plans_are_cached_and_settings_do_not_leak_to_other_clients(database_url):
    query = "SELECT cardinality($1::float8[]) FROM datasets"
    count_plans = """
        SELECT sum(generic_plans + custom_plans) FROM pg_prepared_statements WHERE statement = $1"""

    async def run(url):
        other = await asyncpg.connect(url, statement_cache_size=0)
        settings = await other.fetch(SELECT_SETTINGS)
        async with open_database(url, session={"enable_sort": "off"}) as database:
            for _ in range(5):
                await database.pool.fetch(query, [1.0])
                await database.run_transaction(lambda connection: connection.fetch(query, []))
        assert await other.fetch(SELECT_SETTINGS) == settings
        assert await other.fetchval(count_plans, query) == 10
        await other.close()

    with run_pgbouncer(database_url, "transaction", default_pool_size=1) as url:
        asyncio.run(run(url))


def test_watchdog_allows_slow_queries_and_aborts_silent_connections(database_url):
    async def run_slow_transaction(database):
        async with database.engine.begin() as connection:
            return await connection.scalar(text("SELECT 1 FROM pg_sleep(3)"))

    async def run_slow_queries(url):
        async with open_database(url, timeouts=SHORT_TIMEOUTS) as database:
            read = database.pool.fetchval("SELECT 1 FROM pg_sleep(3)")
            assert await asyncio.gather(read, run_slow_transaction(database)) == [1, 1]

    async def run_without_backend_for_probes(url):
        async with open_database(url, timeouts=SHORT_TIMEOUTS) as database:
            assert await run_slow_transaction(database) == 1

    async def run_silenced(url, proxy):
        async with AsyncExitStack() as stack:
            database = await stack.enter_async_context(open_database(url, timeouts=SHORT_TIMEOUTS))
            connection = await stack.enter_async_context(database.pool.acquire())
            await connection.execute("BEGIN; SELECT pg_advisory_xact_lock(7)")
            proxy.silence_connections()
            with pytest.raises(DATABASE_ERRORS) as caught:
                await connection.fetch("SELECT 1", timeout=30)
            assert is_disconnection(caught.value)
            await asyncio.sleep(1.1)  # connecting fails fast for a second
            await database.pool.execute("SELECT pg_advisory_xact_lock(7)", timeout=30)

    async def run():
        await asyncio.gather(
            run_slow_queries(url),
            run_without_backend_for_probes(full_url),
            run_silenced(proxied_url, proxy),
        )

    with (
        run_pgbouncer(database_url, "transaction") as url,
        run_pgbouncer(database_url, "transaction", default_pool_size=1) as full_url,
        DatabaseProxy(database_url) as proxy,
        run_pgbouncer(proxy.url, "transaction") as proxied_url,
    ):
        asyncio.run(run())


def test_statement_mode_error_names_the_cause(database_url):
    with (
        run_pgbouncer(database_url, "statement") as url,
        pytest.raises(DATABASE_ERRORS, match="statement pooling mode"),
    ):
        migrate(url)
