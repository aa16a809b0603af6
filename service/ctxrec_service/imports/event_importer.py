"""Writes a file's events without the dataset's lock, and takes the lock only to publish them."""

import io
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass

import asyncpg
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.settings import DEFAULT_EVENT_TYPE, LogSettings
from ctxrec.data.users import resolve_merges
from ctxrec.io.duplicates import get_identity_fields, mask_first_occurrences
from ctxrec.io.event_layouts import SEGMENT
from ctxrec.io.options import ReadOptions
from ctxrec.io.reader import Reader
from ctxrec_service.datasets.aliases import (
    apply_aliases,
    find_new_aliases,
    move_unpublished_events,
    store_aliases,
)
from ctxrec_service.datasets.changes import ChangeKind, lock_dataset, record_change
from ctxrec_service.datasets.compaction import block_row_moves
from ctxrec_service.datasets.repository import get_dataset_by_id
from ctxrec_service.db.copy import to_csv
from ctxrec_service.db.database import RawConnection, get_raw_connection
from ctxrec_service.db.scratch import create_scratch_table, resolve_scratch_tables
from ctxrec_service.db.sql_text import parse_row_count
from ctxrec_service.db.tables.events import NO_CONTEXT_DIGEST
from ctxrec_service.imports.impression_importer import ImpressionImporter
from ctxrec_service.imports.matching import EventMatcher, MatchRule, get_match_rule
from ctxrec_service.imports.rejected_rows import Problem
from ctxrec_service.imports.remapping import EventRemapper, RemapRule, get_remap_rule
from ctxrec_service.imports.repository import get_erased_users, record_import

_OPTIONAL_FIELDS = ("rating", "context", "event_id", "recommendation_id", "order_id", "value")
_INSERT_STAGED = "INSERT INTO events TABLE scratch.staged ON CONFLICT DO NOTHING"
# "+ 0" makes the planner use the index by user, instead of a range of millions of ids.
_DELETE_USERS = """
    WITH deleted AS (
        DELETE FROM events
        WHERE dataset_id = $1 AND user_id = ANY($2::text[]) AND id + 0 BETWEEN $3 AND $4
        RETURNING 1)
    SELECT count(*) FROM deleted"""


@dataclass(frozen=True)
class PreparedBatch:
    """A batch from the reader. `csv` is its `row_count` distinct rows, encoded for COPY."""

    events: pa.RecordBatch
    first_id: int
    row_count: int
    columns: list[str]
    match_rule: MatchRule
    remap_rule: RemapRule | None
    csv: bytes
    impressions: pa.RecordBatch
    has_message_ids: bool


