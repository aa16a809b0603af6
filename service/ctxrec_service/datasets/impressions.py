"""SQL access to `impression` events.

They have their own table and make no entry in the change log, so their number affects neither
history reads nor builds.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, delete, select, text, tuple_
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.limits import MAX_IMPRESSION_DAYS, MAX_USER_IMPRESSIONS
from ctxrec_service.datasets.aliases import build_resolve_user_sql
from ctxrec_service.db.database import Database, RawConnection
from ctxrec_service.db.sql_text import parse_row_count
from ctxrec_service.db.tables.impressions import impression_counts, impressions

_DELETE_BATCH_SIZE = 50_000

# One inserted row in 64, by its hash, has its user's oldest rows trimmed, which amortizes the scan.
_INSERT = f"""
    WITH incoming AS (
        SELECT {build_resolve_user_sql("posted.user_id")} AS user_id, item_id, time, event_id,
               recommendation_id, ordinal
        FROM unnest($2::text[], $3::text[], $4::float8[], $5::text[], $6::text[]) WITH ORDINALITY
            AS posted(user_id, item_id, time, event_id, recommendation_id, ordinal)
    ), inserted AS (
        INSERT INTO impressions (dataset_id, user_id, item_id, time, event_id, recommendation_id,
                                 import_id)
        SELECT $1, user_id, item_id, time, event_id, recommendation_id, $7 FROM incoming
        ON CONFLICT DO NOTHING RETURNING user_id, item_id, time)
    SELECT array_agg(ordinal - 1), array_agg(user_id) FILTER (
        WHERE hashtextextended(item_id, hashfloat8(time)) % 64 = 0)
    FROM (
        SELECT user_id, item_id, time, min(ordinal) AS ordinal
        FROM (SELECT user_id, item_id, time, ordinal FROM incoming
              UNION ALL SELECT *, NULL FROM inserted) AS both_sides
        GROUP BY user_id, item_id, time HAVING bool_or(ordinal IS NULL)) AS accepted"""
_TRIM = f"""
    DELETE FROM impressions WHERE ctid = ANY(ARRAY(
        SELECT locked.ctid FROM unnest($2::text[]) AS trimmed(id), LATERAL (
            SELECT ctid FROM impressions
            WHERE dataset_id = $1 AND user_id = trimmed.id AND time < (
                SELECT time FROM impressions WHERE dataset_id = $1 AND user_id = trimmed.id
                ORDER BY time DESC OFFSET {MAX_USER_IMPRESSIONS - 1} LIMIT 1)
            FOR UPDATE SKIP LOCKED) locked))"""
_ADD_COUNTS = """
    INSERT INTO impression_counts AS stored SELECT $1, * FROM unnest($2::text[], $3::bigint[])
    ON CONFLICT (dataset_id, item_id) DO UPDATE
    SET impression_count = stored.impression_count + excluded.impression_count,
        updated_at = now()"""
# The recursion finds the distinct dataset ids by index, those of deleted datasets included.
_EXPIRE = text(f"""
    WITH RECURSIVE present AS (
        SELECT min(dataset_id) AS id FROM impressions
        UNION ALL SELECT (SELECT min(dataset_id) FROM impressions WHERE dataset_id > present.id)
        FROM present WHERE id IS NOT NULL
    ), cutoffs AS (
        SELECT present.id, CASE WHEN datasets.id IS NULL THEN 'Infinity' ELSE greatest(
            least(clock, (
                SELECT max(floor(time)) FROM impressions WHERE dataset_id = present.id))
                - {MAX_IMPRESSION_DAYS} * 86400,
            clock - CAST(settings ->> 'retention_days' AS float8) * 86400) END AS cutoff
        FROM present LEFT JOIN datasets USING (id),
            CAST(extract(epoch FROM now()) AS float8) AS clock)
    DELETE FROM impressions WHERE ctid = ANY(ARRAY(
        SELECT expired.ctid FROM cutoffs, LATERAL (
            SELECT ctid FROM impressions
            WHERE dataset_id = cutoffs.id AND floor(time) < cutoff
            ORDER BY floor(time) LIMIT {_DELETE_BATCH_SIZE} FOR UPDATE SKIP LOCKED) expired
        LIMIT {_DELETE_BATCH_SIZE}))""")
_EXPIRE_COUNTS = text(f"""
    DELETE FROM impression_counts WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM impression_counts
        WHERE updated_at < now() - interval '{MAX_IMPRESSION_DAYS} days'
        LIMIT {_DELETE_BATCH_SIZE} FOR UPDATE SKIP LOCKED))""")


class ImpressionColumns(NamedTuple):
    user_ids: Sequence[str]
    item_ids: Sequence[str]
    timestamps: Sequence[float]
    event_ids: Sequence[str | None]
    recommendation_ids: Sequence[str | None]


async def insert_impressions(
    connection: RawConnection,
    dataset_id: int,
    columns: ImpressionColumns,
    import_id: int | None = None,
) -> list[int]:
    """Returns the indices of the rows that were not duplicates."""
    [(rows, trimmed_user_ids)] = await connection.fetch(_INSERT, dataset_id, *columns, import_id)
    if trimmed_user_ids:
        await connection.execute(_TRIM, dataset_id, list(set(trimmed_user_ids)))
    return list(rows or ())


async def count_impressions(
    connection: RawConnection, dataset_id: int, counts: Counter[str]
) -> None:
    """Adds `counts`, by item id. Requires the dataset's lock."""
    if counts:
        await connection.execute(_ADD_COUNTS, dataset_id, list(counts), list(counts.values()))


async def load_impression_counts(connection: AsyncConnection, dataset_id: int) -> Mapping[str, int]:
    query = select(impression_counts.c.item_id, impression_counts.c.impression_count)
    result = await connection.execute(query.filter_by(dataset_id=dataset_id))
    return {row.item_id: row.impression_count for row in result}


async def delete_user_impressions(
    connection: RawConnection, dataset_id: int, user_ids: Collection[str]
) -> int:
    statement = "DELETE FROM impressions WHERE dataset_id = $1 AND user_id = ANY($2::text[])"
    return parse_row_count(await connection.execute(statement, dataset_id, user_ids))


async def delete_impressions(
    database: Database, dataset_id: int, *conditions: ColumnElement[bool]
) -> int:
    """Deletes the impressions that meet all `conditions` in batches, and returns their number."""
    key = impressions.primary_key.columns
    batch = select(*key).where(impressions.c.dataset_id == dataset_id, *conditions)
    statement = delete(impressions).where(tuple_(*key).in_(batch.limit(_DELETE_BATCH_SIZE)))
    deleted_count = 0
    while True:
        async with database.engine.begin() as connection:
            batch_count = (await connection.execute(statement)).rowcount
        deleted_count += batch_count
        if batch_count < _DELETE_BATCH_SIZE:
            return deleted_count


async def expire_impressions(connection: AsyncConnection) -> bool:
    """Deletes a batch of those over MAX_IMPRESSION_DAYS older than their dataset's newest one.

    Returns whether the batch was full.
    """
    return (await connection.execute(_EXPIRE)).rowcount == _DELETE_BATCH_SIZE


async def expire_impression_counts(connection: AsyncConnection) -> None:
    """Deletes the counts of items that have had no impression for MAX_IMPRESSION_DAYS."""
    await connection.execute(_EXPIRE_COUNTS)
