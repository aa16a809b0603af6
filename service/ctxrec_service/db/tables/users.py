"""Tables of user attributes and of merged users."""

from sqlalchemy import BigInteger, Column, Index, Table, Text
from sqlalchemy.dialects.postgresql import JSONB

from ctxrec_service.db.tables.datasets import create_dataset_id_column
from ctxrec_service.db.tables.metadata import metadata

users = Table(
    "users",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("user_id", Text(collation="C"), primary_key=True),
    Column("attributes", JSONB, nullable=False),
)

# A `user_id` here is never itself an alias, so one lookup resolves any id.
user_aliases = Table(
    "user_aliases",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("alias", Text(collation="C"), primary_key=True),
    Column("user_id", Text(collation="C"), nullable=False),
    Column("revision", BigInteger, nullable=False),
    Index("user_aliases_by_user", "user_id", "dataset_id"),
)
