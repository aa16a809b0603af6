"""Upgrades the state of a model that was stored in an earlier format."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ctxrec.data.clock import Clock
from ctxrec.data.outliers import MIN_OUTLIER_EVENTS
from ctxrec.data.times import DAY

# Format 1 stored `auto`'s weights by position, in this order.
_FORMAT_1_FEATURES = """
    knn.last.proximity knn.last.transition knn.last.fast_decay knn.last.basket
    knn.recent.proximity knn.recent.transition knn.recent.pctm knn.recent.cosine
    knn.recent.fast_decay knn.session.proximity knn.session.pctm knn.session.slow_decay
    knn.session.basket knn.session.ease knn.long_term.proximity knn.long_term.slow_decay
    knn.long_term.cosine knn.long_term.ease knn.uniform.proximity knn.uniform.cosine
    knn.uniform.ease knn.periodic.proximity knn.feedback.cosine knn.support knn.is_linked
    embedding.user_item.recent embedding.user_item.long_term embedding.user_item.uniform
    embedding.proximity.recent embedding.proximity.long_term embedding.proximity.uniform
    repeat.last repeat.recent repeat.session repeat.long_term repeat.uniform repeat.periodic
    repeat.feedback repeat.count repeat.recency repeat.interval_ratio
    item.popularity_0 item.popularity_1 item.popularity_2 item.popularity_3 item.popularity_4
    item.events_per_user item.feedback item.history_position item.idle_time item.age
    item.popularity_0.history_distance item.feedback.history_distance
    item.history_position.history_distance item.age.history_distance
    item.before_first_event item.time_zscore"""
_FORMAT_1_QUERY_FEATURES = """
    history.is_empty history.idle_time history.length history.session_length history.ties
    history.repeat_ratio history.unknown_ratio model.staleness history.mean.item.popularity_0
    history.mean.item.feedback history.mean.item.history_position history.mean.item.age"""


def upgrade_format_1(state: dict[str, Any], config: Mapping[str, Any]) -> None:
    """Converts `state` to format 2, which has clocks and named features, in place.

    Format 1 has no count of users, nor a duration outside `auto`, so the clocks' rates are
    estimates until the next build. The model ranks as it did.
    """
    total, decayed, timestamp = state["popularity"]
    activity, max_user_activity = max(float(total.sum()), 1), 10
    clock = Clock.start(timestamp, 365 * DAY, activity, max_user_activity)
    state["popularity"] = total, decayed, clock, MIN_OUTLIER_EVENTS
    if "knowledge" in state["scorer"]:
        state["scorer"] = _upgrade_auto(state["scorer"], config, max_user_activity)


def _upgrade_auto(
    state: dict[str, Any], config: Mapping[str, Any], max_user_activity: float
) -> dict[str, Any]:
    tables = state["knowledge"]
    scales, trends = tables["scales"], tables["trends"]
    (item_rows, levels, top_items), values = tables["lifts"]
    activity = float(trends["sums"][:, 0].sum())
    stats = {
        "time_span": scales["span"],
        "rating_mean": scales["rating_mean"],
        "rating_std": scales["rating_spread"],
        "event_type_idf": scales["rarity"],
        "factors": scales["factors"],
        "max_user_events": MIN_OUTLIER_EVENTS,
        "max_rating": 0,
        "target_weights": [],
        "event_types": [],
    }
    item_statistics = {
        "decayed_counts": trends["faded"],
        "burst_counts": trends["faded"][:, -2:],
        "new_user_counts": np.zeros_like(trends["faded"][:, -2:]),
        "established_users": np.empty(0, np.uint32),
        "sums": trends["sums"],
        "first_time": trends["first"],
        "last_time": trends["last"],
        "history_position": trends["depth"],
        "counted_pairs": trends["counted"],
        "clock": Clock.start(float(trends["as_of"]), trends["span"], activity, max_user_activity),
        "time_span": trends["span"],
    }
    lifts = {"item_rows": item_rows, "levels": levels, "top_items": top_items, "values": values}
    indptr, neighbours, similarities, codebook = tables["neighbours"]
    # Format 1 lacks the similarities `tie_order` and `later`.
    similarities = np.pad(similarities, ((0, 0), (0, 2)))
    codebook = np.pad(codebook, ((0, 2), (0, 0)))
    groups = {
        "similarity": {"table": [indptr, neighbours, similarities, codebook]},
        "embeddings": {"vectors": tables["taste"]},
        "history": {},
        "item_statistics": item_statistics,
        "context_lift": lifts,
    }
    lift_names = [f"lift.{factor}" for factor in scales["factors"]]
    return {
        "store": {"stats": stats, "groups": groups},
        "feature_names": [*_FORMAT_1_FEATURES.split(), *lift_names],
        "query_feature_names": _FORMAT_1_QUERY_FEATURES.split(),
        "rerankers": state["lessons"],
        "repeats": json.dumps(config["repeats"]),
    }
