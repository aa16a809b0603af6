"""Matches the rows in the table `staged` with the events that were stored outside this import.

Context and values are not compared. A row may complete its stored event with an order id or a
value, or change its type from a purchase to a reversal. Those corrections are buffered in a
scratch table, so that no stored event is locked before the import publishes.
"""

import re
from typing import NamedTuple

import asyncpg
import pyarrow as pa

from ctxrec.data.event_types import REVERSAL_TYPES, normalize_event_type
from ctxrec.io.column_aliases import get_column_key
from ctxrec.io.reader import Reader
from ctxrec.io.reversals import PURCHASE_TYPE_PATTERN
from ctxrec_service.datasets.aliases import build_resolve_user_sql
from ctxrec_service.datasets.changes import IMPORT_ID_BLOCK_SIZE
from ctxrec_service.db.database import RawConnection
from ctxrec_service.db.scratch import create_scratch_table, resolve_scratch_tables
from ctxrec_service.interactions.identity import (
    FROM_SAME_EVENT_ID,
    INCOMING_TYPE,
    SAME_KEY,
    SAME_TYPE,
    STORED_TYPE,
    build_differing_field_sql,
)

_CORRECTION_COLUMNS = """
    id bigint PRIMARY KEY, order_id text COLLATE "C", event_type text COLLATE "C", value float8"""
# $2 matches the types of an order line that is not reversed, and $3 are the reversal types.
_ARE_ORDER_STATES = f"""(
    ({INCOMING_TYPE} = ANY($3) AND ({STORED_TYPE} ~ $2 OR {STORED_TYPE} = ANY($3)))
    OR ({STORED_TYPE} = ANY($3) AND {INCOMING_TYPE} ~ $2))"""
# $4 is the import's first event id, and $5 the context key under which the order column may be
# stored. A stored event takes one correction: other rows stay staged for the next round.
_MATCH_ROWS = f"""
    WITH pairs AS (
        SELECT incoming.id AS incoming_id, incoming.order_id, incoming.event_type, incoming.value,
               best_match.*
        FROM scratch.staged incoming, LATERAL (
            SELECT stored.id, stored.event_type AS stored_type, is_reversal,
                   is_reversal OR (incoming.order_id IS NOT NULL AND stored_order IS NULL)
                       OR (incoming.value IS NOT NULL
                           AND coalesce((correction).value, stored.value) IS NULL)
                       AS is_correction
            FROM events stored, LATERAL (
                SELECT (SELECT c FROM scratch.corrections c WHERE c.id = stored.id) AS correction
                OFFSET 0
            ) buffered, LATERAL (
                SELECT coalesce((correction).order_id, stored.order_id, stored.context ->> $5)
                           AS stored_order,
                       {SAME_TYPE}
                           OR incoming.event_type IS NOT DISTINCT FROM (correction).event_type
                           AS same_type OFFSET 0
            ) corrected, LATERAL (
                SELECT NOT same_type AND {INCOMING_TYPE} = ANY($3) AS is_reversal,
                       stored_order IN (incoming.order_id, incoming.order_id || '.0') AS same_order
            ) compared
            WHERE {SAME_KEY} AND stored.id - $4 NOT BETWEEN 0 AND {IMPORT_ID_BLOCK_SIZE - 1}
                AND same_order IS NOT false
                AND (same_type OR (correction IS NULL AND {_ARE_ORDER_STATES}
                                   AND (is_reversal OR same_order)))
            ORDER BY same_type DESC, same_order DESC NULLS LAST, stored.id LIMIT 1) best_match
    ), winners AS (
        SELECT DISTINCT ON (id) * FROM pairs WHERE id IN (SELECT id FROM pairs WHERE is_correction)
        ORDER BY id, is_correction, is_reversal, incoming_id
    ), recorded AS (
        INSERT INTO scratch.corrections AS corrections
        SELECT id, order_id, CASE WHEN is_reversal THEN event_type ELSE stored_type END, value
        FROM winners
        ON CONFLICT (id) DO UPDATE SET order_id = coalesce(corrections.order_id, excluded.order_id),
                                       value = coalesce(corrections.value, excluded.value)
    ), matched AS (
        SELECT incoming_id FROM pairs WHERE NOT is_correction
        UNION SELECT incoming_id FROM winners
    ), removed AS (DELETE FROM scratch.staged WHERE id IN (TABLE matched))
    SELECT (SELECT count(*) FROM matched), (SELECT count(*) FROM pairs)"""
# $4 is the time of rows without a timestamp. An event_id with the prefix $5 was generated from a
# line of this file, so its stored event is that row, however it was parsed.
_DIFFERING_FIELD = build_differing_field_sql(
    "incoming.time <> $4", f"({SAME_TYPE} OR {_ARE_ORDER_STATES})", "true"
)
_FIND_CONFLICTS = f"""
    SELECT incoming.id, field FROM scratch.staged incoming, LATERAL (
        SELECT {_DIFFERING_FIELD} AS field {FROM_SAME_EVENT_ID}) compared
    WHERE field IS NOT NULL AND incoming.event_id IS NOT NULL
        AND (field IN ('user_id', 'item_id') OR NOT starts_with(incoming.event_id, $5))"""
