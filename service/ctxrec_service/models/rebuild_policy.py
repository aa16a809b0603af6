"""Decides when a model is rebuilt, retrained or refreshed, and enqueues the jobs that are due.

The scheduler is stateless. A model is stale while the dataset has a revision that its live version
lacks, so a change that commits during a build is never missed.
"""

from datetime import datetime, timedelta
from typing import Any, Literal

from sqlalchemy import ColumnElement, Exists, RowMapping, ScalarSelect, exists, func, or_, select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.settings import LogSettings
from ctxrec.fitting import supports_warm_start
from ctxrec.limits import DEFAULT_PARTITION_EVENTS
from ctxrec_service.datasets.changes import CHANGE_RETENTION
from ctxrec_service.datasets.repository import SELECT_DATASETS, Dataset
from ctxrec_service.datasets.schemas import DatasetSettings
from ctxrec_service.db.tables.datasets import dataset_changes, datasets
from ctxrec_service.db.tables.imports import imports
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.db.tables.models import DEFAULT_MODEL, model_versions, models
from ctxrec_service.jobs.periodic import periodic_task
from ctxrec_service.jobs.queue import UNFINISHED, enqueue_job
from ctxrec_service.jobs.registry import URGENT
from ctxrec_service.models.deferred_refresh import try_deferred_refresh
from ctxrec_service.models.repository import (
    StoredVersion,
    VersionMetadata,
    find_versions,
    get_build_key,
    get_refresh_key,
)

# The cooldown limits a model's rebuilds to 20% of one core and 0.5 MB of writes per second.
_COOLDOWN_PER_CPU_SECOND = 4
_MAX_WRITE_BYTES_PER_SECOND = 500_000
# A cooldown of this length or less is set to zero, so such a model always gets a full rebuild.
_MIN_COOLDOWN = timedelta(seconds=20)
_TRAINING_INTERVAL = timedelta(days=1)
_MIN_REFRESHED_LOG_EVENTS = 10_000
_MAX_SIZE_RATIO = 1.5
# A model that refreshes its item pairs keeps its tables until this many events have been added.
_MAX_REFRESHED_FRACTION, _MAX_REFRESHED_EVENTS = 0.05, 25_000
# The minimum age of the live version, and of any unfinished build, before a refresh is enqueued.
_MIN_REFRESH_DELAY = timedelta(seconds=5)
# Each stale model beyond this count extends the time between two trainings of a cheap model.
_MAX_UNTHROTTLED_MODELS = 10
_TRAINING_DELAY_PER_MODEL = timedelta(minutes=3)
# The delay is measured from a change's row, so it must end before that row is pruned.
_MAX_TRAINING_DELAY = CHANGE_RETENTION - timedelta(hours=1)
# A small `auto` model is retrained at most this many bytes per `rebuild_after_seconds`.
_TRAINED_BYTES_PER_DELAY = 250_000
# An import of this many times the live version's events is built without `rebuild_after_seconds`.
_BULK_IMPORT_RATIO = 10
# The scheduler's interval grows with the number of stale models, each of which it reads.
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS, _POLL_SECONDS_PER_MODEL = 0.5, 4, 0.04
_DEFAULT_DELAY_SECONDS = DatasetSettings().rebuild_after_seconds


def get_rebuild_cooldown(cpu_seconds: float, byte_count: int) -> timedelta:
    """Returns the minimum time until the next rebuild, given a build's CPU time and size."""
    seconds = max(cpu_seconds * _COOLDOWN_PER_CPU_SECOND, byte_count / _MAX_WRITE_BYTES_PER_SECOND)
    cooldown = timedelta(seconds=seconds)
    return cooldown if cooldown > _MIN_COOLDOWN else timedelta()


def get_training_interval(cpu_seconds: float, event_count: int) -> timedelta:
    """Returns how long refreshes and rebuilds reuse the weights of a build."""
    is_cheap = event_count < _MIN_REFRESHED_LOG_EVENTS and not get_rebuild_cooldown(cpu_seconds, 0)
    return timedelta() if is_cheap else _TRAINING_INTERVAL


def get_training_settings(dataset: Dataset) -> dict[str, Any]:
    """Returns the dataset settings that affect a build."""
    return dataset.settings.model_dump(mode="json", include=set(LogSettings.model_fields))


def can_reuse_weights(live: VersionMetadata, dataset: Dataset, now: datetime) -> bool:
    """Returns whether an automatic rebuild may skip training and reuse the weights of `live`."""
    return (
        supports_warm_start(live.config["algorithm"])
        and now < live.next_training_at
        and not _exceeds_size_ratio(live.training_event_count, dataset.event_count)
        and live.training_settings == get_training_settings(dataset)
    )


