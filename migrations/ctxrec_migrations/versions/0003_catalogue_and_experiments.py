"""The catalogue, traffic splits, impression counts, and context profiles."""

from alembic import op

revision = "0003"
down_revision = "0002"

SCHEMA = """
CREATE TABLE catalogues (
    dataset_id integer PRIMARY KEY REFERENCES datasets ON DELETE CASCADE,
    revision bigint NOT NULL,
    pruned_revision bigint NOT NULL DEFAULT 0
);

CREATE TABLE items (
    dataset_id integer NOT NULL REFERENCES datasets ON DELETE CASCADE,
    item_id text COLLATE "C" NOT NULL,
    document jsonb NOT NULL,
    revision bigint NOT NULL,
    deleted_at timestamptz,
    PRIMARY KEY (dataset_id, item_id)
);
CREATE INDEX items_by_revision ON items (dataset_id, revision);
CREATE INDEX items_deleted ON items (deleted_at) WHERE deleted_at IS NOT NULL;

CREATE TABLE traffic_splits (
    dataset_id integer PRIMARY KEY REFERENCES datasets ON DELETE CASCADE,
    shares jsonb NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE served_lists (
    dataset_id integer NOT NULL REFERENCES datasets ON DELETE CASCADE,
    hour integer NOT NULL,
    model text COLLATE "C" NOT NULL,
    version integer NOT NULL,
    traffic text COLLATE "C" NOT NULL,
    cohort integer NOT NULL,
    lists bigint NOT NULL,
    PRIMARY KEY (dataset_id, hour, model, version, traffic, cohort)
);

CREATE TABLE context_profiles (
    dataset_id integer NOT NULL REFERENCES datasets ON DELETE CASCADE,
    factor text COLLATE "C" NOT NULL,
    top_items double precision NOT NULL,
    revision bigint NOT NULL,
    events bigint NOT NULL,
    settings json NOT NULL,
    profile json NOT NULL,
    computed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (dataset_id, factor, top_items)
)
"""


def upgrade() -> None:
    for statement in SCHEMA.split(";"):
        op.execute(statement)
