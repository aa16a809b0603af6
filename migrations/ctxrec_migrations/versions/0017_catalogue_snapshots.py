"""Stored snapshots of large catalogues' indexes. A worker creates them for existing catalogues."""

from alembic import op

revision = "0017"
down_revision = "0016"

STATEMENTS = """
    CREATE TABLE catalogue_snapshots (
        dataset_id integer PRIMARY KEY REFERENCES datasets ON DELETE CASCADE,
        revision bigint NOT NULL,
        format integer NOT NULL,
        item_count integer NOT NULL);
    CREATE TABLE catalogue_snapshot_chunks (
        dataset_id integer NOT NULL REFERENCES catalogue_snapshots ON DELETE CASCADE,
        position integer NOT NULL,
        data bytea NOT NULL,
        PRIMARY KEY (dataset_id, position));
    ALTER TABLE catalogue_snapshot_chunks ALTER data SET STORAGE EXTERNAL"""


def upgrade() -> None:
    for statement in STATEMENTS.split(";"):
        op.execute(statement)
