"""The SQL of serving: users' histories with their dataset's revisions."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import orjson

from ctxrec.data.users import UserAttributes
from ctxrec.ranking.request import EMPTY_HISTORY, History
from ctxrec_service.datasets.repository import create_unknown_dataset_error
from ctxrec_service.db.database import Database
from ctxrec_service.errors import NotFoundError
from ctxrec_service.experiments.assignment import ModelAssigner
from ctxrec_service.recommendations.schemas import RecommendationRequest

# Planning the history query costs more than running it, so its plan is cached. The plan must use
# the right indexes even if it was made on tiny tables: with sorts disabled, ORDER BY selects them.
HISTORY_SESSION_SETTINGS = {
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_sort": "off",
}
QUERY_TIMEOUT_SECONDS = 30

HistoryFields = frozenset[str]
"""The optional event columns to read besides item, time and type, the user's `attributes`, and
those of `get_impression_fields`."""
NO_FIELDS: HistoryFields = frozenset()
EVENT_FIELDS: HistoryFields = frozenset({"rating", "context", "event_id"})
ALL_FIELDS: HistoryFields = EVENT_FIELDS | {"attributes"}

_HISTORY_QUERY = """
WITH dataset AS MATERIALIZED (
    SELECT datasets.id, json_build_array(
        datasets.id,
        datasets.settings_revision,
        coalesce((SELECT revision FROM catalogues WHERE dataset_id = datasets.id), 0),
        coalesce((SELECT revision FROM scenario_revisions WHERE dataset_id = datasets.id), 0),
        (SELECT json_build_array(shares, split_id) FROM traffic_splits
            WHERE dataset_id = datasets.id),
        ARRAY(
            SELECT json_build_array(name, id, release, coalesce(live_id, 0), CASE
                WHEN live_id IS NULL THEN coalesce(
                    (SELECT max(revision) FROM dataset_changes WHERE dataset_id = datasets.id), 0)
                ELSE 0 END)
            FROM models WHERE dataset_id = datasets.id)
    )::text AS revisions
    FROM datasets WHERE name = $1
)
SELECT CASE WHEN requested.position = 1 THEN revisions END,
    coalesce(alias.user_id, requested.id), history.*, {attributes}, {impressions}{update_columns}
FROM dataset
CROSS JOIN unnest($2::text[]) WITH ORDINALITY requested (id, position)
LEFT JOIN LATERAL (
    SELECT user_id FROM user_aliases
    WHERE dataset_id = dataset.id AND alias BETWEEN requested.id AND requested.id
    ORDER BY alias LIMIT 1
) alias ON true{update_joins}
CROSS JOIN LATERAL (
    SELECT array_agg(item_id), array_agg(time), array_agg(event_type), {rating}, {context},
        {event_id}
    FROM (
        SELECT * FROM events
        WHERE dataset_id = dataset.id AND user_id = coalesce(alias.user_id, requested.id)
            {update_condition}
        ORDER BY time, id LIMIT $3
    ) ordered_events
) history
ORDER BY requested.position
"""
_IS_REMOVAL = "kind NOT IN ('added', 'merged', 'settings', 'users', 'attributes')"
# Updates a copy of user $4's history, which has $7 events as of the change $5 at time $6. Events
# are read from the earliest one added since. All are read if that change was pruned or lost in a
# restore, if the user's events may have changed otherwise, or after over $7 changes or new events.
_UPDATE_CLAUSES = {
    "update_columns": ", latest.revision, latest.created_at, cached.start_time",
    "update_condition": "AND time >= cached.start_time",
    "update_joins": f"""
