"""A category path matches its ancestors in filters and boosts, but not in `max_per_category`."""

import pytest

import ctxrec

CATEGORIES = {
    "jug": ["Kitchen > Glass", "Kitchen > Glass > Jugs"],
    "pan": ["Kitchen>Pans"],
    "hat": ["Hats"],
    "mug": ["Kitchen"],
    "sink": ["Kitchenette"],
}


@pytest.fixture(scope="module")
def model():
    """Popularity decreases in the order of `CATEGORIES`."""
    rows = [(f"u{user}", item) for rank, item in enumerate(CATEGORIES) for user in range(9 - rank)]
    users, items = zip(*rows, strict=True)
    log = {"user": users, "item": items, "time": [1_700_000_000] * len(rows)}
    entries = [{"item_id": item, "categories": names} for item, names in CATEGORIES.items()]
    return ctxrec.fit({"algorithm": "popular"}, log).with_items(entries)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"categories": ["Kitchen"]}, "jug pan mug"),
        ({"categories": ["Kitchen > Pans", "Hats"]}, "pan hat"),
        ({"boosts": [{"categories": ["Kitchen"], "factor": 0.01}]}, "hat sink jug pan mug"),
        ({"max_per_category": 1}, "jug pan hat mug sink"),
    ],
)
def test_path_matches_its_ancestors(model, filters, expected):
    assert [item.item_id for item in model.recommend(filters=filters)] == expected.split()
