"""Reads and writes a dataset's traffic split and impression counts."""

from collections.abc import Collection, Mapping

from sqlalchemy import bindparam, delete, select, text, update
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.errors import InputError
from ctxrec_service.datasets.repository import Dataset, block_dataset_deletion
from ctxrec_service.db.tables.experiments import served_lists, traffic_splits
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.db.tables.models import models
from ctxrec_service.experiments.schemas import TrafficSplit, TrafficType
from ctxrec_service.jobs.queue import UNFINISHED

ImpressionKey = tuple[int, str, int, int, TrafficType, int, int, int, str]
"""(dataset_id, model name, model id, version, traffic, hour, cohort, split_id, scenario)."""

# `split_id` rises strictly, even within one millisecond or if the clock steps back.
_START_SPLIT = text("""
    INSERT INTO traffic_splits AS previous (dataset_id, shares, split_id, started_at)
    SELECT :dataset_id, :shares, extract(epoch FROM started_at) * 1000, started_at
    FROM date_trunc('milliseconds', clock_timestamp()) started_at
    ON CONFLICT (dataset_id) DO UPDATE SET
        shares = excluded.shares,
        split_id = greatest(excluded.split_id, previous.split_id + 1),
        started_at = greatest(excluded.started_at, previous.started_at + interval '1 ms')
    WHERE previous.shares <> excluded.shares""").bindparams(bindparam("shares", type_=JSONB))

# `served_lists.model` is `name~id`, because the name of a deleted model can be reused.
# Rows are inserted in key order, so that two processes cannot deadlock.
_ADD_IMPRESSIONS = text("""
    INSERT INTO served_lists
        (dataset_id, model, version, traffic, hour, cohort, split_id, scenario, lists)
    SELECT dataset_id, name || '~' || model_id, version, traffic, hour, cohort, split_id, scenario,
        lists
    FROM unnest(
        CAST(:dataset_ids AS int[]), CAST(:names AS text[]), CAST(:model_ids AS int[]),
        CAST(:versions AS int[]), CAST(:traffic AS text[]), CAST(:hours AS int[]),
        CAST(:cohorts AS int[]), CAST(:split_ids AS bigint[]), CAST(:scenarios AS text[]),
        CAST(:counts AS bigint[])
    ) impressions
        (dataset_id, name, model_id, version, traffic, hour, cohort, split_id, scenario, lists)
    WHERE dataset_id IN (SELECT id FROM datasets)
    ORDER BY 1, 2, 3, 4, 5, 6, 7, 8
    ON CONFLICT (dataset_id, hour, model, version, traffic, cohort, split_id, scenario)
    DO UPDATE SET lists = served_lists.lists + excluded.lists""")
_KEY_PARAMETERS = (
    "dataset_ids",
    "names",
    "model_ids",
    "versions",
    "traffic",
    "hours",
    "cohorts",
    "split_ids",
    "scenarios",
)


async def read_split(connection: AsyncConnection, dataset_id: int) -> TrafficSplit:
    """Returns the running split, or one with empty `shares`."""
    query = select(traffic_splits).filter_by(dataset_id=dataset_id)
    split = (await connection.execute(query)).mappings().first()
    if split and split["shares"]:
        return TrafficSplit.model_validate(split)
    return TrafficSplit(shares={}, started_at=None)


async def start_split(
    connection: AsyncConnection, dataset: Dataset, shares: dict[str, float]
) -> None:
    """Starts a new split, unless the running one has the same `shares`.

    Raises:
        InputError: A model does not exist, or has a share above 0 and no version.
    """
    await block_dataset_deletion(connection, id=dataset.id)
    # The locks prevent the models' deletion until the commit.
    query = select(*models.c["name", "live_id"]).filter_by(dataset_id=dataset.id)
    rows = await connection.execute(query.with_for_update(read=True, key_share=True))
    live_ids = {row.name: row.live_id for row in rows}
    for name, share in sorted(shares.items()):
        if name not in live_ids:
            raise InputError(f"shares: there is no model {name!r} in the dataset {dataset.name!r}")
        if share and live_ids[name] is None:
            raise InputError(f"shares: the model {name!r} has no version yet; build it first")
    await connection.execute(_START_SPLIT, {"dataset_id": dataset.id, "shares": shares})


async def end_split(connection: AsyncConnection, dataset_id: int) -> None:
    statement = update(traffic_splits).filter_by(dataset_id=dataset_id).values(shares={})
    await connection.execute(statement)


async def has_pending_first_build(
    connection: AsyncConnection, dataset_id: int, model_names: Collection[str]
) -> bool:
    """Returns whether one of the models has no version, and a queued or running job."""
    first_builds = (
        select(jobs.c.id)
        .join(models, models.c.id == jobs.c.params["model_id"].as_integer())
        .where(UNFINISHED, jobs.c.dataset_id == dataset_id)
        .where(models.c.name.in_(model_names), models.c.live_id.is_(None))
    )
    return bool(await connection.scalar(select(first_builds.exists())))


async def add_impressions(connection: AsyncConnection, counts: Mapping[ImpressionKey, int]) -> None:
    """Adds the non-empty `counts` to the stored ones, skipping deleted datasets."""
    key_columns = map(list, zip(*counts, strict=True))
    parameters = dict(zip(_KEY_PARAMETERS, key_columns, strict=True))
    await connection.execute(_ADD_IMPRESSIONS, parameters | {"counts": list(counts.values())})


async def delete_impressions_before(connection: AsyncConnection, hour: int) -> None:
    """Deletes the counts of every dataset before `hour`, in hours since the Unix epoch."""
    await connection.execute(delete(served_lists).where(served_lists.c.hour < hour))
