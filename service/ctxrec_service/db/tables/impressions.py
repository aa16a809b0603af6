"""Tables of `impression` events."""

from sqlalchemy import (
    BigInteger,
    Column,
    DateTime,
    Double,
    Index,
    Integer,
    PrimaryKeyConstraint,
    Table,
    Text,
    func,
    text,
)

from ctxrec_service.db.tables.datasets import create_dataset_id_column
from ctxrec_service.db.tables.metadata import metadata

impressions = Table(
    "impressions",
    metadata,
    Column("time", Double, nullable=False),
    Column("import_id", BigInteger),
    # No foreign key: its check would run once per row. Expiry removes a deleted dataset's rows.
    Column("dataset_id", Integer, nullable=False),
    Column("user_id", Text(collation="C"), nullable=False),
    Column("item_id", Text(collation="C"), nullable=False),
    Column("event_id", Text(collation="C")),
    Column("recommendation_id", Text(collation="C")),
    PrimaryKeyConstraint("dataset_id", "user_id", "time", "item_id"),
    # An expression, so that the planner never reads one user's rows through this index.
    Index("impressions_by_time", "dataset_id", text("floor(time)")),
    Index(
        "impressions_by_event_id",
        "dataset_id",
        "event_id",
        unique=True,
        postgresql_where=text("event_id IS NOT NULL"),
    ),
)

# Only the holder of the dataset's lock adds to these, so writers never wait for each other here.
impression_counts = Table(
    "impression_counts",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("item_id", Text(collation="C"), primary_key=True),
    Column("impression_count", BigInteger, nullable=False),
    Column("updated_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
)
