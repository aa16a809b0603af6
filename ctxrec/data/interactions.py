"""A whole event log in columns, grouped by user."""

import time as clock
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ctxrec.data.categorical import MISSING, Categorical
from ctxrec.data.events import Events
from ctxrec.data.settings import LogSettings
from ctxrec.data.times import parse_times
from ctxrec.data.vocabulary import SEPARATOR, Vocabulary
from ctxrec.errors import InputError
from ctxrec.kernels.arrays import (
    Array,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    expand_row_indices,
    lengths_to_indptr,
)
from ctxrec.kernels.parallel import parallel_map, partition_rows
from ctxrec.kernels.sorting import argsort_by_group, count_codes, sort_groups
from ctxrec.partitions.base import MemoryPartitions, Partitions, Task
from ctxrec.schema import parse_as


@dataclass(frozen=True, eq=False, repr=False)
class Interactions(Events):
    """Events sorted by user, time and arrival. User u has rows `indptr[u]:indptr[u + 1]`.

    Ids are indexed in sorted order, so no result depends on the order in which users arrived.
    """

    users: Vocabulary
    items: Vocabulary
    indptr: Int64Array
    value: Float32Array | None = None
    """NaN where an event has none."""

    @classmethod
    def from_arrays(
        cls,
        user_ids: Any,
        item_ids: Any,
        timestamps: ArrayLike,
        *,
        event_types: Any = None,
        ratings: ArrayLike | None = None,
        values: ArrayLike | None = None,
        context: Mapping[str, Any] | None = None,
        settings: LogSettings | Mapping[str, Any] | None = None,
    ) -> Interactions:
        """Builds a log from parallel columns (lists, NumPy, pandas or Arrow) in arrival order.

        Args:
            user_ids: Each event's user id. Ids are compared as strings.
            item_ids: Each event's item id.
            timestamps: Unix times, ISO 8601 strings or datetimes.
            event_types: Each event's type; `view` where missing.
            ratings: Each event's rating; None or NaN where missing.
            values: Each event's value, such as its revenue; None or NaN where missing.
            context: A column of values for each context key.
            settings: The time zone, event weights and negative event types.

        Raises:
            InputError: A column has another length, or a row is invalid.
        """
        settings = parse_as(LogSettings, settings or {}, "settings")
        context = context or {}
        columns = {"item_ids": item_ids, "timestamps": timestamps, "event_types": event_types}
        _check_lengths(len(user_ids), {**columns, "ratings": ratings, "values": values, **context})
        users, indptr, order = _group_by_user(user_ids)
        time = parse_times(timestamps, settings.zone)[order]
        parallel_map(lambda span: sort_groups(order, time, indptr, *span), partition_rows(indptr))
        items = _encode_ids("item_ids", item_ids)[order]

        def encode_labels(column: Any) -> Categorical:
            return Categorical.from_values(column).sort_labels()[order]

        return cls(
            item=items.codes,
            item_count=len(items.labels),
            time=time,
            event_type=None if event_types is None else encode_labels(event_types),
            rating=None if ratings is None else _parse_numbers("ratings", ratings)[order],
            value=None if values is None else _parse_numbers("values", values)[order],
            context={key: encode_labels(context[key]) for key in sorted(context)},
            settings=settings,
            users=users,
            items=Vocabulary(items.labels),
            indptr=indptr,
        )

    def __repr__(self) -> str:
        return (
            f"<Interactions: {len(self)} events, {len(self.users)} users, {len(self.items)} items>"
        )

    @property
    def user(self) -> Int32Array:
        """Each event's user index. Recomputed on each access, to save memory."""
        return expand_row_indices(self.indptr)

    def get_users(self, rows: Array) -> Int32Array:
        return (np.searchsorted(self.indptr, rows, "right") - 1).astype(np.int32)

    def get_history_bounds(self, rows: Array) -> tuple[Int64Array, Int64Array]:
        """Returns (start, stop): the rows of each event's user with a strictly earlier time."""
        start = self.indptr[self.get_users(rows)]
        low, high, timestamp = start, rows.astype(np.int64), self.time[rows]
        while (low < high).any():
            middle = (low + high) // 2
            is_earlier = self.time[middle] < timestamp
            low, high = np.where(is_earlier, middle + 1, low), np.where(is_earlier, high, middle)
        return start, low

    @cached_property
    def max_timestamp(self) -> float:
        return float(self.time.max(initial=0))

    @cached_property
    def newest_timestamp(self) -> float:
        """The time of the newest event, capped at the current time."""
        return min(self.max_timestamp, clock.time())

    def take(self, rows: Array) -> Interactions:
        """Returns the events of a mask or of ascending `rows`. User and item indices are kept."""
        rows = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
        return self._take_rows(rows, np.searchsorted(rows, self.indptr.astype(rows.dtype)))

    def take_users(self, users: Array) -> Interactions:
        """Returns the events of the user indices `users`, who are renumbered in that order."""
        lengths = self.indptr[users + 1] - self.indptr[users]
        indptr, ids = lengths_to_indptr(lengths), self.users.ids if len(users) else []
        rows = np.arange(indptr[-1]) + np.repeat(self.indptr[users] - indptr[:-1], lengths)
        vocabulary = Vocabulary([ids[user] for user in users.tolist()])
        return replace(self._take_rows(rows, indptr), users=vocabulary)

    def take_until(self, timestamp: float) -> Interactions:
        return self.take(self.time <= timestamp)

    def _take_rows(self, rows: Array, indptr: Int64Array) -> Interactions:
        return replace(
            self,
            item=self.item[rows],
            time=self.time[rows],
            event_type=None if self.event_type is None else self.event_type[rows],
            rating=None if self.rating is None else self.rating[rows],
            value=None if self.value is None else self.value[rows],
            context={key: values[rows] for key, values in self.context.items()},
            indptr=indptr,
        )

    def filter_positive(self) -> Interactions:
        """Returns the positive interactions: those of positive weight that are not cancelled."""
        if self.event_type_weights.min() > 0:
            return self
        return self.take(self.find_positive_rows(self.indptr[:-1], self.indptr[1:])[1])

    def reindex_items(self, items: Vocabulary) -> Interactions:
        """Returns the events with the item indices of `items`, extended by any new ids."""
        items = items.extend(self.items.ids)
        item = Categorical(self.item, self.items.ids).recode(items.index, MISSING, MISSING)
        return replace(self, item=item, item_count=len(items), items=items)

    # The rest of the interface that it shares with `PartitionedLog`.

    @property
    def partitions(self) -> Partitions[Interactions]:
        return MemoryPartitions(self)

    @property
    def schema(self) -> Interactions:
        return self

    def transform[**P](
        self, task: Task[Interactions, P, Interactions], *args: P.args, **kwargs: P.kwargs
    ) -> Interactions:
        return task(self, *args, **kwargs)

    def gather(self, max_events: int | None = None, since: float = -np.inf) -> Interactions:
        return self

    def select_users(self, user_ids: Sequence[str]) -> Interactions:
        return self


