"""Generated logs with a known context effect, and one config per algorithm."""

import numpy as np

import ctxrec

START, DAY = 1_704_067_200, 86_400
CONFIGS = [
    {"algorithm": "auto"},
    {"algorithm": "popular", "half_life_days": 30},
    {
        "algorithm": "item_knn",
        "decay": {"half_life_days": 90, "apply_to": "both", "end_of_time": "global"},
        "segmentation": {"factor": "device", "apply_to": "both", "top_items": 0.5},
    },
    {"algorithm": "user_knn", "repeats": True, "segmentation": {"factor": "season"}},
    {"algorithm": "rating_knn", "window_days": 200, "fill": False},
    {"algorithm": "review_knn", "event_types": ["view"], "window_days": 300},
]


def generate_genre_columns(
    seed=0, users=1_500, items=200, sessions=4, session_length=3, days=700, device_effect=0.0
):
    """Returns `Interactions.from_arrays` arguments.

    Each user prefers one of ten genres. With probability `device_effect`, the device determines the
    parity of an event's item id.
    """
    rng = np.random.default_rng(seed)
    session_user = np.repeat(np.arange(users), 1 + rng.poisson(sessions - 1, users))
    event_session = np.repeat(
        np.arange(len(session_user)), 1 + rng.poisson(session_length - 1, len(session_user))
    )
    user, event_count = session_user[event_session], len(event_session)
    time = START + rng.integers(days * DAY, size=len(session_user))[event_session]
    is_mobile = (rng.random(len(session_user)) < 0.5)[event_session]
    genre = np.where(rng.random(event_count) < 0.8, user % 10, rng.integers(10, size=event_count))
    pair = (rng.random(event_count) ** 2 * (items // 20)).astype(int)
    parity = np.where(
        rng.random(event_count) < device_effect, is_mobile, rng.random(event_count) < 0.5
    )
    return {
        "user_ids": [f"u{index}" for index in user],
        "item_ids": [f"i{index}" for index in genre * (items // 10) + 2 * pair + parity],
        "timestamps": time + rng.integers(600, size=event_count),
        "ratings": rng.integers(1, 11, event_count) / 2,
        "context": {"device": np.where(is_mobile, "mobile", "desktop")},
    }


def generate_genre_log(**options):
    return ctxrec.Interactions.from_arrays(**generate_genre_columns(**options))


def create_log(*events, **settings):
    """Returns a log of (user, item, time[, event type[, rating]]) tuples."""
    users, items, times, types, ratings = zip(
        *((*event, *("view", np.nan)[len(event) - 3 :]) for event in events), strict=True
    )
    return ctxrec.Interactions.from_arrays(
        users, items, times, event_types=types, ratings=ratings, settings=settings
    )
