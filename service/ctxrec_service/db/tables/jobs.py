"""Tables of jobs and of the files that they read and write."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Identity,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    func,
    text,
)

from ctxrec_service.db.tables.datasets import datasets
from ctxrec_service.db.tables.metadata import metadata

jobs = Table(
    "jobs",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("dataset_id", ForeignKey(datasets.c.id, ondelete="CASCADE")),
    Column("kind", Text, nullable=False),
    # Jobs with the same key run one at a time, in order.
    Column("key", Text),
    Column("params", JSON, nullable=False),
    Column("status", Text, nullable=False, server_default="queued"),
    Column("progress", Double, nullable=False, server_default="0"),
    Column("result", JSON(none_as_null=True)),
    Column("error", Text),
    # Incremented at every start. Only the current attempt may commit a result.
    Column("attempt", Integer, nullable=False, server_default="0"),
    Column("failures", Integer, nullable=False, server_default="0"),
    # When a queued job may start, or when a running job's lease ends.
    Column("due_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    Column("created_at", DateTime(timezone=True), nullable=False, server_default=func.now()),
    Column("started_at", DateTime(timezone=True)),
    Column("finished_at", DateTime(timezone=True)),
    Index("jobs_unfinished", "key", "id", postgresql_where=text("finished_at IS NULL")),
    Index("jobs_by_dataset", "dataset_id", "kind", "id"),
)

job_files = Table(
    "job_files",
    metadata,
    Column("job_id", ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
