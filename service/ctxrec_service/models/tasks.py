"""The jobs that create model versions: `build`, `rebuild` and `refresh`."""

import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.config import AutoConfig, ModelConfig, parse_config
from ctxrec.errors import InputError
from ctxrec.fitting import fit, supports_partitions, validate_config
from ctxrec.model import Model
from ctxrec_service.datasets.impressions import load_impression_counts
from ctxrec_service.datasets.repository import get_dataset_by_id
from ctxrec_service.datasets.stats import store_stats_if_due
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.registry import job_type
from ctxrec_service.models import rebuild_policy
from ctxrec_service.models.artifact_cache import load_version
from ctxrec_service.models.artifacts import ModelArtifact
from ctxrec_service.models.promotion_gate import check_gate
from ctxrec_service.models.releases import select_retained_versions
from ctxrec_service.models.repository import (
    StoredModel,
    StoredVersion,
    VersionMetadata,
    add_version,
    back_off_rebuilds,
    create_job_result,
    get_model_by_id,
    lock_model,
    record_build_error,
    update_model,
)
from ctxrec_service.models.snapshot import (
    Snapshot,
    load_added_events,
    load_attributes,
    load_snapshot,
)
from ctxrec_service.settings import Settings

_PROGRESS_AFTER_LOAD, _PROGRESS_AFTER_FIT = 0.1, 0.9
# A smaller log trains quickly anyway. In a larger one, a preliminary build saves little time.
_PRELIMINARY_EVENT_COUNTS = range(30_000, 500_001)
_SUPERSEDED = "Another version was promoted first"


@dataclass(frozen=True)
class _Build:
    """A version that is built but not yet stored."""

    artifact: ModelArtifact
    metadata: VersionMetadata
    gate_result: dict[str, Any] | None
    input_error: str | None
    """Why the config is invalid for the dataset. Only an automatic build continues despite it."""


@job_type("build", queue="build", on_abandon=record_build_error)
async def run_build(job: JobContext) -> dict[str, Any]:
    """Builds and promotes the config of a `PUT /models/{name}`, and unpins the model."""
    config = parse_config(job.params["config"])
    build = await _build_version(job, config, is_automatic=False, is_gated=job.params["gate"])
    async with job.database.engine.begin() as connection:
        model = await lock_model(connection, job.params["model_id"])
        result = await _promote_build(job, connection, model, build)
        await update_model(
            connection, model.id, release=model.release + 1, pinned=False, request_error=None
        )
        return result


@job_type(
    "rebuild",
    queue="build",
    is_background=True,
    retention=timedelta(hours=1),
    is_limited=False,
    on_abandon=back_off_rebuilds,
)
async def run_rebuild(job: JobContext) -> dict[str, Any]:
    """Rebuilds the live config. Skipped if the model is pinned, or rebuilt by another job."""
    initial = await _get_job_model(job)
    if initial.pinned:
        return _create_skipped_result(initial, _SUPERSEDED)
    live, is_gated = initial.live_version, initial.gated
    config = parse_config(live.metadata.config) if live else AutoConfig()
    if live is None:
        initial, is_gated = await _promote_preliminary_build(job, config, initial), False
    build = await _build_version(job, config, is_automatic=True, is_gated=is_gated)
    async with job.database.engine.begin() as connection:
        model = await lock_model(connection, initial.id)
        if model.pinned or _get_tables_number(model) != _get_tables_number(initial):
            return _create_skipped_result(model, _SUPERSEDED)
        return await _promote_build(job, connection, model, build)


