"""Generates logs of any size, with long-tailed popularity, genre preferences and seasonality."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ctxrec.data.categorical import Categorical
from ctxrec.data.interactions import Interactions
from ctxrec.data.times import DAY

MONTHS = 12
MONTH = 365 * DAY // MONTHS
START_TIMESTAMP = 1_704_067_200  # 2024-01-01; the log spans a year
MEAN_SESSION_LENGTH = 4
CHUNK_EVENTS = 1_000_000


@dataclass(frozen=True)
class Shape:
    users: int
    items: int
    events: int

    def scaled(self, factor: float) -> Shape:
        """Scales the users and events by `factor`, and the items by its square root."""
        return Shape(
            max(1, round(self.users * factor)),
            max(1, round(self.items * factor**0.5)),
            max(1, round(self.events * factor)),
        )


# The sizes of the four private logs in Scheubrein's thesis on interaction context (2019).
SHAPES = {
    "posters": Shape(54_000, 3_600, 256_000),
    "furniture": Shape(190_000, 12_000, 1_270_000),
    "outdoor": Shape(550_000, 7_700, 3_120_000),
    "streaming": Shape(550_000, 10_000, 31_400_000),
}


@dataclass(frozen=True)
class GeneratedLog:
    """Parallel event columns, in order of time."""

    user_ids: Categorical
    item_ids: Categorical
    timestamps: NDArray[np.float64]

    def to_interactions(self) -> Interactions:
        return Interactions.from_arrays(self.user_ids, self.item_ids, self.timestamps)


def generate_interactions(shape: Shape, seed: int = 0) -> GeneratedLog:
    """Returns a log with exactly the counts in `shape`. Peak memory is 30 bytes per event.

    Raises ValueError if `shape` has fewer events than users or items.
    """
    if shape.events < max(shape.users, shape.items):
        raise ValueError(f"{shape} needs at least one event per user and per item")
    rng = np.random.default_rng(seed)
    activity = rng.lognormal(sigma=1.3, size=shape.users)
    event_counts = 1 + rng.multinomial(shape.events - shape.users, activity / activity.sum())
    user = np.repeat(np.arange(shape.users, dtype=np.int32), event_counts)
    sampler = _ItemSampler(shape.items, rng)
    preferred_genres = sampler.sample_genres((shape.users, 3))

    item = np.empty(shape.events, np.int32)
    time = np.empty(shape.events, np.int32)
    for start in range(0, shape.events, CHUNK_EVENTS):
        rows = slice(start, start + CHUNK_EVENTS)
        time[rows], genre = _generate_sessions(user[rows], preferred_genres, rng)
        item[rows] = sampler.sample_items(genre, month=np.minimum(time[rows] // MONTH, MONTHS - 1))
    # Gives every item one event, so that the whole long tail appears.
    item[rng.choice(shape.events, shape.items, replace=False)] = np.arange(shape.items)

    order = np.argsort(time, kind="stable")
    user, item, time = user[order], item[order], time[order]
    del order
    return GeneratedLog(
        Categorical(user, [f"u{number}" for number in range(shape.users)]),
        # Shuffled, so that an item's id is independent of its genre.
        Categorical(item, [f"i{number}" for number in rng.permutation(shape.items)]),
        np.add(time, START_TIMESTAMP, dtype=np.float64),
    )


class _ItemSampler:
    """Samples items, grouped into genres, by long-tailed popularity with a yearly cycle."""

    def __init__(self, item_count: int, rng: np.random.Generator) -> None:
        self._rng = rng
        genre_count = max(1, int(item_count**0.5 / 2))
        self._genre_bounds = np.linspace(0, item_count, genre_count + 1).astype(np.int64)
        popularity = 1 / (rng.permutation(item_count) + 20.0)
        genre_phase = np.repeat(rng.random(genre_count), np.diff(self._genre_bounds))
        peak_phase = genre_phase + rng.normal(0, 0.1, item_count)
        seasonality = np.exp(np.cos(2 * np.pi * (np.arange(MONTHS)[:, None] / MONTHS - peak_phase)))
        # Weights are cumulated in (month, item) order, so each month's genre is a contiguous range.
        self._cumulative_weights = np.concatenate([[0], np.cumsum(popularity * seasonality)])
        self._genre_probabilities = (
            np.add.reduceat(popularity, self._genre_bounds[:-1]) / popularity.sum()
        )

    def sample_genres(self, size: tuple[int, int]) -> NDArray[np.int64]:
        return self._rng.choice(len(self._genre_probabilities), size, p=self._genre_probabilities)

    def sample_items(self, genre: NDArray[np.int64], month: NDArray[np.int32]) -> NDArray[np.int64]:
        """Samples an item from each row's `genre`, or with probability 0.3 from all items."""
        item_count = int(self._genre_bounds[-1])
        ignores_genre = self._rng.random(len(genre)) < 0.3
        first = np.where(ignores_genre, 0, self._genre_bounds[genre])
        end = np.where(ignores_genre, item_count, self._genre_bounds[genre + 1])
        offset = month.astype(np.int64) * item_count
        draws = self._rng.uniform(
            self._cumulative_weights[offset + first], self._cumulative_weights[offset + end]
        )
        indices = np.searchsorted(self._cumulative_weights, draws, side="right") - 1 - offset
        return np.asarray(np.minimum(indices, end - 1))


def _generate_sessions(
    user: NDArray[np.int32], preferred_genres: NDArray[np.int64], rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Splits each user's events into sessions. Returns each event's time offset and genre."""
    is_first_event = np.diff(user, prepend=-1) != 0
    is_session_start = is_first_event | (rng.random(len(user)) < 1 / MEAN_SESSION_LENGTH)
    session_starts, session = np.flatnonzero(is_session_start), np.cumsum(is_session_start) - 1
    hour = rng.normal(17, 4, len(session_starts)) % 24
    start_times = rng.integers(364, size=len(session_starts)) * DAY + (hour * 3600).astype(np.int64)
    elapsed = np.cumsum(rng.integers(5, 300, len(user)))
    preference_rank = rng.choice(3, len(session_starts), p=[0.6, 0.3, 0.1])
    genre = preferred_genres[user[session_starts], preference_rank]
    return (start_times - elapsed[session_starts])[session] + elapsed, genre[session]
