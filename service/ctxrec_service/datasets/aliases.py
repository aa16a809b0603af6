"""User aliases. After a merge, the source id resolves to the target in every operation."""

from collections.abc import Mapping

from sqlalchemy import select
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.users import resolve_merges
from ctxrec_service.datasets.changes import lock_dataset, record_change
from ctxrec_service.db.database import RawConnection, get_raw_connection
from ctxrec_service.db.tables.users import user_aliases
from ctxrec_service.errors import ConflictError

# DELETE and INSERT, because UPDATE has no ON CONFLICT to skip the target's duplicates.
_MOVE_EVENTS = """
    WITH deleted AS (
        DELETE FROM events USING ({aliases}) merged
        WHERE events.dataset_id = $1 AND events.user_id = merged.alias AND {condition}
        RETURNING dataset_id, id, merged.user_id, item_id, time, event_type, rating, context,
                  event_id, recommendation_id, order_id, context_digest, value
    ), inserted AS (
        INSERT INTO events (dataset_id, id, user_id, item_id, time, event_type, rating, context,
                            event_id, recommendation_id, order_id, context_digest, value)
        SELECT * FROM deleted ON CONFLICT DO NOTHING RETURNING 1)
    SELECT (SELECT count(*) FROM deleted), count(*) FROM inserted"""
_ALIASES_AFTER = "SELECT alias, user_id FROM user_aliases WHERE dataset_id = $1 AND revision > $2"
_PROVIDED_ALIASES = "SELECT * FROM unnest($2::text[], $3::text[]) AS provided(alias, user_id)"
# The second statement keeps a `user_id` from being an alias itself.
_STORE_ALIASES = f"""
    WITH inserted AS (
        INSERT INTO user_aliases (dataset_id, alias, user_id, revision)
        SELECT $1, alias, user_id, $4 FROM ({_PROVIDED_ALIASES}) provided)
    UPDATE user_aliases SET user_id = provided.user_id, revision = $4
    FROM ({_PROVIDED_ALIASES}) provided
    WHERE dataset_id = $1 AND user_aliases.user_id = provided.alias"""
# Where both have an attribute, the user's value wins over the alias's.
_MOVE_ATTRIBUTES = """
    WITH deleted AS (
        DELETE FROM users USING ({aliases}) merged
        WHERE users.dataset_id = $1 AND users.user_id = merged.alias
        RETURNING merged.user_id, attributes)
    INSERT INTO users
    SELECT $1, user_id,
           coalesce(jsonb_object_agg(key, value) FILTER (WHERE key IS NOT NULL), '{{}}')
    FROM deleted LEFT JOIN jsonb_each(attributes) ON true GROUP BY user_id
    ON CONFLICT (dataset_id, user_id)
    DO UPDATE SET attributes = excluded.attributes || users.attributes"""
_MOVE_IMPRESSIONS = """
    WITH deleted AS (
        DELETE FROM impressions USING ({aliases}) merged
        WHERE impressions.dataset_id = $1 AND impressions.user_id = merged.alias
        RETURNING time, import_id, dataset_id, merged.user_id, item_id, event_id, recommendation_id)
    INSERT INTO impressions SELECT * FROM deleted ON CONFLICT DO NOTHING"""


def build_resolve_user_sql(user_id: str) -> str:
    """Returns SQL that resolves the expression `user_id` through the aliases of dataset $1."""
    lookup = f"SELECT user_id FROM user_aliases WHERE dataset_id = $1 AND alias = {user_id}"
    return f"coalesce(({lookup}), {user_id})"


async def resolve_user(connection: AsyncConnection, dataset_id: int, user_id: str) -> str:
    """Returns the user that `user_id` was merged into, or `user_id` if it is not an alias."""
    query = select(user_aliases.c.user_id).filter_by(dataset_id=dataset_id, alias=user_id)
    return await connection.scalar(query) or user_id


