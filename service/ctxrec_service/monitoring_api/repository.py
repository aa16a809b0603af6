"""The queries behind the readiness probe and the database gauges of `/metrics`."""

from typing import NamedTuple

import asyncpg
from prometheus_client.core import GaugeMetricFamily, Metric
from sqlalchemy import Executable, func, select

from ctxrec_service.datasets.repository import SELECT_DATASETS
from ctxrec_service.db.database import DATABASE_ERRORS, Database
from ctxrec_service.db.tables.jobs import jobs
from ctxrec_service.db.tables.models import model_versions, models
from ctxrec_service.jobs.queue import UNFINISHED

# Reading `datasets` also checks that the schema is migrated.
_IS_WRITABLE = "SELECT current_setting('transaction_read_only') = 'off' FROM datasets LIMIT 1"


class _GaugeQuery(NamedTuple):
    name: str
    description: str
    query: Executable
    """Its last column is the value, and the other columns are the labels."""


_datasets = SELECT_DATASETS.subquery()
_models = select(_datasets.c.name.label("dataset"), models.c.name.label("model")).join_from(
    _datasets, models, models.c.dataset_id == _datasets.c.id
)
_live_models = _models.join(model_versions, model_versions.c.id == models.c.live_id)
_is_queued = UNFINISHED & (jobs.c.status == "queued")

_GAUGE_QUERIES = [
    _GaugeQuery(
        "ctxrec_events",
        "Stored events, imports included",
        select(_datasets.c.name.label("dataset"), _datasets.c.event_count),
    ),
    _GaugeQuery(
        "ctxrec_model_age_seconds",
        "Time since the live version was built",
        _live_models.add_columns(func.extract("epoch", func.now() - model_versions.c.created_at)),
    ),
    _GaugeQuery(
        "ctxrec_model_changes_behind",
        "Dataset revisions since that of the live version",
        _live_models.add_columns(_datasets.c.revision - model_versions.c.revision),
    ),
    _GaugeQuery(
        "ctxrec_model_build_failures",
        "Consecutive failures of automatic builds",
        _models.add_columns(models.c.failures),
    ),
    _GaugeQuery(
        "ctxrec_jobs",
        "Unfinished jobs",
        select(jobs.c.kind, jobs.c.status, func.count())
        .where(UNFINISHED)
        .group_by(jobs.c.kind, jobs.c.status),
    ),
    _GaugeQuery("ctxrec_queue_depth", "Queued jobs", select(func.count()).where(_is_queued)),
    _GaugeQuery(
        "ctxrec_queue_wait_seconds",
        "Age of the oldest queued job",
        select(
            func.coalesce(func.extract("epoch", func.now() - func.min(jobs.c.created_at)), 0)
        ).where(_is_queued),
    ),
]


async def fetch_gauges(database: Database) -> list[Metric]:
    """Returns the current dataset, model and job queue gauges."""
    gauges: list[Metric] = []
    async with database.engine.connect() as connection:
        for name, description, query in _GAUGE_QUERIES:
            rows = await connection.execute(query)
            gauge = GaugeMetricFamily(name, description, labels=list(rows.keys())[:-1])
            for *labels, value in rows:
                gauge.add_metric(labels, float(value))
            gauges.append(gauge)
    return gauges


async def is_writable(pool: asyncpg.Pool[asyncpg.Record]) -> bool | None:
    """Returns whether a connection of `pool` accepts writes, or None if the query fails."""
    try:
        return bool(await pool.fetchval(_IS_WRITABLE))
    except DATABASE_ERRORS:
        return None
