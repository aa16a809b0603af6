"""The options and the token secret of a public key."""

from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.execute("ALTER TABLE api_keys ADD public_options jsonb, ADD token_secret text")
