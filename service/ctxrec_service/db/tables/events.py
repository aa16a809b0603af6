"""The table of events, and the index of their times."""

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    Index,
    Integer,
    PrimaryKeyConstraint,
    Table,
    Text,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

from ctxrec_service.db.tables.datasets import create_dataset_id_column
from ctxrec_service.db.tables.metadata import metadata

# The `context_digest` of an event whose context came from an import's extra columns, or is empty.
NO_CONTEXT_DIGEST = 0


def build_key_digest(prefix: str = "") -> str:
    """Returns SQL that hashes the fields, besides user and time, that duplicates share."""
    return f"""
        hashtextextended({prefix}item_id,
        hashtextextended(coalesce({prefix}event_id, ''),
        hashtextextended(coalesce({prefix}recommendation_id, ''),
        hashfloat8extended(coalesce({prefix}rating, 'NaN'), 0))))"""


def build_context_digest(prefix: str = "") -> str:
    """Returns SQL that hashes the context that identified an event when it was stored."""
    current = f"hashtextextended({prefix}context::text, 0)"
    return f"coalesce({prefix}context_digest, {current}, {NO_CONTEXT_DIGEST})"


# With user and time, the two digests identify an event. So one index orders a user's history,
# rejects exact duplicates, and finds the candidates for inexact ones by its prefix.
VARIANT_DIGEST = f"""
    hashtextextended(event_type,
    hashtextextended(coalesce(order_id, ''), {build_context_digest()}))"""

events = Table(
    "events",
    metadata,
    # Arrival order within the dataset.
    Column("id", BigInteger, nullable=False),
    # Unix seconds, rounded to the microsecond.
    Column("time", Double, nullable=False),
    Column("rating", Double),
    # No foreign key: its check would run once per imported row.
    Column("dataset_id", Integer, nullable=False),
    Column("user_id", Text(collation="C"), nullable=False),
    Column("item_id", Text(collation="C"), nullable=False),
    Column("event_type", Text(collation="C"), nullable=False),
    Column("context", JSONB),
    Column("event_id", Text(collation="C")),
    Column("recommendation_id", Text(collation="C")),
    Column("order_id", Text(collation="C")),
    # Null while it is the hash of `context`; see `build_context_digest`.
    Column("context_digest", BigInteger),
    # Not part of the event's identity.
    Column("value", Double),
    PrimaryKeyConstraint("dataset_id", "id"),
    Index(
        "events_by_user",
        "dataset_id",
        "user_id",
        "time",
        text(build_key_digest()),
        text(VARIANT_DIGEST),
        unique=True,
    ),
    Index(
        "events_by_event_id",
        "dataset_id",
        "event_id",
        unique=True,
        postgresql_where=text("event_id IS NOT NULL"),
    ),
    Index(
        "events_by_recommendation",
        "dataset_id",
        "time",
        postgresql_where=text("recommendation_id IS NOT NULL"),
    ),
)

# A lower bound on the times in each block of event ids; see `datasets/retention.py`.
event_blocks = Table(
    "event_blocks",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("first_event_id", BigInteger, primary_key=True),
    Column("min_time", Double, nullable=False),
)

# The dataset revision that `event_blocks` covers.
event_block_revisions = Table(
    "event_block_revisions",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("revision", BigInteger, nullable=False),
)