@job_type(
    "refresh",
    queue="refresh",
    is_background=True,
    retention=timedelta(hours=1),
    is_limited=False,
    on_abandon=back_off_rebuilds,
)
async def run_refresh(job: JobContext) -> dict[str, Any]:
    """Replaces the live version with one that `Model.update` has given the new events.

    Unlike `try_deferred_refresh`, it stores the updated arrays.
    """
    started = time.monotonic()
    model = await _get_job_model(job)
    live = model.live_version
    if model.pinned or live is None or (live_model := await load_model(job, live)) is None:
        return _create_skipped_result(model, _SUPERSEDED)
    limit = rebuild_policy.get_refresh_limit(live.metadata)
    added = await load_added_events(job.database, job.dataset_id, live.metadata.revision, limit)
    if added is None:
        return _create_skipped_result(model, "The changes are too old or too many for a refresh")
    artifact = await create_artifact(job, live_model.update(added.interactions))
    revision, highest_event_id = added.watermark.revision, added.watermark.highest_event_id
    metadata = replace(
        live.metadata.add_events(
            len(added.interactions), added.data_through, revision, highest_event_id
        ),
        build_seconds=round(time.monotonic() - started, 3),
    )
    async with job.database.engine.begin() as connection:
        model = await lock_model(connection, model.id)
        if model.pinned or model.live_id != live.id:
            return _create_skipped_result(model, _SUPERSEDED)
        number = model.last_number + 1
        version_id = await add_version(
            connection,
            model.id,
            artifact,
            metadata,
            number=number,
            tables_number=live.tables_number,
            retained=[version for version in model.versions if version.id != live.id],
        )
        result = create_job_result(model, number, metadata)
        await job.mark_succeeded(connection, result)
        await update_model(connection, model.id, live_id=version_id, last_number=number)
        return result


async def load_model(job: JobContext, version: StoredVersion) -> Model | None:
    """Loads `version` through the job's disk cache. Returns None if it has been deleted."""
    loaded = await load_version(job.database, job.settings.cache_dir, version.id)
    return loaded.model if loaded else None


def get_load_settings(job: JobContext, config: ModelConfig) -> Settings | None:
    """Returns None if `config` needs the whole log in memory, so that it is not partitioned."""
    return job.settings if supports_partitions(config.algorithm) else None


async def _promote_preliminary_build(
    job: JobContext, config: ModelConfig, initial: StoredModel
) -> StoredModel:
    """Promotes a preliminary version if the event count is in _PRELIMINARY_EVENT_COUNTS.

    Returns the model as this job leaves it.
    """
    async with job.database.engine.connect() as connection:
        dataset = await get_dataset_by_id(connection, job.dataset_id)
    if dataset.event_count not in _PRELIMINARY_EVENT_COUNTS:
        return initial
    build = await _build_version(
        job, config, is_automatic=True, is_gated=False, is_preliminary=True
    )
    now = datetime.now(UTC)
    # Revision 0 keeps the tables stale, so the full build is retried if this job ends without it.
    metadata = replace(build.metadata, tables_revision=0, next_rebuild_at=now, next_training_at=now)
    async with job.database.engine.begin() as connection:
        model = await lock_model(connection, initial.id)
        if model.pinned or model.live_id is not None:
            return initial
        await _store_as_live(job, connection, model, replace(build, metadata=metadata))
        return await get_model_by_id(connection, model.id)


async def _build_version(
    job: JobContext,
    config: ModelConfig,
    *,
    is_automatic: bool,
    is_gated: bool,
    is_preliminary: bool = False,
) -> _Build:
    def report_fit_progress(fraction: float) -> None:
        span = 0 if is_preliminary else _PROGRESS_AFTER_FIT - _PROGRESS_AFTER_LOAD
        job.report_progress(_PROGRESS_AFTER_LOAD + fraction * span)

    started, cpu_started = time.monotonic(), time.process_time()
    snapshot = await load_snapshot(job.database, job.dataset_id, get_load_settings(job, config))
    interactions = snapshot.interactions
    catalogue, users = await load_attributes(job.database, job.dataset_id, config.algorithm)
    job.report_progress(_PROGRESS_AFTER_LOAD)
    input_error = None
    try:
        validate_config(config, interactions, catalogue)
    except InputError as error:
        # An automatic build continues: the live version would otherwise keep deleted events.
        if not is_automatic:
            raise
        input_error = str(error)
    live = (await _get_job_model(job)).live_version
    previous = gate_result = None
    if live is not None:
        reuse_weights = is_automatic and rebuild_policy.can_reuse_weights(
            live.metadata, snapshot.dataset, datetime.now(UTC)
        )
        if reuse_weights or is_gated:
            live, live_model = await _load_live_version(job)
            previous = live_model if reuse_weights else None
        if is_gated:
            gate_result = await check_gate(
                job,
                live.metadata,
                live_model,
                config,
                snapshot,
                reuse_weights=reuse_weights,
            )
    artifact = await create_artifact(
        job,
        fit(
            config,
            interactions,
            items=catalogue,
            users=users,
            previous=previous,
            progress=report_fit_progress,
            validate=False,
            preliminary=is_preliminary,
        ),
    )
    seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_started
    metadata = _create_metadata(config, snapshot, artifact, seconds, cpu_seconds)
    if not is_preliminary:
        await store_stats_if_due(job.database, snapshot.dataset, interactions)
    if live is not None:
        metadata = _inherit_metadata(live.metadata, metadata, reused_weights=previous is not None)
    return _Build(artifact, metadata, gate_result, input_error)


