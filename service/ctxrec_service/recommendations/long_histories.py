"""The in-process cache of long histories, which every request brings up to date."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ctxrec.data.vocabulary import Vocabulary
from ctxrec.ranking.history_columns import (
    MIN_ENCODED_LENGTH,
    EncodedColumn,
    extend_column,
    fill_column,
)
from ctxrec.ranking.request import History
from ctxrec_service.db.database import Database
from ctxrec_service.http.batching import Batcher
from ctxrec_service.recommendations.repository import (
    EVENT_FIELDS,
    NO_FIELDS,
    HistoryFields,
    HistoryVersion,
    UserHistory,
    read_history_update,
    read_removal_revisions,
)

MAX_CACHED_BYTES = 128 * 2**20
IDLE_TIMEOUT_SECONDS = 600
# For estimates of memory: an event's codes and time, and a Python object's header and reference.
_EVENT_BYTES, _OBJECT_BYTES = 40, 64

type _Key = tuple[str, str | None]


class _CacheEntry(NamedTuple):
    version: HistoryVersion
    fields: HistoryFields
    events: History
    event_ids: Sequence[str | None] | None
    byte_count: int
    last_used_at: float


class LongHistoryCache:
    """Holds encoded histories by dataset name and requested user id, least recently used first.

    Each request still runs a query, which returns the events from the earliest one that was added
    since, or all events if any may have been removed or merged.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._entries: dict[_Key, _CacheEntry] = {}
        self._byte_count = 0
        self._batcher = Batcher(self._update_history)

    def __contains__(self, key: _Key) -> bool:
        return key in self._entries

    def load_history(
        self, dataset: str, user_id: str | None, fields: HistoryFields
    ) -> asyncio.Future[UserHistory]:
        """Returns the complete history. Concurrent requests for one user share a query."""
        return self._batcher.submit((dataset, user_id), fields)

    async def evict_stale(self) -> None:
        """Evicts idle histories, and those that may hold deleted events or an erased user."""
        if not (entries := dict(self._entries)):
            return
        oldest_revisions: dict[int, int] = {}
        for version in (entry.version for entry in entries.values()):
            oldest = oldest_revisions.get(version.dataset_id, version.revision)
            oldest_revisions[version.dataset_id] = min(oldest, version.revision)
        removal_revisions = await read_removal_revisions(self._database, oldest_revisions)
        for key, entry in entries.items():
            version, idle_seconds = entry.version, time.monotonic() - entry.last_used_at
            is_stale = removal_revisions.get(version.dataset_id, np.inf) > version.revision
            if (is_stale or idle_seconds > IDLE_TIMEOUT_SECONDS) and (
                self._entries.get(key) is entry
            ):
                self._evict(key)

    async def _update_history(
        self, key: _Key, requested_fields: list[HistoryFields]
    ) -> list[UserHistory]:
        cached, fields = self._entries.get(key), NO_FIELDS.union(*requested_fields)
        if cached:
            fields |= cached.fields
            cached = cached if cached.fields == fields & EVENT_FIELDS else None
        history, version, start_time = await read_history_update(
            self._database, *key, fields, cached and cached.version
        )
        events: History = history.events
        event_ids, byte_count = history.event_ids, 0
        if cached and start_time > -np.inf:
            events, event_ids, byte_count = _splice_events(cached, start_time, history)
        times = events.times
        if len(times.tail if isinstance(times, EncodedColumn) else times) >= MIN_ENCODED_LENGTH:
            events, byte_count = await asyncio.to_thread(_encode_events, events, event_ids)
        elif byte_count:
            byte_count += _estimate_bytes([*history.events, history.event_ids])
        self._evict(key)
        if len(times) >= MIN_ENCODED_LENGTH and byte_count <= MAX_CACHED_BYTES:
            version = version._replace(event_count=len(times))
            self._entries[key] = _CacheEntry(
                version, fields & EVENT_FIELDS, events, event_ids, byte_count, time.monotonic()
            )
            self._byte_count += byte_count
            while self._byte_count > MAX_CACHED_BYTES:
                self._evict(next(iter(self._entries)))
        return [history._replace(events=events, event_ids=event_ids)] * len(requested_fields)

    def _evict(self, key: _Key) -> None:
        if entry := self._entries.pop(key, None):
            self._byte_count -= entry.byte_count


def _splice_events(
    cached: _CacheEntry, start_time: float, update: UserHistory
) -> tuple[History, Sequence[str | None] | None, int]:
    """Returns the cached events before `start_time` and then `update`, with ids and size."""
    if not (new_count := len(update.events.times)):
        return cached.events, cached.event_ids, cached.byte_count
    old_count = bisect_left(cached.events.times, start_time)

    def splice(old: Sequence[Any] | None, new: Sequence[Any] | None) -> Any:
        if old is None and new is None:
            return None
        old = fill_column(old, old_count, None)[:old_count]
        return extend_column(old, fill_column(new, new_count, None))

    events = History(*map(splice, cached.events, update.events, strict=True))
    return events, splice(cached.event_ids, update.event_ids), cached.byte_count


def _encode_events(events: History, event_ids: Sequence[str | None] | None) -> tuple[History, int]:
    """Returns the encoded `events`, and the estimated bytes of them and `event_ids`."""
    items = EncodedColumn.from_values(events.item_ids)
    types, ratings, contexts = (
        None if column is None else EncodedColumn[Any].from_values(column, get_key)
        for column, get_key in zip(events[2:], (None, None, _get_context_key), strict=True)
    )
    labels = [column.labels for column in (items, types, ratings, contexts) if column]
    encoded = History(
        replace(items, labels=Vocabulary(items.labels)),
        EncodedColumn.from_labels(np.fromiter(events.times, np.float64)),
        types,
        ratings,
        contexts,
    )
    return encoded, _EVENT_BYTES * len(items) + _estimate_bytes([*labels, event_ids])


def _get_context_key(context: Mapping[str, str] | None) -> tuple[tuple[str, str], ...]:
    return tuple(context.items()) if context else ()


def _estimate_bytes(columns: list[Any]) -> int:
    return sum(_OBJECT_BYTES * len(column) + 2 * len(repr(column)) for column in columns if column)
