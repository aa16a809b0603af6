"""A batch of queries as arrays: the input of ranking, for serving and evaluation alike."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, repeat
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ctxrec.data.categorical import MISSING, Categorical
from ctxrec.data.context import get_target_context
from ctxrec.data.events import Events
from ctxrec.data.settings import DEFAULT_EVENT_TYPE, LogSettings
from ctxrec.data.users import UserAttributes
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.kernels.arrays import Array, Float64Array, Int32Array, Int64Array
from ctxrec.ranking.history_columns import convert_columns, extend_column, fill_column
from ctxrec.ranking.request import History, Request

_to_float64, _to_float32 = (partial(np.asarray, dtype=dtype) for dtype in (np.float64, np.float32))
# By the labels of a long history, and then by a model's items: the labels' indices in that model.
_label_indices = WeakKeyDictionary[Vocabulary, WeakKeyDictionary[Vocabulary, Int32Array]]()


@dataclass(eq=False, slots=True)
class Queries:
    """Query q has the history `events[start[q]:stop[q]]`, with the model's item indices.

    Histories may overlap, so an evaluation's queries reference the log without copying it.
    """

    events: Events
    start: Int64Array
    stop: Int64Array
    at: Float64Array
    contexts: Sequence[Mapping[str, str]]
    """Each query's target context, the time factors included."""
    user_ids: Sequence[str | None]
    excluded: Sequence[Sequence[int]] | None = None
    exclude_event_types: Sequence[str] | None = None
    anchor_start: Int64Array | None = None
    """For similar items: the row of each history at which its anchor items begin."""
    served: Sequence[Sequence[int]] | None = None
    """The items of each query's earlier pages, in order. They are also in `excluded`."""
    user_attributes: Sequence[UserAttributes | None] = ()
    """Empty if no query has any."""

    def __len__(self) -> int:
        return len(self.start)

    def take(self, indices: Array) -> Queries:
        """Returns the queries at `indices`."""

        def select[T](column: Sequence[T]) -> list[T]:
            return [column[index] for index in indices.tolist()]

        return replace(
            self,
            start=self.start[indices],
            stop=self.stop[indices],
            at=self.at[indices],
            contexts=select(self.contexts),
            user_ids=select(self.user_ids),
            excluded=None if self.excluded is None else select(self.excluded),
            anchor_start=None if self.anchor_start is None else self.anchor_start[indices],
            served=None if self.served is None else select(self.served),
            user_attributes=self.user_attributes and select(self.user_attributes),
        )

    def __getitem__(self, span: slice) -> Queries:
        return replace(
            self,
            start=self.start[span],
            stop=self.stop[span],
            at=self.at[span],
            contexts=self.contexts[span],
            user_ids=self.user_ids[span],
            excluded=None if self.excluded is None else self.excluded[span],
            anchor_start=None if self.anchor_start is None else self.anchor_start[span],
            served=None if self.served is None else self.served[span],
            user_attributes=self.user_attributes[span],
        )


@dataclass
class ItemIndex:
    """A model's item indices, extended with those of ids that only this batch has."""

    known: Vocabulary
    unknown: dict[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.known) + len(self.unknown)

    def get_indices(self, ids: Sequence[str] | Vocabulary) -> Int32Array:
        if isinstance(ids, Vocabulary):
            indices_by_model = _label_indices.setdefault(ids, WeakKeyDictionary())
            if self.known not in indices_by_model:
                indices_by_model[self.known] = self.known.get_indices(ids.ids)
            indices = indices_by_model[self.known].copy()
        else:
            indices = self.known.get_indices(ids)
        for position in (indices == MISSING).nonzero()[0].tolist():
            indices[position] = self.unknown.setdefault(ids[position], len(self))
        return indices

    def get_ids(self) -> Sequence[str] | Mapping[int, str]:
        return _IdLookup(self.known.ids, self.unknown) if self.unknown else self.known.ids


class _IdLookup(dict[int, str]):
    def __init__(self, known: list[str], unknown: dict[str, int]) -> None:
        super().__init__(zip(unknown.values(), unknown, strict=True))
        self._known = known

    def __missing__(self, index: int) -> str:
        return self._known[index]


