"""The periodic task that removes expired impression counts."""

import time
from datetime import timedelta

from sqlalchemy.ext.asyncio import AsyncConnection

from ctxrec.data.times import HOUR
from ctxrec_service.experiments.repository import delete_impressions_before
from ctxrec_service.jobs.periodic import periodic_task

IMPRESSION_RETENTION = timedelta(days=90)


@periodic_task("prune_served_lists", seconds=3_600)
async def prune_served_lists(connection: AsyncConnection) -> None:
    oldest_hour = int((time.time() - IMPRESSION_RETENTION.total_seconds()) // HOUR)
    await delete_impressions_before(connection, oldest_hour)
