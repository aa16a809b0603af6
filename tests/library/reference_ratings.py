"""Naive reference implementations of rating k-NN and review k-NN."""

import math
from collections import Counter, defaultdict
from datetime import UTC, datetime
from statistics import fmean

from tests.library.helpers import DAY
from tests.library.reference_knn import filter_positive, select_top_k


def get_latest_ratings(events, row_key, column_key):
    """Returns `{row id: {column id: event}}`, with the latest rating of each (user, item) pair."""
    table = defaultdict(dict)
    for event in sorted(filter_positive(events), key=lambda event: event["timestamp"]):
        if event["rating"] is not None:
            table[event[row_key]][event[column_key]] = event
    return table


def get_rating_values(row):
    return {key: event["rating"] for key, event in row.items()}


def compute_pearson(a, b, min_overlap):
    common_keys = a.keys() & b.keys()
    x = [a[key] - fmean(a.values()) for key in common_keys]
    y = [b[key] - fmean(b.values()) for key in common_keys]
    norm_product = math.hypot(*x) * math.hypot(*y)
    if len(common_keys) < min_overlap or not norm_product:
        return 0
    return round(sum(p * q for p, q in zip(x, y, strict=True)) / norm_product, 12)


def subtract_years(timestamp, years):
    date = datetime.fromtimestamp(timestamp, UTC)
    try:
        return date.replace(year=date.year - years).timestamp()
    except ValueError:
        return date.replace(year=date.year - years, day=28).timestamp()


def is_in_window(config, timestamp, at):
    if config.get("window_days") is None:
        return True
    start = at - config["window_days"] * DAY
    return any(
        subtract_years(start, years) < timestamp <= subtract_years(at, years)
        for years in range(config.get("previous_years", 0) + 1)
    )


def compute_item_means(events):
    columns = get_latest_ratings(events, "item_id", "user_id")
    return {item: fmean(get_rating_values(column).values()) for item, column in columns.items()}


def score_rating_knn(config, events, user, at):
    rows = get_latest_ratings(events, "user_id", "item_id")
    history = [event for event in events if event["timestamp"] <= at]
    query_ratings = get_rating_values(get_latest_ratings(history, "user_id", "item_id")[user])
    if not query_ratings:
        return {}
    similarities = {
        v: compute_pearson(query_ratings, get_rating_values(rows[v]), config["min_overlap"])
        for v in rows
        if v != user
    }
    neighbours = select_top_k(similarities, config["k"])
    scores = {event["item_id"]: fmean(query_ratings.values()) for event in filter_positive(events)}
    if not neighbours:
        return scores | compute_item_means(events)
    for v, similarity in neighbours.items():
        recent = get_rating_values(
            {i: e for i, e in rows[v].items() if is_in_window(config, e["timestamp"], at)}
        )
        for item, rating in recent.items():
            scores[item] += (
                similarity * (rating - fmean(recent.values())) / sum(neighbours.values())
            )
    return scores


def score_review_knn(config, events, user, at):
    columns = {
        i: get_rating_values(c) for i, c in get_latest_ratings(events, "item_id", "user_id").items()
    }
    scores = Counter()
    for event in filter_positive(
        [e for e in events if e["user_id"] == user and e["timestamp"] <= at]
    ):
        age, reviewed = (at - event["timestamp"]) / DAY, columns.get(event["item_id"], {})
        if event["event_type"] in config["event_types"] and age < config["window_days"]:
            for item, column in columns.items():
                similarity = compute_pearson(reviewed, column, config["min_overlap"])
                scores[item] += similarity * 0.5 ** (age / config["half_life_days"])
    return +scores
