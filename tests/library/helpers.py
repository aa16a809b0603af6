"""Small random logs, and accessors for rankings."""

import numpy as np

import ctxrec

DAY = 86_400
START = 1_700_000_000
SETTINGS = {"timezone": "Europe/Prague", "event_weights": {"purchase": 3.7, "impression": 0}}
EVENT_TYPES = ["view", "view", "view", "purchase", "purchase", "impression", "return"]


def generate_events(seed, users=25, items=30, count=400, days=200):
    rng = np.random.default_rng(seed)
    return [
        {
            "user_id": f"u{rng.integers(users)}",
            "item_id": f"i{int(items * rng.random() ** 1.5)}",
            "timestamp": START + int(rng.integers(days * DAY)),
            "event_type": str(rng.choice(EVENT_TYPES)),
            "rating": float(rng.integers(1, 6)),
            "context": {"device": str(rng.choice(["phone", "desk", "tv"]))},
        }
        for _ in range(count)
    ]


def build_log(events, settings=SETTINGS):
    keys = {key for event in events for key in event.get("context", {})}
    return ctxrec.Interactions.from_arrays(
        [event["user_id"] for event in events],
        [event["item_id"] for event in events],
        [event["timestamp"] for event in events],
        event_types=[event.get("event_type") for event in events],
        ratings=[event.get("rating") for event in events],
        context={key: [event.get("context", {}).get(key) for event in events] for key in keys},
        settings=settings,
    )


def normalize_scores(scores):
    """Divides by the maximum, because only the ratios of scores are specified."""
    return {item: score / max(scores.values()) for item, score in scores.items()}


def get_scores(model, *args, **options):
    return {entry.item_id: entry.score for entry in model.recommend(*args, n=500, **options)}


def get_item_ids(ranking):
    return [entry.item_id for entry in ranking]
