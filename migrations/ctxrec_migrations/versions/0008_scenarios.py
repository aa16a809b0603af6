"""Adds scenarios, and counts served lists by scenario."""

from alembic import op

revision = "0008"
down_revision = "0007"

STATEMENTS = (
    """
    CREATE TABLE scenario_revisions (
        dataset_id integer PRIMARY KEY REFERENCES datasets ON DELETE CASCADE,
        revision bigint NOT NULL)
    """,
    """
    CREATE TABLE scenarios (
        dataset_id integer REFERENCES datasets ON DELETE CASCADE,
        name text COLLATE "C",
        definition json NOT NULL,
        PRIMARY KEY (dataset_id, name))
    """,
    """
    ALTER TABLE served_lists ADD scenario text COLLATE "C" NOT NULL DEFAULT '',
        DROP CONSTRAINT served_lists_pkey,
        ADD PRIMARY KEY (dataset_id, hour, model, version, traffic, cohort, split_id, scenario)
    """,
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
