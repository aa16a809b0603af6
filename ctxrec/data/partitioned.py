"""A log that is split by user into partitions, so that no process holds all of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from ctxrec.data.categorical import MISSING, Categorical
from ctxrec.data.interactions import Interactions
from ctxrec.data.settings import LogSettings
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.kernels.arrays import Array, BoolArray, lengths_to_indptr
from ctxrec.partitions.base import Partitions, Task
from ctxrec.partitions.dask import DaskPartitions

type Log = Interactions | PartitionedLog
"""What a fit takes. An `Interactions` is a log of one partition."""


@dataclass(frozen=True, eq=False, repr=False)
class PartitionedLog:
    """Each partition has all the events of its users. They share items and event types."""

    partitions: Partitions[Interactions]
    schema: Interactions
    """No events, but the log's items, event types, optional columns and context keys."""
    find_partitions: Callable[[Sequence[str]], Array]
    """Returns the index of the partition that each user id belongs to."""

    @classmethod
    def create(
        cls, parts: Partitions[Interactions], find_partitions: Callable[[Sequence[str]], Array]
    ) -> PartitionedLog:
        """Gives `parts`, which were encoded independently, the same items and columns."""
        schemas = parts.collect(_get_schema)
        schema = next(schemas)
        for other in schemas:
            schema = _merge_schemas(schema, other)
        return cls(parts.map(_apply_schema, schema), schema, find_partitions)

    def distribute(self, scheduler: str) -> PartitionedLog:
        """Returns the log with its tasks running on the Dask cluster at `scheduler`."""
        return replace(self, partitions=DaskPartitions.distribute(self.partitions, scheduler))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Frees the temporary file or the Dask connection, which otherwise last until collected."""
        self.partitions.close()

    def __repr__(self) -> str:
        return f"<PartitionedLog: {len(self)} events, {len(self.partitions)} partitions>"

    def __len__(self) -> int:
        return sum(length for length, _, _ in self._extents)

    @property
    def max_timestamp(self) -> float:
        return max(timestamp for _, timestamp, _ in self._extents)

    @property
    def newest_timestamp(self) -> float:
        return max(timestamp for _, _, timestamp in self._extents)

    @cached_property
    def _extents(self) -> list[tuple[int, float, float]]:
        return list(self.partitions.collect(_get_extent))

    @property
    def items(self) -> Vocabulary:
        return self.schema.items

    @property
    def item_count(self) -> int:
        return self.schema.item_count

    @property
    def settings(self) -> LogSettings:
        return self.schema.settings

    def transform[**P](
        self, task: Task[Interactions, P, Interactions], *args: P.args, **kwargs: P.kwargs
    ) -> PartitionedLog:
        """Returns the log with `task` applied to each partition."""
        partitions = self.partitions.map(task, *args, **kwargs)
        return replace(self, partitions=partitions, schema=task(self.schema, *args, **kwargs))

    def filter_positive(self) -> PartitionedLog:
        if self.schema.event_type_weights.min() > 0:
            return self
        return self.transform(Interactions.filter_positive)

    def reindex_items(self, items: Vocabulary) -> PartitionedLog:
        return self.transform(Interactions.reindex_items, items)

    def gather(self, max_events: int | None = None, since: float = -np.inf) -> Interactions:
        """Loads all the events of a sample of the users who have one at `since` or later.

        The sample has about `max_events`. A log that is no larger is loaded whole.
        """
        if max_events is None or len(self) <= max_events:
            max_events, since = len(self) * len(self.partitions), -np.inf
        quota = max_events // len(self.partitions)
        return concatenate(list(self.partitions.collect(_sample_users, quota, since)))

    def select_users(self, user_ids: Sequence[str]) -> Interactions:
        """Loads the events of `user_ids`, reading only their partitions."""
        indices = np.unique(self.find_partitions(user_ids)).tolist()
        parts = (self.partitions.get(index) for index in indices)
        return concatenate([self.schema, *(_take_user_ids(part, user_ids) for part in parts)])


def iterate_partitions(log: Log) -> Iterator[Interactions]:
    return map(log.partitions.get, range(len(log.partitions)))


def concatenate(parts: list[Interactions]) -> Interactions:
    """Joins partitions of one log, which have no user in common."""
    if len(parts) == 1:
        return parts[0]

    def join_column(name: str) -> Array | None:
        columns = [getattr(part, name) for part in parts]
        return None if columns[0] is None else np.concatenate(columns)

    user_ids = [user_id for part in parts for user_id in part.users.ids]
    keys = sorted({key for part in parts for key in part.context})
    types = parts[0].event_type
    joined = replace(
        parts[0],
        item=np.concatenate([part.item for part in parts]),
        time=np.concatenate([part.time for part in parts]),
        event_type=None
        if types is None
        else Categorical(np.concatenate([part.event_type_codes for part in parts]), types.labels),
        rating=join_column("rating"),
        value=join_column("value"),
        context={key: _join_context(parts, key) for key in keys},
        users=Vocabulary(user_ids),
        indptr=lengths_to_indptr(np.concatenate([np.diff(part.indptr) for part in parts])),
    )
    return joined.take_users(np.array(sorted(range(len(user_ids)), key=user_ids.__getitem__), int))


def _join_context(parts: list[Interactions], key: str) -> Categorical:
    columns = [part.context.get(key) or _create_missing(len(part)) for part in parts]
    labels = sorted({label for column in columns for label in column.sort_labels().labels})
    return Categorical(np.concatenate([_relabel(c, labels).codes for c in columns]), labels)


def _create_missing(length: int) -> Categorical:
    return Categorical(np.full(length, MISSING, np.int32), [])


def _relabel(column: Categorical, labels: list[str]) -> Categorical:
    return Categorical(column.recode(Vocabulary(labels).index, MISSING, MISSING), labels)


def _get_schema(part: Interactions) -> Interactions:
    """Copies the items, since a view of `part` would keep its file on disk."""
    empty = part.take_users(np.empty(0, np.int64))
    context = dict.fromkeys(part.context, _create_missing(0))
    return replace(empty, items=Vocabulary(part.items.ids), context=context)


def _merge_schemas(left: Interactions, right: Interactions) -> Interactions:
    items = Vocabulary(sorted({*left.items.ids, *right.items.ids}))
    types = sorted({*left.event_types[:-1], *right.event_types[:-1]})
    return replace(
        left,
        items=items,
        item_count=len(items),
        event_type=_relabel(_create_missing(0), types) if types else None,
        rating=right.rating if left.rating is None else left.rating,
        value=right.value if left.value is None else left.value,
        context=dict(sorted((left.context | right.context).items())),
    )


def _apply_schema(part: Interactions, schema: Interactions) -> Interactions:
    def fill_column(column: Array | None, template: Array | None) -> Array | None:
        is_missing = column is None and template is not None
        return np.full(len(part), np.nan, np.float32) if is_missing else column

    types = part.event_type or _create_missing(len(part))
    return replace(
        part.reindex_items(schema.items),
        event_type=None if schema.event_type is None else _relabel(types, schema.event_type.labels),
        rating=fill_column(part.rating, schema.rating),
        value=fill_column(part.value, schema.value),
    )


def _get_extent(part: Interactions) -> tuple[int, float, float]:
    return len(part), part.max_timestamp, part.newest_timestamp


def _sample_users(part: Interactions, max_events: int, since: float) -> Interactions:
    lengths = np.diff(part.indptr)
    users = np.flatnonzero(lengths)
    users = np.random.default_rng(0).permutation(
        users[part.time[part.indptr[users + 1] - 1] >= since]
    )
    mask: BoolArray = lengths_to_indptr(lengths[users])[:-1] < max_events
    return part.take_users(np.sort(users[mask]))


def _take_user_ids(part: Interactions, user_ids: Sequence[str]) -> Interactions:
    users = part.users.get_indices(user_ids)
    return part.take_users(np.unique(users[users >= 0]))
