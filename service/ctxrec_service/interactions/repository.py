"""SQL access to events: batched inserts with duplicate and conflict detection, and listing."""

import time
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from zoneinfo import ZoneInfo

from fastapi.exceptions import RequestValidationError
from pydantic_core import to_json
from sqlalchemy import RowMapping, Text, cast, delete, func, select, text
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.event_types import IMPRESSION_TYPE, normalize_event_type
from ctxrec.data.settings import DEFAULT_EVENT_TYPE
from ctxrec.errors import InputError
from ctxrec_service.datasets.aliases import build_resolve_user_sql, resolve_user
from ctxrec_service.datasets.changes import LAST_EVENT_ID, LOCK_DATASET, build_record_change_sql
from ctxrec_service.datasets.impressions import (
    ImpressionColumns,
    count_impressions,
    delete_impressions,
    insert_impressions,
)
from ctxrec_service.datasets.repository import create_unknown_dataset_error, delete_events
from ctxrec_service.datasets.schemas import DatasetSettings
from ctxrec_service.db.database import Database, RawConnection
from ctxrec_service.db.pagination import Page
from ctxrec_service.db.tables.events import VARIANT_DIGEST, events
from ctxrec_service.db.tables.imports import imports, read_profiles
from ctxrec_service.db.tables.impressions import impressions
from ctxrec_service.errors import ConflictError, NotFoundError, UnavailableError
from ctxrec_service.http.batching import BatchItemError
from ctxrec_service.interactions.identity import (
    FROM_SAME_EVENT_ID,
    SAME_CONTEXT,
    SAME_KEY,
    SAME_TYPE,
    build_differing_field_sql,
)
from ctxrec_service.interactions.schemas import Event, Receipt

# A generic plan, because planning takes longer than inserting a few events. It must use the indexes
# even if it is created while the tables are small.
_LOCK_DATASET = f"""
    SELECT *, set_config('plan_cache_mode', 'force_generic_plan', true),
           set_config('enable_seqscan', 'off', true), set_config('enable_sort', 'off', true)
    FROM ({LOCK_DATASET.format(key="name")}) dataset"""
_INCOMING = """
    unnest($2::text[], $3::text[], $4::float8[], $5::text[], $6::float8[], $7::jsonb[],
           $8::text[], $9::text[], $10::text[], $11::float8[]) WITH ORDINALITY
    AS incoming(user_id, item_id, time, event_type, rating, context, event_id, recommendation_id,
                order_id, value, ordinal)"""
# Excludes the duplicates that the unique indexes miss: those with another letter case, without an
# order id, or stored by an import. $12 is true for each event that has a timestamp.
# The ORDER BY requires `events_by_user`: a plan made on an empty table would scan the dataset.
_IS_NEW = f"""
    incoming.event_id IS NOT NULL OR NOT ($12::bool[])[ordinal] OR NOT EXISTS (
        SELECT FROM events stored WHERE {SAME_KEY} AND {SAME_TYPE} AND {SAME_CONTEXT}
            AND (incoming.order_id IS NULL OR incoming.order_id = stored.order_id)
        ORDER BY {VARIANT_DIGEST} OFFSET 0)"""
_ADDED_CHANGE = """
    SELECT text 'added', count(*), base.id + 1, base.id + cardinality($2)
    FROM base, inserted GROUP BY base.id"""
_INSERT = f"""
    WITH base AS MATERIALIZED ({LAST_EVENT_ID}), inserted AS (
        INSERT INTO events (dataset_id, id, user_id, item_id, time, event_type, rating, context,
                            event_id, recommendation_id, order_id, value)
        SELECT $1, (SELECT id FROM base) + ordinal, {build_resolve_user_sql("incoming.user_id")},
               item_id, time, event_type, rating, context, event_id, recommendation_id, order_id,
               value
        FROM {_INCOMING} WHERE {{condition}} ON CONFLICT DO NOTHING RETURNING id
    ), recorded AS ({build_record_change_sql(_ADDED_CHANGE)})
    SELECT id, ARRAY(SELECT id FROM inserted) FROM base"""
# For batches in which no event needs the _IS_NEW lookup. The condition only consumes $12.
_INSERT_UNCHECKED = _INSERT.replace("{condition}", "$12::bool[] IS NOT NULL")
_INSERT_CHECKED = _INSERT.replace("{condition}", _IS_NEW)
_DIFFERING_FIELD = build_differing_field_sql("($12::bool[])[ordinal]", SAME_TYPE, SAME_CONTEXT)
_FIRST_CONFLICT = f"""
    SELECT ordinal - 1, field FROM {_INCOMING}, LATERAL (
        SELECT {_DIFFERING_FIELD} AS field {FROM_SAME_EVENT_ID}) compared
    WHERE field IS NOT NULL ORDER BY ordinal LIMIT 1"""
