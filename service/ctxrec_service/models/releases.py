"""A model's life cycle: build requests, version retention, rollback and deletion."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import delete, select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.config import ModelConfig
from ctxrec.errors import InputError
from ctxrec_service.db.tables.experiments import traffic_splits
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.db.tables.models import models
from ctxrec_service.db.tables.scenarios import scenarios
from ctxrec_service.errors import ConflictError, NotFoundError
from ctxrec_service.jobs.queue import cancel_jobs, enqueue_job
from ctxrec_service.jobs.schemas import Job
from ctxrec_service.models.repository import (
    StoredModel,
    StoredVersion,
    VersionMetadata,
    count_other_models,
    get_build_key,
    get_refresh_key,
    lock_model,
    update_model,
    upsert_model,
)
from ctxrec_service.models.schemas import MAX_MODELS

RETAINED_BUILD_COUNT = 2
# For this long after a config change, a rollback restores the previous config.
CONFIG_ROLLBACK_WINDOW = timedelta(days=1)


async def request_build(
    connection: AsyncConnection, dataset_id: int, name: str, config: ModelConfig, gated: bool | None
) -> Job:
    """Creates the model if necessary, cancels its automatic rebuild, and enqueues a build.

    `gated` turns the promotion gate on or off; None keeps the current setting.

    Raises:
        InputError: The dataset already has MAX_MODELS other models.
    """
    key = get_build_key(dataset_id, name)
    await cancel_jobs(connection, (jobs.c.key == key) & (jobs.c.kind == "rebuild"))
    if await count_other_models(connection, dataset_id, name) >= MAX_MODELS:
        raise InputError(f"A dataset has at most {MAX_MODELS} models; delete one first")
    # The upsert locks the row, so the job ids of concurrent requests are in commit order.
    model_id, gated = await upsert_model(connection, dataset_id, name, gated)
    params = {
        "model": name,
        "model_id": model_id,
        "config": config.model_dump(mode="json"),
        "gate": gated,
    }
    return await enqueue_job(connection, "build", dataset_id, params, key=key)


def select_retained_versions(model: StoredModel, new: VersionMetadata) -> list[StoredVersion]:
    """Returns the versions to retain when `new` is promoted.

    These are the last RETAINED_BUILD_COUNT and the last with a different config. Versions that
    were rolled back (newer than the live one) are not retained.
    """
    live = model.live_version
    earlier = [version for version in model.versions if live and version.number <= live.number]
    reconfigured = [version for version in earlier if version.metadata.config != new.config]
    return earlier[:RETAINED_BUILD_COUNT] + reconfigured[:1]


def get_rollback_target(model: StoredModel) -> StoredVersion | None:
    """Returns the version that a rollback pins by default, or None if there is no earlier one."""
    if (live := model.live_version) is None:
        return None
    earlier = [version for version in model.versions if version.number < live.number]
    if datetime.now(UTC) - live.metadata.configured_at < CONFIG_ROLLBACK_WINDOW:
        config = live.metadata.config
        earlier = [version for version in earlier if version.metadata.config != config] or earlier
    return next(iter(earlier), None)


async def roll_back_model(connection: AsyncConnection, model_id: int, number: int | None) -> None:
    """Pins version `number`, or the rollback target if None, and cancels the model's jobs.

    Raises:
        ConflictError: `number` is None and there is no earlier version.
        NotFoundError: Version `number` is not retained.
    """
    model = await lock_model(connection, model_id)
    versions = {version.number: version for version in model.versions}
    if number is None:
        if (target := get_rollback_target(model)) is None:
            raise ConflictError(f"Model {model.name!r} has no earlier version to roll back to")
    elif (target := versions.get(number)) is None:
        numbers = ", ".join(map(str, versions)) or "none"
        raise NotFoundError(
            f"Model {model.name!r} has no version {number}; retained versions: {numbers}"
        )
    await _cancel_model_jobs(connection, model)
    await update_model(
        connection, model.id, live_id=target.id, release=model.release + 1, pinned=True
    )


async def remove_model(connection: AsyncConnection, model_id: int) -> None:
    """Deletes the model and its versions, and cancels its jobs.

    Raises:
        ConflictError: The model is in the traffic split or a scenario. The caller must roll back.
    """
    model = await lock_model(connection, model_id)
    await _cancel_model_jobs(connection, model)
    await connection.execute(delete(models).where(models.c.id == model_id))
    # Read after the DELETE, which waits for the row lock of a split that is being started.
    shares = select(traffic_splits.c.shares).filter_by(dataset_id=model.dataset_id)
    if model.name in (await connection.scalar(shares) or ()):
        raise ConflictError(
            f"Model {model.name!r} is in the traffic split; end the split or change it first"
        )
    query = select(scenarios.c.name).filter_by(dataset_id=model.dataset_id)
    uses_model = scenarios.c.definition["model"].as_string() == model.name
    if scenario := await connection.scalar(query.where(uses_model).limit(1)):
        raise ConflictError(
            f"The scenario {scenario!r} uses the model {model.name!r}; change or delete it first"
        )


async def _cancel_model_jobs(connection: AsyncConnection, model: StoredModel) -> None:
    keys = [get_key(model.dataset_id, model.name) for get_key in (get_build_key, get_refresh_key)]
    await cancel_jobs(connection, jobs.c.key.in_(keys))
