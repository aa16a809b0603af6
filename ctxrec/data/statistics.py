"""Descriptive statistics of a log."""

from datetime import datetime
from typing import Any

import numpy as np

from ctxrec.data.aggregates import (
    ValueCounts,
    count_event_types,
    count_items,
    count_users_by_length,
    count_values,
    find_min_timestamp,
)
from ctxrec.data.context import TIME_FACTORS, count_by_weekday_and_hour, to_local_hours
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.times import DAY, HOUR, format_time
from ctxrec.kernels.arrays import Array
from ctxrec.kernels.sparse import sum_duplicates

MAX_DISPLAYED_VALUES = 30
_TOP_ITEM_COUNT = 10
_CURVE_POINTS = 60
_MAX_TIMELINE_POINTS = 400


def compute_statistics(log: Log) -> dict[str, Any]:
    """Size, density, time span, activity, traffic by context and the popularity distribution."""
    event_count, per_item, users_by_length = len(log), count_items(log), count_users_by_length(log)
    user_count, item_count = int(users_by_length.sum()), int(np.count_nonzero(per_item))
    pair_count, tie_count, rated_count, weekday_by_hour = log.partitions.sum(_count_events)
    first, last = find_min_timestamp(log), log.max_timestamp
    return {
        "events": event_count,
        "users": user_count,
        "items": item_count,
        "density": pair_count / max(user_count * item_count, 1),
        "first_event": format_time(first) if event_count else None,
        "last_event": format_time(last) if event_count else None,
        "span_days": (last - first) / DAY,
        "events_per_user": _summarize_counts(np.arange(len(users_by_length)), users_by_length),
        "events_per_item": _summarize_counts(
            *np.unique(per_item[per_item > 0], return_counts=True)
        ),
        "users_with_one_event": int(users_by_length[1:2].sum()) / max(user_count, 1),
        "users_with_over_ten_events": int(users_by_length[11:].sum()) / max(user_count, 1),
        "tied_share": tie_count / max(event_count, 1),
        "repeat_share": (event_count - pair_count) / max(event_count, 1),
        "rated_share": rated_count / max(event_count, 1),
        "event_types": _list_event_types(log),
        "traffic": {
            name: _list_top_values(count_values(log, name), sort_by_code=name in TIME_FACTORS)
            for name in dict.fromkeys([*TIME_FACTORS, *log.schema.context])
        },
        "weekday_by_hour": weekday_by_hour.tolist(),
        "timeline": _compute_timeline(log, first, last),
        "popularity": _summarize_popularity(log, per_item),
    }


def _count_events(part: Interactions) -> tuple[int, int, int, Array]:
    """Counts distinct (user, item) pairs, ties with a user's previous event, ratings and hours."""
    pairs = sum_duplicates(part.indptr, part.item, np.empty(0, np.float32), part.item_count)
    tie_mask = np.zeros(len(part) + 1, np.bool_)
    tie_mask[1:-1] = part.time[1:] == part.time[:-1]
    tie_mask[part.indptr] = False
    return (
        len(pairs.indices),
        int(np.count_nonzero(tie_mask)),
        0 if part.rating is None else int(np.count_nonzero(~np.isnan(part.rating))),
        count_by_weekday_and_hour(part.time, part.settings.zone),
    )


def _summarize_counts(values: Array, frequencies: Array) -> dict[str, float]:
    """Summarizes a histogram of ascending `values`. Percentiles are interpolated linearly."""
    if not (total := int(frequencies.sum())):
        return {"mean": 0.0, "median": 0, "p90": 0, "max": 0}
    ranks = np.array([0.5, 0.9, 1]) * (total - 1)
    low, high = values[np.searchsorted(frequencies.cumsum(), [ranks // 1, np.ceil(ranks)], "right")]
    median, p90, maximum = (low + (high - low) * (ranks % 1)).tolist()
    return {"mean": int(values @ frequencies) / total, "median": median, "p90": p90, "max": maximum}


def _list_event_types(log: Log) -> dict[str, int]:
    (*labels, default), totals = log.schema.event_types, count_event_types(log)
    counts = _list_top_values(ValueCounts(labels, totals[:-1]), sort_by_code=False)
    return counts | ({default: counts.get(default, 0) + int(totals[-1])} if totals[-1] else {})


def _list_top_values(values: ValueCounts, sort_by_code: bool) -> dict[str, int]:
    labels, counts = values
    top_codes = np.argsort(-counts, kind="stable")[:MAX_DISPLAYED_VALUES]
    codes = np.sort(top_codes) if sort_by_code else top_codes[counts[top_codes] > 0]
    return {labels[code]: int(counts[code]) for code in codes}


def _compute_timeline(log: Log, first: float, last: float) -> dict[str, Any]:
    """Counts events per hour, day, week, month or year: the shortest step that fits.

    Bins start at a whole hour in the log's zone, and those of a day or more at its midnight.
    """
    steps = (HOUR, DAY, 7 * DAY, 30 * DAY, 365 * DAY)
    step = next(step for step in steps if (last - first) / step <= _MAX_TIMELINE_POINTS)
    local = datetime.fromtimestamp(first, log.settings.zone)
    local = local.replace(minute=0, second=0, microsecond=0)
    start = (local if step == HOUR else local.replace(hour=0, fold=0)).timestamp()
    counts = np.trim_zeros(log.partitions.sum(_count_by_bin, start, step), "b")
    return {"start": format_time(start), "step_seconds": step, "events": counts.tolist()}


def _count_by_bin(part: Interactions, start: float, step: float) -> Array:
    if step == HOUR:
        bins = ((part.time - start) / step).astype(np.int32)
    else:
        days = to_local_hours(np.append(part.time, start), part.settings.zone) // 24
        # Where clocks go back at midnight, a later event can have an earlier date.
        bins = np.maximum(days[:-1] - days[-1], 0) // int(step // DAY)
    return np.bincount(bins, minlength=2 * _MAX_TIMELINE_POINTS)


def _summarize_popularity(log: Log, per_item: Array) -> dict[str, Any]:
    order = np.argsort(-per_item, kind="stable")[: np.count_nonzero(per_item)]
    counts, item_count = per_item[order], len(order)
    cumulative_fraction = np.cumsum(counts) / max(len(log), 1)
    ranks = (
        np.unique(np.geomspace(1, item_count, _CURVE_POINTS).round().astype(int))
        if item_count
        else order
    )
    return {
        "gini": float(2 * cumulative_fraction.mean() - 1 - 1 / item_count) if item_count else 0.0,
        "share_of_top": {
            f"{percent}%": float(cumulative_fraction[(item_count * percent - 1) // 100])
            if item_count
            else 0.0
            for percent in (1, 10, 20)
        },
        "curve": {"rank": ranks.tolist(), "events": counts[ranks - 1].tolist()},
        "top_items": [
            {"item_id": log.items[item], "events": int(per_item[item])}
            for item in order[:_TOP_ITEM_COUNT]
        ],
    }
