"""Fits and scores runs on one fold, sharing fits and neighbour searches between their configs."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import batched, compress, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from ctxrec.algorithms.base import SearchCache, select_largest_k
from ctxrec.algorithms.registry import ALGORITHMS
from ctxrec.config import ModelConfig
from ctxrec.data.interactions import Interactions
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.evaluation.cases import Cases
from ctxrec.evaluation.config_labels import format_config
from ctxrec.evaluation.metrics import FoldResult, RankAccumulator, compute_popularity_percentiles
from ctxrec.evaluation.plan import Protocol
from ctxrec.evaluation.side_data import SideData
from ctxrec.evaluation.splitting import Fold, create_fold
from ctxrec.fitting import fit
from ctxrec.kernels.arrays import Array, Float64Array
from ctxrec.kernels.sorting import count_codes
from ctxrec.model import Model
from ctxrec.progress import Progress, ignore_progress
from ctxrec.ranking.popularity import Popularity
from ctxrec.ranking.queries import Queries

# The runs of a batch are checkpointed together, so a crash loses at most this many.
_MAX_BATCH_RUNS = 24


class RunSpec(NamedTuple):
    """A config to score, and the context that its queries have."""

    config: ModelConfig
    visible_factors: Sequence[str] | None = None
    """If set, queries have only these factors. Fitting is unaffected."""

    @property
    def key(self) -> str:
        """Identifies the run. Stored checkpoints are named after it, so it must not change."""
        text = self.config.model_dump_json()
        if self.visible_factors is None:
            return text
        factors = json.dumps(list(self.visible_factors), separators=(",", ":"), ensure_ascii=False)
        return f'{text[:-1]},"knows":{factors}}}'

    @property
    def label(self) -> str:
        return format_config(self.config)

    def dump_config(self) -> dict[str, Any]:
        return self.config.model_dump(mode="json")

    def mask_context(self, queries: Queries) -> Queries:
        if (factors := self.visible_factors) is None:
            return queries
        contexts = [{key: each[key] for key in factors if key in each} for each in queries.contexts]
        return replace(queries, contexts=contexts)


def group_by_fit(runs: Iterable[RunSpec]) -> list[list[RunSpec]]:
    """Returns groups of runs that one fitted model can serve."""
    return _group_by(runs, lambda config: ALGORITHMS[config.algorithm].get_fit_key(config))


def split_into_batches(group: list[RunSpec]) -> list[list[RunSpec]]:
    """Returns the parts of a fit group that share a neighbour search, and are scored together."""
    parts = _group_by(group, lambda config: ALGORITHMS[config.algorithm].get_search_key(config))
    return [list(batch) for part in parts for batch in batched(part, _MAX_BATCH_RUNS, strict=False)]


class Update(NamedTuple):
    """Test events that a model receives before it ranks the cases from `first_case` on."""

    first_case: int
    events: Interactions


@dataclass(frozen=True, eq=False)
class FoldRunner:
    training: Interactions
    """Lacks even the ids and labels that only test events have."""
    cases: Cases
    popularity_percentiles: Float64Array
    updates: list[Update]
    side_data: SideData | None = None

    @classmethod
    def create(
        cls,
        interactions: Interactions,
        protocol: Protocol,
        fold_index: int,
        side_data: SideData | None = None,
    ) -> Self:
        return cls.from_fold(create_fold(interactions, protocol, fold_index), side_data)

    @classmethod
    def from_fold(cls, fold: Fold, side_data: SideData | None = None) -> Self:
        interactions = fold.cases.interactions
        training = _select_events(interactions, fold.training)
        updates, items = _create_updates(fold), training.items
        # The cases index items in the order in which `Model.update` appends them.
        for update in updates:
            items = items.extend(update.events.items.ids)
        cases = fold.cases.reindex_items(items.extend(side_data.catalogue.ids if side_data else ()))
        popularity = Popularity.fit(training.filter_positive(), None).total
        percentiles = compute_popularity_percentiles(popularity, cases.interactions.item_count)
        return cls(training, cases, percentiles, updates, side_data)

    def iterate_batches(
        self, entries_per_case: int, max_cases: int | None = None
    ) -> Iterator[tuple[list[Interactions], slice]]:
        """Yields each span of cases, with the updates' events to apply before it is ranked."""
        events_by_case = defaultdict(list)
        for first_case, events in self.updates:
            events_by_case[first_case].append(events)
        starts = {span.start for span in self.cases.split_batches(entries_per_case)}
        starts.update(range(0, len(self.cases), max_cases or len(self.cases)))
        for start, stop in pairwise(sorted({*starts, *events_by_case, len(self.cases)})):
            yield events_by_case[start], slice(start, stop)

    def fit_group(self, group: list[RunSpec], progress: Progress = ignore_progress) -> Model:
        """Returns the model from which those of all runs in `group` are derived."""
        config = select_largest_k([run.config for run in group])
        if self.side_data:
            items = self.cases.interactions.items
            model = self.side_data.fit_model(config, self.training, items, progress)
        else:
            model = fit(config, self.training, progress=progress, validate=False)
        return replace(model, log=None)

    def score_batch(
        self,
        fitted: Model,
        runs: list[RunSpec],
        cutoffs: Sequence[int],
        progress: Progress = ignore_progress,
    ) -> list[FoldResult]:
        """Returns each run's result, from the lists that the service would return."""
        cases, cache = self.cases, SearchCache()
        scorers = fitted.scorer.with_configs([run.config for run in runs], self.training, cache)
        # Runs that differ only in `visible_factors` share a model, and so its updates.
        keys = [run.config.model_dump_json() for run in runs]
        models = {
            key: replace(fitted, config=run.config, scorer=scorer)
            for key, run, scorer in zip(keys, runs, scorers, strict=True)
        }
        accumulators = [RankAccumulator(cases, self.popularity_percentiles, cutoffs) for _ in runs]
        depth = accumulators[0].depth
        for updates, span in self.iterate_batches(depth + cache.neighbours_per_query):
            models = {key: reduce(Model.update, updates, model) for key, model in models.items()}
            queries = cases.queries[span]
            for index, (run, key) in enumerate(zip(runs, keys, strict=True)):
                accumulators[index].add(span, models[key].rank(run.mask_context(queries), depth))
                progress((span.start + len(queries) * (index + 1) / len(runs)) / len(cases))
            cache.clear()
        return [accumulator.get_result() for accumulator in accumulators]


