"""The in-process cache of a dataset's models, settings and catalogue.

Each request reads the DatasetRevisions that its response must reflect; older entries are reloaded.
"""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import NamedTuple

from ctxrec.config import PopularConfig
from ctxrec.fitting import fit
from ctxrec.model import Model
from ctxrec.ranking.catalogue_index import Catalogue
from ctxrec.ranking.request import Request
from ctxrec_service.datasets.interaction_loader import load_interactions
from ctxrec_service.datasets.repository import get_dataset_by_id
from ctxrec_service.datasets.schemas import DatasetSettings
from ctxrec_service.db.database import Database
from ctxrec_service.errors import NotFoundError, UnavailableError
from ctxrec_service.items.loader import NO_CATALOGUE, LoadedCatalogue, load_catalogue
from ctxrec_service.items.revisions import acquire_load_lock, read_catalogue_revisions
from ctxrec_service.models.artifact_cache import ModificationMonitor, load_version
from ctxrec_service.recommendations.lazy_tables import TableKey
from ctxrec_service.recommendations.repository import (
    DatasetRevisions,
    ModelRevision,
    read_revisions,
)
from ctxrec_service.settings import Settings

FALLBACK_MODEL_EVENTS = 10_000
IDLE_TIMEOUT_SECONDS = 1_800
# A model is busy if its requests are less than this far apart. Only then is a stale version
# served while a rebuilt one loads; otherwise the wait delays no other request.
BUSY_INTERVAL_SECONDS = 1

logger = logging.getLogger(__name__)


class _LoadedVersion(NamedTuple):
    revision: ModelRevision
    number: int
    """0 for the fallback model, which serves before the first build."""
    model: Model
    may_lag: bool = True
    """False for a fallback model of fewer than FALLBACK_MODEL_EVENTS events."""
    cache_monitor: ModificationMonitor | None = None

    def is_corrupted(self) -> bool:
        return self.cache_monitor is not None and self.cache_monitor.is_modified()

    def can_serve_stale(self, newer: ModelRevision) -> bool:
        """Returns whether this version may serve while `newer` loads.

        It may if `may_lag` is set, `release` is unchanged, and `newer` is not the first build.
        """
        is_first_build = bool(self.revision.version_id) != bool(newer.version_id)
        return self.may_lag and not is_first_build and self.revision.release == newer.release


class _DatasetState(NamedTuple):
    settings_revision: int
    settings: DatasetSettings
    items: LoadedCatalogue

    def is_current(self, revisions: DatasetRevisions) -> bool:
        return (
            self.settings_revision >= revisions.settings_revision
            and self.items.revision >= revisions.catalogue_revision
        )


@dataclass(eq=False)
class ServingModel:
    """A model version, prepared with one state of its dataset's settings and catalogue."""

    name: str
    version: _LoadedVersion
    dataset_state: _DatasetState
    model: Model

    def __post_init__(self) -> None:
        self.model_id = self.version.revision.model_id
        self.version_number = self.version.number
        self.zone = self.dataset_state.settings.zone
        self.catalogue: Catalogue | None = self.dataset_state.items.catalogue
        self.built_tables: set[TableKey] = set()
        # For the tables that requests have used. The next version builds them before it serves.
        self.warm_up_requests: dict[TableKey, Request] = {}

    def build_tables(self, requests: dict[TableKey, Request]) -> None:
        self.model.recommend_batch(list(requests.values()))
        self.built_tables.update(requests)


class _CacheEntry:
    """The cached state of one model."""

    def __init__(self) -> None:
        self.version: _LoadedVersion | None = None
        self.serving_model: ServingModel | None = None
        self.last_used_at = time.monotonic()
        self.load_lock = asyncio.Lock()
        self.prepare_lock = asyncio.Lock()
        self.refresh_task: asyncio.Task[None] | None = None

    def is_corrupted(self) -> bool:
        """Returns whether a file that one of the entry's versions has memory-mapped has changed."""
        versions = self.version, self.serving_model and self.serving_model.version
        return any(version and version.is_corrupted() for version in versions)