_SELECT_EVENTS = select(
    *events.c["id", "user_id", "item_id", "event_type", "rating", "event_id", "recommendation_id"],
    *events.c["order_id", "value"],
    events.c.time.label("timestamp"),
    func.coalesce(events.c.context, text("'{}'")).label("context"),
)


@dataclass(frozen=True)
class EventBatch:
    """The events of one request. `is_array` is false if the body was a single object."""

    events: list[Event]
    is_array: bool
    ignores_conflicts: bool = False
    """Whether a stored `event_id` makes an event a duplicate, even if other fields differ."""


async def get_event_page(
    connection: AsyncConnection, dataset_id: int, page: Page, user_id: str | None
) -> tuple[list[RowMapping], str | None]:
    """Returns a page of events in arrival order, and the next cursor. `user_id` filters if set."""
    query = _SELECT_EVENTS.where(events.c.dataset_id == dataset_id)
    if user_id is None:
        return await page.fetch(connection, query, events.c.id)
    user_id = await resolve_user(connection, dataset_id, user_id)
    # Materialized, or PostgreSQL may scan the whole dataset in id order to avoid a small sort.
    user_events = query.where(events.c.user_id == user_id).cte().prefix_with("MATERIALIZED")
    return await page.fetch(connection, select(user_events), user_events.c.id)


async def delete_matching_events(
    database: Database,
    dataset_id: int,
    *,
    event_id: str | None,
    import_id: str | None,
    before: float | None,
) -> int:
    """Deletes the events that match every filter that is not None, and returns their number.

    Raises NotFoundError if the dataset has no finished import `import_id`.
    """
    conditions, impression_conditions = [], []
    if event_id is not None:
        conditions.append(events.c.event_id == event_id)
        impression_conditions.append(impressions.c.event_id == event_id)
    if import_id is not None:
        query = select(imports.c.first_event_id, imports.c.last_event_id).where(
            imports.c.dataset_id == dataset_id, cast(imports.c.job_id, Text) == import_id
        )
        async with database.engine.connect() as connection:
            id_range = (await connection.execute(query)).first()
        if id_range is None:
            raise NotFoundError(f"import_id: this dataset has no finished import {import_id!r}")
        conditions.append(events.c.id.between(*id_range))
        impression_conditions.append(impressions.c.import_id == int(import_id))
        if event_id is None and before is None:  # an undo: its options may have been the mistake
            profile = delete(read_profiles).filter_by(dataset_id=dataset_id, job_id=int(import_id))
            async with database.engine.begin() as connection:
                await connection.execute(profile)
    if before is not None:
        conditions.append(events.c.time < before)
        impression_conditions.append(impressions.c.time < before)
    deleted_count = await delete_events(database, dataset_id, *conditions)
    return deleted_count + await delete_impressions(database, dataset_id, *impression_conditions)


async def insert_batches(
    connection: RawConnection, name: str, batches: list[EventBatch]
) -> list[Receipt]:
    """Inserts the batches into the dataset `name`, in the caller's transaction.

    Returns the accepted and duplicate counts of each batch.

    Raises:
        NotFoundError: The dataset does not exist.
        BatchItemError: A batch has an invalid timestamp or reuses an `event_id`.
    """
    dataset = await connection.fetchrow(_LOCK_DATASET, name)
    if dataset is None:
        raise create_unknown_dataset_error(name)
    events = [event for batch in batches for event in batch.events]
    timestamps = _resolve_timestamps(batches, ZoneInfo(dataset["timezone"] or "UTC"))
    batch_starts = [0, *accumulate(len(batch.events) for batch in batches)]
    rows: Sequence[int] = range(len(events))
    skipped_rows: list[int] = []
    if impression_rows := await _find_impression_rows(connection, dataset["id"], events):
        arguments = events, timestamps, impression_rows
        skipped_rows = await _insert_impressions(connection, dataset["id"], *arguments)
        rows = sorted(set(rows).difference(impression_rows))
        events, timestamps = [events[row] for row in rows], [timestamps[row] for row in rows]
    if events and (skipped := await _insert_events(connection, dataset["id"], events, timestamps)):
        checked_rows = [
            index
            for index in skipped
            if not batches[bisect_right(batch_starts, rows[index]) - 1].ignores_conflicts
        ]
        if conflict := await _find_first_conflict(
            connection, dataset["id"], events, timestamps, checked_rows
        ):
            row, field = rows[conflict[0]], conflict[1]
            position = bisect_right(batch_starts, row) - 1
            raise BatchItemError(
                position,
                _create_conflict_error(batches[position], row - batch_starts[position], field),
            )
        skipped_rows = sorted([*skipped_rows, *(rows[index] for index in skipped)])
    receipts = []
    for start, stop in pairwise(batch_starts):
        duplicate_count = bisect_left(skipped_rows, stop) - bisect_left(skipped_rows, start)
        receipts.append(
            Receipt(accepted=stop - start - duplicate_count, duplicates=duplicate_count)
        )
    return receipts


