"""Adds the model's id to `served_lists.model`, so that a reused name inherits no impressions."""

from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.execute("""
        UPDATE served_lists SET model = models.name || '~' || models.id
        FROM models
        WHERE models.dataset_id = served_lists.dataset_id AND models.name = served_lists.model
    """)
