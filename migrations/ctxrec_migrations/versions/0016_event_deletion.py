"""The queue of deleted datasets, and the index of event times for retention. No event changes."""

from alembic import op

revision = "0016"
down_revision = "0015"

# The last statement queues the datasets whose events an earlier version has not finished deleting.
STATEMENTS = """
    CREATE TABLE deleted_datasets (
        dataset_id integer PRIMARY KEY,
        next_event_id bigint NOT NULL DEFAULT 0);
    CREATE TABLE event_blocks (
        dataset_id integer NOT NULL REFERENCES datasets ON DELETE CASCADE,
        first_event_id bigint NOT NULL,
        min_time double precision NOT NULL,
        PRIMARY KEY (dataset_id, first_event_id));
    CREATE TABLE event_block_revisions (
        dataset_id integer PRIMARY KEY REFERENCES datasets ON DELETE CASCADE,
        revision bigint NOT NULL);
    WITH RECURSIVE present AS (
        SELECT min(dataset_id) AS id FROM events
        UNION ALL SELECT (SELECT min(dataset_id) FROM events WHERE dataset_id > present.id)
        FROM present WHERE id IS NOT NULL)
    INSERT INTO deleted_datasets
    SELECT id FROM present WHERE id IS NOT NULL EXCEPT SELECT id FROM datasets"""


def upgrade() -> None:
    for statement in STATEMENTS.split(";"):
        op.execute(statement)