async def _insert_events(
    connection: RawConnection, dataset_id: int, events: list[Event], timestamps: list[float]
) -> list[int]:
    """Returns the rows that were not inserted."""
    needs_check = any(event.event_id is None and event.timestamp is not None for event in events)
    statement = _INSERT_CHECKED if needs_check else _INSERT_UNCHECKED
    [(last_id, inserted_ids)] = await connection.fetch(
        statement, dataset_id, *_to_columns(events, timestamps)
    )
    if len(inserted_ids) == len(events):
        return []
    inserted_rows = {inserted_id - last_id - 1 for inserted_id in inserted_ids}
    return [row for row in range(len(events)) if row not in inserted_rows]


async def _find_impression_rows(
    connection: RawConnection, dataset_id: int, events: list[Event]
) -> list[int]:
    event_types = {event.event_type for event in events}
    spellings = {t for t in event_types if t and normalize_event_type(t) == IMPRESSION_TYPE}
    if not spellings:
        return []
    query = "SELECT settings::text FROM datasets WHERE id = $1"
    settings = DatasetSettings.model_validate_json(await connection.fetchval(query, dataset_id))
    if not settings.is_impression(IMPRESSION_TYPE):
        return []
    return [row for row, event in enumerate(events) if event.event_type in spellings]


async def _insert_impressions(
    connection: RawConnection,
    dataset_id: int,
    events: list[Event],
    timestamps: list[float],
    rows: list[int],
) -> list[int]:
    """Inserts `rows` of `events`, and returns those that are duplicates."""
    selected = [events[row] for row in rows]
    columns = ImpressionColumns(
        [event.user_id for event in selected],
        [event.item_id for event in selected],
        [timestamps[row] for row in rows],
        [event.event_id for event in selected],
        [event.recommendation_id for event in selected],
    )
    inserted = set(await insert_impressions(connection, dataset_id, columns))
    counts = Counter(columns.item_ids[index] for index in inserted)
    await count_impressions(connection, dataset_id, counts)
    return [row for index, row in enumerate(rows) if index not in inserted]


def _resolve_timestamps(batches: list[EventBatch], zone: ZoneInfo) -> list[float]:
    """Events without a timestamp get consecutive microseconds from now, so none is a duplicate."""
    microseconds = time.time_ns() // 1000
    now = microseconds / 1e6
    timestamps = []
    for position, batch in enumerate(batches):
        for row, event in enumerate(batch.events):
            try:
                timestamp = event.parse_timestamp(zone, now)
            except InputError as error:
                location = ("body", row, "timestamp") if batch.is_array else ("body", "timestamp")
                detail = {"type": "value_error", "loc": location, "msg": str(error)}
                raise BatchItemError(position, RequestValidationError([detail])) from error
            if timestamp is None:
                microseconds += 1
                timestamp = microseconds / 1e6
            timestamps.append(timestamp)
    return timestamps


def _to_columns(events: list[Event], timestamps: list[float]) -> tuple[object, ...]:
    return (
        [event.user_id for event in events],
        [event.item_id for event in events],
        timestamps,
        [event.event_type or DEFAULT_EVENT_TYPE for event in events],
        [event.rating for event in events],
        [to_json(event.context).decode() if event.context else None for event in events],
        [event.event_id for event in events],
        [event.recommendation_id for event in events],
        [event.order_id for event in events],
        [event.value for event in events],
        [event.timestamp is not None for event in events],
    )


async def _find_first_conflict(
    connection: RawConnection,
    dataset_id: int,
    events: list[Event],
    timestamps: list[float],
    skipped_rows: list[int],
) -> tuple[int, str | None] | None:
    """Returns the first skipped row that is not a duplicate, and its differing field.

    The field is None if the row's generated timestamp collided with a stored event.
    """
    for row in skipped_rows:
        if events[row].event_id is None and events[row].timestamp is None:
            return row, None
    rows = [row for row in skipped_rows if events[row].event_id is not None]
    if not rows:
        return None
    columns = _to_columns([events[row] for row in rows], [timestamps[row] for row in rows])
    conflict = await connection.fetchrow(_FIRST_CONFLICT, dataset_id, *columns)
    return (rows[conflict[0]], conflict[1]) if conflict else None


def _create_conflict_error(batch: EventBatch, row: int, field: str | None) -> Exception:
    if field is None:
        # Only clock skew between replicas can give two equal events the same generated timestamp.
        return UnavailableError("The generated timestamp collides with an equal event; retry")
    prefix = f"Row {row}: " if batch.is_array else ""
    return ConflictError(
        f"{prefix}event_id {batch.events[row].event_id!r} is already used by an event "
        f"with a different {field}; nothing was stored"
    )
