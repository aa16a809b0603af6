"""Tables of traffic splits and impression counts."""

from sqlalchemy import BigInteger, Column, DateTime, Integer, Table, Text, func
from sqlalchemy.dialects.postgresql import JSONB

from ctxrec_service.db.tables.datasets import create_dataset_id_column
from ctxrec_service.db.tables.metadata import metadata

# A dataset's latest split. Once it has ended, `shares` is empty.
traffic_splits = Table(
    "traffic_splits",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("shares", JSONB, nullable=False),
    Column("started_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    # `started_at` in Unix milliseconds; 0 for a split that predates this column.
    Column("split_id", BigInteger, nullable=False, server_default="0"),
)

# Impression counts. `hour` is hours since the Unix epoch. `split_id` identifies the dataset's
# latest split when the list was served, regardless of `traffic`.
served_lists = Table(
    "served_lists",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("hour", Integer, primary_key=True),
    Column("model", Text(collation="C"), primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("traffic", Text(collation="C"), primary_key=True),
    Column("cohort", Integer, primary_key=True),
    Column("split_id", BigInteger, primary_key=True, server_default="0"),
    # Empty for a request that names no scenario.
    Column("scenario", Text(collation="C"), primary_key=True, server_default=""),
    Column("lists", BigInteger, nullable=False),
)
