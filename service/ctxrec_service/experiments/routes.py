"""Routes for the traffic split and for online results."""

import asyncio
import time
from collections.abc import Collection
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request

from ctxrec_service.datasets.dependencies import CurrentDataset
from ctxrec_service.datasets.repository import get_dataset_by_name
from ctxrec_service.db.database import Database
from ctxrec_service.experiments.repository import (
    end_split,
    has_pending_first_build,
    read_split,
    start_split,
)
from ctxrec_service.experiments.results import read_results
from ctxrec_service.experiments.schemas import Results, SplitChange, TrafficSplit
from ctxrec_service.http.dependencies import AppDatabase, Transaction
from ctxrec_service.http.permissions import requires
from ctxrec_service.http.schemas import DEFAULT_DATASET, DatasetName, Name, parse_time_field

FIRST_BUILD_TIMEOUT_SECONDS = 20
_POLL_INTERVAL_SECONDS = 0.2

router = APIRouter(prefix="/experiments", tags=["experiments"])


@router.put("/split")
@requires("admin")
async def put_split(
    change: SplitChange, database: AppDatabase, name: DatasetName = DEFAULT_DATASET
) -> TrafficSplit:
    """Assigns users to models, for requests that have a `user_id` and name no model.

    Every model with a share above 0 needs a version. New shares start a new split.
    """
    async with database.engine.connect() as connection:
        dataset = await get_dataset_by_name(connection, name)
    await _wait_for_first_builds(database, dataset.id, change.shares.keys())
    async with database.engine.begin() as connection:
        await start_split(connection, dataset, change.shares)
        return await read_split(connection, dataset.id)


async def _wait_for_first_builds(
    database: Database, dataset_id: int, model_names: Collection[str]
) -> None:
    """Waits up to FIRST_BUILD_TIMEOUT_SECONDS, so a split can directly follow a model's PUT."""
    deadline = time.monotonic() + FIRST_BUILD_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        async with database.engine.connect() as connection:
            if not await has_pending_first_build(connection, dataset_id, model_names):
                return
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


@router.get("/split")
@requires("read")
async def get_split(dataset: CurrentDataset, connection: Transaction) -> TrafficSplit:
    """Returns the current traffic split."""
    return await read_split(connection, dataset.id)


@router.delete("/split", status_code=204)
@requires("admin")
async def delete_split(dataset: CurrentDataset, connection: Transaction) -> None:
    """Ends the split, so that every user gets the `default` model. Results are retained."""
    await end_split(connection, dataset.id)


async def _flush_impressions(request: Request, database: AppDatabase) -> None:
    """Runs before the route acquires its connection, so that a request never holds two."""
    await request.app.state.impression_counter.flush(database)


@router.get("/results", dependencies=[Depends(_flush_impressions)])
@requires("read")
async def get_online_results(
    dataset: CurrentDataset,
    connection: Transaction,
    since: Annotated[
        str | None, Query(description="The period's start, rounded down to an hour")
    ] = None,
    until: Annotated[
        str | None, Query(description="The period's end, rounded up to an hour")
    ] = None,
    conversion_types: Annotated[
        list[str] | None, Query(description="May be repeated; defaults to `purchase`")
    ] = None,
    scenario: Annotated[Name | None, Query(description="Only this scenario's lists")] = None,
) -> Results:
    """Returns clicks, conversions and revenue by model and by scenario.

    Only events with a `recommendation_id` count. With neither `since` nor `until`, `split`
    traffic is that of the latest split only.
    """
    start = parse_time_field("since", since, dataset.settings.zone) if since else None
    end = parse_time_field("until", until, dataset.settings.zone) if until else None
    event_types = conversion_types or ["purchase"]
    return await read_results(connection, dataset, start, end, event_types, scenario)
