"""Counts impressions by traffic split, and resets failure counts that cancellations caused."""

from alembic import op

revision = "0005"
down_revision = "0004"

STATEMENTS = (
    "ALTER TABLE traffic_splits ADD split_id bigint NOT NULL DEFAULT 0",
    """
    ALTER TABLE served_lists ADD split_id bigint NOT NULL DEFAULT 0,
        DROP CONSTRAINT served_lists_pkey,
        ADD PRIMARY KEY (dataset_id, hour, model, version, traffic, cohort, split_id)
    """,
    "UPDATE models SET failures = 0 WHERE rebuild_error IS NULL",
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