def encode_requests(
    requests: Sequence[Request],
    item_index: ItemIndex,
    settings: LogSettings,
    columns: frozenset[str],
    now: float,
) -> Queries:
    """Encodes requests that have equal `exclude_event_types`, and all or no `similar_to`.

    `columns` names the optional columns that the model needs: `rating` and `context.KEY`.
    """
    at = [now if request.at is None else request.at for request in requests]
    histories = [_truncate_history(request) for request in requests]
    anchor_counts = [len(request.similar_to) for request in requests]
    if anchor_counts[0]:
        histories = list(map(_append_anchors, histories, requests, at, strict=True))
    indptr = np.array([0, *accumulate([len(history.times) for history in histories])], np.int64)
    item = convert_columns([history.item_ids for history in histories], item_index.get_indices)
    excluded, served = None, None
    if anchor_counts[0] or any(request.exclude or request.served for request in requests):
        excluded = [
            item_index.get_indices([*r.served, *r.exclude, *r.similar_to]).tolist()
            for r in requests
        ]
        served = [items[: len(r.served)] for items, r in zip(excluded, requests, strict=True)]
    zone, user_attributes = settings.zone, [request.user_attributes for request in requests]
    return Queries(
        events=_encode_events(histories, item, len(item_index), settings, columns, now),
        start=indptr[:-1],
        stop=indptr[1:],
        at=np.array(at, np.float64),
        contexts=[
            get_target_context(t, zone, r.context) for t, r in zip(at, requests, strict=True)
        ],
        user_ids=[request.user_id for request in requests],
        excluded=excluded,
        exclude_event_types=requests[0].exclude_event_types,
        anchor_start=indptr[1:] - anchor_counts if anchor_counts[0] else None,
        served=served,
        user_attributes=user_attributes if any(user_attributes) else (),
    )


def _truncate_history(request: Request) -> History:
    history = request.history
    if request.at is None or not history.times or history.times[-1] <= request.at:
        return history
    return history.slice_events(slice(bisect_right(history.times, request.at)))


def _append_anchors(history: History, request: Request, at: float) -> History:
    count = len(request.similar_to)
    event_types = fill_column(history.event_types, len(history.times), DEFAULT_EVENT_TYPE)
    return History(
        extend_column(history.item_ids, request.similar_to),
        extend_column(history.times, repeat(at, count)),
        extend_column(event_types, repeat(ANCHOR_EVENT_TYPE, count)),
    )


ANCHOR_EVENT_TYPE = "\0anchor"
"""The event type of a `similar_to` item. Its NUL keeps settings from changing its weight."""


def _encode_events(
    histories: list[History],
    item: Int32Array,
    item_count: int,
    settings: LogSettings,
    columns: frozenset[str],
    now: float,
) -> Events:
    time = convert_columns([history.times for history in histories], _to_float64)
    event_type = _encode_labels(
        [fill_column(h.event_types, len(h.times), DEFAULT_EVENT_TYPE) for h in histories]
    )
    rating, context = None, {}
    for name in columns:
        if name == "rating":
            ratings = (fill_column(h.ratings, len(h.times), None) for h in histories)
            rating = convert_columns(ratings, _to_float32)
        else:
            key = name.removeprefix("context.")
            contexts = (fill_column(h.contexts, len(h.times), None) for h in histories)
            context[key] = _encode_labels(contexts, key)
    all_views = event_type.labels in ([], [DEFAULT_EVENT_TYPE])
    # A timestamp slightly in the future counts as now.
    time = np.minimum(time, now)
    return Events(
        item, item_count, time, None if all_views else event_type, rating, context, settings
    )


def _encode_labels(columns: Iterable[Sequence[Any]], key: str | None = None) -> Categorical:
    """Encodes columns of strings or, given `key`, that entry of columns of contexts."""
    index: dict[str | None, int] = {None: MISSING}

    def get_codes(values: Sequence[Any]) -> Int32Array:
        if key is not None:
            values = [context.get(key) if context else None for context in values]
        for label in dict.fromkeys(values):
            index.setdefault(label, len(index) - 1)
        return np.fromiter(map(index.__getitem__, values), np.int32, len(values))

    codes = convert_columns(columns, get_codes)
    return Categorical(codes, [label for label in index if label is not None])
