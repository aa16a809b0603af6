"""Weights each query's history in eight ways, from the last event alone to all items equally."""

from typing import NamedTuple

import numpy as np

from ctxrec.data.times import DAY, HOUR
from ctxrec.kernels.arrays import Float32Array, Float64Array, Int32Array, Int64Array
from ctxrec.kernels.jit import inline_kernel, kernel
from ctxrec.kernels.parallel import get_scratch_buffer
from ctxrec.ranking.histories import Histories

# Each weighting sums to 1 over a history's items.
WEIGHTINGS = ("last", "recent", "session", "long_term", "uniform", "periodic", "feedback", "newest")
LAST, RECENT, SESSION, LONG_TERM, UNIFORM, PERIODIC, FEEDBACK, NEWEST = range(WEIGHTING_COUNT := 8)
# The further columns of `HistoryWeights.values`. Ages are in seconds.
EVENT_COUNT, NEWEST_AGE, OLDEST_AGE, _COLUMN_COUNT = range(WEIGHTING_COUNT, WEIGHTING_COUNT + 4)

SUMMARY_COLUMNS = ("is_empty", "idle_time", "length", "session_length", "ties", "repeat_ratio")
_IS_EMPTY, _IDLE_TIME, _LENGTH, _SESSION_LENGTH, _TIES, _REPEAT_RATIO, _SUMMARY_WIDTH = range(7)

MAX_EVENTS = 1_000
"""Older events of a history are not scored, though their items still count as seen."""
SHORT_TERM_ITEMS = 32
"""Beyond this many of the newest items, LAST, NEWEST, RECENT and SESSION are negligible."""
# The older items share this many neighbours, which bounds the cost of a long history.
_LONG_TERM_NEIGHBOURS, _MIN_NEIGHBOURS = 16_000, 24
_MINUTE, _NEWEST_EVENTS = 60, 3


class HistoryWeights(NamedTuple):
    """Query q's distinct items are entries `indptr[q]:indptr[q + 1]`, newest first."""

    indptr: Int64Array
    item: Int32Array
    values: Float32Array
    """(entries, 11): the WEIGHTINGS, then EVENT_COUNT, NEWEST_AGE and OLDEST_AGE."""
    summary: Float32Array
    """(queries, SUMMARY_COLUMNS)."""