def _check_lengths(length: int, columns: Mapping[str, Any]) -> None:
    for name, column in columns.items():
        if isinstance(column, Sized) and len(column) != length:
            raise InputError(f"{name} has {len(column)} values, but user_ids has {length}")


def _group_by_user(user_ids: Any) -> tuple[Vocabulary, Int64Array, Int32Array]:
    users = _encode_ids("user_ids", user_ids)
    indptr = lengths_to_indptr(count_codes(users.codes, len(users.labels)))
    return Vocabulary(users.labels), indptr, argsort_by_group(users.codes, indptr)


def _encode_ids(name: str, values: Any) -> Categorical:
    ids = Categorical.from_values(values).sort_labels()
    if ids.codes.min(initial=0) == MISSING:
        raise InputError(f"{name}: row {ids.codes.argmin()} has no id")
    if ids.labels[:1] == [""]:
        raise InputError(f"{name}: row {ids.codes.argmin()} has an empty id")
    if SEPARATOR in "".join(ids.labels):
        raise InputError(f"{name}: an id contains a NUL character")
    return ids


def _parse_numbers(name: str, values: ArrayLike) -> Float32Array:
    try:
        numbers: Float64Array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from None
    for row in np.flatnonzero(np.abs(numbers) > np.finfo(np.float32).max)[:1]:
        raise InputError(f"{name}: row {row} has {numbers[row]}, which is out of range")
    return numbers.astype(np.float32)
