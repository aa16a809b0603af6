"""The dashboard's database queries, for data that no API route returns cheaply."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import RowMapping, Subquery, exists, func, select

from ctxrec_service.datasets.aliases import resolve_user
from ctxrec_service.datasets.repository import Dataset, get_dataset_by_name
from ctxrec_service.datasets.stats import get_stored_stats, is_refresh_due
from ctxrec_service.db.database import Database
from ctxrec_service.db.tables.datasets import datasets
from ctxrec_service.db.tables.events import events
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.items.repository import get_titles

_RECENT_EVENT_COUNT = 5_000
_MAX_ACTIVE_USERS = 50
# `events.item_id` has no index, so a search for an item reads at most this many events.
MAX_SEARCHED_EVENTS = 250_000


async def list_dataset_names(database: Database) -> list[str]:
    async with database.engine.connect() as connection:
        return list(await connection.scalars(select(datasets.c.name).order_by(datasets.c.name)))


async def get_dataset(database: Database, name: str) -> Dataset:
    async with database.engine.connect() as connection:
        return await get_dataset_by_name(connection, name)


async def get_cached_stats(database: Database, dataset: Dataset) -> dict[str, Any] | None:
    """Returns the stored statistics, or None if there are none or their refresh is due."""
    async with database.engine.connect() as connection:
        stored = (await get_stored_stats(connection, [dataset])).get(dataset.id)
    return None if stored is None or is_refresh_due(dataset, stored) else dict(stored.stats)


async def get_item_titles(
    database: Database, dataset: Dataset, item_ids: Iterable[str]
) -> dict[str, str]:
    """Returns titles by item id, omitting items that have no title."""
    async with database.engine.connect() as connection:
        return await get_titles(connection, dataset.id, set(item_ids))


async def has_recent_item_events(database: Database, dataset: Dataset, item_id: str) -> bool:
    """Returns whether the item is in the last `MAX_SEARCHED_EVENTS` inserted events."""
    recent = _select_recent_events(dataset, "item_id", MAX_SEARCHED_EVENTS)
    async with database.engine.connect() as connection:
        return bool(await connection.scalar(select(exists().where(recent.c.item_id == item_id))))


async def list_active_users(database: Database, dataset: Dataset) -> list[str]:
    """Returns the users with the most events among the last `_RECENT_EVENT_COUNT` inserted."""
    recent = _select_recent_events(dataset, "user_id", _RECENT_EVENT_COUNT)
    query = select(recent).group_by(recent.c.user_id).order_by(func.count().desc(), "user_id")
    async with database.engine.connect() as connection:
        return list(await connection.scalars(query.limit(_MAX_ACTIVE_USERS)))


async def list_latest_events(
    database: Database, dataset: Dataset, user_id: str, until: float, limit: int
) -> list[RowMapping]:
    """Returns the user's last `limit` events up to the Unix time `until`, newest first.

    Each row's `total` column is the number of the user's events up to `until`.
    """
    async with database.engine.connect() as connection:
        user_id = await resolve_user(connection, dataset.id, user_id)
        query = (
            select(*events.c["item_id", "time", "event_type", "rating"])
            .add_columns(func.count().over().label("total"))
            .filter_by(dataset_id=dataset.id, user_id=user_id)
            .where(events.c.time <= until)
            .order_by(events.c.time.desc(), events.c.id.desc())
        )
        return list((await connection.execute(query.limit(limit))).mappings())


async def get_requested_config(
    database: Database, dataset: Dataset, model_name: str
) -> dict[str, Any] | None:
    """Returns the config of the model's last build job, or None if there is none."""
    query = (
        select(jobs.c.params["config"])
        .where(jobs.c.dataset_id == dataset.id, jobs.c.kind == "build")
        .where(jobs.c.params["model"].as_string() == model_name)
        .order_by(jobs.c.id.desc())
    )
    async with database.engine.connect() as connection:
        config: dict[str, Any] | None = await connection.scalar(query.limit(1))
    return config


async def get_evaluation_plans(
    database: Database, dataset: Dataset, job_ids: Iterable[str]
) -> dict[str, dict[str, Any]]:
    """Returns plans by job id. The API has a plan only once its job has succeeded."""
    query = select(jobs.c.id, jobs.c.params["plan"]).where(
        jobs.c.dataset_id == dataset.id, jobs.c.id.in_(list(map(int, job_ids)))
    )
    async with database.engine.connect() as connection:
        return {str(row[0]): row[1] for row in await connection.execute(query)}


def _select_recent_events(dataset: Dataset, column: str, limit: int) -> Subquery:
    query = select(events.c[column]).where(events.c.dataset_id == dataset.id)
    return query.order_by(events.c.id.desc()).limit(limit).subquery()