class EventImporter:
    """Imports one file in the caller's transaction.

    Call `prepare` and `store` for each batch, and then `publish`.
    """

    def __init__(
        self,
        dataset_id: int,
        job_id: int,
        first_id: int,
        file_digest: str,
        options: ReadOptions,
        record_kinds: list[str],
        settings: LogSettings,
    ) -> None:
        self._options = options
        self._record_kinds = record_kinds
        self.accepted = 0
        self.duplicates = 0
        self._dataset_id = dataset_id
        self._job_id = job_id
        self._ids = range(first_id, first_id)
        self._file_digest = file_digest
        self._import_time = time.time_ns() // 1000 / 1e6
        self._expect_duplicates = False
        self._last_line = self._last_line_count = 0
        self._matcher = EventMatcher(dataset_id, first_id)
        self._remapper = EventRemapper(dataset_id, self._import_time, file_digest)
        self._impressions = ImpressionImporter(dataset_id, job_id, settings, self._import_time)

    def get_counts(self) -> dict[str, int]:
        """Returns the counts of the rows so far, impressions included."""
        return {
            "accepted": self.accepted + self._impressions.accepted,
            "duplicates": self.duplicates + self._impressions.duplicates,
        }

    def prepare(self, events: pa.RecordBatch, reader: Reader) -> PreparedBatch:
        """Assigns ids and encodes the events. It may run ahead of `store`, in another thread."""
        events, impressions = self._impressions.split(events)
        first_id = self._ids.stop
        self._ids = range(self._ids.start, first_id + len(events))
        columns = {
            "id": np.arange(first_id, self._ids.stop),
            "dataset_id": np.full(len(events), self._dataset_id),
            "time": events["timestamp"].fill_null(self._import_time),
            **{name: events[name] for name in ("user_id", "item_id", "event_type")},
            **{
                name: events[name]
                for name in _OPTIONAL_FIELDS
                if events[name].null_count < len(events)
            },
        }
        if events["timestamp"].null_count:
            # Without timestamps, only a generated event_id can detect a repeated import.
            lines = self._label_lines(events["line"].to_numpy())
            generated_ids = pc.binary_join_element_wise(self._file_digest, lines, "-")
            generated_ids = pc.if_else(events["timestamp"].is_null(), generated_ids, None)
            columns["event_id"] = pc.coalesce(events["event_id"].cast(pa.string()), generated_ids)
        identity_fields = [
            "time",
            *(name for name in get_identity_fields(reader.plan) if name in columns),
        ]
        if "context" in columns and "context" not in identity_fields:
            columns["context_digest"] = np.full(len(events), NO_CONTEXT_DIGEST)
        table = pa.table(columns)
        # Real files have occasional duplicate rows, and each would fail a direct COPY.
        if not (mask := mask_first_occurrences(table.select(identity_fields))).all():
            table = table.filter(mask)
        match_rule = get_match_rule(reader, reader.default_event_type or DEFAULT_EVENT_TYPE)
        remap_rule = get_remap_rule(reader, events, self._options, self._record_kinds)
        return PreparedBatch(
            events,
            first_id,
            len(table),
            list(columns),
            match_rule,
            remap_rule,
            to_csv(table),
            impressions,
            reader.plan.layout == SEGMENT.name,
        )

    def _label_lines(self, lines: np.ndarray) -> pa.Array:
        """Returns `7`, `7-1`, `7-2` for events of one line, as in a list or minified JSON."""
        indices = np.arange(len(lines)) - np.searchsorted(lines, lines)
        indices[lines == self._last_line] += self._last_line_count
        self._last_line, self._last_line_count = int(lines[-1]), int(indices[-1]) + 1
        suffixes = pa.array(indices, mask=indices == 0).cast(pa.string())
        labels = pa.array(lines).cast(pa.string())
        return pc.coalesce(pc.binary_join_element_wise(labels, suffixes, "-"), labels)

    async def store(self, connection: RawConnection, batch: PreparedBatch) -> list[Problem]:
        """Inserts the new rows of the batch. Returns those rejected for reusing an `event_id`."""
        await self._impressions.store(connection, batch.impressions)
        row_count = batch.row_count
        self.duplicates += len(batch.events) - row_count
        if not row_count:
            return []
        at_any_time = batch.remap_rule is not None and (
            batch.remap_rule.has_date_parts or batch.events["timestamp"].null_count > 0
        )
        is_staged = await self._matcher.may_overlap(
            connection, batch.events, at_any_time=at_any_time
        )
        matched_count = await self._stage_new_rows(connection, batch) if is_staged else 0
        # A direct COPY is fastest, but fails on any duplicate, so it is skipped after one is seen.
        if (
            not matched_count
            and not self._expect_duplicates
            and await _try_copy_into_events(connection, batch)
        ):
            self.accepted += row_count
            return []
        if not is_staged:
            await _stage_batch(connection, batch)
        status = await connection.execute(resolve_scratch_tables(connection, _INSERT_STAGED))
        inserted_count, conflicts = parse_row_count(status), []
        if inserted_count + matched_count < row_count and "event_id" in batch.columns:
            conflicts = await self._matcher.find_conflicts(
                connection, batch.match_rule, self._import_time, self._file_digest
            )
        self.accepted += inserted_count
        self.duplicates += row_count - inserted_count - len(conflicts)
        self._expect_duplicates = inserted_count + matched_count < row_count
        return _describe_conflicts(batch, conflicts)

    async def publish(self, connection: AsyncConnection, merges: Mapping[str, str]) -> None:
        """Records the import in the change log. The dataset stays locked until the commit."""
        raw_connection = await get_raw_connection(connection)
        revision = (await get_dataset_by_id(connection, self._dataset_id)).revision
        # Most user changes are applied before the lock is taken, and only the latest under it.
        await self._apply_user_changes(connection, raw_connection, merges, 0)
        aliases = await find_new_aliases(raw_connection, self._dataset_id, merges)
        self._count_duplicates(
            await move_unpublished_events(raw_connection, self._dataset_id, aliases, self._ids)
        )
        await block_row_moves(raw_connection)  # corrections address rows by `ctid`
        has_corrections = await self._matcher.apply_corrections(raw_connection)
        remapped_count, dropped_count = await self._remapper.apply_corrections(raw_connection)
        await lock_dataset(raw_connection, self._dataset_id)
        await self._apply_user_changes(connection, raw_connection, merges, revision)
        erased_ids, merges = await self._exclude_erased_users(connection, merges)
        await self._impressions.publish(raw_connection, erased_ids)
        aliases = await find_new_aliases(raw_connection, self._dataset_id, merges)
        await store_aliases(raw_connection, self._dataset_id, aliases)
        if has_corrections or remapped_count:
            kind: ChangeKind = "corrected" if remapped_count else "removed"
            await record_change(raw_connection, self._dataset_id, kind, -dropped_count)
        if self.accepted:
            await record_change(raw_connection, self._dataset_id, "added", self.accepted, self._ids)
        await record_import(connection, self._dataset_id, self._job_id, self._ids)

    async def _stage_new_rows(self, connection: RawConnection, batch: PreparedBatch) -> int:
        """Stages the rows that match no stored event, and returns the number that do match."""
        await _stage_batch(connection, batch)
        remapped_count = 0
        if batch.remap_rule:
            remapped_count = await self._remapper.remove_duplicates(
                connection, batch.remap_rule, batch.match_rule, batch.events["line"], batch.first_id
            )
        if batch.has_message_ids:
            remapped_count += await self._remapper.remove_rows_stored_without_ids(connection)
        return remapped_count + await self._matcher.remove_duplicates(connection, batch.match_rule)

    async def _apply_user_changes(
        self,
        connection: AsyncConnection,
        raw_connection: RawConnection,
        merges: Mapping[str, str],
        after_revision: int,
    ) -> None:
        """Deletes the events of users erased since the upload, and moves those of merged users."""
        erased_ids, _ = await self._exclude_erased_users(connection, merges)
        if erased_ids:
            id_range = self._ids.start, self._ids.stop - 1
            self.accepted -= await raw_connection.fetchval(
                _DELETE_USERS, self._dataset_id, erased_ids, *id_range
            )
        self._count_duplicates(
            await apply_aliases(raw_connection, self._dataset_id, after_revision)
        )

    async def _exclude_erased_users(
        self, connection: AsyncConnection, merges: Mapping[str, str]
    ) -> tuple[list[str], Mapping[str, str]]:
        """Returns the erased users with their anonymous ids in the file, and the other merges."""
        erased_ids = set(await get_erased_users(connection, self._job_id))
        if not erased_ids:
            return [], merges
        aliases = resolve_merges(merges, {})
        erased_ids |= {source for source, target in aliases.items() if target in erased_ids}
        return list(erased_ids), {s: t for s, t in merges.items() if erased_ids.isdisjoint((s, t))}

    def _count_duplicates(self, count: int) -> None:
        self.accepted -= count
        self.duplicates += count


