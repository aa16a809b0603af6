"""Stores `impression` events apart from the other events, with their counts by item."""

from alembic import op

revision = "0014"
down_revision = "0013"

STATEMENTS = """
    CREATE TABLE impressions (
        time double precision NOT NULL,
        import_id bigint,
        dataset_id integer NOT NULL,
        user_id text COLLATE "C" NOT NULL,
        item_id text COLLATE "C" NOT NULL,
        event_id text COLLATE "C",
        recommendation_id text COLLATE "C",
        PRIMARY KEY (dataset_id, user_id, time, item_id));
    CREATE INDEX impressions_by_time ON impressions (dataset_id, floor(time));
    CREATE UNIQUE INDEX impressions_by_event_id ON impressions (dataset_id, event_id)
        WHERE event_id IS NOT NULL;
    CREATE TABLE impression_counts (
        dataset_id integer NOT NULL REFERENCES datasets (id) ON DELETE CASCADE,
        item_id text COLLATE "C" NOT NULL,
        impression_count bigint NOT NULL,
        updated_at timestamptz NOT NULL DEFAULT now(),
        PRIMARY KEY (dataset_id, item_id))"""


def upgrade() -> None:
    for statement in STATEMENTS.split(";"):
        op.execute(statement)
