"""One user's history: read from a log, and merged with the events of a request."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from ctxrec.data.categorical import MISSING, Categorical
from ctxrec.data.interactions import Interactions
from ctxrec.data.settings import DEFAULT_EVENT_TYPE
from ctxrec.data.strings import normalize_context
from ctxrec.data.times import parse_time
from ctxrec.errors import InputError
from ctxrec.ranking.history_columns import (
    MIN_ENCODED_LENGTH,
    EncodedColumn,
    extend_column,
    fill_column,
)
from ctxrec.ranking.request import EMPTY_HISTORY, History


class HistoryEvent(NamedTuple):
    item_id: str
    time: float
    event_type: str
    rating: float | None
    """None or NaN if the event has none."""
    context: Mapping[str, str] | None
    event_id: str | None = None

    def get_identity(self) -> tuple[object, ...]:
        rating = None if self.rating is None or math.isnan(self.rating) else self.rating
        return (*self[:3], rating, frozenset((self.context or {}).items()))


def merge_events(
    history: History,
    request_events: Sequence[HistoryEvent],
    stored_ids: Sequence[str | None] | None = None,
) -> History:
    """Returns `history` plus `request_events`, deduplicated by `event_id` or equal fields."""
    if not request_events:
        return history
    length = len(history.times)
    columns: list[Sequence[Any]] = [
        history.item_ids,
        history.times,
        fill_column(history.event_types, length, DEFAULT_EVENT_TYPE),
        fill_column(history.ratings, length, None),
        fill_column(history.contexts, length, None),
        fill_column(stored_ids, length, None),
    ]
    if not (new_events := _drop_stored_events(request_events, columns)):
        return history
    # Only the stored events after the earliest new one are decoded.
    start = bisect_right(history.times, min(event.time for event in new_events))
    events = sorted([*_decode_events(columns, start, length), *new_events], key=attrgetter("time"))
    pairs = zip(columns[:-1], zip(*events, strict=True), strict=False)
    return History(*(extend_column(column[:start], values) for column, values in pairs))


def _drop_stored_events(
    request_events: Sequence[HistoryEvent], columns: list[Sequence[Any]]
) -> list[HistoryEvent]:
    """Returns the `request_events` that duplicate no event in `columns`, nor an earlier one."""
    times, stored_ids = columns[1], columns[-1]
    request_ids = {event.event_id for event in request_events} - {None}
    seen_ids = request_ids.intersection(stored_ids if request_ids else ())
    # Each stored event matches at most one event of the request.
    unmatched: dict[tuple[object, ...], list[str | None]] = defaultdict(list)
    for time in {event.time for event in request_events}:
        for event in _decode_events(columns, bisect_left(times, time), bisect_right(times, time)):
            if event.event_id not in request_ids:
                unmatched[event.get_identity()].append(event.event_id)
    new_events = []
    for event in request_events:
        if event.event_id is not None and event.event_id in seen_ids:
            continue
        seen_ids.add(event.event_id)
        duplicates = unmatched.get(event.get_identity(), [])
        if event.event_id is None and duplicates:
            duplicates.pop()
        elif None in duplicates:
            duplicates.remove(None)
        else:
            new_events.append(event)
    return new_events


def _decode_events(columns: list[Sequence[Any]], start: int, stop: int) -> Iterable[HistoryEvent]:
    return map(HistoryEvent, *(column[start:stop] for column in columns), strict=True)


EventInput = str | int | Mapping[str, Any]
"""An item id, or a dict of an event's fields."""

_EVENT_FIELDS = {"item_id", "timestamp", "event_type", "rating", "context"}


def get_user_history(interactions: Interactions, user_id: str, with_details: bool) -> History:
    """Returns a user's events; `with_details` adds their ratings and contexts."""
    user = interactions.users.index.get(user_id)
    if user is None:
        return EMPTY_HISTORY
    rows = slice(interactions.indptr[user], interactions.indptr[user + 1])
    history = History(
        EncodedColumn(interactions.item[rows], interactions.items),
        EncodedColumn.from_labels(interactions.time[rows]),
        None
        if interactions.event_type is None
        else EncodedColumn(interactions.event_type_codes[rows], interactions.event_types),
    )
    if with_details and interactions.rating is not None:
        history = history._replace(ratings=EncodedColumn.from_labels(interactions.rating[rows]))
    if with_details and interactions.context:
        contexts = _Contexts({key: values[rows] for key, values in interactions.context.items()})
        history = history._replace(contexts=EncodedColumn.from_labels(contexts))
    if len(history.times) >= MIN_ENCODED_LENGTH:
        return history
    return History(*(None if column is None else list(column) for column in history))  # type: ignore[arg-type]


class _Contexts:
    """Each event's context as a dict, which is created only when it is read."""

    def __init__(self, columns: Mapping[str, Categorical]) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, row: int) -> dict[str, str]:
        return {
            key: column.labels[code]
            for key, column in self._columns.items()
            if (code := column.codes.item(row)) != MISSING
        }


def merge_event_inputs(
    history: History, events: Iterable[EventInput], default_timestamp: float, zone: ZoneInfo
) -> History:
    """Parses `events` and merges them into `history`. Raises InputError for an invalid one."""
    return merge_events(history, [_parse_event(event, default_timestamp, zone) for event in events])


def _parse_event(event: EventInput, default_timestamp: float, zone: ZoneInfo) -> HistoryEvent:
    fields: Mapping[str, Any] = event if isinstance(event, Mapping) else {"item_id": event}
    if "item_id" not in fields or fields.keys() - _EVENT_FIELDS:
        raise InputError(
            f"a history event needs item_id, and may have {sorted(_EVENT_FIELDS)}; "
            f"got {list(fields)}"
        )
    timestamp, rating = fields.get("timestamp"), fields.get("rating")
    return HistoryEvent(
        str(fields["item_id"]),
        default_timestamp if timestamp is None else parse_time(timestamp, zone),
        fields.get("event_type") or DEFAULT_EVENT_TYPE,
        None if rating is None else float(np.float32(rating)),  # rounded as in a log
        normalize_context(fields.get("context")),
    )
