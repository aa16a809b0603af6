"""Similarity between contexts, and their typical items."""

import numpy as np
import pytest

from ctxrec_service.contexts.repository import MAX_SMALL_DATASET_EVENTS
from tests.service.shop import KNN, START, create_events, get_json, post_events, put_items

ITEMS_BY_DEVICE = {"laptop": ["a", "b", "b"], "phone": ["a", "a", "c"], "tv": ["c"]}


@pytest.fixture
def shop(api):
    for device, items in ITEMS_BY_DEVICE.items():
        post_events(api, create_events(device, items, context={"device": device}))
    return api


def get_similarity(api, query=""):
    response = get_json(api.get(f"/contexts/device/similarity?{query}"))
    order = np.argsort(response["labels"])
    return sorted(response["labels"]), np.array(response["matrix"])[np.ix_(order, order)]


def test_similarity_is_cosine_of_current_item_counts(shop):
    counts = np.array([[items.count(item) for item in "abc"] for items in ITEMS_BY_DEVICE.values()])
    unit_vectors = counts / np.linalg.norm(counts, axis=1, keepdims=True)
    labels, matrix = get_similarity(shop)
    assert labels == list(ITEMS_BY_DEVICE)
    assert matrix == pytest.approx(unit_vectors @ unit_vectors.T)
    assert get_similarity(shop, "top_items=0.3")[1][0, 1] == pytest.approx(1)
    post_events(shop, create_events("late", ["a"], context={"device": "tv"}))
    matrix = get_similarity(shop)[1]
    assert matrix[0, 2] == pytest.approx(1 / np.sqrt(10))
    scaled = (matrix - matrix.min()) / (1 - matrix.min())
    assert get_similarity(shop, "kind=scaled")[1] == pytest.approx(scaled)


def test_model_parameter_returns_model_matrix(shop, wait_for_job):
    segmentation = {"factor": "device", "similarity": "identity"}
    wait_for_job(shop.put("/models/m", json={**KNN, "segmentation": segmentation}))
    assert get_similarity(shop, "model=m")[1].tolist() == np.eye(3).tolist()
    assert shop.get("/contexts/month/similarity?model=m").status_code == 422
    assert shop.get("/contexts/device/similarity?model=default").status_code == 422
    assert shop.get("/contexts/device/similarity?model=missing").status_code == 404


def test_typical_items(shop):
    put_items(shop, [{"item_id": "b", "title": "Keyboard"}])
    contexts = get_json(shop.get("/contexts/device/items?n=1"))["contexts"]
    lift = pytest.approx((2 / 3) / (2 / 7))
    assert contexts["laptop"] == [{"item_id": "b", "title": "Keyboard", "events": 2, "lift": lift}]
    assert [items[0]["item_id"] for items in contexts.values()] == ["b", "a", "c"]


def test_empty_dataset_and_invalid_parameters(api):
    assert get_json(api.get("/contexts/month/similarity")) == {"labels": [], "matrix": []}
    assert "day_of_week" in api.get("/contexts/weekday/similarity").json()["detail"]
    for query in ("kind=other", "top_items=0", "top_items=nan"):
        assert api.get(f"/contexts/month/similarity?{query}").status_code == 422


def test_large_dataset_profile_is_computed_by_one_job(api, wait_for_job):
    rows = (f"u{n % 99},i{n % 50},{START + n * 10}" for n in range(MAX_SMALL_DATASET_EVENTS + 1))
    wait_for_job(api.post("/imports", content="\n".join(["user_id,item_id,timestamp", *rows])))
    response = get_json(api.get("/contexts/hour/similarity"))
    assert len(response["labels"]) == 24
    post_events(api, create_events("late", ["i1"]))
    assert get_json(api.get("/contexts/hour/similarity")) == response
    assert len(get_json(api.get("/jobs?kind=profile"))["jobs"]) == 1
    assert api.get("/contexts/weekday/similarity").status_code == 422


def test_factor_name_may_contain_a_slash(api):
    for value in ("phone", "tv"):
        post_events(api, create_events(value, ["a", value], context={"device/os": value}))
    assert get_json(api.get("/contexts/device%2Fos/similarity"))["labels"] == ["phone", "tv"]
    assert set(get_json(api.get("/contexts/device/os/items"))["contexts"]) == {"phone", "tv"}
