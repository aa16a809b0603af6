"""Order ids, and an event identity that is independent of later changes to the context."""

from alembic import op

revision = "0006"
down_revision = "0005"

# The new index distinguishes every pair of rows that the old one did, so no row is changed.
STATEMENTS = (
    'ALTER TABLE events ADD order_id text COLLATE "C", ADD context_digest bigint',
    "DROP INDEX events_by_user",
    """
    CREATE UNIQUE INDEX events_by_user ON events (
        dataset_id, user_id, time,
        hashtextextended(item_id,
        hashtextextended(coalesce(event_id, ''),
        hashtextextended(coalesce(recommendation_id, ''),
        hashfloat8extended(coalesce(rating, 'NaN'), 0)))),
        hashtextextended(event_type,
        hashtextextended(coalesce(order_id, ''),
        coalesce(context_digest, hashtextextended(context::text, 0), 0)))
    )
    """,
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
