from collections import Counter
from datetime import UTC, datetime

import numpy as np
import pytest

from ctxrec.synthetic.generator import SHAPES, Shape, generate_interactions
from ctxrec.synthetic.shop import generate_shop

END = datetime(2026, 6, 1, tzinfo=UTC)


@pytest.fixture(scope="module")
def shop():
    return generate_shop(1500, end=END)


def compute_category_fraction(shop, category, predicate):
    """Returns the category's fraction of the events for which `predicate(time, device)` is true."""
    categories = {item["item_id"]: item["categories"][0] for item in shop.items}
    counts = Counter(
        categories[event["item_id"]]
        for event in shop.events
        if predicate(datetime.fromtimestamp(event["timestamp"], UTC), event["context"]["device"])
    )
    return counts[category] / counts.total()


@pytest.mark.parametrize(
    ("category", "high", "low"),
    [
        ("skiing", lambda time, _: time.month == 1, lambda time, _: time.month == 7),
        ("camping", lambda time, _: time.month == 7, lambda time, _: time.month == 1),
        ("coffee", lambda time, _: time.hour in (6, 7, 8), lambda time, _: time.hour in (19, 20)),
        ("running", lambda _, device: device == "mobile", lambda _, device: device == "desktop"),
    ],
)
def test_demand_depends_on_context(shop, category, high, low):
    assert compute_category_fraction(shop, category, high) > 1.5 * compute_category_fraction(
        shop, category, low
    )


def test_sleeping_bag_is_most_viewed_after_tent(shop):
    previous_products, counts_after_tent = {}, Counter()
    for event in filter(lambda event: event["event_type"] == "view", shop.events):
        product = event["item_id"].rpartition("-")[0]
        counts_after_tent[product] += previous_products.get(event["user_id"]) == "tent"
        previous_products[event["user_id"]] = product
    assert counts_after_tent.most_common(1)[0][0] == "sleeping-bag"


def test_shop_is_deterministic_and_has_no_event_after_end(shop):
    assert shop == generate_shop(1500, end=END)
    assert shop.events[-1]["timestamp"] <= END.timestamp()
    assert len(shop.to_interactions().time) == len({event["event_id"] for event in shop.events})


@pytest.mark.parametrize(
    "shape", [Shape(1, 1, 1), Shape(5, 40, 40), *(shape.scaled(0.002) for shape in SHAPES.values())]
)
def test_generated_log_matches_its_shape(shape):
    generated = generate_interactions(shape)
    interactions = generated.to_interactions()
    assert len(np.unique(interactions.item)) == shape.items
    assert (len(interactions.users), len(interactions.time)) == (shape.users, shape.events)
    assert np.all(np.diff(generated.timestamps) >= 0)


def test_generated_popularity_and_activity_are_skewed():
    generated = generate_interactions(SHAPES["posters"])
    for column in (generated.user_ids, generated.item_ids):
        counts = np.sort(np.bincount(column.codes))[::-1]
        assert counts[: len(counts) // 10].sum() > 0.35 * counts.sum()
