"""The `/datasets` routes."""

from typing import Annotated

from fastapi import APIRouter, Body, Path, Request

from ctxrec_service.datasets import repository
from ctxrec_service.datasets.repository import Dataset, get_dataset_by_id, get_dataset_by_name
from ctxrec_service.datasets.schemas import DatasetList, DatasetSettings, DatasetView
from ctxrec_service.datasets.stats import get_stats
from ctxrec_service.db.database import Database
from ctxrec_service.db.pagination import Paging
from ctxrec_service.http.dependencies import AppDatabase
from ctxrec_service.http.permissions import DatasetScope, requires
from ctxrec_service.http.schemas import NAME_PATTERN

_ExistingName = Annotated[str, Path(description="The dataset's name")]

router = APIRouter(tags=["datasets"])

_EXAMPLE_SETTINGS = {"timezone": "Europe/Berlin", "event_weights": {"purchase": 4}}


@router.put("/datasets/{name}")
@requires("admin", DatasetScope.PATH)
async def put_dataset(
    name: Annotated[str, Path(pattern=NAME_PATTERN, description="The dataset's name")],
    database: AppDatabase,
    settings: Annotated[DatasetSettings | None, Body(examples=[_EXAMPLE_SETTINGS])] = None,
) -> DatasetView:
    """Creates a dataset, or updates the settings that are in the body."""
    async with database.engine.begin() as connection:
        dataset_id = await repository.save_dataset(connection, name, settings or DatasetSettings())
        dataset = await get_dataset_by_id(connection, dataset_id)
    return (await _build_views(database, [dataset]))[0]


@router.get("/datasets")
@requires("read", DatasetScope.FILTERED)
async def list_datasets(request: Request, database: AppDatabase, page: Paging) -> DatasetList:
    """Lists the datasets that the API key may read, ordered by name."""
    key_dataset = request.scope.get("key_dataset")
    async with database.engine.connect() as connection:
        datasets, cursor = await repository.get_dataset_page(connection, page, key_dataset)
    return DatasetList(datasets=await _build_views(database, datasets), next_cursor=cursor)


@router.get("/datasets/{name}")
@requires("read", DatasetScope.PATH)
async def get_dataset(name: _ExistingName, database: AppDatabase) -> DatasetView:
    """Returns a dataset's settings and statistics."""
    async with database.engine.connect() as connection:
        dataset = await get_dataset_by_name(connection, name)
    return (await _build_views(database, [dataset]))[0]


@router.delete("/datasets/{name}", status_code=204)
@requires("admin", DatasetScope.PATH)
async def delete_dataset(name: _ExistingName, database: AppDatabase) -> None:
    """Deletes a dataset and all its data. `default` is emptied, and keeps its settings."""
    async with database.engine.begin() as connection:
        await repository.delete_dataset(connection, name)


async def _build_views(database: Database, datasets: list[Dataset]) -> list[DatasetView]:
    return [
        DatasetView(
            name=dataset.name,
            revision=dataset.revision,
            created_at=dataset.created_at,
            stats=stats,
            **dataset.settings.model_dump(),
        )
        for dataset, stats in zip(datasets, await get_stats(database, datasets), strict=True)
    ]
