"""Tables of scenarios and their revisions."""

from sqlalchemy import JSON, BigInteger, Column, Table, Text

from ctxrec_service.db.tables.datasets import create_dataset_id_column
from ctxrec_service.db.tables.metadata import metadata

# Incremented by each change of a dataset's scenarios. Its row lock serializes the writers.
scenario_revisions = Table(
    "scenario_revisions",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("revision", BigInteger, nullable=False),
)

scenarios = Table(
    "scenarios",
    metadata,
    create_dataset_id_column(primary_key=True),
    Column("name", Text(collation="C"), primary_key=True),
    # The fields of `Scenario` that have been set. JSONB would turn 1e20 into an integer.
    Column("definition", JSON, nullable=False),
)
