"""Recall@10 of `bought_together` and `buy_again` on held-out baskets, against plain counts."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

import ctxrec
from ctxrec.data.clock import Clock
from ctxrec.data.interactions import Interactions
from ctxrec.data.outliers import get_max_user_events
from ctxrec.kernels.arrays import Array
from ctxrec.kinds.purchases import Baskets, find_purchase_types
from ctxrec.model import Model
from ctxrec.ranking.request import Request
from ctxrec.ranking.user_history import get_user_history

N, MAX_CASES, TEST_FRACTION = 10, 5_000, 0.1
# A basket is one case, whose recall is the mean over this many random carts.
CARTS_PER_BASKET = 4
ROW = "{:<16} {:<36} {:>6} {:>9} {:>9} {:>16}"
CART_SIZES = {"1 item": 1, "3 items": 3, "all but one item": np.inf}


def compute_recall(ranking: Sequence[int] | Array, targets: Array) -> float:
    return np.isin(ranking[:N], targets).sum() / min(len(targets), N)


def rank_items(model: Model, request: Request) -> Array:
    return model.items.get_indices(model.recommend_batch([request])[0].item_ids)


def get_items(baskets: Baskets, basket: int) -> Array:
    return baskets.item[baskets.indptr[basket] : baskets.indptr[basket + 1]]


def complete_baskets(
    model: Model, baskets: Baskets, cases: Array, cut: float, cart_size: float
) -> Iterator[tuple[float, float]]:
    """The baseline sums the cart's co-occurrence counts, with ties broken by popularity."""
    shape = len(baskets.timestamp), baskets.item_count
    matrix = csr_array((np.ones(len(baskets.item)), baskets.item, baskets.indptr), shape)
    training = matrix[baskets.timestamp < cut]
    counts, rng = (training.T @ training).tocsr(), np.random.default_rng(0)
    tie_breakers = counts.diagonal() / (counts.diagonal().max() + 1)

    def complete_cart(items: Array) -> tuple[float, float]:
        cart, targets = np.split(rng.permutation(items), [int(min(cart_size, len(items) - 1))])
        scores = counts[cart].sum(axis=0) + tie_breakers
        scores[cart] = -1
        request = Request(similar_to=[model.items[item] for item in cart], kind="bought_together")
        rankings = rank_items(model, request), np.argsort(-scores, kind="stable")
        return compute_recall(rankings[0], targets), compute_recall(rankings[1], targets)

    for basket in cases:
        if len(items := get_items(baskets, basket)) > 1:
            yield tuple(np.mean([complete_cart(items) for _ in range(CARTS_PER_BASKET)], axis=0))


def predict_repeats(
    model: Model, log: Interactions, baskets: Baskets, cases: Array
) -> Iterator[tuple[float, float]]:
    """The baseline counts the user's earlier baskets with the item, the latest first on a tie."""
    for basket in cases:
        user = np.searchsorted(baskets.user_indptr, basket, "right") - 1
        earlier = baskets.item[baskets.indptr[baskets.user_indptr[user]] : baskets.indptr[basket]]
        items, recency, counts = np.unique(earlier[::-1], return_index=True, return_counts=True)
        if len(targets := np.intersect1d(items, get_items(baskets, basket))):
            history = get_user_history(log, log.users[user], False)
            request = Request(history=history, at=baskets.timestamp[basket] - 1, kind="buy_again")
            rankings = rank_items(model, request), items[np.lexsort((recency, -counts))]
            yield compute_recall(rankings[0], targets), compute_recall(rankings[1], targets)


def print_row(log_name: str, label: str, recalls: Iterator[tuple[float, float]]) -> None:
    if len(values := np.array([*recalls])) > 1:
        (actual, baseline), differences = values.mean(axis=0), values[:, 0] - values[:, 1]
        margin = 1.96 * differences.std(ddof=1) / np.sqrt(len(values)) / baseline
        gain = f"{actual / baseline - 1:+.1%} ±{margin:.1%}"
        cells = len(values), f"{actual:.4f}", f"{baseline:.4f}", gain
        print(ROW.format(log_name, label, *cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "logs",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="NAME.csv.gz, whose catalogue is NAME_items.csv.gz",
    )
    parser.add_argument("--cut", type=float, default=0.9, help="the fraction of events to fit on")
    options = parser.parse_args()
    print(ROW.format("Log", "Kind", "Cases", "ctxrec", "Baseline", "Gain"))
    for path in options.logs:
        log, log_name = ctxrec.read(path).filter_positive(), path.name.partition(".")[0]
        cut, end = np.quantile(log.time, [options.cut, min(options.cut + TEST_FRACTION, 1)])
        items_path = path.with_name(path.name.replace(log_name, f"{log_name}_items", 1))
        items = items_path if items_path.exists() else None
        model = ctxrec.fit({"algorithm": "popular"}, log.take(log.time < cut), items=items)
        baskets = Baskets.from_positives(
            log, find_purchase_types(log), get_max_user_events(log), Clock.fit(log)
        )
        cases = np.flatnonzero((baskets.timestamp >= cut) & (baskets.timestamp <= end))
        cases = np.random.default_rng(0).permutation(cases)[:MAX_CASES]
        for name, cart_size in CART_SIZES.items():
            recalls = complete_baskets(model, baskets, cases, cut, cart_size)
            print_row(log_name, f"bought_together, {name}", recalls)
        print_row(log_name, "buy_again", predict_repeats(model, log, baskets, cases))


if __name__ == "__main__":
    main()
