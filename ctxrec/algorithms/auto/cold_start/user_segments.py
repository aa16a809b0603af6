"""User segments: for each common attribute value, the log lift of each popular item."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np

from ctxrec.algorithms.auto.features.context_lift import LEVELS_PER_UNIT
from ctxrec.algorithms.base import State
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.strings import to_string
from ctxrec.data.users import UserAttributes
from ctxrec.kernels.arrays import Array, Float64Array, Int32Array
from ctxrec.kernels.sparse import find_last_entries

MIN_USERS = 20
"""A value that fewer users have is not stored, so a segment never identifies a person."""
_MAX_SEGMENTS, _MAX_ITEMS = 256, 10_000
# An attribute with more distinct numbers than this is split at this many quantiles.
_MAX_NUMBERS, _BUCKET_COUNT = 32, 5
# A segment is stored if its counts differ from the expected ones by this many standard errors.
_MIN_Z_SCORE = 3
_MIN_PRIOR_COUNT = 1


@dataclass(frozen=True, eq=False)
class UserSegments:
    segments: list[list[str]]
    """The attribute name and value of each row of `levels`."""
    edges: list[tuple[str, list[float]]]
    """The attributes whose numbers are bucketed, with the buckets' boundaries."""
    items: Int32Array
    """Ascending: the item of each column of `levels`."""
    levels: Array
    """(segments, items) int8 log lifts, in steps of 1 / LEVELS_PER_UNIT."""

    @classmethod
    def fit(
        cls, log: Log, users: Mapping[str, UserAttributes], by_trend: Int32Array
    ) -> Self | None:
        """Returns None if no attribute value is both common and informative."""
        id_lists = log.partitions.collect(_list_active_users)
        active = {id_: users[id_] for ids in id_lists for id_ in ids if id_ in users}
        edges = _find_bucket_edges(active)
        members: dict[tuple[str, str], list[str]] = defaultdict(list)
        for user_id, attributes in active.items():
            for segment in set(_iterate_segments(attributes, edges)):
                members[segment].append(user_id)
        common = [segment for segment in members if len(members[segment]) >= MIN_USERS]
        common.sort(key=lambda segment: (-len(members[segment]), segment))
        items = np.sort(by_trend[:_MAX_ITEMS])
        groups, rows = [members[segment] for segment in common[:_MAX_SEGMENTS]], {}
        totals, *group_counts = log.partitions.sum(_count_users, groups, items)
        for segment, counts in zip(common, group_counts, strict=False):
            if (lift := compute_log_lift(counts, totals)) is not None:
                rows[segment] = np.rint(lift * LEVELS_PER_UNIT).clip(-127, 127).astype(np.int8)
        if not rows:
            return None
        used_edges = [entry for entry in edges.items() if entry[0] in {name for name, _ in rows}]
        return cls(list(map(list, rows)), used_edges, items, np.stack(list(rows.values())))

    def find_rows(self, attributes: UserAttributes | None) -> list[int]:
        """Returns the rows of the segments that a user with `attributes` is in."""
        segments, index = _iterate_segments(attributes or {}, dict(self.edges)), self._index
        return sorted({index[segment] for segment in segments if segment in index})

    def list_attributes(self) -> list[str]:
        return sorted({name for name, _ in self.segments})

    def get_log_lifts(self, rows: list[int]) -> Float64Array:
        """Returns (rows, items), discounted because attributes are often correlated."""
        lifts: Float64Array = self.levels[rows] / (LEVELS_PER_UNIT * np.sqrt(len(rows)))
        return lifts

    @cached_property
    def _index(self) -> dict[tuple[str, str], int]:
        return {(name, value): row for row, (name, value) in enumerate(self.segments)}

    def get_state(self) -> State:
        return {name: getattr(self, name) for name in ("segments", "edges", "items", "levels")}


def compute_log_lift(counts: Float64Array, totals: Float64Array) -> Float64Array | None:
    """Returns log(observed / expected) users by item, or None if the differences are noise.

    The ratio is shrunk by a gamma prior whose variance is the counts' overdispersion.
    """
    fraction = counts.sum() / max(totals.sum(), 1)
    expected, is_counted = fraction * totals, totals > 1
    if not 0 < fraction < 1 or not is_counted.any():
        return None
    variance = expected[is_counted] * (1 - fraction)
    excess = ((counts - expected)[is_counted] ** 2 / variance - 1).sum()
    # The variance of Pearson's statistic for binomial counts.
    noise = np.sqrt((2 + (1 - 6 * fraction * (1 - fraction)) / variance).sum())
    if excess < _MIN_Z_SCORE * noise:
        return None
    prior = max(expected[is_counted].sum() / (excess * (1 - fraction)), _MIN_PRIOR_COUNT)
    lift: Float64Array = np.log((counts + prior) / (expected + prior))
    return lift


def _list_active_users(part: Interactions) -> list[str]:
    return list(compress(part.users.ids, np.diff(part.indptr)))


def _count_users(part: Interactions, groups: list[list[str]], items: Int32Array) -> list[Array]:
    """Returns the user count of each of `items`: among all users, then within each group."""
    from scipy.sparse import csr_array

    indptr, rows = find_last_entries(part.indptr, part.item, part.item_count)
    entries = np.ones(len(rows)), part.item[rows], indptr
    matrix = csr_array(entries, (len(indptr) - 1, part.item_count))[:, items]
    members = map(part.users.get_indices, groups)
    return [matrix.sum(axis=0), *(matrix[users[users >= 0]].sum(axis=0) for users in members)]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _find_bucket_edges(users: Mapping[str, UserAttributes]) -> dict[str, list[float]]:
    """Edges have 3 significant digits, so that none is one user's exact value."""
    numbers: dict[str, list[Any]] = defaultdict(list)
    for attributes in users.values():
        for name, value in attributes.items():
            if _is_number(value):
                numbers[name].append(value)
    fractions = np.arange(1, _BUCKET_COUNT) / _BUCKET_COUNT
    return {
        name: sorted({float(f"{edge:.3g}") for edge in np.quantile(values, fractions)})
        for name, values in numbers.items()
        if len(set(values)) > _MAX_NUMBERS
    }


def _iterate_segments(
    attributes: UserAttributes, edges: Mapping[str, list[float]]
) -> Iterator[tuple[str, str]]:
    for name, values in attributes.items():
        for value in values if isinstance(values, list) else [values]:
            if name in edges and _is_number(value):
                bounds = [-np.inf, *edges[name], np.inf]
                index = bisect_right(edges[name], value)
                yield name, f"{bounds[index]:g} to {bounds[index + 1]:g}"
            elif text := to_string(value):
                yield name, text