LEFT JOIN LATERAL (
    SELECT * FROM dataset_changes WHERE dataset_id = dataset.id ORDER BY revision DESC LIMIT 1
) latest ON true
CROSS JOIN LATERAL (
    SELECT CASE WHEN coalesce(alias.user_id, requested.id) = $4::text
        AND EXISTS (
            SELECT FROM dataset_changes
            WHERE dataset_id = dataset.id AND revision = $5 AND created_at = $6
                AND greatest(latest.revision - revision, latest.event_count - event_count) <= $7)
        AND NOT EXISTS (
            SELECT FROM dataset_changes WHERE dataset_id = dataset.id AND revision > $5
                AND {_IS_REMOVAL})
        AND (
            SELECT true FROM user_aliases
            WHERE user_id BETWEEN $4 AND $4 AND dataset_id = dataset.id AND revision > $5
            ORDER BY user_id LIMIT 1) IS NULL
    THEN (
        SELECT coalesce(min(time), 'Infinity') FROM unnest((
            SELECT range_agg(int8range(first_event_id, last_event_id, '[]')) FROM dataset_changes
            WHERE dataset_id = dataset.id AND revision > $5 AND kind = 'added')) ids,
        LATERAL (
            SELECT user_id, time FROM events
            WHERE dataset_id = dataset.id AND id >= lower(ids) AND id < upper(ids)
            ORDER BY id OFFSET 0) added
        WHERE user_id = $4)
    ELSE '-Infinity' END AS start_time OFFSET 0
) cached""",
}
_SELECT_REMOVAL_REVISIONS = f"""
    SELECT id, (
        SELECT coalesce(max(revision), 0) FROM dataset_changes
        WHERE dataset_id = id AND revision > cached_revision
            AND {_IS_REMOVAL})
    FROM unnest($1::int[], $2::bigint[]) cached (id, cached_revision) JOIN datasets USING (id)"""
_OPTIONAL_COLUMNS = {
    "rating": "CASE WHEN count(rating) > 0 THEN array_agg(rating) END",
    "context": "CASE WHEN count(context) > 0 THEN json_agg(context)::text END",
    "event_id": "array_agg(event_id)",
    "attributes": """(SELECT attributes::text FROM users
        WHERE dataset_id = dataset.id AND user_id = coalesce(alias.user_id, requested.id))""",
}
# A prefilter: the user's items that may exceed `max_impressions`, each with its impression times.
_IMPRESSIONS_COLUMN = """(
    SELECT json_object_agg(item_id, times)::text FROM (
        SELECT item_id, array_agg(time) AS times FROM impressions
        WHERE dataset_id = dataset.id AND user_id = coalesce(alias.user_id, requested.id)
            AND time > (SELECT extract(epoch FROM now())::float8 - {days} * 86400.0::float8)
        GROUP BY item_id HAVING count(*) >= {count}) AS impression_times)"""
_IMPRESSIONS_PREFIX = "impressions "
# With whole days, this bounds the number of distinct queries.
_MAX_PREFILTER_COUNT = 10
_ALL_DAYS = 100_000


class ModelRevision(NamedTuple):
    """Identifies the state of a model. For one model, a later state compares greater."""

    model_id: int
    release: int
    """Incremented by each requested version change, but not by automatic rebuilds."""
    version_id: int
    """The id of the live version, or 0 before the first build."""
    dataset_revision: int
    """The revision of the events, which the fallback model follows; 0 after the first build."""


class DatasetRevisions(NamedTuple):
    """The state of a dataset that a response must reflect. It validates the process's caches."""

    dataset_name: str
    dataset_id: int
    settings_revision: int
    catalogue_revision: int
    scenario_revision: int
    assigner: ModelAssigner | None
    """None unless a traffic split is running."""
    split_id: int
    """The id of the latest split, even if it has ended."""
    models: dict[str, ModelRevision]

    def get_model_revision(self, name: str) -> ModelRevision:
        """Raises NotFoundError if the dataset has no model `name`."""
        if name not in self.models:
            raise NotFoundError(f"There is no model {name!r} in the dataset {self.dataset_name!r}")
        return self.models[name]


class UserHistory(NamedTuple):
    """One user's stored events, and the dataset's revisions in the same snapshot."""

    revisions: DatasetRevisions
    user_id: str | None
    """The requested id, or the id that it was merged into."""
    events: History
    event_ids: Sequence[str | None] | None
    attributes: UserAttributes | None
    """None if the user has none, or the field `attributes` was not requested."""
    impressions: History


class HistoryVersion(NamedTuple):
    """Identifies the snapshot of a history by the dataset's latest change."""

    dataset_id: int
    user_id: str | None
    revision: int
    changed_at: datetime | None
    event_count: int = 0


def get_impression_fields(request: RecommendationRequest) -> HistoryFields:
    """Returns the field that reads what `request.max_impressions` needs, if it is set."""
    if (rule := request.max_impressions) is None:
        return NO_FIELDS
    # The request's `history` may add impressions, and its `at` may be any time.
    count = 1 if request.history else min(rule.count, _MAX_PREFILTER_COUNT)
    days = math.ceil(rule.days) if request.at is None else _ALL_DAYS
    return frozenset([f"{_IMPRESSIONS_PREFIX}{count} {days}"])


