"""The table of API keys."""

from sqlalchemy import Column, DateTime, LargeBinary, Table, Text, func
from sqlalchemy.dialects.postgresql import JSONB

from ctxrec_service.db.tables.metadata import metadata

api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text(collation="C"), primary_key=True),
    Column("digest", LargeBinary, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("scope", Text, nullable=False),
    # A name, not an id, so that keys survive when `default` is deleted and recreated. A trigger
    # deletes the keys of any other deleted dataset.
    Column("dataset", Text(collation="C")),
    Column("created_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    # Both are null unless the scope is `public`.
    Column("public_options", JSONB(none_as_null=True)),
    Column("token_secret", Text),
)
