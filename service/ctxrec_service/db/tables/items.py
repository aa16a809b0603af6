"""Tables of catalogue items, revisions and snapshots."""

from sqlalchemy import (
    BigInteger,
    Column,
    DateTime,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    func,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

from ctxrec_service.db.tables.datasets import create_dataset_id_column
from ctxrec_service.db.tables.metadata import metadata

# Writers hold this row's lock until they commit, so revisions rise in commit order.
catalogues = Table(
    "catalogues",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("revision", BigInteger, nullable=False),
    # Tombstones up to this revision have been pruned, so an older cached catalogue must be
    # reloaded.
    Column("pruned_revision", BigInteger, nullable=False, server_default="0"),
)

# A deleted item remains as a tombstone for a time, so that incremental loads see the deletion.
items = Table(
    "items",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("item_id", Text(collation="C"), primary_key=True),
    # The fields of `ctxrec.data.catalogue.Item` that have been set.
    Column("document", JSONB, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("created_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    Column("deleted_at", DateTime(timezone=True)),
    Index("items_by_revision", "dataset_id", "revision"),
    Index(
        "items_by_embedding_length",
        "dataset_id",
        text("jsonb_array_length(document -> 'embedding')"),
        postgresql_where=text("jsonb_typeof(document -> 'embedding') = 'array'"),
    ),
    Index("items_deleted", "deleted_at", postgresql_where=text("deleted_at IS NOT NULL")),
)

# Derived from `items`. The chunks form the file that `Catalogue.save` writes.
catalogue_snapshots = Table(
    "catalogue_snapshots",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("revision", BigInteger, nullable=False),
    Column("format", Integer, nullable=False),
    Column("item_count", Integer, nullable=False),
)

catalogue_snapshot_chunks = Table(
    "catalogue_snapshot_chunks",
    metadata,
    Column(
        "dataset_id",
        ForeignKey(catalogue_snapshots.c.dataset_id, ondelete="CASCADE"),
        primary_key=True,
    ),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
