"""Scores a user's own Python recommender on a fold. It runs in the caller's process only."""

import copy
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from ctxrec.data.interactions import Interactions
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.errors import InputError
from ctxrec.evaluation.fold_runner import FoldRunner
from ctxrec.evaluation.metrics import FoldResult, RankAccumulator
from ctxrec.kernels.selection import RankedLists

EXTERNAL_ALGORITHM = "external"
MAX_BATCH_QUERIES = 1_000


class Query(NamedTuple):
    """One test case, without its targets."""

    user_id: str
    at: float
    """The time to recommend for, in Unix seconds."""
    context: dict[str, str]
    """The target context, the time factors included."""
    history: Any
    """An Arrow table of the user's earlier events, oldest first, with the columns of `fit`."""


class Recommender(Protocol):
    """For a protocol with `updates`, it also needs `update(events)`, which works in place."""

    def fit(self, events: Any) -> object:
        """Trains on an Arrow table of events, sorted by user and time."""

    def rank(self, queries: Sequence[Query], n: int) -> Iterable[Iterable[str | int]]:
        """Returns each query's list of at most `n` distinct item ids, best first."""


class ExternalSpec(NamedTuple):
    """Identifies the run of a `Recommender`, as `RunSpec` does that of a config."""

    label: str

    @property
    def key(self) -> str:
        return json.dumps(self.dump_config())

    def dump_config(self) -> dict[str, Any]:
        return {"algorithm": EXTERNAL_ALGORITHM, "name": self.label}


def validate_recommenders(recommenders: Mapping[str, Recommender], has_updates: bool) -> None:
    """Raises InputError unless each value is a copyable object with the required methods."""
    if not isinstance(recommenders, Mapping) or not all(isinstance(k, str) for k in recommenders):
        raise InputError("recommenders: expected a dict from names to recommenders")
    for name, recommender in recommenders.items():
        if isinstance(recommender, type):
            raise _create_error(name, f"expected an instance, not the class {recommender.__name__}")
        for method in ("fit", "rank"):
            if not callable(getattr(recommender, method, None)):
                raise _create_error(name, f"it has no method `{method}`")
        if has_updates and not callable(getattr(recommender, "update", None)):
            raise _create_error(name, "it has no method `update`, which protocol.updates requires")
        try:
            copy.deepcopy(recommender)
        except TypeError as error:
            raise _create_error(
                name, f"each fold needs a deep copy, which failed ({error}); define `__deepcopy__`"
            ) from error


def score_recommender(
    runner: FoldRunner, name: str, recommender: Recommender, cutoffs: Sequence[int]
) -> FoldResult:
    """Fits a copy of `recommender`, so that no fold sees another's events, and scores its lists.

    Raises InputError if `rank` returns an invalid result.
    """
    model: Any = copy.deepcopy(recommender)
    model.fit(_to_table(runner.training))
    cases, events = runner.cases, _to_table(runner.cases.interactions)
    accumulator = RankAccumulator(cases, runner.popularity_percentiles, cutoffs)
    for updates, span in runner.iterate_batches(accumulator.depth, MAX_BATCH_QUERIES):
        for update in updates:
            model.update(_to_table(update))
        batch = cases.queries[span]
        columns = batch.user_ids, batch.at.tolist(), batch.contexts, batch.start, batch.stop
        queries = [
            Query(str(user_id), at, dict(context), events[start:stop])
            for user_id, at, context, start, stop in zip(*columns, strict=True)
        ]
        rankings = model.rank(list(queries), accumulator.depth)
        accumulator.add(
            span,
            _encode_lists(name, rankings, queries, cases.interactions.items, accumulator.depth),
        )
    return accumulator.get_result()


def _to_table(interactions: Interactions) -> Any:
    def decode(labels: Sequence[str], codes: Any) -> Any:
        return pa.array(labels, pa.large_string()).take(pa.array(codes, mask=codes < 0))

    event_types, rating = interactions.event_types, interactions.rating
    type_codes = interactions.map_event_types(np.arange(len(event_types)))
    return pa.table(
        {
            "user_id": decode(interactions.users.ids, interactions.user),
            "item_id": decode(interactions.items.ids, interactions.item),
            "timestamp": interactions.time,
            "event_type": decode(event_types, type_codes),
            "weight": interactions.get_weights(),
            "rating": pa.nulls(len(interactions), pa.float32())
            if rating is None
            else pa.array(rating, from_pandas=True),
            **{
                f"context.{key}": decode(values.labels, values.codes)
                for key, values in interactions.context.items()
            },
        }
    )


def _encode_lists(
    name: str, rankings: Any, queries: list[Query], items: Vocabulary, depth: int
) -> RankedLists:
    if not _is_ordered_iterable(rankings):
        raise _create_error(name, f"rank returned {rankings!r:.80}, not one list per query")
    if len(rankings := list(rankings)) != len(queries):
        raise _create_error(name, f"rank returned {len(rankings)} lists for {len(queries)} queries")
    item = np.full((len(queries), depth), -1, np.int32)
    length = np.zeros(len(queries), np.int32)
    for row, (query, ranking) in enumerate(zip(queries, rankings, strict=True)):
        try:
            indices = _encode_ranking(ranking, items, depth)
        except InputError as error:
            raise _create_error(
                name, f"for user {query.user_id!r}, rank returned {error}"
            ) from None
        item[row, : len(indices)], length[row] = indices, len(indices)
    return RankedLists(item, np.zeros(item.shape), length, np.zeros(item.shape, np.int8))


def _encode_ranking(ranking: Any, items: Vocabulary, depth: int) -> list[int]:
    if not _is_ordered_iterable(ranking):
        raise InputError(f"{ranking!r:.80}, not a list of item ids")
    if len(item_ids := list(map(str, ranking))) > depth:
        raise InputError(f"{len(item_ids)} items, more than n={depth}")
    for item_id, count in Counter(item_ids).items():
        if item_id not in items.index:
            raise InputError(f"{item_id!r:.80}, which is not an item id of the log")
        if count > 1:
            raise InputError(f"item {item_id!r} {count} times")
    return [items.index[item_id] for item_id in item_ids]


def _is_ordered_iterable(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _create_error(name: str, cause: str) -> InputError:
    return InputError(f"recommenders[{name!r}]: {cause}")
