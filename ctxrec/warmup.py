"""Compiles the kernels, or loads them from Numba's cache, ahead of the first request."""

from dataclasses import replace

import numpy as np

from ctxrec.data.catalogue import Item
from ctxrec.data.interactions import Interactions
from ctxrec.data.statistics import compute_statistics
from ctxrec.data.times import DAY
from ctxrec.fitting import fit

_DECAY = {"half_life_days": 1, "apply_to": "both"}
_AUTO_CONFIG: dict[str, object] = {"algorithm": "auto"}
_OTHER_CONFIGS: list[dict[str, object]] = [
    {"algorithm": "popular"},
    {"algorithm": "item_knn"},
    {"algorithm": "user_knn"},
    {"algorithm": "item_knn", "decay": _DECAY, "segmentation": {"factor": "hour"}},
    {"algorithm": "user_knn", "decay": _DECAY},
    {"algorithm": "rating_knn"},
    {"algorithm": "review_knn", "event_types": ["view"]},
]


def warm_up(auto_first: bool = True) -> None:
    """Fits and queries a tiny model of each algorithm.

    Two processes with opposite `auto_first` split the compilation between them, through the cache.
    """
    users, items = np.random.default_rng(0).integers(12, size=(2, 60))
    interactions = Interactions.from_arrays(users, items, np.arange(60), ratings=items + users % 3)
    compute_statistics(interactions)
    configs = [_AUTO_CONFIG, *_OTHER_CONFIGS] if auto_first else [*_OTHER_CONFIGS, _AUTO_CONFIG]
    for config in configs:
        model = fit(config, interactions)
        model.recommend(0, explain=True)
        model.update(interactions)
        if config is _AUTO_CONFIG:
            _warm_up_cold_start()
        elif config is _OTHER_CONFIGS[-1]:
            _warm_up_kinds(interactions)


def _warm_up_kinds(interactions: Interactions) -> None:
    model = fit({"algorithm": "popular"}, replace(interactions, time=interactions.time * DAY))
    model.recommend(0, kind="buy_again", candidates=[1])
    model.recommend(similar_to=[0], kind="bought_together", filters={"diversity": 1}, explain=True)


def _warm_up_cold_start() -> None:
    interactions = Interactions.from_arrays(np.arange(60) // 3, np.arange(60) % 30, np.arange(60))
    items = [Item(item_id=str(item), title="a b", embedding=[1, item]) for item in range(40)]
    model = fit(_AUTO_CONFIG, interactions, items=items)
    model.catalogue.with_changes(items[:1])
    model.recommend(history=["35"], explain=True)
