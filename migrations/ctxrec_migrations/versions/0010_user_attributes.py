"""User attributes."""

from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.execute("""
        CREATE TABLE users (
            dataset_id integer NOT NULL REFERENCES datasets ON DELETE CASCADE,
            user_id text COLLATE "C" NOT NULL,
            attributes jsonb NOT NULL,
            PRIMARY KEY (dataset_id, user_id)
        )
    """)