async def read_histories(
    database: Database,
    dataset: str,
    user_ids: Sequence[str | None],
    fields: HistoryFields,
    max_events: int | None = None,
) -> list[UserHistory]:
    """Returns the first `max_events` events of each user, in one query. None is anonymous.

    Raises:
        NotFoundError: `dataset` does not exist.
    """
    rows = await database.pool.fetch(
        _build_history_query(fields), dataset, user_ids, max_events, timeout=QUERY_TIMEOUT_SECONDS
    )
    return _parse_histories(dataset, rows)


async def read_history_update(
    database: Database,
    dataset: str,
    user_id: str | None,
    fields: HistoryFields,
    cached: HistoryVersion | None,
) -> tuple[UserHistory, HistoryVersion, float]:
    """Returns the user's events from a start time on, their version, and that time.

    The events before it are those of the version `cached`. It is -inf for a complete history.

    Raises:
        NotFoundError: `dataset` does not exist.
    """
    query = _build_history_query(fields, is_update=True)
    arguments = dataset, [user_id], None, *(cached[1:] if cached else [None] * 4)
    rows = await database.pool.fetch(query, *arguments, timeout=QUERY_TIMEOUT_SECONDS)
    [history] = _parse_histories(dataset, [row[:-3] for row in rows])
    revision, changed_at, start_time = rows[0][-3:]
    version = HistoryVersion(history.revisions.dataset_id, history.user_id, revision, changed_at)
    return history, version, start_time


async def read_removal_revisions(database: Database, after: Mapping[int, int]) -> dict[int, int]:
    """Returns by dataset id the last revision above `after` that removed events, or 0.

    A deleted dataset is omitted.
    """
    rows = await database.pool.fetch(_SELECT_REMOVAL_REVISIONS, list(after), list(after.values()))
    return {row[0]: row[1] for row in rows}


def _parse_histories(dataset: str, rows: Sequence[Any]) -> list[UserHistory]:
    if not rows:
        raise create_unknown_dataset_error(dataset)
    revisions = _parse_revisions(dataset, rows[0][0])
    return [
        UserHistory(
            revisions,
            user_id,
            History(item_ids, times, types, ratings, contexts and orjson.loads(contexts))
            if item_ids
            else EMPTY_HISTORY,
            event_ids,
            user and orjson.loads(user),
            _parse_impressions(impressions) if impressions else EMPTY_HISTORY,
        )
        for _, user_id, item_ids, times, types, ratings, contexts, event_ids, user, impressions in (
            rows
        )
    ]


def _parse_impressions(json_text: str) -> History:
    times_by_item: dict[str, list[float]] = orjson.loads(json_text)
    item_ids = [item_id for item_id, times in times_by_item.items() for _ in times]
    return History(item_ids, list(chain.from_iterable(times_by_item.values())))


async def read_revisions(database: Database, dataset: str) -> DatasetRevisions:
    return (await read_histories(database, dataset, [None], NO_FIELDS))[0].revisions


@lru_cache(maxsize=256)
def _build_history_query(fields: HistoryFields, is_update: bool = False) -> str:
    columns = {name: sql if name in fields else "NULL" for name, sql in _OPTIONAL_COLUMNS.items()}
    columns["impressions"] = "NULL"
    if rules := [map(int, f.split()[1:]) for f in fields if f.startswith(_IMPRESSIONS_PREFIX)]:
        counts, days = zip(*rules, strict=True)
        columns["impressions"] = _IMPRESSIONS_COLUMN.format(count=min(counts), days=max(days))
    clauses = _UPDATE_CLAUSES if is_update else dict.fromkeys(_UPDATE_CLAUSES, "")
    return _HISTORY_QUERY.format_map(columns | clauses)


@lru_cache(maxsize=256)
def _parse_revisions(dataset: str, json_text: str) -> DatasetRevisions:
    dataset_id, settings_revision, catalogue_revision, scenario_revision, split, models = (
        orjson.loads(json_text)
    )
    shares, split_id = split or (None, 0)
    return DatasetRevisions(
        dataset,
        dataset_id,
        settings_revision,
        catalogue_revision,
        scenario_revision,
        ModelAssigner(shares) if shares else None,
        split_id,
        {name: ModelRevision(*revision) for name, *revision in models},
    )
