"""Tables of datasets, their changes and their stored statistics."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    DateTime,
    ForeignKey,
    Identity,
    Integer,
    Table,
    Text,
    func,
)
from sqlalchemy.dialects.postgresql import JSONB

from ctxrec_service.db.tables.metadata import metadata

# Ids are never reused, so a dataset recreated under the same name inherits no rows or caches.
datasets = Table(
    "datasets",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    Column("name", Text(collation="C"), nullable=False, unique=True),
    Column("settings", JSONB, nullable=False, server_default="{}"),
    Column("settings_revision", BigInteger, nullable=False, server_default="0"),
    # Event ids up to this one are reserved for imports.
    Column("reserved_event_id", BigInteger, nullable=False, server_default="0"),
    Column("created_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
)

# Deleted datasets that still have events, whose ids are at least `next_event_id`.
deleted_datasets = Table(
    "deleted_datasets",
    metadata,
    Column("dataset_id", Integer, primary_key=True, autoincrement=False),
    Column("next_event_id", BigInteger, nullable=False, server_default="0"),
)


def create_dataset_id_column(*, primary_key: bool = False) -> Column[int]:
    """Returns a `dataset_id` foreign key with ON DELETE CASCADE."""
    foreign_key = ForeignKey(datasets.c.id, ondelete="CASCADE")
    return Column("dataset_id", Integer, foreign_key, nullable=False, primary_key=primary_key)


# The newest row holds the dataset's running totals. Appending them, rather than updating one
# row, keeps writes fast while a build's long snapshot stops PostgreSQL pruning old row versions.
dataset_changes = Table(
    "dataset_changes",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("revision", BigInteger, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("first_event_id", BigInteger),
    Column("last_event_id", BigInteger),
    Column("highest_event_id", BigInteger, nullable=False),
    Column("event_count", BigInteger, nullable=False),
    Column(
        "created_at", DateTime(timezone=True), nullable=False, server_default=func.clock_timestamp()
    ),
)

# The rows of `items` and of `users` that have ever been created or changed.
attribute_writes = Table(
    "attribute_writes",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("resource", Text, primary_key=True),
    Column("row_count", BigInteger, nullable=False),
)

dataset_stats = Table(
    "dataset_stats",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("stats", JSON, nullable=False),
    Column("computed_at", DateTime(timezone=True), nullable=False),
)