# The lateral subquery keeps the planner on the primary key, though `corrections` has no statistics.
_APPLY_CORRECTIONS = """
    WITH updated AS (
        UPDATE events
        SET order_id = coalesce(events.order_id, c.order_id), event_type = c.event_type,
            value = coalesce(events.value, c.value)
        FROM scratch.corrections c, LATERAL (
            SELECT ctid, event_type, value FROM events WHERE dataset_id = $1 AND id = c.id OFFSET 0
        ) previous
        WHERE events.ctid = previous.ctid
        RETURNING (previous.event_type, previous.value) IS DISTINCT FROM
                  (events.event_type, events.value) AS has_changed)
    SELECT coalesce(bool_or(has_changed), false) FROM updated"""
_HAS_EVENTS = """
    SELECT event_count > 0 FROM dataset_changes WHERE dataset_id = $1
    ORDER BY revision DESC LIMIT 1"""


# Whether any user may have an event from outside the import (ids from $2) within their time span.
# The limit bounds the scan over the import's own rows; reaching it counts as an overlap.
_HAS_OVERLAP = f"""
    SELECT EXISTS (
        SELECT FROM unnest($3::text[], $4::float8[], $5::float8[])
            AS span(user_id, first_time, last_time)
        WHERE (SELECT count(*) = 16
                   OR bool_or(id - $2 NOT BETWEEN 0 AND {IMPORT_ID_BLOCK_SIZE - 1}) FROM (
            SELECT id FROM events
            WHERE dataset_id = $1 AND user_id = {build_resolve_user_sql("span.user_id")}
                AND time BETWEEN first_time AND last_time ORDER BY time LIMIT 16) nearby))"""


class MatchRule(NamedTuple):
    """The normalized types that are states of one order line, and the order column's key."""

    purchase_pattern: str
    reversal_types: list[str]
    order_key: str | None


def get_match_rule(reader: Reader, default_type: str) -> MatchRule:
    """Returns the rule for the reader's current column mapping.

    A return that the type column states is a separate event, not a state of a purchase.
    """
    mapping = reader.plan.mapping
    order_key = get_column_key(mapping["order_id"]) if "order_id" in mapping else None
    if "event_type" in mapping and not reader.has_inferred_reversals:
        return MatchRule("", [], order_key)
    pattern = f"{PURCHASE_TYPE_PATTERN}|^{re.escape(normalize_event_type(default_type))}$"
    return MatchRule(pattern, sorted(REVERSAL_TYPES), order_key)


async def remove_matched_rows(connection: RawConnection, statement: str, *arguments: object) -> int:
    """Repeats `statement` until it removes every staged row that it pairs with a stored event.

    `statement` returns its counts of removed and paired rows. Returns the total removed.
    """
    removed_count, statement = 0, resolve_scratch_tables(connection, statement)
    while True:
        [(matched_count, pair_count)] = await connection.fetch(statement, *arguments)
        removed_count += int(matched_count)
        if matched_count == pair_count:
            return removed_count


class EventMatcher:
    """Finds the duplicates and conflicts of one import, within its transaction."""

    def __init__(self, dataset_id: int, first_event_id: int) -> None:
        self._dataset_id = dataset_id
        self._first_event_id = first_event_id
        self._has_corrections_table = False

    async def may_overlap(
        self, connection: RawConnection, events: pa.RecordBatch, *, at_any_time: bool
    ) -> bool:
        """False if no row can match a stored event. It costs one index probe per user.

        `at_any_time` says that a row may match an event with a different time.
        """
        if not await connection.fetchval(_HAS_EVENTS, self._dataset_id):
            return False
        if at_any_time:
            return True
        timestamped = pa.table(events.select(["user_id", "timestamp"])).drop_null()
        spans = timestamped.group_by("user_id", use_threads=False).aggregate(
            [("timestamp", "min"), ("timestamp", "max")]
        )
        columns = (
            spans[name].to_pylist() for name in ("user_id", "timestamp_min", "timestamp_max")
        )
        return bool(
            await connection.fetchval(
                _HAS_OVERLAP, self._dataset_id, self._first_event_id, *columns
            )
        )

    async def remove_duplicates(self, connection: RawConnection, rule: MatchRule) -> int:
        """Deletes the staged rows that match a stored event, and returns their number."""
        if not self._has_corrections_table:
            await create_scratch_table(connection, "corrections", _CORRECTION_COLUMNS)
            self._has_corrections_table = True
        arguments = (
            self._dataset_id,
            rule.purchase_pattern,
            rule.reversal_types,
            self._first_event_id,
            rule.order_key,
        )
        return await remove_matched_rows(connection, _MATCH_ROWS, *arguments)

    async def find_conflicts(
        self, connection: RawConnection, rule: MatchRule, import_time: float, file_digest: str
    ) -> list[asyncpg.Record]:
        """Returns the id of each staged row that reuses an `event_id`, and the differing field."""
        type_arguments = rule.purchase_pattern, rule.reversal_types
        statement = resolve_scratch_tables(connection, _FIND_CONFLICTS)
        return await connection.fetch(
            statement, self._dataset_id, *type_arguments, import_time, f"{file_digest}-"
        )

    async def apply_corrections(self, connection: RawConnection) -> bool:
        """Updates the stored events. Returns whether the type or the value of any has changed."""
        if not self._has_corrections_table:
            return False
        statement = resolve_scratch_tables(connection, _APPLY_CORRECTIONS)
        return bool(await connection.fetchval(statement, self._dataset_id))