async def _copy_into(connection: RawConnection, table: str, batch: PreparedBatch) -> None:
    source = io.BytesIO(batch.csv)
    await connection.copy_to_table(table, source=source, columns=batch.columns, format="csv")


async def _try_copy_into_events(connection: RawConnection, batch: PreparedBatch) -> bool:
    """Returns False, with nothing inserted, if any row violates a unique index."""
    await connection.execute("SAVEPOINT direct_copy")
    try:
        await _copy_into(connection, "events", batch)
    except asyncpg.UniqueViolationError:
        await connection.execute("ROLLBACK TO direct_copy; RELEASE direct_copy")
        return False
    await connection.execute("RELEASE direct_copy")
    return True


async def _stage_batch(connection: RawConnection, batch: PreparedBatch) -> None:
    table = await create_scratch_table(connection, "staged", "LIKE events")
    await connection.execute(f"TRUNCATE {table}")
    await _copy_into(connection, table, batch)


def _describe_conflicts(batch: PreparedBatch, conflicts: list[asyncpg.Record]) -> list[Problem]:
    positions = pa.array([event_id - batch.first_id for event_id, _ in conflicts], pa.int64())
    return [
        {
            "line": event.pop("line"),
            "reason": f"event_id: already used by an event with a different {field}",
            "row": json.dumps(event, ensure_ascii=False),
        }
        for event, (_, field) in zip(
            batch.events.take(positions).to_pylist(), conflicts, strict=True
        )
    ]
