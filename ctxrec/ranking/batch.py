"""Batch recommendation for the users of a log, with no Python object per result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ctxrec.data.context import get_target_context
from ctxrec.data.interactions import Interactions
from ctxrec.kernels.arrays import lengths_to_indptr
from ctxrec.kernels.selection import RankedLists
from ctxrec.ranking.impressions import find_ignored_items
from ctxrec.ranking.queries import Queries
from ctxrec.ranking.request import SOURCES, Request
from ctxrec.ranking.user_history import get_user_history


def create_user_queries(
    interactions: Interactions,
    user_ids: Sequence[str],
    at: float | None,
    context: Mapping[str, str],
    now: float,
) -> Queries:
    """Returns one query per user, with that user's events up to `at` as its history."""
    users = (
        np.arange(len(user_ids))
        if user_ids is interactions.users.ids
        else interactions.users.get_indices(user_ids)
    )
    start = interactions.indptr[users]
    stop = np.where(users < 0, start, interactions.indptr[users + 1])
    if at is not None:
        earlier_counts = lengths_to_indptr(interactions.time <= at)
        stop = start + earlier_counts[stop] - earlier_counts[start]
    if interactions.max_timestamp > now:
        interactions = replace(interactions, time=np.minimum(interactions.time, now))
    timestamp = now if at is None else at
    contexts = [get_target_context(timestamp, interactions.settings.zone, context)] * len(users)
    return Queries(interactions, start, stop, np.full(len(users), timestamp), contexts, user_ids)


def exclude_ignored_items(
    queries: Queries, interactions: Interactions, request: Request, now: float
) -> Queries:
    """Applies the `max_impressions` of `request` to the queries of `create_user_queries`."""
    if not (request.filters and request.filters.max_impressions):
        return queries
    histories = (get_user_history(interactions, str(id_), False) for id_ in queries.user_ids)
    ignored = (find_ignored_items(replace(request, history=each), now) for each in histories)
    return replace(queries, excluded=[interactions.items.get_indices(i).tolist() for i in ignored])


def to_arrow_table(lists: RankedLists, user_ids: Sequence[str], item_ids: Sequence[str]) -> Any:
    """Returns an Arrow table with one row per recommended item."""
    import pyarrow as pa

    def decode(codes: Any, labels: Sequence[str]) -> Any:
        return pa.DictionaryArray.from_arrays(codes, pa.array(labels, pa.string()), safe=False)

    positions = np.arange(lists.item.shape[1], dtype=np.int32)
    mask = positions < lists.length[:, None]
    return pa.table(
        {
            "user_id": decode(
                np.arange(len(user_ids), dtype=np.int32).repeat(lists.length), user_ids
            ),
            "rank": np.broadcast_to(positions + 1, mask.shape)[mask],
            "item_id": decode(lists.item[mask], item_ids),
            "score": lists.score[mask],
            "source": decode(lists.source[mask], SOURCES),
        }
    )
