"""Tables of models, their versions, and the arrays that versions share."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Identity,
    Integer,
    LargeBinary,
    Table,
    Text,
    UniqueConstraint,
    func,
)

from ctxrec_service.db.tables.datasets import create_dataset_id_column
from ctxrec_service.db.tables.metadata import metadata

DEFAULT_MODEL = "default"

# A trigger on `datasets` adds each dataset's default model.
models = Table(
    "models",
    metadata,
    Column("id", Integer, Identity(), primary_key=True),
    create_dataset_id_column(),
    Column("name", Text(collation="C"), nullable=False),
    # The version that serves requests.
    Column("live_id", BigInteger),
    # Incremented by a PUT, rollback or purge, which the next response must reflect. After an
    # automatic build, the previous version may serve while the new one loads.
    Column("release", BigInteger, nullable=False, server_default="0"),
    # The highest version number assigned so far.
    Column("last_number", Integer, nullable=False, server_default="0"),
    # Set by a rollback. It disables automatic builds until the next PUT.
    Column("pinned", Boolean, nullable=False, server_default="false"),
    # Whether new versions must pass the promotion gate.
    Column("gated", Boolean, nullable=False, server_default="false"),
    # Separate columns, so that an automatic build of the old config does not hide a failed PUT.
    Column("request_error", Text),
    Column("rebuild_error", Text),
    # The count of consecutive failed automatic builds, and when the next may start.
    Column("failures", Integer, nullable=False, server_default="0"),
    Column("retry_at", DateTime(timezone=True)),
    UniqueConstraint("dataset_id", "name"),
)

# Rows are immutable. `ctxrec_service.models.repository.VersionMetadata` explains the columns. `key`
# is a column's name in Python.
model_versions = Table(
    "model_versions",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("model_id", ForeignKey(models.c.id, ondelete="CASCADE"), nullable=False),
    Column("number", Integer, nullable=False),
    Column("kind", Text, nullable=False),
    Column("config", JSON, nullable=False),
    Column("summary", JSON, nullable=False),
    Column("manifest", JSON, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("events", BigInteger, nullable=False),
    Column("highest_event_id", BigInteger, nullable=False),
    Column("data_through", Double),
    Column("build_seconds", Double, nullable=False),
    Column("tables_number", Integer, nullable=False),
    Column("tables_revision", BigInteger, nullable=False),
    Column("tables_events", BigInteger, nullable=False),
    Column("read_revision", BigInteger, nullable=False),
    Column("rest_until", DateTime(timezone=True), key="next_rebuild_at", nullable=False),
    Column("learnt_events", BigInteger, key="training_event_count", nullable=False),
    Column("learnt_settings", JSON, key="training_settings", nullable=False),
    Column("relearn_at", DateTime(timezone=True), key="next_training_at", nullable=False),
    Column("configured_at", DateTime(timezone=True), nullable=False),
    Column(
        "created_at", DateTime(timezone=True), nullable=False, server_default=func.clock_timestamp()
    ),
    UniqueConstraint("model_id", "number"),
)

model_arrays = Table(
    "model_arrays",
    metadata,
    Column("model_id", ForeignKey(models.c.id, ondelete="CASCADE"), primary_key=True),
    Column("digest", Text(collation="C"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