def _group_by(
    runs: Iterable[RunSpec], get_key: Callable[[ModelConfig], Hashable]
) -> list[list[RunSpec]]:
    groups = defaultdict(list)
    for run in runs:
        groups[get_key(run.config)].append(run)
    return list(groups.values())


def _create_updates(fold: Fold) -> list[Update]:
    """An update at time t has events before t, and applies to the cases at or after t."""
    if not fold.update_times:
        return []
    interactions, test_rows = fold.cases.interactions, np.flatnonzero(~fold.training)
    rows = test_rows[np.argsort(interactions.time[test_rows])]
    *row_groups, _ = np.split(rows, np.searchsorted(interactions.time[rows], fold.update_times))
    first_cases = np.searchsorted(fold.cases.at, fold.update_times).tolist()
    return [
        Update(first_case, _select_events(interactions, np.sort(group)))
        for first_case, group in zip(first_cases, row_groups, strict=True)
    ]


def _select_events(interactions: Interactions, rows: Array) -> Interactions:
    """Returns the events of `rows`, without the ids and labels that only other events have."""
    interactions = interactions.take(rows)
    item_mask = count_codes(interactions.item, interactions.item_count) > 0
    items = Vocabulary(list(compress(interactions.items.ids, item_mask.tolist())))
    active = np.diff(interactions.indptr) > 0
    event_type = interactions.event_type
    context = {key: values.sort_labels() for key, values in interactions.context.items()}
    return replace(
        interactions,
        item=(np.cumsum(item_mask, dtype=np.int32) - 1)[interactions.item],
        items=items,
        item_count=len(items),
        users=Vocabulary(list(compress(interactions.users.ids, active.tolist()))),
        indptr=np.append(interactions.indptr[:-1][active], len(interactions)),
        event_type=None if event_type is None else event_type.sort_labels(),
        context={key: values for key, values in context.items() if values.labels},
    )
