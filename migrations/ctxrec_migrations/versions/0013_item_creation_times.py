"""Records when an item entered the catalogue. Existing items count as added together."""

from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.execute("ALTER TABLE items ADD created_at timestamptz NOT NULL DEFAULT now()")
