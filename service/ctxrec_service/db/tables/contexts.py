"""The table of cached context factor profiles."""

from sqlalchemy import JSON, BigInteger, Column, DateTime, Double, Table, Text, func

from ctxrec_service.db.tables.datasets import create_dataset_id_column
from ctxrec_service.db.tables.metadata import metadata

context_profiles = Table(
    "context_profiles",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("factor", Text(collation="C"), primary_key=True),
    Column("top_items", Double, primary_key=True),
    # The dataset's state when the profile was computed.
    Column("revision", BigInteger, nullable=False),
    Column("events", BigInteger, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("profile", JSON, nullable=False),
    Column("computed_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
)
