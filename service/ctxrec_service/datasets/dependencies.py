"""The FastAPI dependency that resolves the `dataset` query parameter."""

from typing import Annotated

from fastapi import Depends

from ctxrec_service.datasets.repository import Dataset, get_dataset_by_name
from ctxrec_service.http.dependencies import Transaction
from ctxrec_service.http.schemas import DEFAULT_DATASET, DatasetName


async def _get_requested_dataset(
    connection: Transaction, dataset: DatasetName = DEFAULT_DATASET
) -> Dataset:
    return await get_dataset_by_name(connection, dataset)


CurrentDataset = Annotated[Dataset, Depends(_get_requested_dataset, scope="function")]