async def merge_users(
    connection: AsyncConnection, dataset_id: int, source: str, target: str
) -> tuple[str, int]:
    """Moves the events, impressions and attributes of `source` to `target`, and adds an alias.

    Returns the resolved target and the number of moved events, excluding duplicates. Raises
    ConflictError if `source` is already an alias of another user.
    """
    raw_connection = await get_raw_connection(connection)
    await lock_dataset(raw_connection, dataset_id)
    target = await resolve_user(connection, dataset_id, target)
    resolved_source = await resolve_user(connection, dataset_id, source)
    if resolved_source == target:
        return target, 0
    if resolved_source != source:
        # Two accounts that log in on one device must not be merged through its visitor id.
        raise ConflictError(f"source: {source!r} is already merged into another user")
    return target, await store_aliases(raw_connection, dataset_id, {source: target})


async def find_new_aliases(
    connection: RawConnection, dataset_id: int, merges: Mapping[str, str]
) -> dict[str, str]:
    """Returns the aliases that `merges` (source to target) add to the stored ones."""
    if not merges:
        return {}
    rows = await connection.fetch(
        "SELECT alias, user_id FROM user_aliases WHERE dataset_id = $1 AND alias = ANY($2::text[])",
        dataset_id,
        list({*merges, *merges.values()}),
    )
    return resolve_merges(merges, {row["alias"]: row["user_id"] for row in rows})


async def store_aliases(
    connection: RawConnection, dataset_id: int, aliases: Mapping[str, str]
) -> int:
    """Adds a result of `find_new_aliases`, and moves their data. Requires the dataset's lock.

    Returns the number of moved events, excluding duplicates.
    """
    if not aliases:
        return 0
    arguments = dataset_id, list(aliases), list(aliases.values())
    [(deleted_count, moved_count)] = await connection.fetch(
        _MOVE_EVENTS.format(aliases=_PROVIDED_ALIASES, condition="true"), *arguments
    )
    revision = await record_change(connection, dataset_id, "merged", moved_count - deleted_count)
    await connection.execute(_STORE_ALIASES, *arguments, revision)
    for statement in (_MOVE_ATTRIBUTES, _MOVE_IMPRESSIONS):
        await connection.execute(statement.format(aliases=_PROVIDED_ALIASES), *arguments)
    return int(moved_count)


async def move_unpublished_events(
    connection: RawConnection, dataset_id: int, aliases: Mapping[str, str], event_ids: range
) -> int:
    """Moves an import's own events, with no lock. Returns the number dropped as duplicates."""
    if not aliases:
        return 0
    # "+ 0" makes the planner use the index by user.
    statement = _MOVE_EVENTS.format(aliases=_PROVIDED_ALIASES, condition="id + 0 BETWEEN $4 AND $5")
    [(deleted_count, moved_count)] = await connection.fetch(
        statement,
        dataset_id,
        list(aliases),
        list(aliases.values()),
        event_ids.start,
        event_ids.stop - 1,
    )
    return int(deleted_count - moved_count)


async def move_alias_attributes(
    connection: RawConnection, dataset_id: int, after_revision: int
) -> None:
    """Moves the attributes of aliases created after `after_revision` to their users."""
    statement = _MOVE_ATTRIBUTES.format(aliases=_ALIASES_AFTER)
    await connection.execute(statement, dataset_id, after_revision)


async def apply_aliases(connection: RawConnection, dataset_id: int, after_revision: int) -> int:
    """Moves the events and impressions of aliases created after `after_revision` to their users.

    Returns the number of events that were dropped as duplicates.
    """
    [(deleted_count, moved_count)] = await connection.fetch(
        _MOVE_EVENTS.format(aliases=_ALIASES_AFTER, condition="true"), dataset_id, after_revision
    )
    statement = _MOVE_IMPRESSIONS.format(aliases=_ALIASES_AFTER)
    await connection.execute(statement, dataset_id, after_revision)
    return int(deleted_count - moved_count)
