"""The state from which an evaluation resumes or is repeated: finished runs and the snapshot."""

import asyncio
from dataclasses import replace
from typing import Self

from pydantic import BaseModel

from ctxrec.data.interactions import Interactions
from ctxrec.evaluation.fingerprint import fingerprint_data
from ctxrec.evaluation.report import Data
from ctxrec_service.db.database import Database
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.jobs.files import append_chunk, has_file, read_file
from ctxrec_service.models.snapshot import Snapshot, Watermark, load_snapshot_at

CHECKPOINT_FILE = "finished"


class CheckpointStore:
    """A key-value store in a job file. Each chunk is a key, a newline and the value."""

    def __init__(self, job: JobContext, values: dict[str, bytes]) -> None:
        self._job = job
        self._values = values
        self._loop = asyncio.get_running_loop()

    @classmethod
    async def open(cls, job: JobContext) -> Self:
        """Loads the values that earlier attempts of the job stored."""
        values = {}
        async with job.database.engine.connect() as connection:
            is_resumed = await has_file(connection, job.id, CHECKPOINT_FILE)
        if is_resumed:
            async for chunk in read_file(job.database, job.id, CHECKPOINT_FILE):
                key, _, value = chunk.partition(b"\n")
                values[key.decode()] = value
        return cls(job, values)

    def get(self, key: str) -> bytes | None:
        """Returns the value that an earlier attempt stored, or None."""
        return self._values.get(key)

    def put(self, key: str, value: bytes) -> None:
        """A blocking `append`, for the thread that runs the evaluation."""
        asyncio.run_coroutine_threadsafe(self.append(key, value), self._loop).result()

    async def append(self, key: str, value: bytes) -> None:
        async with self._job.database.engine.begin() as connection:
            await append_chunk(
                connection, self._job.id, CHECKPOINT_FILE, key.encode() + b"\n" + value
            )


class SnapshotRecord(BaseModel):
    """Identifies the events and settings of an evaluation, so that they can be loaded again."""

    revision: int
    highest_event_id: int
    data: Data

    @classmethod
    def from_snapshot(cls, snapshot: Snapshot) -> Self:
        return cls(
            revision=snapshot.watermark.revision,
            highest_event_id=snapshot.watermark.highest_event_id,
            data=fingerprint_data(snapshot.interactions.gather()),
        )

    async def load_interactions(self, database: Database, dataset_id: int) -> Interactions | None:
        """Returns the recorded events with the recorded settings, or None if any has changed."""
        snapshot = await load_snapshot_at(
            database, dataset_id, Watermark(self.revision, self.highest_event_id)
        )
        interactions = replace(snapshot.interactions.gather(), settings=self.data.settings)
        return interactions if fingerprint_data(interactions).digest == self.data.digest else None
