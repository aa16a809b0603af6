"""A seeded simulation of what `exploration` finds and costs: python -m benchmarks.exploration

Users prefer one of ten genres. After a warm-up, a fifth more items are launched, and one in five
of those is better than any older item. Users click only on what a list shows them, except for a
few searches. The model is updated after each round and rebuilt after every tenth.
"""

import argparse
from collections import defaultdict

import numpy as np

import ctxrec

USERS, GENRES, OLD_ITEMS, NEW_ITEMS, LIST_LENGTH = 2_000, 10, 300, 60, 10
ROUNDS, USERS_PER_ROUND, ROUNDS_PER_BUILD, ROUND_SECONDS = 40, 250, 10, 6 * 3_600
START, WARM_UP_SECONDS, WARM_UP_EVENTS = 1_700_000_000, 120 * 86_400, 16_000
# Click probabilities for users who prefer the item's genre. Others click a tenth as often.
GOOD_CLICK_PROBABILITY, POOR_CLICK_PROBABILITY, OTHER_GENRE_FACTOR = 0.3, 0.01, 0.1
SEARCH_PROBABILITY = 0.1
# A good item counts as found once the model's own ranking shows it to this much of its genre.
FOUND_FRACTION = 0.2
CONFIG = {"algorithm": "auto", "repeats": False}


def create_log(rows):
    users, items, timestamps, event_types = zip(*rows, strict=True)
    return ctxrec.Interactions.from_arrays(users, items, timestamps, event_types=event_types)


def simulate(seed, exploration, is_poor_launch):
    """Returns each round's clicks per list, and the round in which each good item was found."""
    rng, item_count = np.random.default_rng(seed), OLD_ITEMS + NEW_ITEMS
    click_probability = rng.uniform(0.01, 0.15, item_count)
    good_items = rng.choice(np.arange(OLD_ITEMS, item_count), NEW_ITEMS // 5, replace=False)
    click_probability[good_items] = GOOD_CLICK_PROBABILITY
    if is_poor_launch:
        click_probability[OLD_ITEMS:] = POOR_CLICK_PROBABILITY
    is_preferred_genre = np.arange(GENRES)[:, None] == np.arange(item_count) % GENRES
    probabilities = click_probability * np.where(is_preferred_genre, 1, OTHER_GENRE_FACTOR)
    catalogue = [{"item_id": n, "categories": [f"g{n % GENRES}"]} for n in range(item_count)]

    def search(user, timestamp, limit):
        weights = probabilities[user % GENRES, :limit]
        return user, int(rng.choice(limit, p=weights / weights.sum())), timestamp, "click"

    timestamps = START + rng.integers(WARM_UP_SECONDS, size=WARM_UP_EVENTS)
    rows = [search(int(rng.integers(USERS)), at, OLD_ITEMS) for at in timestamps.tolist()]
    model, click_rates, found_rounds = None, [], dict.fromkeys(good_items.tolist(), np.inf)
    for round_index in range(ROUNDS):
        at = START + WARM_UP_SECONDS + round_index * ROUND_SECONDS
        if round_index % ROUNDS_PER_BUILD == 0:
            model = ctxrec.fit(CONFIG, create_log(rows), items=catalogue, previous=model)
            later_events = defaultdict(list)
        new_rows, click_count, impression_counts = [], 0, np.zeros(item_count)
        users = rng.choice(USERS, USERS_PER_ROUND, replace=False)
        filters = {"exploration": exploration}
        for step, user in enumerate(users.tolist()):
            timestamp = at + step * ROUND_SECONDS // USERS_PER_ROUND
            for entry in model.recommend(
                user, LIST_LENGTH, at=timestamp, history=later_events[user], filters=filters
            ):
                item = int(entry.item_id)
                impression_counts[item] += (
                    entry.source == "model" and is_preferred_genre[user % GENRES, item]
                )
                new_rows.append((user, item, timestamp, "impression"))
                if rng.random() < probabilities[user % GENRES, item]:
                    new_rows.append((user, item, timestamp + 1, "click"))
                    click_count += 1
            if rng.random() < SEARCH_PROBABILITY:
                new_rows.append(search(user, timestamp + 2, item_count))
        for user, item, timestamp, event_type in new_rows:
            if event_type == "click":
                event = {"item_id": item, "timestamp": timestamp, "event_type": event_type}
                later_events[user].append(event)
        rows += new_rows
        model = model.update(create_log(new_rows))
        click_rates.append(click_count / USERS_PER_ROUND)
        for item, found_round in found_rounds.items():
            if impression_counts[item] >= FOUND_FRACTION * np.sum(users % GENRES == item % GENRES):
                found_rounds[item] = min(found_round, round_index + 1)
    return click_rates, list(found_rounds.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--fractions", type=float, nargs="+", default=[0, 0.1, 0.3])
    parser.add_argument("--poor-launch", action="store_true", help="no new item is good")
    options = parser.parse_args()
    print(
        "| `exploration` | Good items found by round 10; 40 | Median round "
        "| Clicks per list, rounds 1-3 | Rounds 4-20 | Rounds 21-40 |\n|---|---|---|---|---|---|"
    )
    for fraction in options.fractions:
        results = [simulate(seed, fraction, options.poor_launch) for seed in range(options.seeds)]
        click_rates, found_rounds = (np.array(part) for part in zip(*results, strict=True))
        periods = " | ".join(
            f"{part.mean():.3f}" for part in np.split(click_rates, [3, 20], axis=1)
        )
        print(
            f"| {fraction:g} | {np.mean(found_rounds <= 10):.0%}; {np.mean(found_rounds <= 40):.0%}"
            f" | {np.median(found_rounds):g} | {periods} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
