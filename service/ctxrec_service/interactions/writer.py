"""Group commit of posted events: requests that arrive during one transaction share the next."""

import asyncio

import asyncpg

from ctxrec.limits import MAX_BATCH_EVENTS
from ctxrec_service.db.database import Database, is_outage
from ctxrec_service.errors import UnavailableError
from ctxrec_service.http.batching import Batcher
from ctxrec_service.interactions.repository import EventBatch, insert_batches
from ctxrec_service.interactions.schemas import Receipt

WRITE_TIMEOUT_SECONDS = 60


class EventWriter:
    """Runs one transaction at a time per dataset, of at most MAX_BATCH_EVENTS events."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._batcher: Batcher[str, EventBatch, Receipt] = Batcher(
            self._insert_batches,
            max_size=MAX_BATCH_EVENTS,
            get_size=lambda batch: len(batch.events),
            should_isolate=_may_be_caused_by_one_request,
        )

    async def write(self, dataset: str, batch: EventBatch) -> Receipt:
        """Stores one request's events, and returns after the commit.

        Raises:
            InputError: An event is invalid.
            NotFoundError: `dataset` does not exist.
            UnavailableError: A running import has locked one of the events.
        """
        try:
            return await self._batcher.submit(dataset, batch)
        except asyncpg.LockNotAvailableError:
            raise UnavailableError(
                "A running import has locked one of these events; try again shortly"
            ) from None

    async def _insert_batches(self, dataset: str, batches: list[EventBatch]) -> list[Receipt]:
        async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
            return await self._database.run_transaction(
                lambda connection: insert_batches(connection, dataset, batches)
            )


def _may_be_caused_by_one_request(error: Exception) -> bool:
    return isinstance(error, asyncpg.LockNotAvailableError) or (
        isinstance(error, asyncpg.PostgresError) and not is_outage(error)
    )