async def create_artifact(job: JobContext, model: Model) -> ModelArtifact:
    """Serializes `model` with the dataset's current impression counts."""
    async with job.database.engine.connect() as connection:
        counts = await load_impression_counts(connection, job.dataset_id)
    return ModelArtifact.from_model(model.with_impression_counts(counts))


async def _promote_build(
    job: JobContext, connection: AsyncConnection, model: StoredModel, build: _Build
) -> dict[str, Any]:
    """Stores the build, makes it live and marks the job as succeeded, in one transaction."""
    number = await _store_as_live(job, connection, model, build)
    result = create_job_result(model, number, build.metadata) | {"gate": build.gate_result}
    await job.mark_succeeded(connection, result)
    return result


async def _store_as_live(
    job: JobContext, connection: AsyncConnection, model: StoredModel, build: _Build
) -> int:
    """Returns the new version's number."""
    number = model.last_number + 1
    version_id = await add_version(
        connection,
        model.id,
        build.artifact,
        build.metadata,
        number=number,
        tables_number=number,
        retained=select_retained_versions(model, build.metadata),
    )
    await job.require_current(connection)  # before the model's row: see `lock_model`
    await update_model(
        connection,
        model.id,
        live_id=version_id,
        last_number=number,
        rebuild_error=build.input_error,
        failures=0,
        retry_at=None,
    )
    return number


async def _get_job_model(job: JobContext) -> StoredModel:
    async with job.database.snapshot() as connection:
        return await get_model_by_id(connection, job.params["model_id"])


async def _load_live_version(job: JobContext) -> tuple[StoredVersion, Model]:
    """Retries if a concurrent refresh replaces the live version."""
    while True:
        live = (await _get_job_model(job)).live_version
        assert live is not None, "live_id is never reset to NULL"
        if (model := await load_model(job, live)) is not None:
            return live, model


def _get_tables_number(model: StoredModel) -> int | None:
    return model.live_version.tables_number if model.live_version else None


def _create_metadata(
    config: ModelConfig,
    snapshot: Snapshot,
    artifact: ModelArtifact,
    seconds: float,
    cpu_seconds: float,
) -> VersionMetadata:
    now = datetime.now(UTC)
    event_count, revision = len(snapshot.interactions), snapshot.watermark.revision
    return VersionMetadata(
        kind="full",
        config=config.model_dump(mode="json"),
        build_seconds=round(seconds, 3),
        revision=revision,
        events=event_count,
        highest_event_id=snapshot.watermark.highest_event_id,
        data_through=snapshot.data_through,
        tables_revision=revision,
        tables_events=event_count,
        next_rebuild_at=now + rebuild_policy.get_rebuild_cooldown(cpu_seconds, artifact.byte_count),
        read_revision=revision,
        training_event_count=event_count,
        training_settings=rebuild_policy.get_training_settings(snapshot.dataset),
        next_training_at=now + rebuild_policy.get_training_interval(cpu_seconds, event_count),
        configured_at=now,
    )


def _inherit_metadata(
    old: VersionMetadata, new: VersionMetadata, *, reused_weights: bool
) -> VersionMetadata:
    """Returns `new` with the fields of `old` that describe an unchanged config or weights."""
    if new.config == old.config:
        new = replace(new, configured_at=old.configured_at)
    if reused_weights:
        new = replace(
            new,
            kind="tables",
            training_event_count=old.training_event_count,
            next_training_at=old.next_training_at,
        )
    return new


def _create_skipped_result(model: StoredModel, reason: str) -> dict[str, Any]:
    return {"model": model.name, "skipped": reason}