class ModelCache:
    """The cache of one dataset."""

    def __init__(self, database: Database, settings: Settings, revisions: DatasetRevisions) -> None:
        self.dataset_name, self.dataset_id = revisions.dataset_name, revisions.dataset_id
        self._database, self._settings = database, settings
        self._entries: dict[int, _CacheEntry] = {}
        self._dataset_state: _DatasetState | None = None
        self._dataset_state_lock = asyncio.Lock()

    async def get_model(self, name: str, revisions: DatasetRevisions) -> ServingModel:
        """Returns the model at `revisions` or later, except while an automatic rebuild loads.

        Raises:
            NotFoundError: The model does not exist.
            UnavailableError: Its live version cannot be read.
        """
        required = revisions.get_model_revision(name)
        if (entry := self._entries.get(required.model_id)) is None or entry.is_corrupted():
            entry = self._entries[required.model_id] = _CacheEntry()
        cached, now = entry.serving_model, time.monotonic()
        is_busy, entry.last_used_at = now - entry.last_used_at < BUSY_INTERVAL_SECONDS, now
        if cached and cached.version.revision < required:
            if not (is_busy and cached.version.can_serve_stale(required)):
                cached = None
            # Only `refresh` refits a fallback model, since every new event makes it stale.
            elif required.version_id:
                self._start_refresh(entry, name, revisions)
        if cached is None:
            await self._load_version(entry, name, required)
        elif cached.dataset_state.is_current(revisions):
            return cached
        return await self._prepare_model(entry, name, revisions)

    async def refresh(self) -> bool:
        """Reloads stale models in the background, and evicts idle, deleted and corrupted ones.

        Returns:
            False if the whole cache should be discarded.
        """
        entries, state = dict(self._entries), self._dataset_state
        cached_revisions = {
            model_id: entry.version.revision for model_id, entry in entries.items() if entry.version
        }
        revisions = await read_revisions(self._database, self.dataset_name)
        if revisions.dataset_id != self.dataset_id:
            return False
        catalogue_revision = revisions.catalogue_revision
        if state and state.items.revision > catalogue_revision:  # it may be a staged revision
            catalogues = await read_catalogue_revisions(self._database, [self.dataset_id])
            catalogue_revision = catalogues[0].latest if catalogues else 0
        # Revisions decrease only when an older backup has been restored.
        if state and (
            state.settings_revision > revisions.settings_revision
            or state.items.revision > catalogue_revision
        ):
            return False
        names = {revision.model_id: name for name, revision in revisions.models.items()}
        for model_id, entry in entries.items():
            name = names.get(model_id)
            if (
                name is None
                or time.monotonic() - entry.last_used_at > IDLE_TIMEOUT_SECONDS
                or entry.is_corrupted()
                or cached_revisions.get(model_id, ()) > revisions.models[name]
            ):
                self._entries.pop(model_id, None)
            else:
                self._start_refresh(entry, name, revisions)
        return bool(self._entries)

    async def preload_catalogue(self, catalogue_revision: int) -> None:
        """Loads a staged catalogue revision in the background, before any request requires it."""
        if self._dataset_state and self._dataset_state.items.revision >= catalogue_revision:
            return
        revisions = await read_revisions(self._database, self.dataset_name)
        revisions = revisions._replace(catalogue_revision=catalogue_revision)
        for name, revision in revisions.models.items():
            if entry := self._entries.get(revision.model_id):
                self._start_refresh(entry, name, revisions)

    def _start_refresh(self, entry: _CacheEntry, name: str, revisions: DatasetRevisions) -> None:
        if entry.refresh_task is None:
            entry.refresh_task = asyncio.create_task(self._refresh_entry(entry, name, revisions))

    async def _refresh_entry(
        self, entry: _CacheEntry, name: str, revisions: DatasetRevisions
    ) -> None:
        try:
            await self._load_version(entry, name, revisions.models[name])
            await self._prepare_model(entry, name, revisions, is_background=True)
        except Exception as error:
            # After the eviction, the next request loads the model and reports the error.
            self._entries.pop(revisions.models[name].model_id, None)
            logger.warning("Could not load the model %s: %r", name, error)
        entry.refresh_task = None

    async def _load_version(self, entry: _CacheEntry, name: str, required: ModelRevision) -> None:
        async with entry.load_lock:
            while entry.version is None or entry.version.revision < required:
                if not required.version_id:
                    entry.version = await self._fit_fallback_model(required)
                elif loaded := await load_version(
                    self._database, self._settings.cache_dir, required.version_id
                ):
                    entry.version = _LoadedVersion(
                        required, loaded.number, loaded.model, cache_monitor=loaded.cache_monitor
                    )
                else:
                    required = await self._read_next_revision(name, required)

    async def _read_next_revision(self, name: str, pruned: ModelRevision) -> ModelRevision:
        """Returns the revision that replaced `pruned`, whose version is no longer stored."""
        revisions = await read_revisions(self._database, self.dataset_name)
        revision = revisions.get_model_revision(name)
        if revision.model_id != pruned.model_id:
            raise NotFoundError(f"The model {name!r} has been deleted")
        if revision == pruned:
            raise UnavailableError(f"The live version of the model {name!r} cannot be read")
        return revision

    async def _fit_fallback_model(self, required: ModelRevision) -> _LoadedVersion:
        """Fits a popularity model on the newest FALLBACK_MODEL_EVENTS events."""
        async with self._database.snapshot() as connection:
            dataset = await get_dataset_by_id(connection, self.dataset_id)
            interactions = await load_interactions(
                connection, self.dataset_id, newest=FALLBACK_MODEL_EVENTS
            )
        model = await asyncio.to_thread(fit, PopularConfig(), interactions)
        revision = required._replace(dataset_revision=dataset.revision)
        may_lag = dataset.event_count >= FALLBACK_MODEL_EVENTS
        return _LoadedVersion(revision, 0, model, may_lag)

    async def _prepare_model(
        self,
        entry: _CacheEntry,
        name: str,
        revisions: DatasetRevisions,
        is_background: bool = False,
    ) -> ServingModel:
        """Combines the entry's version with the current settings and catalogue.

        If `is_background`, a new version also builds the tables that the previous one used.
        """
        # Checked before taking the lock, which a preload can hold for seconds.
        if not self._has_current_state(revisions):
            await self._load_dataset_state(revisions)
        async with entry.prepare_lock:
            cached, version, state = entry.serving_model, entry.version, self._dataset_state
            assert version is not None and state is not None
            if cached is None or cached.version is not version or cached.dataset_state is not state:
                model = await asyncio.to_thread(
                    version.model.prepare_for_serving, state.settings, state.items.catalogue
                )
                previous, cached = cached, ServingModel(name, version, state, model)
                # A new state is excluded, because every request that requires it waits for this.
                if is_background and previous and previous.dataset_state is state:
                    await asyncio.to_thread(cached.build_tables, dict(previous.warm_up_requests))
                entry.serving_model = cached
            return cached

    def _has_current_state(self, revisions: DatasetRevisions) -> bool:
        return self._dataset_state is not None and self._dataset_state.is_current(revisions)

    async def _load_dataset_state(self, revisions: DatasetRevisions) -> None:
        async with self._dataset_state_lock:
            if self._has_current_state(revisions):
                return
            previous = self._dataset_state
            async with self._database.snapshot() as connection:
                # This snapshot is later than `revisions`, so the settings are at least that new.
                dataset = await get_dataset_by_id(connection, self.dataset_id)
                await acquire_load_lock(connection, self.dataset_id)
                items = await load_catalogue(
                    connection, self.dataset_id, previous.items if previous else NO_CATALOGUE
                )
            settings_revision = max(
                revisions.settings_revision, previous.settings_revision if previous else 0
            )
            self._dataset_state = _DatasetState(settings_revision, dataset.settings, items)
