"""Corrects imported events whose rows the reader now maps to a different type, rating or time.

Release 0.1.0 stored a record kind such as `interaction` as the event type, kept `Credit Note` as a
type, dropped ratings in an event value column, and did not read dates in three columns. When such
a row is imported again, it is a duplicate and its values replace those of the stored event.
As in `matching`, the corrections are buffered in a scratch table until the import publishes.
"""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.data.event_types import REVERSAL_TYPES, normalize_event_types
from ctxrec.data.settings import DEFAULT_EVENT_TYPE
from ctxrec.io.column_aliases import EVENT_ALIASES, get_column_key, normalize_name
from ctxrec.io.options import ReadOptions
from ctxrec.io.reader import Reader, open_reader
from ctxrec.io.shared_file import SharedFile
from ctxrec_service.datasets.aliases import build_resolve_user_sql
from ctxrec_service.db.database import RawConnection
from ctxrec_service.db.scratch import create_scratch_table, resolve_scratch_tables
from ctxrec_service.db.sql_text import parse_row_count
from ctxrec_service.db.tables.events import build_key_digest
from ctxrec_service.imports.matching import MatchRule, remove_matched_rows
from ctxrec_service.interactions.identity import (
    INCOMING_TYPE,
    SAME_KEY,
    SAME_TYPE,
    STORED_TYPE,
    build_normalized_type_sql,
)

_REMAPPED_COLUMNS = """
    id bigint PRIMARY KEY, time float8, event_type text COLLATE "C", rating float8,
    event_id text COLLATE "C", order_id text COLLATE "C", value float8"""

# Parameters of _MATCH_ROWS: $1 the dataset, $2 to $5 the fields of RemapRule, $6 the order column's
# context key, $7 the inferred reversal types, $8 the time of rows without a timestamp, $9 the
# prefix of generated event ids, $10 the batch's line numbers, and $11 its first id.
_CANDIDATES = f"""
    SELECT stored.* FROM events stored, (
        SELECT incoming.item_id, incoming.event_id, incoming.recommendation_id,
               CASE WHEN $4::text IS NULL THEN incoming.rating END AS rating) previous
    WHERE incoming.event_id IS NULL AND stored.dataset_id = $1
        AND stored.user_id = {build_resolve_user_sql("incoming.user_id")}
        AND stored.time = incoming.time
        AND {build_key_digest("stored.")} = {build_key_digest("previous.")}
    UNION ALL
    SELECT * FROM events WHERE dataset_id = $1 AND event_id = coalesce(incoming.event_id,
        CASE WHEN $5::bool THEN $9::text || ($10::bigint[])[incoming.id - $11::bigint + 1] END)"""
# In the next two conditions, a column that was stored as context must agree with the row.
_HAS_PREVIOUS_TYPE = f"""(
    ({STORED_TYPE} = ANY($2::text[])
     AND ({build_normalized_type_sql("(stored.context ->> $3::text)")} = {INCOMING_TYPE}
          OR {INCOMING_TYPE} = ANY($7::text[])) IS NOT false)
    OR ({STORED_TYPE} ~ '^credit.?(note|memo)$' AND incoming.event_type = 'return'))"""
_LACKS_RATING = r"""(
    $4 IS NOT NULL AND stored.rating IS NULL AND incoming.rating IS NOT NULL
    AND (substring(stored.context ->> $4 FROM '^-?[0-9]+(?:\.[0-9]+)?$')::float8 = incoming.rating)
        IS NOT false)"""
# An import's own time has microseconds, and a date in three columns has whole seconds.
_HAS_IMPORT_TIME = """(
    $5 AND stored.time <> incoming.time
    AND (incoming.event_id IS NULL OR stored.time <> floor(stored.time)))"""
