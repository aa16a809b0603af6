"""Recall@10 among items that have no events, and what a catalogue costs the other items.

python -m benchmarks.cold_start LOG ITEMS [--seed 0] [--earlier] [--extra-items 500000]

A random tenth of the items lose all their events. Each test case whose target is one of them is
ranked among those items alone, by `auto` and by a TF-IDF k-NN over the same text.
"""

import argparse
import re
import time
from collections import Counter
from dataclasses import replace
from itertools import batched

import numpy as np
import psutil
from scipy.sparse import csr_array

import ctxrec
from ctxrec.data.catalogue import Item
from ctxrec.io.read import read_items
from ctxrec.ranking.request import History, Request

COLD_FRACTION, TEST_FRACTION, MAX_CASES, MAX_CASES_PER_USER, TOP_N = 0.1, 0.1, 2_000, 20, 10
CONFIG = {"algorithm": "auto", "repeats": False}


def create_cases(log, is_target, is_visible, rng):
    """Returns (request, target id) for a sample of the `is_target` events that are not repeats."""
    cases, case_counts = [], Counter()
    rows = rng.permutation(np.flatnonzero(is_target))
    for row, user in zip(rows.tolist(), log.get_users(rows).tolist(), strict=True):
        earlier = np.arange(log.indptr[user], row)
        if log.item[row] in log.item[earlier] or case_counts[user] == MAX_CASES_PER_USER:
            continue
        earlier = earlier[(log.time[earlier] < log.time[row]) & is_visible[earlier]]
        if len(earlier) and len(cases) < MAX_CASES:
            item_ids = [log.items[item] for item in log.item[earlier]]
            request = Request(history=History(item_ids, log.time[earlier].tolist()), n=TOP_N)
            cases.append((replace(request, at=float(log.time[row])), log.items[log.item[row]]))
            case_counts[user] += 1
    return cases


def measure_recall(model, cases, **fields):
    """Returns recall, and the lists."""
    results = model.recommend_batch([replace(request, **fields) for request, _ in cases])
    lists = [result.item_ids for result in results]
    return np.mean([target in row for (_, target), row in zip(cases, lists, strict=True)]), lists


def measure_microseconds(models, requests):
    """Returns each model's CPU time per request. Models alternate, so load affects all equally."""
    seconds = np.zeros(len(models))
    for chunk in batched(requests, 20, strict=False):
        for index, model in enumerate(models):
            model.recommend_batch(chunk[:1])
            started = time.process_time()
            for request in chunk:
                model.recommend_batch([request])
            seconds[index] += time.process_time() - started
    return seconds / len(requests) * 1e6


def measure_tf_idf(items, cold_ids, cases):
    """Sums cubed cosines over the history, weighted by recency."""
    index, vocabulary = {item.item_id: row for row, item in enumerate(items)}, {}
    entries = [
        (row, vocabulary.setdefault(word, len(vocabulary)))
        for row, item in enumerate(items)
        for word in {*re.findall(r"\w+", (item.title or "").lower()), *item.categories}
    ]
    rows, columns = np.array(entries).T
    idf = np.log(len(items) / np.bincount(columns))[columns] + 1
    idf /= np.sqrt(np.bincount(rows, idf**2))[rows]
    vectors = csr_array((idf, (rows, columns)), (len(items), len(vocabulary)))
    cubes = (vectors @ vectors[[index[item_id] for item_id in cold_ids]].T).power(3)
    hits = []
    for request, target in cases:
        item_ids, times, *_ = request.history
        weights = (1 + (times[-1] - np.array(times)) / 86_400) ** -0.5
        scores = weights @ cubes[[index[item_id] for item_id in item_ids]]
        hits.append(target in [cold_ids[column] for column in np.argsort(-scores)[:TOP_N]])
    return np.mean(hits)


def generate_items(items, count, rng):
    """Yields items whose titles join the halves of two real titles, and a model number."""
    titles = [item.title.split() for item in items if item.title]
    for number, (first, second) in enumerate(rng.integers(len(titles), size=(count, 2))):
        head, tail = titles[first], titles[second]
        words = *head[: len(head) // 2 + 1], *tail[len(tail) // 2 :], f"m{number % 50_000}"
        yield Item(item_id=f"extra-{number}", title=" ".join(words))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log")
    parser.add_argument("items")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--earlier", action="store_true", help="drop the test period, for tuning")
    parser.add_argument("--extra-items", type=int, default=0, help="generated, with no events")
    options = parser.parse_args()
    log, rng = ctxrec.read(options.log), np.random.default_rng(options.seed)
    if options.earlier:
        log = log.take(log.time < np.quantile(log.time, 1 - TEST_FRACTION))
    by_id = {
        item.item_id: Item(**item.model_dump(include={"item_id", "title", "categories"}))
        for item in read_items(options.items)
    }
    items = [by_id.get(item_id, Item(item_id=item_id)) for item_id in log.items.ids]
    is_cold_item = rng.random(len(items)) < COLD_FRACTION
    cold_ids = [log.items[item] for item in rng.permutation(np.flatnonzero(is_cold_item))]
    is_cold, is_test = is_cold_item[log.item], log.time >= np.quantile(log.time, 1 - TEST_FRACTION)
    cold_cases = create_cases(log, is_test & is_cold, ~is_cold, rng)
    warm_cases = create_cases(log, is_test & ~is_cold, ~is_cold, rng)

    base_model = ctxrec.fit(CONFIG, log.take(~is_test & ~is_cold))
    started = time.process_time()
    model = base_model.with_items(items)
    print(f"Learning from {len(items):,} items: {time.process_time() - started:.1f} CPU seconds")
    recall, _ = measure_recall(model, cold_cases, candidates=cold_ids)
    print(
        f"{len(cold_cases):,} cases among {len(cold_ids):,} new items: auto {recall:.4f}, "
        f"TF-IDF {measure_tf_idf(items, cold_ids, cold_cases):.4f}, "
        f"random {TOP_N / len(cold_ids):.4f}"
    )
    models = {"no catalogue": base_model, "catalogue": model}
    if options.extra_items:
        extra_items = list(generate_items(items, options.extra_items, rng))
        started, resident_bytes = time.process_time(), psutil.Process().memory_info().rss
        catalogue = model.catalogue.with_changes(extra_items)
        models["large catalogue"] = model.prepare_for_serving(model.settings, catalogue)
        seconds, started = time.process_time() - started, time.process_time()
        megabytes = (psutil.Process().memory_info().rss - resident_bytes) / 1e6
        changed = catalogue.with_changes([Item(item_id="added", title=items[0].title)])
        model.prepare_for_serving(model.settings, changed)
        print(
            f"{len(extra_items):,} more items: {seconds:.1f} CPU seconds, {megabytes:.0f} MB; "
            f"one more: {time.process_time() - started:.2f} CPU seconds"
        )
    warm_ids = {log.items[item] for item in np.unique(log.item[~is_test & ~is_cold])}
    default_times = measure_microseconds(models.values(), [request for request, _ in warm_cases])
    similar = [Request(similar_to=[target]) for _, target in warm_cases[:500]]
    similar_times = measure_microseconds(models.values(), similar)
    for index, (name, each) in enumerate(models.items()):
        recall, lists = measure_recall(each, warm_cases)
        new_fraction = np.mean([item_id not in warm_ids for row in lists for item_id in row])
        print(
            f"Default lists, {name}: recall {recall:.4f}, {new_fraction:.2%} new items, "
            f"{default_times[index]:.0f} us; similar items {similar_times[index]:.0f} us"
        )


if __name__ == "__main__":
    main()
