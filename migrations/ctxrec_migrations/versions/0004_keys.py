"""API keys."""

from alembic import op

revision = "0004"
down_revision = "0003"

STATEMENTS = (
    """
    CREATE TABLE api_keys (
        id text COLLATE "C" PRIMARY KEY,
        digest bytea NOT NULL UNIQUE,
        name text NOT NULL,
        scope text NOT NULL,
        dataset text COLLATE "C",
        created_at timestamptz NOT NULL DEFAULT now()
    )
    """,
    """
    CREATE FUNCTION revoke_dataset_keys() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        DELETE FROM api_keys WHERE dataset = OLD.name;
        RETURN NULL;
    END $$
    """,
    """
    CREATE TRIGGER dataset_keys AFTER DELETE ON datasets
    FOR EACH ROW WHEN (OLD.name <> 'default') EXECUTE FUNCTION revoke_dataset_keys()
    """,
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