# A stored event takes one correction: other rows stay staged for the next round. A stored event
# that equals one of the row's `variants` belongs to that variant, and a posted event to no row.
_MATCH_ROWS = f"""
    WITH pairs AS (
        SELECT incoming.id AS incoming_id, incoming.event_type, incoming.rating, incoming.event_id,
               incoming.order_id, incoming.value, best_match.*
        FROM (
            SELECT *, array_agg((event_type, rating)::text)
                          OVER (PARTITION BY user_id, item_id, time, event_id) AS variants
            FROM scratch.staged
        ) incoming, LATERAL (
            SELECT stored.id, (correction).id IS NOT NULL AS is_repeat,
                   CASE WHEN has_import_time THEN incoming.time ELSE stored.time END AS time
            FROM ({_CANDIDATES}) stored, LATERAL (
                SELECT (SELECT r FROM scratch.remapped r WHERE r.id = stored.id) AS correction,
                       coalesce(stored.order_id, stored.context ->> $6::text) AS stored_order,
                       {SAME_TYPE} AS same_type, {_HAS_PREVIOUS_TYPE} AS has_previous_type,
                       {_LACKS_RATING} AS lacks_rating, {_HAS_IMPORT_TIME} AS has_import_time
                OFFSET 0) compared
            WHERE stored.user_id IN (incoming.user_id, {build_resolve_user_sql("incoming.user_id")})
                AND stored.item_id = incoming.item_id
                AND stored.recommendation_id IS NOT DISTINCT FROM incoming.recommendation_id
                AND (stored_order IN (incoming.order_id, incoming.order_id || '.0')) IS NOT false
                AND (incoming.time IN (stored.time, $8::float8) OR has_import_time)
                AND (same_type OR has_previous_type
                     OR (has_import_time AND {INCOMING_TYPE} = ANY($7)))
                AND (stored.rating IS NOT DISTINCT FROM incoming.rating OR lacks_rating)
                AND (has_import_time OR ((NOT same_type OR lacks_rating)
                     AND (stored.event_type, stored.rating)::text <> ALL(incoming.variants)))
                AND ((correction).id IS NULL
                     OR ((correction).event_type, (correction).rating, (correction).order_id)
                        IS NOT DISTINCT FROM
                        (incoming.event_type, incoming.rating, incoming.order_id))
                AND EXISTS (SELECT FROM imports WHERE imports.dataset_id = $1
                            AND stored.id BETWEEN first_event_id AND last_event_id OFFSET 0)
            ORDER BY is_repeat, stored.id LIMIT 1) best_match
        WHERE (cardinality($2) > 0 OR $4 IS NOT NULL OR $5 OR incoming.event_type = 'return')
          AND NOT EXISTS (
            SELECT FROM events stored WHERE {SAME_KEY} AND {SAME_TYPE}
                AND (stored.order_id = incoming.order_id) IS NOT false OFFSET 0)
    ), winners AS (
        SELECT DISTINCT ON (id) * FROM pairs WHERE NOT is_repeat ORDER BY id, incoming_id
    ), recorded AS (
        INSERT INTO scratch.remapped
        SELECT id, time, event_type, rating, event_id, order_id, value FROM winners
    ), matched AS (
        SELECT incoming_id FROM pairs WHERE is_repeat UNION SELECT incoming_id FROM winners
    ), removed AS (DELETE FROM scratch.staged WHERE id IN (TABLE matched))
    SELECT (SELECT count(*) FROM matched), (SELECT count(*) FROM pairs)"""
# DELETE and INSERT, because UPDATE has no ON CONFLICT for an event that has become a duplicate.
# The lateral subquery keeps the planner on the primary key, though `remapped` has no statistics.
_APPLY_CORRECTIONS = """
    WITH deleted AS (
        DELETE FROM events USING scratch.remapped r, LATERAL (
            SELECT ctid FROM events WHERE dataset_id = $1 AND id = r.id OFFSET 0) previous
        WHERE events.ctid = previous.ctid
        RETURNING dataset_id, r.id, user_id, item_id, r.time, r.event_type, r.rating, context,
                  r.event_id, recommendation_id, coalesce(events.order_id, r.order_id),
                  context_digest, coalesce(events.value, r.value)
    ), inserted AS (
        INSERT INTO events (dataset_id, id, user_id, item_id, time, event_type, rating, context,
                            event_id, recommendation_id, order_id, context_digest, value)
        SELECT * FROM deleted ON CONFLICT DO NOTHING RETURNING 1)
    SELECT (SELECT count(*) FROM deleted), count(*) FROM inserted"""

_REMOVE_STORED_WITHOUT_IDS = f"""
    DELETE FROM scratch.staged incoming WHERE event_id IS NOT NULL AND EXISTS (
        SELECT FROM events stored
        WHERE stored.dataset_id = $1 AND stored.time = incoming.time AND stored.event_id IS NULL
            AND stored.user_id = {build_resolve_user_sql("incoming.user_id")}
            AND stored.item_id = incoming.item_id AND {SAME_TYPE} OFFSET 0)"""