def get_refresh_limit(live: VersionMetadata) -> int:
    """Returns the highest event count that a refresh covers. It loads the new events whole."""
    return live.events + DEFAULT_PARTITION_EVENTS


def _is_obsolete(live: VersionMetadata, dataset: Dataset) -> bool:
    """Returns whether the dataset's settings have changed, or its size by over _MAX_SIZE_RATIO."""
    is_resized = _exceeds_size_ratio(live.tables_events, dataset.event_count)
    return is_resized or live.training_settings != get_training_settings(dataset)


def _exceeds_size_ratio(old_count: int, new_count: int) -> bool:
    return max(old_count, new_count) > _MAX_SIZE_RATIO * min(old_count, new_count)


def _select_next_change_time(revision: ColumnElement[Any]) -> ScalarSelect[datetime]:
    """Selects when `revision + 1` was created: NULL if it does not exist, or has been pruned."""
    return (
        select(dataset_changes.c.created_at)
        .where(dataset_changes.c.dataset_id == models.c.dataset_id)
        .where(dataset_changes.c.revision == revision + 1)
        .scalar_subquery()
    )


def _has_change_after(revision: ColumnElement[Any], *conditions: ColumnElement[bool]) -> Exists:
    return exists().where(
        dataset_changes.c.dataset_id == models.c.dataset_id,
        dataset_changes.c.revision > revision,
        *conditions,
    )


_TABLES_REVISION = func.coalesce(model_versions.c.tables_revision, 0)
_HAS_BULK_IMPORT = exists().where(
    imports.c.dataset_id == models.c.dataset_id,
    imports.c.first_event_id > func.coalesce(model_versions.c.highest_event_id, 0),
    imports.c.last_event_id - imports.c.first_event_id
    >= _BULK_IMPORT_RATIO * func.coalesce(model_versions.c.tables_events, 0),
) & ~exists().where(UNFINISHED, jobs.c.dataset_id == models.c.dataset_id, jobs.c.kind == "import")
_SELECT_STALE_MODELS = (
    select(
        *models.c["id", "dataset_id", "name", "live_id"],
        # If the next change has been pruned, the version's creation time approximates it.
        func.coalesce(
            _select_next_change_time(_TABLES_REVISION),
            model_versions.c.created_at,
            datasets.c.created_at,
        ).label("tables_stale_since"),
        _select_next_change_time(model_versions.c.revision).label("popularity_stale_since"),
        _has_change_after(model_versions.c.revision).label("is_popularity_stale"),
        _has_change_after(
            _TABLES_REVISION, dataset_changes.c.kind.not_in(["added", "users"])
        ).label("is_edited"),
        _HAS_BULK_IMPORT.label("has_bulk_import"),
        func.now().label("now"),
        func.coalesce(
            datasets.c.settings["rebuild_after_seconds"].as_float(), _DEFAULT_DELAY_SECONDS
        ).label("delay_seconds"),
    )
    .join_from(models, datasets)
    .outerjoin(model_versions, model_versions.c.id == models.c.live_id)
    .where(~models.c.pinned, or_(models.c.retry_at.is_(None), models.c.retry_at <= func.now()))
    .where(models.c.live_id.is_not(None) | (models.c.name == DEFAULT_MODEL))
    .where(~datasets.c.settings.contains({"rebuild_after_seconds": None}))
    .where(_has_change_after(_TABLES_REVISION))
)
_SELECT_OLDEST_JOB_PER_KEY = (
    select(jobs.c.key, func.min(jobs.c.created_at).label("created_at"))
    .where(UNFINISHED)
    .group_by(jobs.c.key)
)


@periodic_task("queue_due_builds", seconds=_MIN_POLL_SECONDS, runs_after_jobs=True)
async def enqueue_due_builds(connection: AsyncConnection) -> float:
    """Refreshes each stale model that is due, or enqueues its rebuild or refresh.

    Returns the seconds until the next run.
    """
    # Read first, so that the models reflect every job that is not listed as unfinished.
    job_rows = await connection.execute(_SELECT_OLDEST_JOB_PER_KEY)
    busy_since = {row.key: row.created_at for row in job_rows}
    rows = (await connection.execute(_SELECT_STALE_MODELS)).mappings().all()
    if stale_models := list(filter(_has_due_change, rows)):
        training_delay = max(len(rows) - _MAX_UNTHROTTLED_MODELS, 0) * _TRAINING_DELAY_PER_MODEL
        await _update_models(connection, stale_models, busy_since, training_delay)
    shortest_delay = min((row["delay_seconds"] for row in rows), default=0)
    interval = min(len(rows) * _POLL_SECONDS_PER_MODEL, shortest_delay / 4, _MAX_POLL_SECONDS)
    return float(max(interval, _MIN_POLL_SECONDS))


