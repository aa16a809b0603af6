"""Shared databases, roles with few privileges, and the databases that start-up refuses."""

import asyncio
import uuid

import httpx2
import pytest
from sqlalchemy import text

from ctxrec_service.db import database as database_module
from ctxrec_service.db.database import open_database
from ctxrec_service.db.errors import DatabaseSetupError
from ctxrec_service.db.migrate import migrate
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.processes import ServiceProcess, run_sql

SELECT_INSTALLED_SCHEMAS = """
    SELECT schemaname FROM pg_tables WHERE tablename = 'ctxrec_schema_version' ORDER BY 1"""
APPLICATION_TABLE = "CREATE TABLE public.items (sku text)"
GRANT_DATABASE = "GRANT CREATE ON DATABASE {name} TO {name}"
GRANT_PUBLIC = "GRANT CREATE ON SCHEMA public TO {name}"


@pytest.mark.parametrize(
    ("statements", "query", "expected"),
    [
        ([APPLICATION_TABLE, GRANT_DATABASE, GRANT_PUBLIC], "&schema=public", "ctxrec"),
        ([APPLICATION_TABLE, "CREATE SCHEMA ctxrec AUTHORIZATION {name}"], "", "ctxrec"),
        ([GRANT_DATABASE, "CREATE SCHEMA AUTHORIZATION {name}"], "", "{name}"),
        ([GRANT_PUBLIC], "", "public"),
        ([GRANT_DATABASE], "&schema=My%20Shop", "My Shop"),
        ([GRANT_DATABASE], "&options=-csearch_path%3Dreco,public", "reco"),
    ],
)
def test_schema_is_selected_once(create_shared_database, statements, query, expected):
    name, admin_url, url = create_shared_database(statements)
    migrate(url + query)
    # A later privilege does not move the installation.
    run_sql(admin_url, GRANT_DATABASE.format(name=name))
    migrate(url + query)
    assert run_sql(admin_url, SELECT_INSTALLED_SCHEMAS) == [(expected.format(name=name),)]


def test_installations_in_two_schemas_are_independent(database_url):
    urls = [database_url, f"{database_url}&search_path=staging"]
    migrate(urls[1])

    async def add_dataset(url, name):
        async with open_database(url) as database:
            await database.pool.execute("INSERT INTO datasets (name) VALUES ($1)", name)
            return await database.pool.fetchval("SELECT count(*) FROM models")

    assert [asyncio.run(add_dataset(url, "shop")) for url in urls] == [2, 2]


@pytest.mark.parametrize(
    ("statements", "options", "expected"),
    [
        ([GRANT_DATABASE], "ENCODING 'LATIN1'", "encoding LATIN1.*requires UTF8"),
        ([GRANT_DATABASE], "ENCODING 'SQL_ASCII'", "encoding SQL_ASCII"),
        ([], "", "lacks the CREATE privilege.*CREATE SCHEMA ctxrec AUTHORIZATION shared_"),
        (["CREATE SCHEMA ctxrec"], "", "GRANT USAGE, CREATE ON SCHEMA ctxrec TO shared_"),
        ([APPLICATION_TABLE, GRANT_PUBLIC], "", 'same schema: relation "items" already exists'),
        (
            [GRANT_DATABASE, "ALTER ROLE {name} SET default_transaction_read_only = on"],
            "",
            "is read-only",
        ),
    ],
)
def test_unusable_database_error_names_the_cause(
    create_shared_database, statements, options, expected
):
    _, admin_url, url = create_shared_database(statements, options)
    with pytest.raises(DatabaseSetupError, match=expected):
        migrate(url)
    assert not run_sql(admin_url, SELECT_INSTALLED_SCHEMAS)


def test_existing_installation_in_another_encoding_opens(create_shared_database, tmp_path):
    version_table = "CREATE TABLE ctxrec_schema_version (version_num text PRIMARY KEY)"
    _, url, _ = create_shared_database([version_table], "ENCODING 'LATIN1'")
    options = ["--port", "0", "--data-dir", tmp_path, "--no-jobs"]
    with ServiceProcess("serve", *options, env={"CTXREC_DATABASE_URL": url}) as service:

        def put_title(title):
            items = [{"item_id": "a", "title": title}]
            return httpx2.put(f"{service.url}/items", json=items, timeout=TIMEOUT_SECONDS)

        assert put_title("Caf\xe9").status_code == 200
        response = put_title("1\u20132")
        assert (response.status_code, "LATIN1" in response.text) == (422, True)
        assert "has the encoding LATIN1" in service.output


def test_role_without_ddl_privileges_needs_temp(create_shared_database):
    name, admin_url, url = create_shared_database([GRANT_PUBLIC])
    migrate(admin_url)
    with pytest.raises(DatabaseSetupError, match="ON SCHEMA ctxrec"):
        migrate(url)  # and not a second installation in `public`
    run_sql(admin_url, f"GRANT USAGE ON SCHEMA ctxrec TO {name}")
    run_sql(admin_url, f"GRANT SELECT ON ALL TABLES IN SCHEMA ctxrec TO {name}")
    with pytest.raises(DatabaseSetupError, match="GRANT TEMP ON DATABASE"):
        migrate(url)
    run_sql(admin_url, f"GRANT TEMP ON DATABASE {name} TO {name}")
    migrate(url)


def test_server_defaults_and_rejected_optional_setting_have_no_effect(database_url):
    [(name,)] = run_sql(database_url, "SELECT current_database()")
    for setting in ("default_transaction_isolation = serializable", "extra_float_digits = -3"):
        run_sql(database_url, f"ALTER DATABASE {name} SET {setting}")
    # Linux rejects this value with the error that Windows gives for any value but 0.
    session = {"client_connection_check_interval": "-1"}
    query = "SELECT current_setting('transaction_isolation'), (0.1::float8 + 0.2)::text"

    async def run():
        async with open_database(database_url, session=session) as database:
            rows = []
            for begin in (database.engine.begin, database.snapshot, database.engine.begin):
                async with begin() as connection:
                    rows += await connection.execute(text(query))
            return rows

    levels = ["read committed", "repeatable read", "read committed"]
    assert asyncio.run(run()) == [(level, repr(0.1 + 0.2)) for level in levels]


def test_idle_pools_shrink_to_one_connection_and_grow_again(database_url, monkeypatch):
    monkeypatch.setattr(database_module, "IDLE_CONNECTION_SECONDS", 0.2)
    name = uuid.uuid4().hex
    count_sessions = "SELECT count(*) FROM pg_stat_activity WHERE starts_with(application_name, $1)"

    async def run():
        async with open_database(database_url, session={"application_name": name}) as database:

            async def query_engine():
                async with database.engine.begin() as connection:
                    await connection.execute(text("SELECT pg_sleep(0.1)"))

            for _ in range(2):
                queries = [database.pool.fetch("SELECT pg_sleep(0.1)") for _ in range(3)]
                await asyncio.gather(*queries, *(query_engine() for _ in range(3)))
                await asyncio.to_thread(
                    wait_until, lambda: run_sql(database_url, count_sessions, name) == [(2,)], 30
                )

    asyncio.run(run())
