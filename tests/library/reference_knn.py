"""Naive reference implementations of item and user k-NN, with decay and segmentation."""

import math
from collections import Counter, defaultdict
from datetime import datetime
from zoneinfo import ZoneInfo

from tests.library.helpers import DAY, SETTINGS


def filter_positive(events):
    """Returns the positive interactions, each with its `weight`."""
    negative = [event for event in events if event["event_type"] == "return"]

    def is_cancelled(event):
        return any(
            (other["user_id"], other["item_id"]) == (event["user_id"], event["item_id"])
            and other["timestamp"] >= event["timestamp"]
            for other in negative
        )

    weighted = [{**e, "weight": SETTINGS["event_weights"].get(e["event_type"], 1)} for e in events]
    return [event for event in weighted if event["weight"] and not is_cancelled(event)]


def apply_decay(events, decay, apply_to, end):
    if not decay or decay.get("apply_to", "history") not in (apply_to, "both"):
        return events
    newest = defaultdict(int)
    for event in events:
        newest[event["user_id"]] = max(newest[event["user_id"]], event["timestamp"])

    def compute_decay(event):
        end_of_time = end if decay.get("end_of_time") == "global" else newest[event["user_id"]]
        x = (end_of_time - event["timestamp"]) / DAY / decay["half_life_days"]
        by_function = {
            "exponential": 0.5**x,
            "gaussian": 0.5 ** (x * x),
            "linear": max(0, 1 - x / 2),
        }
        return by_function[decay.get("function", "exponential")]

    return [{**event, "weight": event["weight"] * compute_decay(event)} for event in events]


def get_context_value(event, factor, zone=SETTINGS["timezone"]):
    local = datetime.fromtimestamp(event["timestamp"], ZoneInfo(zone))
    daytimes = ["night"] * 5 + ["morning"] * 4 + ["forenoon"] * 4 + ["afternoon"] * 5
    derived = {
        "hour": str(local.hour),
        "daytime": (daytimes + ["evening"] * 5 + ["night"])[local.hour],
        "day_of_week": local.strftime("%A").lower(),
        "month": str(local.month),
        "season": ["winter", "spring", "summer", "autumn"][local.month % 12 // 3],
    }
    return {**derived, **event["context"]}.get(factor)


def sum_weights(events, key):
    sums = Counter()
    for event in events:
        sums[event[key]] += event["weight"]
    return sums


def build_vectors(events, row_key, column_key):
    row_ids = {event[row_key] for event in events}
    return {
        row_id: sum_weights([e for e in events if e[row_key] == row_id], column_key)
        for row_id in row_ids
    }


def compute_cosine(a, b):
    norm_product = math.hypot(*a.values()) * math.hypot(*b.values())
    return sum(a[key] * b[key] for key in a) / norm_product if norm_product else 0


def select_top_k(similarities, k):
    """Returns the `k` highest positive entries, or raises TopKTieError."""
    ranked = sorted(((s, key) for key, s in similarities.items() if s > 0), reverse=True)
    if len(ranked) > k and math.isclose(ranked[k - 1][0], ranked[k][0], rel_tol=1e-5):
        raise TopKTieError
    return {key: similarity for similarity, key in ranked[:k]}


class TopKTieError(Exception):
    """Ranks k and k + 1 are tied, so the top k is ambiguous."""


def score_item_knn(config, events, history, user):
    columns, scores = build_vectors(events, "item_id", "user_id"), Counter()
    for j in history.keys() & columns.keys():
        row = select_top_k(
            {i: compute_cosine(columns[j], columns[i]) for i in columns if i != j}, config["k"]
        )
        norm = math.hypot(*row.values()) if config.get("normalize", True) else 1
        for i, similarity in row.items():
            scores[i] += history[j] * similarity / norm
    return scores


def score_user_knn(config, events, history, user):
    rows, scores = build_vectors(events, "user_id", "item_id"), Counter()
    neighbours = select_top_k(
        {v: compute_cosine(history, rows[v]) for v in rows if v != user}, config["k"]
    )
    for v, similarity in neighbours.items():
        for i, weight in rows[v].items():
            scores[i] += similarity * weight / sum(neighbours.values())
    return scores


def compute_context_similarities(segmentation, segments, undecayed):
    popularity = sum_weights(undecayed, "item_id")
    top_items = select_top_k(
        popularity, math.ceil(segmentation.get("top_items", 1) * len(popularity))
    )
    profiles = {d: sum_weights(segment, "item_id") for d, segment in segments.items()}
    profiles = {d: Counter({i: profile[i] for i in top_items}) for d, profile in profiles.items()}
    matrix = {
        (c, d): 1 if c == d else compute_cosine(profiles[c], profiles[d])
        for c in segments
        for d in segments
    }
    method, minimum = segmentation.get("similarity", "cosine"), min(matrix.values())
    return {
        (c, d): {
            "cosine": m,
            "scaled": (m - minimum) / (1 - minimum),
            "identity": c == d,
            "ones": 1,
        }[method]
        for (c, d), m in matrix.items()
    }


def compute_scores(config, events, user, at, context):
    """Returns the positive scores for `user`, including those of seen items."""
    score_history = {"item_knn": score_item_knn, "user_knn": score_user_knn}[config["algorithm"]]
    decay, segmentation = config.get("decay"), config.get("segmentation")
    newest = max(event["timestamp"] for event in filter_positive(events))
    training_events = apply_decay(filter_positive(events), decay, "matrix", newest)
    history = filter_positive([e for e in events if e["user_id"] == user and e["timestamp"] <= at])
    history = apply_decay(history, decay, "history", max(newest, at))
    if not segmentation:
        return +score_history(config, training_events, sum_weights(history, "item_id"), user)

    factor, apply_to = segmentation["factor"], segmentation.get("apply_to", "matrix")
    segments = defaultdict(list)
    for event in training_events:
        segments[get_context_value(event, factor)].append(event)
    similarities = compute_context_similarities(segmentation, segments, filter_positive(events))
    target = get_context_value({"timestamp": at, "context": context}, factor)
    if apply_to != "matrix":
        history = [
            {
                **e,
                "weight": e["weight"] * similarities.get((target, get_context_value(e, factor)), 1),
            }
            for e in history
        ]
    if apply_to == "history":
        return +score_history(config, training_events, sum_weights(history, "item_id"), user)
    scores = Counter()
    for d, segment in segments.items():
        for item, score in score_history(
            config, segment, sum_weights(history, "item_id"), user
        ).items():
            scores[item] += similarities.get((target, d), 1) * score
    return +scores
