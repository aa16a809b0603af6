"""The effect of a few events after an idle gap on `auto`'s recall and other users' rankings."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from unittest.mock import patch

import numpy as np

import ctxrec
from benchmarks.replay import ReplaySplit, add_logs_argument, create_replay_split, read_logs
from ctxrec.data.interactions import Interactions
from ctxrec.data.times import DAY, HOUR
from ctxrec.model import Model

CONFIG = {"algorithm": "auto", "repeats": False}
GAPS = {"1 hour": HOUR, "2 days": 2 * DAY, "30 days": 30 * DAY, "10 years": 3_650 * DAY}
ROW = "{:<18} {:<10} {:<15} {:<10} {:>9} {:>8} {:>11}"
CASE_COUNT, TRICKLE_EVENTS, BOT_EVENTS = 2_000, 50, 10_000

type Columns = tuple[list[str], list[str], np.ndarray]


def generate_stray_events(model: Model, gap: float) -> Iterator[tuple[str, Columns]]:
    """Yields each scenario's name and events. Known items are drawn from the less popular half."""
    rng, end = np.random.default_rng(0), model.log.newest_timestamp + gap
    order = model.popularity.order[: np.count_nonzero(model.popularity.total)]
    items = [model.items.ids[item] for item in rng.choice(order[len(order) // 2 :], BOT_EVENTS)]
    yield "one event", (["~user"], items[:1], np.array([end]))
    yield "new item", (["~user"], ["~item"], np.array([end]))
    users = [f"~user{index}" for index in range(TRICKLE_EVENTS)]
    yield "trickle", (users, items[:TRICKLE_EVENTS], end + np.arange(TRICKLE_EVENTS) * HOUR)
    timestamps = end + np.arange(BOT_EVENTS) / 10
    yield "bot", (["~bot"] * BOT_EVENTS, items[:1] * BOT_EVENTS, timestamps)
    yield "crawler", (["~bot"] * BOT_EVENTS, items, timestamps)


def append_events(log: Interactions, columns: Columns) -> Interactions:
    """Returns `log` with the events in `columns`, which have no rating or context."""
    users, items, timestamps = columns
    missing = [None] * len(users)
    return Interactions.from_arrays(
        [*np.array(log.users.ids, object)[log.user], *users],
        [*np.array(log.items.ids, object)[log.item], *items],
        np.r_[log.time, timestamps],
        ratings=None if log.rating is None else np.r_[log.rating, np.full(len(users), np.nan)],
        context={key: [*values.to_strings(), *missing] for key, values in log.context.items()},
        settings=log.settings,
    )


def get_rankings(model: Model, split: ReplaySplit, at: float | None) -> np.ndarray:
    """Returns each case's top 10 item ids at time `at`, or at the case's time if `at` is None."""
    queries = split.cases.reindex_items(model.items).queries
    if at is not None:
        queries = replace(queries, at=np.full(len(queries), at))
    return np.array([*model.items.ids, ""])[model.rank(queries, 10).item]


def print_scenarios(name: str, split: ReplaySplit, gaps: list[str], updates: list[str]) -> None:
    model = ctxrec.fit(CONFIG, split.training)
    targets = np.array(split.cases.interactions.items.ids)[split.cases.targets.indices, None]

    def compute_recall(model: Model) -> str:
        return f"{(get_rankings(model, split, None) == targets).any(axis=1).mean():.4f}"

    print(ROW.format(name, "", "none", "", compute_recall(model), "", ""), flush=True)
    for gap in gaps:
        for scenario, columns in generate_stray_events(model, GAPS[gap]):
            now = columns[2][-1] + 60
            before = get_rankings(model, split, now)
            for update in updates:
                # Future timestamps are clamped to the current time, which a long gap may exceed.
                with patch("time.time", return_value=now):
                    if update == "refresh":
                        updated = model.update(Interactions.from_arrays(*columns))
                    else:
                        log = append_events(model.log, columns)
                        updated = ctxrec.fit(
                            CONFIG, log, previous=model if update == "warm_start" else None
                        )
                after = get_rankings(updated, split, now)
                overlap = (before[:, :, None] == after[:, None]).any(axis=2).mean()
                exposure = np.isin(after, np.setdiff1d(columns[1], before)).any(axis=1).mean()
                cells = compute_recall(updated), f"{overlap:.0%}", f"{exposure:.1%}"
                print(ROW.format(name, gap, scenario, update, *cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_logs_argument(parser)
    parser.add_argument("--gaps", nargs="+", choices=GAPS, default=list(GAPS))
    parser.add_argument(
        "--updates", nargs="+", choices=["refresh", "warm_start", "full"], default=["refresh"]
    )
    options = parser.parse_args()
    print(ROW.format("Log", "Gap", "Events", "Update", "Recall@10", "Overlap", "Stray item"))
    for log_name, log in read_logs(options.logs):
        split = create_replay_split(log, repeats=False, max_cases=CASE_COUNT)
        print_scenarios(log_name, split, options.gaps, options.updates)


if __name__ == "__main__":
    main()
