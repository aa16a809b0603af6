"""Stores the `impression` rows of an event file, apart from its other events."""

from collections import Counter
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.data.settings import LogSettings
from ctxrec_service.datasets.impressions import (
    ImpressionColumns,
    count_impressions,
    insert_impressions,
)
from ctxrec_service.db.database import RawConnection


class ImpressionImporter:
    """Call `split` and `store` for each batch, and then `publish` with the dataset's lock."""

    def __init__(
        self, dataset_id: int, job_id: int, settings: LogSettings, import_time: float
    ) -> None:
        self.accepted = self.duplicates = 0
        self._dataset_id, self._job_id = dataset_id, job_id
        self._settings, self._import_time = settings, import_time
        self._counts: Counter[str] = Counter()

    def split(self, events: pa.RecordBatch) -> tuple[pa.RecordBatch, pa.RecordBatch]:
        """Returns the other events, and the impressions."""
        event_types = events["event_type"].cast(pa.string())
        spellings = list(filter(self._settings.is_impression, event_types.unique().to_pylist()))
        if not spellings:
            return events, events[:0]
        mask = pc.is_in(event_types, pa.array(spellings))
        return events.filter(pc.invert(mask)), events.filter(mask)

    async def store(self, connection: RawConnection, rows: pa.RecordBatch) -> None:
        if not len(rows):
            return
        generated_times = pc.add(pc.divide(rows["line"], 1e6), self._import_time)
        columns = ImpressionColumns(
            rows["user_id"].to_pylist(),
            rows["item_id"].to_pylist(),
            pc.coalesce(rows["timestamp"], generated_times).to_pylist(),
            rows["event_id"].to_pylist(),
            rows["recommendation_id"].to_pylist(),
        )
        inserted = await insert_impressions(connection, self._dataset_id, columns, self._job_id)
        self._counts.update(map(columns.item_ids.__getitem__, inserted))
        self.accepted += len(inserted)
        self.duplicates += len(rows) - len(inserted)

    async def publish(self, connection: RawConnection, erased_ids: Collection[str]) -> None:
        if self.accepted and erased_ids:
            await connection.execute(
                "DELETE FROM impressions WHERE dataset_id = $1 AND user_id = ANY($2::text[])"
                " AND import_id = $3",
                self._dataset_id,
                erased_ids,
                self._job_id,
            )
        await count_impressions(connection, self._dataset_id, self._counts)
