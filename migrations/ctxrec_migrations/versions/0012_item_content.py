"""Indexes the length of item embeddings, and counts the writes of items and users."""

from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.execute("""
        CREATE INDEX items_by_embedding_length
        ON items (dataset_id, jsonb_array_length(document -> 'embedding'))
        WHERE jsonb_typeof(document -> 'embedding') = 'array'
    """)
    op.execute("""
        CREATE TABLE attribute_writes (
            dataset_id integer NOT NULL REFERENCES datasets (id) ON DELETE CASCADE,
            resource text NOT NULL,
            row_count bigint NOT NULL,
            PRIMARY KEY (dataset_id, resource))
    """)
