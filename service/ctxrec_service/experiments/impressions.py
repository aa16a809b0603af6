"""Counts impressions (served lists) in memory, and issues their `recommendation_id`.

An id is `model.version.traffic.hour.cohort[.split_id][.s<scenario>].m<model_id>.<16 hex digits>`.
It contains the key of its count, so no individual list needs to be stored.
"""

import threading
import time
from random import getrandbits, randrange
from zlib import crc32

from ctxrec.data.times import HOUR
from ctxrec_service.db.database import Database
from ctxrec_service.experiments.repository import ImpressionKey, add_impressions
from ctxrec_service.experiments.schemas import TrafficType

# Users are hashed into cohorts, and the variance between cohorts sets the confidence intervals.
COHORT_COUNT = 16


class ImpressionCounter:
    """Thread-safe."""

    def __init__(self) -> None:
        self._counts: dict[ImpressionKey, int] = {}
        self._lock = threading.Lock()

    def count_impression(
        self,
        dataset_id: int,
        split_id: int,
        model_name: str,
        model_id: int,
        version: int,
        traffic: TrafficType,
        user_id: str | None,
        scenario: str | None = None,
    ) -> str:
        """Counts one served list, and returns its `recommendation_id`."""
        user_hash = randrange(COHORT_COUNT) if user_id is None else crc32(user_id.encode())
        cohort, hour = user_hash % COHORT_COUNT, int(time.time() // HOUR)
        key = (
            dataset_id,
            model_name,
            model_id,
            version,
            traffic,
            hour,
            cohort,
            split_id,
            scenario or "",
        )
        with self._lock:
            self._counts[key] = self._counts.get(key, 0) + 1
        split_suffix = f".{split_id}" if split_id else ""
        scenario_suffix = f".s{scenario}" if scenario else ""
        return (
            f"{model_name}.{version}.{traffic}.{hour}.{cohort}{split_suffix}{scenario_suffix}"
            f".m{model_id}.{getrandbits(64):016x}"
        )

    async def flush(self, database: Database) -> None:
        """Stores the counts. If that fails, they are retained for the next flush."""
        with self._lock:
            counts, self._counts = self._counts, {}
        if not counts:
            return
        try:
            async with database.engine.begin() as connection:
                await add_impressions(connection, counts)
        except BaseException:
            with self._lock:
                for key, count in counts.items():
                    self._counts[key] = self._counts.get(key, 0) + count
            raise
