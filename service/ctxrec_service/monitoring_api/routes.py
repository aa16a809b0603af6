"""The liveness and readiness probes, which need no API key, and Prometheus metrics."""

import asyncio

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client.core import GaugeMetricFamily

from ctxrec_service.db.database import DATABASE_ERRORS
from ctxrec_service.errors import DATABASE_UNAVAILABLE_MESSAGE, UnavailableError
from ctxrec_service.http.dependencies import AppDatabase
from ctxrec_service.http.permissions import DatasetScope, requires
from ctxrec_service.monitoring.metrics import render_metrics, request_metrics
from ctxrec_service.monitoring_api.repository import fetch_gauges, is_writable
from ctxrec_service.monitoring_api.schemas import Health

PROBE_TIMEOUT_SECONDS = 2
GAUGE_TIMEOUT_SECONDS = 3
_METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

router = APIRouter(tags=["operations"])


@router.get("/health/live")
async def check_live() -> Health:
    """Liveness probe: 200 if the process responds, even while the database is unavailable."""
    return Health()


@router.get(
    "/health/ready", responses={503: {"description": "The database is unavailable or read-only"}}
)
async def check_ready(database: AppDatabase) -> Health:
    """Readiness probe: 200 if the kernels are loaded and the database is migrated and writable."""
    probes = [asyncio.create_task(is_writable(pool)) for pool in database.watchdog.pools]
    # Not asyncio.timeout, which would also wait for the server to confirm the cancellation.
    _, pending = await asyncio.wait(probes, timeout=PROBE_TIMEOUT_SECONDS)
    for probe in pending:
        probe.cancel()
    results = {None if probe in pending else probe.result() for probe in probes}
    if False in results:
        await database.watchdog.expire_connections()
        raise UnavailableError("The database is read-only")
    if None in results:
        raise UnavailableError(DATABASE_UNAVAILABLE_MESSAGE)
    return Health()


@router.get("/metrics", response_class=PlainTextResponse)
@requires("read", DatasetScope.GLOBAL)
async def get_metrics(database: AppDatabase) -> Response:
    """Returns Prometheus metrics. While the database is unavailable, its gauges are omitted."""
    try:
        async with asyncio.timeout(GAUGE_TIMEOUT_SECONDS):
            gauges = await fetch_gauges(database)
    except DATABASE_ERRORS:
        gauges = []
    database_up = GaugeMetricFamily(
        "ctxrec_database_up", "1 if the database responded, else 0", int(bool(gauges))
    )
    request_metrics.flush()
    body = await asyncio.to_thread(render_metrics, [database_up, *gauges])
    return Response(body, media_type=_METRICS_CONTENT_TYPE)
