"""Loads users' histories, with one query for a batch of concurrent requests."""

from collections.abc import AsyncIterator, Sequence
from itertools import batched

from ctxrec.ranking.history_columns import MIN_ENCODED_LENGTH
from ctxrec_service.db.database import Database
from ctxrec_service.http.batching import Batcher
from ctxrec_service.recommendations.long_histories import LongHistoryCache
from ctxrec_service.recommendations.repository import (
    NO_FIELDS,
    DatasetRevisions,
    HistoryFields,
    UserHistory,
    read_histories,
)

MAX_BATCHED_USERS = 64
# A longer history gets its own query, so that it does not delay other requests.
MAX_BATCHED_EVENTS = MIN_ENCODED_LENGTH
# Events with context take several times the memory.
_MAX_BATCHED_USERS_WITH_CONTEXT = 16


class HistoryLoader:
    """A query starts after its requests arrived, so each request sees every earlier write."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._batcher = Batcher(self._read_batch, max_size=MAX_BATCHED_USERS)
        self.long_histories = LongHistoryCache(database)

    async def load_history(
        self, dataset: str, user_id: str | None, fields: HistoryFields
    ) -> UserHistory:
        """Returns the user's complete history, which is empty if `user_id` is None."""
        if (dataset, user_id) not in self.long_histories:
            history = await self._batcher.submit((dataset, fields), user_id)
            if len(history.events.times) < MAX_BATCHED_EVENTS:
                return history
        return await self.long_histories.load_history(dataset, user_id, fields)

    async def resolve_users(
        self, dataset: str, user_ids: Sequence[str | None]
    ) -> tuple[DatasetRevisions, list[str | None]]:
        """Returns the dataset's revisions, and `user_ids` with aliases resolved."""
        anonymous, *histories = await read_histories(
            self._database, dataset, [None, *user_ids], NO_FIELDS, max_events=0
        )
        return anonymous.revisions, [history.user_id for history in histories]

    async def iterate_histories(
        self, dataset: str, user_ids: Sequence[str | None], fields: HistoryFields
    ) -> AsyncIterator[UserHistory]:
        """Yields each user's history. It reads one batch of users at a time."""
        batch_size = _MAX_BATCHED_USERS_WITH_CONTEXT if "context" in fields else MAX_BATCHED_USERS
        long_history = None
        for chunk in batched(user_ids, batch_size, strict=False):
            unique_ids = list(dict.fromkeys(chunk))
            histories = await self._read_batch((dataset, fields), unique_ids)
            histories_by_id = dict(zip(unique_ids, histories, strict=True))
            for user_id in chunk:
                history = histories_by_id[user_id]
                if len(history.events.times) >= MAX_BATCHED_EVENTS:
                    if long_history is None or long_history.user_id != history.user_id:
                        long_history = await self.long_histories.load_history(
                            dataset, user_id, fields
                        )
                    history = long_history
                yield history

    async def _read_batch(
        self, key: tuple[str, HistoryFields], user_ids: list[str | None]
    ) -> list[UserHistory]:
        dataset, fields = key
        return await read_histories(self._database, dataset, user_ids, fields, MAX_BATCHED_EVENTS)
