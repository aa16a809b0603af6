"""Test cases: each one's query, and its target items."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np

from ctxrec.data.categorical import Categorical
from ctxrec.data.context import TIME_FACTORS, get_factor_values
from ctxrec.data.interactions import Interactions
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.kernels.arrays import (
    Array,
    BoolArray,
    CSRMatrix,
    Float64Array,
    Int32Array,
    Int64Array,
    lengths_to_indptr,
)
from ctxrec.ranking.queries import Queries

# A batch's histories and lists hold about this many entries.
_MAX_BATCH_ENTRIES = 16_000_000


@dataclass(frozen=True, eq=False)
class Cases:
    """Case c is a query at `at[c]`, with the log's rows `start[c]:stop[c]` as its history."""

    interactions: Interactions
    start: Int64Array
    stop: Int64Array
    at: Float64Array
    target_rows: CSRMatrix
    """(cases, rows of the log), with each target's grade."""
    has_context: bool
    """Whether each case has one target, whose context keys the query has."""

    @classmethod
    def from_events(
        cls, interactions: Interactions, targets: Array, stop: Int64Array | None = None
    ) -> Self:
        """Returns a case per row of `targets`. Without `stop`, histories are strictly earlier."""
        start, history_stop = interactions.get_history_bounds(targets)
        stop = history_stop if stop is None else stop
        count = len(targets)
        target_rows = CSRMatrix(np.arange(count + 1), targets.astype(np.int32), np.ones(count))
        return cls(
            interactions, start, stop, interactions.time[targets], target_rows, has_context=True
        )

    def __len__(self) -> int:
        return len(self.start)

    @cached_property
    def user(self) -> Int32Array:
        return self.interactions.get_users(self.start)

    @cached_property
    def targets(self) -> CSRMatrix:
        """(cases, items), with each target's grade."""
        return self.target_rows._replace(indices=self.interactions.item[self.target_rows.indices])

    @cached_property
    def queries(self) -> Queries:
        user_ids = [self.interactions.users.ids[user] for user in self.user.tolist()]
        return Queries(
            self.interactions, self.start, self.stop, self.at, self._get_contexts(), user_ids
        )

    @property
    def factors(self) -> list[str]:
        return list(
            dict.fromkeys([*TIME_FACTORS, *(self.interactions.context if self.has_context else ())])
        )

    def get_factor(self, name: str) -> Categorical:
        """Each case's target context in one factor."""
        context = {}
        if self.has_context and name in self.interactions.context:
            context[name] = self.interactions.context[name][self.target_rows.indices]
        return get_factor_values(name, self.at, context, self.interactions.settings.zone)

    def reindex_items(self, items: Vocabulary) -> Self:
        """Returns the cases with the item indices of `items`, extended by any new ids."""
        return replace(self, interactions=self.interactions.reindex_items(items))

    def sample(self, count: int, seed: int) -> Self:
        """At most `count` of the cases, in their order."""
        mask = np.zeros(len(self), np.bool_)
        mask[np.random.default_rng(seed).permutation(len(self))[:count]] = True
        indptr, rows, grades = self.target_rows
        lengths = np.diff(indptr)
        target_mask = np.repeat(mask, lengths)
        return replace(
            self,
            start=self.start[mask],
            stop=self.stop[mask],
            at=self.at[mask],
            target_rows=CSRMatrix(
                lengths_to_indptr(lengths[mask]), rows[target_mask], grades[target_mask]
            ),
        )

    def split_batches(self, entries_per_case: int) -> list[slice]:
        """Returns slices that fit in memory, given `entries_per_case` besides the history."""
        batch = np.cumsum(self.stop - self.start + entries_per_case) // _MAX_BATCH_ENTRIES
        boundaries = np.flatnonzero(np.diff(batch)) + 1
        return [slice(*span) for span in pairwise([0, *boundaries.tolist(), len(self)])]

    def _get_contexts(self) -> list[dict[str, str]]:
        """Cases in the same context share one dict."""
        columns = {name: self.get_factor(name) for name in self.factors}
        combination = np.zeros(len(self), np.int64)
        for values in columns.values():
            if (int(combination.max()) + 1) * (len(values.labels) + 1) >= 2**62:
                combination = np.unique(combination, return_inverse=True)[1]
            combination = combination * (len(values.labels) + 1) + values.codes + 1
        _, first, combination = np.unique(combination, return_index=True, return_inverse=True)
        distinct = [
            {name: text for name, text in zip(columns, texts, strict=True) if text is not None}
            for texts in zip(
                *(values[first].to_strings() for values in columns.values()), strict=True
            )
        ]
        return [distinct[index] for index in combination.tolist()]


def find_last_positive_rows(
    interactions: Interactions, row_mask: BoolArray | None = None
) -> Int64Array:
    """Returns each user's last row of positive weight in `row_mask`, or else an earlier user's."""
    if row_mask is None and interactions.event_type_weights.min() > 0:
        return interactions.indptr[1:] - 1
    is_positive = interactions.get_weights(dtype=np.float32) > 0
    rows = np.append(
        -1, np.flatnonzero(is_positive if row_mask is None else is_positive & row_mask)
    )
    last: Int64Array = rows[np.searchsorted(rows, interactions.indptr[1:]) - 1]
    return last
