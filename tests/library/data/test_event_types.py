"""Event types are case-insensitive, and returns, refunds and cancellations are negative."""

import pytest

import ctxrec


def fit_model(config=None, **settings):
    users = [f"u{n}" for n in range(6) for _ in "ab"]
    log = ctxrec.Interactions.from_arrays(users, ["a", "b"] * 6, range(12), settings=settings)
    return ctxrec.fit({"algorithm": "item_knn", "fill": False} | (config or {}), log)


def recommend_for_event_type(model, event_type, **options):
    history = [{"item_id": "a", "event_type": event_type}]
    return {item.item_id for item in model.recommend(history=history, **options)}


@pytest.mark.parametrize(
    "event_type", ["DISLIKE", "Return", "refund", "Order Refunded", "cancel", "order_cancelled"]
)
def test_negative_event_type_is_not_scored_and_excludes_its_item(event_type):
    model = fit_model({"repeats": True})
    assert "b" in recommend_for_event_type(model, "view")
    assert recommend_for_event_type(model, event_type) == set()
    assert recommend_for_event_type(model, event_type, candidates=["a"]) == set()


@pytest.mark.parametrize("event_type", ["remove_from_cart", "RemoveFromCart", "Product Removed"])
def test_cart_removal_is_not_scored_and_excludes_nothing(event_type):
    assert recommend_for_event_type(fit_model(event_weights={"purchase": 4}), event_type) == set()
    assert recommend_for_event_type(fit_model({"fill": True}), event_type) == {"a", "b"}


def test_settings_override_defaults_case_insensitively():
    settings = ctxrec.LogSettings(
        event_weights={"Add_To_Cart": 2, "CANCEL": 3, "remove_from_cart": 0.5, "a": 5, "A": 6}
    )
    event_types = ["addtocart", "cancel", "RemoveFromCart", "a", "A", "refund"]
    assert [settings.get_weight(name) for name in event_types] == [2, 3, 0.5, 5, 6, -1]
    settings = ctxrec.LogSettings(negative_event_types=["Skip"])
    assert [settings.get_weight(name) for name in ("SKIP", "refund")] == [-1, 1]


def test_repeats_and_filters_match_case_insensitively():
    model = fit_model({"fill": True, "repeats": {"Purchase": False, "*": True}})
    assert recommend_for_event_type(model, "PURCHASE") == {"b"}
    assert recommend_for_event_type(model, "view") == {"a", "b"}
    assert recommend_for_event_type(model, "view", exclude_event_types=["View"]) == {"b"}
