"""SQL conditions that compare an `incoming` event with a `stored` event of dataset $1."""

from ctxrec.data.event_types import SEPARATOR_PATTERN
from ctxrec_service.datasets.aliases import build_resolve_user_sql
from ctxrec_service.db.tables.events import (
    NO_CONTEXT_DIGEST,
    build_context_digest,
    build_key_digest,
)


def build_normalized_type_sql(event_type: str) -> str:
    """Returns the SQL equivalent of `normalize_event_type` for the expression `event_type`."""
    return (
        f"""regexp_replace(lower({event_type} COLLATE "default"), '{SEPARATOR_PATTERN}', '', 'g')"""
    )


# A prefix of the index `events_by_user`.
SAME_KEY = f"""
    stored.dataset_id = $1 AND stored.user_id = {build_resolve_user_sql("incoming.user_id")}
    AND stored.time = incoming.time
    AND {build_key_digest("stored.")} = {build_key_digest("incoming.")}"""
# The range and the ORDER BY require `events_by_event_id`, whatever the table's statistics.
FROM_SAME_EVENT_ID = """
    FROM events stored
    WHERE dataset_id = $1 AND event_id BETWEEN incoming.event_id AND incoming.event_id
    ORDER BY stored.event_id LIMIT 1"""
STORED_TYPE = build_normalized_type_sql("stored.event_type")
INCOMING_TYPE = build_normalized_type_sql("incoming.event_type")
SAME_TYPE = f"(stored.event_type = incoming.event_type OR {STORED_TYPE} = {INCOMING_TYPE})"
# Matches the current context, or the one before a key was removed.
SAME_CONTEXT = f"""(stored.context IS NOT DISTINCT FROM incoming.context
    OR {build_context_digest("stored.")}
        = coalesce(hashtextextended(incoming.context::text, 0), {NO_CONTEXT_DIGEST}))"""


def build_differing_field_sql(compare_time: str, same_type: str, same_context: str) -> str:
    """Returns SQL for the name of the first field that differs, or NULL if none does.

    Each argument is a SQL condition. Timestamps are compared only where `compare_time` is true.
    """
    return f"""CASE
        WHEN stored.user_id NOT IN (incoming.user_id, {build_resolve_user_sql("incoming.user_id")})
            THEN 'user_id'
        WHEN {compare_time} AND stored.time <> incoming.time THEN 'timestamp'
        WHEN stored.item_id <> incoming.item_id THEN 'item_id'
        WHEN NOT {same_type} THEN 'event_type'
        WHEN stored.rating IS DISTINCT FROM incoming.rating THEN 'rating'
        WHEN NOT {same_context} THEN 'context'
        WHEN stored.recommendation_id IS DISTINCT FROM incoming.recommendation_id
            THEN 'recommendation_id'
        WHEN stored.order_id <> incoming.order_id THEN 'order_id' END"""
