"""SQL access to datasets, and deletion of their events."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    RowMapping,
    any_,
    delete,
    func,
    literal,
    select,
    true,
    update,
)
from sqlalchemy.dialects.postgresql import ARRAY, insert
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.settings import LogSettings
from ctxrec_service.datasets.changes import lock_dataset, record_change
from ctxrec_service.datasets.schemas import DatasetSettings
from ctxrec_service.db.database import Database, get_raw_connection
from ctxrec_service.db.pagination import Page
from ctxrec_service.db.tables.datasets import dataset_changes, datasets, deleted_datasets
from ctxrec_service.db.tables.events import events
from ctxrec_service.errors import NotFoundError
from ctxrec_service.http.schemas import DEFAULT_DATASET

DELETE_BATCH_SIZE = 20_000
SWEEP_BATCH_SIZE = 100_000


@dataclass(frozen=True)
class Dataset:
    id: int
    name: str
    settings: DatasetSettings
    revision: int
    event_count: int
    created_at: datetime

    @classmethod
    def from_row(cls, row: RowMapping) -> Self:
        """Converts a row of SELECT_DATASETS."""
        return cls(**{**row, "settings": DatasetSettings.model_validate(row["settings"])})


_latest_change = (
    select(dataset_changes.c.revision, dataset_changes.c.event_count)
    .where(dataset_changes.c.dataset_id == datasets.c.id)
    .order_by(dataset_changes.c.revision.desc())
    .limit(1)
    .lateral()
)
SELECT_DATASETS = select(
    datasets.c.id,
    datasets.c.name,
    datasets.c.settings,
    func.coalesce(_latest_change.c.revision, 0).label("revision"),
    func.coalesce(_latest_change.c.event_count, 0).label("event_count"),
    datasets.c.created_at,
).select_from(datasets.outerjoin(_latest_change, true()))


def create_unknown_dataset_error(name: str) -> NotFoundError:
    return NotFoundError(f"There is no dataset {name!r}; PUT /datasets/{{name}} creates one")


async def get_all_datasets(connection: AsyncConnection) -> list[Dataset]:
    return await _select_datasets(connection, true())


async def get_dataset_by_id(connection: AsyncConnection, dataset_id: int) -> Dataset:
    """Raises NotFoundError if the dataset has been deleted."""
    if matches := await _select_datasets(connection, datasets.c.id == dataset_id):
        return matches[0]
    raise NotFoundError("The dataset has been deleted")


async def get_dataset_by_name(connection: AsyncConnection, name: str) -> Dataset:
    """Raises NotFoundError if no dataset has this name."""
    if matches := await _select_datasets(connection, datasets.c.name == name):
        return matches[0]
    raise create_unknown_dataset_error(name)


async def get_dataset_page(
    connection: AsyncConnection, page: Page, name: str | None
) -> tuple[list[Dataset], str | None]:
    """Returns a page of datasets ordered by name, and the next cursor. `name` filters if set."""
    query = SELECT_DATASETS if name is None else SELECT_DATASETS.where(datasets.c.name == name)
    rows, cursor = await page.fetch(connection, query, datasets.c.name)
    return [Dataset.from_row(row) for row in rows], cursor


async def block_dataset_deletion(connection: AsyncConnection, **filters: int | str) -> bool:
    """Locks the dataset with the given `id` or `name` until the commit. Returns whether it exists.

    A deletion locks the dataset before its resources, so calling this first avoids a deadlock.
    """
    query = select(datasets.c.id).filter_by(**filters).with_for_update(read=True, key_share=True)
    return await connection.scalar(query) is not None


async def _select_datasets(
    connection: AsyncConnection, condition: ColumnElement[bool]
) -> list[Dataset]:
    rows = await connection.execute(SELECT_DATASETS.where(condition))
    return [Dataset.from_row(row) for row in rows.mappings()]


async def save_dataset(connection: AsyncConnection, name: str, settings: DatasetSettings) -> int:
    """Creates the dataset, or updates the fields that are set in `settings`. Returns its id."""
    updates = settings.model_dump(mode="json", exclude_unset=True)
    statement = insert(datasets).values(name=name, settings=updates).on_conflict_do_nothing()
    if created_id := await connection.scalar(statement.returning(datasets.c.id)):
        return int(created_id)
    dataset_id = (await get_dataset_by_name(connection, name)).id
    raw_connection = await get_raw_connection(connection)
    await lock_dataset(raw_connection, dataset_id)
    previous = (await get_dataset_by_id(connection, dataset_id)).settings
    await connection.execute(
        update(datasets)
        .where(datasets.c.id == dataset_id)
        .values(
            settings=previous.model_dump(mode="json") | updates,
            settings_revision=datasets.c.settings_revision + 1,
        )
    )
    # Only the fields of LogSettings invalidate models and statistics.
    log_setting_names = updates.keys() & LogSettings.model_fields.keys()
    if any(getattr(settings, key) != getattr(previous, key) for key in log_setting_names):
        await record_change(raw_connection, dataset_id, "settings")
    return dataset_id


async def delete_dataset(connection: AsyncConnection, name: str) -> None:
    """Deletes the dataset and a first batch of its events; `sweep_deleted_events` does the rest.

    The default dataset is recreated with the same settings. Raises NotFoundError for an unknown
    name.
    """
    statement = delete(datasets).where(datasets.c.name == name).returning(datasets)
    if (deleted := (await connection.execute(statement)).first()) is None:
        raise create_unknown_dataset_error(name)
    if name == DEFAULT_DATASET:
        await connection.execute(insert(datasets).values(name=name, settings=deleted.settings))
    await connection.execute(insert(deleted_datasets).values(dataset_id=deleted.id))
    await _delete_orphaned_batch(connection, deleted.id, 0)


async def sweep_deleted_events(connection: AsyncConnection) -> bool:
    """Deletes a batch of a deleted dataset's events. Returns False if there is no such dataset."""
    if row := (await connection.execute(select(deleted_datasets).limit(1))).first():
        await _delete_orphaned_batch(connection, row.dataset_id, row.next_event_id)
    return row is not None


