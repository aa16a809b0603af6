"""Removes erased events from stored models, by refitting them on the remaining events."""

from dataclasses import replace

from sqlalchemy import select, tuple_

from ctxrec.config import parse_config
from ctxrec.fitting import fit, supports_warm_start
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.errors import NotFoundError
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.queue import wait_for_jobs
from ctxrec_service.jobs.registry import get_kinds
from ctxrec_service.models.releases import get_rollback_target
from ctxrec_service.models.repository import (
    StoredModel,
    StoredVersion,
    add_version,
    delete_versions_except,
    get_dataset_models,
    lock_model,
    update_model,
)
from ctxrec_service.models.snapshot import Watermark, load_attributes, load_snapshot_at
from ctxrec_service.models.tasks import create_artifact, get_load_settings, load_model


async def purge_models(job: JobContext, revision: int) -> None:
    """Removes the events deleted up to `revision` from every version of the dataset's models.

    The live version and the rollback target are refitted, and keep their numbers. Other affected
    versions are deleted. Each process then prunes its disk cache within seconds.
    """
    await _wait_for_running_builds(job)
    while True:
        async with job.database.snapshot() as connection:
            models = await get_dataset_models(connection, job.dataset_id)
        affected = [model for model in models if _select_affected(model.versions, revision)]
        if not affected:
            return
        for model in affected:
            try:
                await _run_purge_step(job, model, revision)
            except NotFoundError:
                continue  # the model and its versions were deleted concurrently


async def _wait_for_running_builds(job: JobContext) -> None:
    """These may have read the erased events. Restarting them instead could starve a long build."""
    is_running = (
        (jobs.c.dataset_id == job.dataset_id)
        & jobs.c.kind.in_([*get_kinds("build"), "describe"])
        & (jobs.c.status == "running")
    )
    async with job.database.engine.connect() as connection:
        rows = await connection.execute(select(jobs.c.id, jobs.c.attempt).where(is_running))
        attempts = [tuple(row) for row in rows]
    is_same_attempt = tuple_(jobs.c.id, jobs.c.attempt).in_(attempts)
    if attempts:
        await wait_for_jobs(job.database, is_running & is_same_attempt)


def _select_affected(versions: list[StoredVersion], revision: int) -> list[StoredVersion]:
    """Returns the versions whose events were read before `revision`."""
    return [version for version in versions if version.metadata.read_revision < revision]


def _get_required_versions(model: StoredModel) -> list[StoredVersion]:
    return [version for version in (model.live_version, get_rollback_target(model)) if version]


async def _run_purge_step(job: JobContext, model: StoredModel, revision: int) -> None:
    """Refits one affected required version or, if there is none, deletes the affected others."""
    if pending := _select_affected(_get_required_versions(model), revision):
        await _refit_version(job, pending[0])
        return
    async with job.database.engine.begin() as connection:
        model = await lock_model(connection, model.id)
        affected = _select_affected(model.versions, revision)
        required = _get_required_versions(model)
        retained = [
            version for version in model.versions if version in required or version not in affected
        ]
        await delete_versions_except(connection, model.id, retained)


async def _refit_version(job: JobContext, version: StoredVersion) -> None:
    """Refits at the version's own watermark, so that a pinned version gains no later events."""
    old = version.metadata
    config = parse_config(old.config)
    previous = await load_model(job, version) if supports_warm_start(config.algorithm) else None
    snapshot = await load_snapshot_at(
        job.database,
        job.dataset_id,
        Watermark(old.revision, old.highest_event_id),
        get_load_settings(job, config),
    )
    catalogue, users = await load_attributes(job.database, job.dataset_id, config.algorithm)
    log = snapshot.interactions
    refitted = fit(config, log, items=catalogue, users=users, previous=previous, validate=False)
    artifact = await create_artifact(job, refitted)
    metadata = replace(
        old,
        events=len(log),
        data_through=snapshot.data_through,
        tables_revision=old.revision,
        tables_events=len(log),
        read_revision=snapshot.dataset.revision,
    )
    async with job.database.engine.begin() as connection:
        model = await lock_model(connection, version.model_id)
        # A refresh may have replaced `version` with one that has the same tables.
        current = next(
            (stored for stored in model.versions if stored.tables_number == version.tables_number),
            None,
        )
        if current is None or current.metadata.read_revision >= metadata.read_revision:
            return
        version_id = await add_version(
            connection,
            model.id,
            artifact,
            metadata,
            number=current.number,
            tables_number=current.tables_number,
            retained=[stored for stored in model.versions if stored is not current],
        )
        if current.id == model.live_id:
            await update_model(connection, model.id, live_id=version_id, release=model.release + 1)
