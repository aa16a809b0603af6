"""Fixtures shared by the service tests."""

import asyncio

import pytest

from ctxrec_service.db.database import open_database
from tests.service.shop import seed_dataset


@pytest.fixture(scope="module")
def shop(new_api, wait_for_job):
    """The client of a dataset with the sample events and a built model, which is never rebuilt."""
    return seed_dataset(new_api(), wait_for_job)


@pytest.fixture
def call_in_transaction(server_database_url):
    """Runs `function(connection)` to completion, on the shared server's database."""

    async def call(function):
        async with (
            open_database(server_database_url) as database,
            database.engine.begin() as connection,
        ):
            return await function(connection)

    return lambda function: asyncio.run(call(function))
