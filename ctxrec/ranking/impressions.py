"""`max_impressions`: finds the items that a user was shown and did not respond to."""

import math
from bisect import bisect_right
from collections import Counter
from itertools import compress

from ctxrec.data.event_types import IMPRESSION_TYPE, normalize_event_type
from ctxrec.data.times import DAY
from ctxrec.ranking.request import Request


def find_ignored_items(request: Request, now: float) -> list[str]:
    """Returns the items with too many recent impressions since the user's last other event on them.

    Impressions are those of `request.impressions` and of `request.history`.
    """
    if not (rule := request.filters and request.filters.max_impressions):
        return []
    at, end = (now, math.inf) if request.at is None else (request.at, request.at)
    start, impressions = at - rule.days * DAY, request.impressions
    history = request.history.slice_events(slice(bisect_right(request.history.times, start), None))
    timed_impressions = list(zip(impressions.item_ids, impressions.times, strict=True))
    responses = list(zip(history.item_ids, history.times, strict=True))
    spellings = {
        t for t in set(history.event_types or ()) if normalize_event_type(t) == IMPRESSION_TYPE
    }
    if spellings and history.event_types:
        mask = [event_type in spellings for event_type in history.event_types]
        timed_impressions += compress(responses, mask)
        responses = [event for event, is_match in zip(responses, mask, strict=True) if not is_match]
    if len(timed_impressions) < rule.count:
        return []
    # `history` is in order of time, so the newest response wins.
    starts = {item_id: time for item_id, time in responses if start < time <= end}
    counts = Counter(id_ for id_, time in timed_impressions if starts.get(id_, start) < time <= end)
    return [item_id for item_id, count in counts.items() if count >= rule.count]