class RemapRule(NamedTuple):
    """How the stored events of a batch may differ from its rows."""

    record_kinds: list[str]
    """The normalized values of the record kind column, which may be stored as event types."""
    type_key: str | None
    """The context key under which the event type column may be stored."""
    rating_key: str | None
    """The context key of the event value column, if the ratings come from one."""
    has_date_parts: bool


def read_record_kinds(
    source: SharedFile, reader: Reader, options: ReadOptions, timezone: str
) -> list[str]:
    """Returns the other normalized event types under which the file's rows may be stored.

    If `reader` skipped a type column as a record kind, this parses the file once more.
    """
    plan, aliases = reader.plan, EVENT_ALIASES["event_type"]
    if "event_type" not in plan.mapping and not options.event_type:
        # Stored as views before the layout's own type, such as `purchase`, was known.
        return [] if reader.default_event_type == DEFAULT_EVENT_TYPE else [DEFAULT_EVENT_TYPE]
    if (
        "event_type" not in plan.mapping
        or options.event_type_column
        or plan.layout
        or plan.list_column
    ):
        return []
    requested = set(map(normalize_name, options.context or ()))
    columns = {normalize_name(column): column for column in reversed(plan.columns)}
    preferred = next(columns[name] for name in aliases if name in columns.keys() - requested)
    if preferred in plan.mapping.values():
        return []
    previous_options = options.model_copy(update={"event_type_column": preferred})
    types: set[str] = set()
    with open_reader(source, previous_options, timezone=timezone) as previous_reader:
        for batch in previous_reader:
            types.update(batch.events["event_type"].unique().to_pylist())
    default_type = options.event_type or DEFAULT_EVENT_TYPE
    return sorted(normalize_event_types(types - {default_type}) - REVERSAL_TYPES)


def get_remap_rule(
    reader: Reader, events: pa.RecordBatch, options: ReadOptions, record_kinds: list[str]
) -> RemapRule | None:
    """Returns None if no row of `events` can have been stored with other values."""
    mapping = reader.plan.mapping
    type_key = get_column_key(mapping["event_type"]) if "event_type" in mapping else None
    has_event_values = (
        "rating" in mapping
        and not options.rating_column
        and normalize_name(mapping["rating"]) not in EVENT_ALIASES["rating"]
    )
    rating_key = get_column_key(mapping["rating"]) if has_event_values else None
    has_date_parts = "year" in mapping
    may_have_credit_notes = type_key and pc.equal(events["event_type"], "return").true_count
    if record_kinds or has_event_values or has_date_parts or may_have_credit_notes:
        return RemapRule(record_kinds, type_key, rating_key, has_date_parts)
    return None


class EventRemapper:
    """Finds and corrects the remapped events of one import, within its transaction."""

    def __init__(self, dataset_id: int, import_time: float, file_digest: str) -> None:
        self._dataset_id = dataset_id
        self._import_time = import_time
        self._id_prefix = f"{file_digest}-"
        self._has_table = False

    async def remove_duplicates(
        self,
        connection: RawConnection,
        rule: RemapRule,
        match_rule: MatchRule,
        lines: pa.Array,
        first_id: int,
    ) -> int:
        """Deletes the staged rows that correct a stored event, and returns their number.

        `lines` has the line number of each row of the batch, whose ids start at `first_id`.
        """
        if not self._has_table:
            await create_scratch_table(connection, "remapped", _REMAPPED_COLUMNS)
            self._has_table = True
        arguments = (
            self._dataset_id,
            *rule,
            match_rule.order_key,
            match_rule.reversal_types,
            self._import_time,
            self._id_prefix,
            lines.to_pylist() if rule.has_date_parts else [],
            first_id,
        )
        return await remove_matched_rows(connection, _MATCH_ROWS, *arguments)

    async def remove_rows_stored_without_ids(self, connection: RawConnection) -> int:
        """Deletes the staged rows that are stored without their Segment `messageId`."""
        statement = resolve_scratch_tables(connection, _REMOVE_STORED_WITHOUT_IDS)
        status = await connection.execute(statement, self._dataset_id)
        return parse_row_count(status)

    async def apply_corrections(self, connection: RawConnection) -> tuple[int, int]:
        """Returns the number of corrected events, and how many were dropped as duplicates."""
        if not self._has_table:
            return 0, 0
        [(corrected_count, stored_count)] = await connection.fetch(
            resolve_scratch_tables(connection, _APPLY_CORRECTIONS), self._dataset_id
        )
        return corrected_count, corrected_count - stored_count