async def _update_models(
    connection: AsyncConnection,
    stale_models: list[RowMapping],
    busy_since: dict[str, datetime],
    training_delay: timedelta,
) -> None:
    dataset_rows = await connection.execute(
        SELECT_DATASETS.where(datasets.c.id.in_({model["dataset_id"] for model in stale_models}))
    )
    datasets_by_id = {row["id"]: Dataset.from_row(row) for row in dataset_rows.mappings()}
    is_live = model_versions.c.id.in_([model["live_id"] for model in stale_models])
    versions_by_id = {version.id: version for version in await find_versions(connection, is_live)}
    for model in stale_models:
        dataset = datasets_by_id.get(model["dataset_id"])
        live = versions_by_id.get(model["live_id"])
        if dataset is None or (live is None and model["live_id"] is not None):
            continue  # deleted or replaced between the queries
        if kind := _get_due_job_kind(model, dataset, live, busy_since, training_delay):
            # A build that is storing its arrays holds the model's lock, so a job waits for that.
            is_building = get_build_key(dataset.id, model["name"]) in busy_since
            can_defer = kind == "refresh" and not is_building
            if can_defer and live and await try_deferred_refresh(connection, dataset, live):
                continue
            get_key = get_build_key if kind == "rebuild" else get_refresh_key
            params = {"model": model["name"], "model_id": model["id"]}
            if kind == "rebuild" and (live is None or _is_obsolete(live.metadata, dataset)):
                params[URGENT] = True
            key = get_key(dataset.id, model["name"])
            await enqueue_job(connection, kind, dataset.id, params, key=key)


def _has_due_change(model: RowMapping) -> bool:
    """Returns whether the oldest missing change is `rebuild_after_seconds` old, or a bulk import.

    If a refresh has covered every change, it is the oldest that the tables lack.
    """
    stale_since = model["popularity_stale_since"] or model["tables_stale_since"]
    age_seconds = (model["now"] - stale_since).total_seconds()
    return bool(age_seconds >= model["delay_seconds"] or model["has_bulk_import"])


def _get_due_job_kind(
    model: RowMapping,
    dataset: Dataset,
    live: StoredVersion | None,
    busy_since: dict[str, datetime],
    training_delay: timedelta,
) -> Literal["rebuild", "refresh"] | None:
    """`busy_since` maps a job key to the creation time of its oldest unfinished job."""
    if dataset.settings.rebuild_after_seconds is None:
        return None
    now = model["now"]
    building_since = busy_since.get(get_build_key(dataset.id, model["name"]))
    if building_since is None and (
        live is None or _can_rebuild(model, dataset, live, training_delay)
    ):
        return "rebuild"
    if live is None or get_refresh_key(dataset.id, model["name"]) in busy_since:
        return None
    if dataset.event_count > get_refresh_limit(live.metadata):
        return None
    if now - max(live.created_at, building_since or live.created_at) < _MIN_REFRESH_DELAY:
        return None
    return "refresh" if model["popularity_stale_since"] is not None else None


def _can_rebuild(
    model: RowMapping, dataset: Dataset, version: StoredVersion, training_delay: timedelta
) -> bool:
    """Returns whether a rebuild is required, or is allowed by the cooldown and beats a refresh."""
    live = version.metadata
    # A refresh finds the new events through their change rows, so it cannot cover a pruned one.
    is_change_pruned = model["is_popularity_stale"] and model["popularity_stale_since"] is None
    is_too_large = dataset.event_count > get_refresh_limit(live)
    if is_change_pruned or is_too_large or _is_obsolete(live, dataset):
        return True
    max_added_events = min(_MAX_REFRESHED_FRACTION * live.tables_events, _MAX_REFRESHED_EVENTS)
    reuses_weights = can_reuse_weights(live, dataset, model["now"])
    refresh_suffices = (
        reuses_weights
        and not model["is_edited"]
        and dataset.event_count - live.tables_events < max_added_events
    )
    write_delay = timedelta(
        seconds=min(model["delay_seconds"], _DEFAULT_DELAY_SECONDS or 0)
        * version.bytes
        / _TRAINED_BYTES_PER_DELAY
    )
    delay = min(max(training_delay, write_delay), _MAX_TRAINING_DELAY)
    is_throttled = (
        supports_warm_start(live.config["algorithm"])
        and not reuses_weights
        and live.tables_events < _MIN_REFRESHED_LOG_EVENTS
        and not model["is_edited"]
        and model["now"] < model["tables_stale_since"] + delay
    )
    return model["now"] >= live.next_rebuild_at and not (refresh_suffices or is_throttled)