@inline_kernel
def get_neighbour_range(
    table_indptr: Int64Array, history: HistoryWeights, query: int, entry: int
) -> tuple[int, int]:
    """Returns the (start, stop) range of the neighbour table that one history entry uses."""
    item, first_entry = history.item[entry], history.indptr[query]
    if item >= len(table_indptr) - 1:
        return 0, 0
    start, stop = table_indptr[item], table_indptr[item + 1]
    if entry - first_entry >= SHORT_TERM_ITEMS:
        older_count = history.indptr[query + 1] - first_entry - SHORT_TERM_ITEMS
        stop = min(stop, start + max(_MIN_NEIGHBOURS, _LONG_TERM_NEIGHBOURS // older_count))
    return start, stop


def weight_histories(
    histories: Histories, feedback_scores: Float32Array, item_count: int
) -> HistoryWeights:
    """`feedback_scores` has one value per entry of `histories`, or none."""
    columns = histories.item, histories.time, histories.weight, feedback_scores
    positions = get_scratch_buffer("positions", item_count, np.int32)
    return _compute_history_weights(histories.indptr, *columns, histories.queries.at, positions)


@kernel
def _compute_history_weights(
    indptr: Int64Array,
    item: Int32Array,
    time: Float64Array,
    weight: Float64Array,
    feedback_scores: Float32Array,
    at: Float64Array,
    positions: Int32Array,
) -> HistoryWeights:
    """Weights the events `indptr[q]:indptr[q + 1]` of each query, as of `at` (queries,).

    `item`, `time`, `weight` and `feedback_scores` are (events,); the last may be empty.
    `positions` (items,) is a scratch buffer.
    """
    capacity = 0
    for query in range(len(at)):
        capacity += min(indptr[query + 1] - indptr[query], MAX_EVENTS)
    history = HistoryWeights(
        np.zeros(len(at) + 1, np.int64),
        np.empty(capacity, np.int32),
        np.zeros((capacity, _COLUMN_COUNT), np.float32),
        np.zeros((len(at), _SUMMARY_WIDTH), np.float32),
    )
    for query in range(len(at)):
        stop, first_entry = indptr[query + 1], history.indptr[query]
        start, entry_count = max(indptr[query], stop - MAX_EVENTS), first_entry
        last_decay, recent_decay, session_decay, tie_count, session_length = 1.0, 1.0, 1.0, 0, 0
        for row in range(stop - 1, start - 1, -1):
            age, lag = max(at[query] - time[row], 0), time[stop - 1] - time[row]
            if not positions[item[row]]:
                history.item[entry_count], history.values[entry_count, NEWEST_AGE] = item[row], age
                entry_count += 1
                positions[item[row]] = entry_count - first_entry
            values = history.values[first_entry + positions[item[row]] - 1]
            # The ratio keeps weights of any magnitude within float32.
            ratio = min(weight[row] / weight[stop - 1], 1e6)
            if row > stop - 1 - 4 * SHORT_TERM_ITEMS:
                last_decay *= 0.15 if row < stop - 1 and time[row] < time[row + 1] else 0.9
                recent_decay, session_decay = recent_decay * 0.6, session_decay * 0.87
                values[LAST] += ratio * last_decay if last_decay > 1e-9 else 0
                values[RECENT] += ratio * recent_decay if recent_decay > 1e-9 else 0
                values[SESSION] += ratio * session_decay / np.sqrt(np.sqrt(1 + lag / HOUR))
            if row > stop - 1 - _NEWEST_EVENTS:
                values[NEWEST] += ratio * 0.2 ** (stop - 1 - row)
            values[LONG_TERM] += ratio / np.sqrt(1 + lag / DAY)
            values[PERIODIC] += ratio * _compute_periodicity(age)
            values[UNIFORM] = max(values[UNIFORM], ratio)
            feedback = ratio * np.exp(feedback_scores[row]) if len(feedback_scores) else ratio
            values[FEEDBACK] = max(values[FEEDBACK], feedback)
            values[EVENT_COUNT] += 1
            values[OLDEST_AGE] = age
            tie_count += lag == 0
            session_length += lag < HOUR
        history.indptr[query + 1] = entry_count
        _normalize_weightings(history.values[first_entry:entry_count])
        for entry in range(first_entry, entry_count):
            positions[history.item[entry]] = 0
        summary = history.summary[query]
        summary[_IS_EMPTY] = stop == start
        if stop > start:
            summary[_IDLE_TIME] = np.log1p(max(at[query] - time[stop - 1], 0) / _MINUTE)
            summary[_LENGTH] = np.log(stop - start)
            summary[_SESSION_LENGTH], summary[_TIES] = np.log(session_length), np.log(tie_count)
            summary[_REPEAT_RATIO] = 1 - (entry_count - first_entry) / (stop - start)
    return history


@inline_kernel
def _compute_periodicity(seconds: float) -> float:
    """Returns about 1 for whole weeks, 0.5 for other whole days, and about 0 between them."""
    days = seconds / DAY
    whole_days = np.floor(days + 0.5)
    hours = (days - whole_days) * 24
    return float((1.0 if int(whole_days) % 7 == 0 else 0.5) / (1 + hours * hours / 4))


@inline_kernel
def _normalize_weightings(values: Float32Array) -> None:
    for weighting in range(WEIGHTING_COUNT):
        total = 1e-30
        for entry in range(len(values)):
            total += values[entry, weighting]
        for entry in range(len(values)):
            values[entry, weighting] /= total