async def _delete_orphaned_batch(
    connection: AsyncConnection, dataset_id: int, next_id: int
) -> None:
    """Stores its position, so that the next batch does not scan the deleted index entries."""
    in_dataset = events.c.dataset_id == dataset_id
    is_queue_entry = deleted_datasets.c.dataset_id == dataset_id
    deleted_count = 0
    while deleted_count < SWEEP_BATCH_SIZE:
        # Each import leaves a gap in the ids.
        query = select(func.min(events.c.id)).where(in_dataset, events.c.id >= next_id)
        if (first_id := await connection.scalar(query)) is None:
            await connection.execute(delete(deleted_datasets).where(is_queue_entry))
            return
        next_id = first_id + SWEEP_BATCH_SIZE
        statement = delete(events).where(in_dataset, events.c.id.between(first_id, next_id - 1))
        deleted_count += (await connection.execute(statement)).rowcount
    await connection.execute(
        update(deleted_datasets).where(is_queue_entry).values(next_event_id=next_id)
    )


async def delete_events(
    database: Database, dataset_id: int, *conditions: ColumnElement[bool]
) -> int:
    """Deletes the events that meet all `conditions`, and returns their number.

    Commits every DELETE_BATCH_SIZE events, so that other writers can take the lock in between.
    """
    in_dataset = events.c.dataset_id == dataset_id
    query = (
        select(events.c.id)
        .where(in_dataset, *conditions)
        .order_by(events.c.id)
        .limit(DELETE_BATCH_SIZE)
    )
    deleted_count, last_id = 0, 0
    while True:
        async with database.engine.begin() as connection:
            # The scan may be slow, so it runs before the lock is taken.
            ids = (await connection.scalars(query.where(events.c.id > last_id))).all()
            if not ids:
                return deleted_count
            raw_connection = await get_raw_connection(connection)
            await lock_dataset(raw_connection, dataset_id)
            in_batch = events.c.id == any_(literal(ids, ARRAY(BigInteger)))
            result = await connection.execute(delete(events).where(in_dataset, in_batch))
            if batch_count := result.rowcount:
                await record_change(raw_connection, dataset_id, "removed", -batch_count)
        deleted_count, last_id = deleted_count + batch_count, ids[-1]
