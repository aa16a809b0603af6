"""A small shop with predictable recommendations, and request helpers."""

from datetime import UTC, datetime

START = datetime(2025, 1, 6, 12, tzinfo=UTC).timestamp()
CAMPING = ["tent", "stove", "mat", "lamp"]
BOOKS = [f"book-{index}" for index in range(8)]
KNN = {"algorithm": "item_knn"}


def create_events(user_id, item_ids, start=START, **fields):
    return [
        {"user_id": user_id, "item_id": item_id, "timestamp": start + 60 * step, **fields}
        for step, item_id in enumerate(item_ids)
    ]


def create_shop_events():
    """Campers have the first few camping items, and readers the first few books."""
    campers = [create_events(f"camper-{n}", CAMPING[:n]) for n in range(1, len(CAMPING) + 1)]
    readers = [create_events(f"reader-{n}", BOOKS[:n]) for n in range(1, len(BOOKS) + 1)]
    return [event for events in campers + readers for event in events]


def get_json(response):
    assert response.is_success, response.text
    return response.json()


def post_events(api, events):
    get_json(api.post("/interactions", json=events))


def put_items(api, items):
    return get_json(api.put("/items", json=items))


def list_events(api, *fields, **params):
    """Returns the stored events or, with `fields`, a tuple of those fields per event."""
    events = get_json(api.get("/interactions", params={"limit": 10_000, **params}))["events"]
    return [tuple(map(event.get, fields)) for event in events] if fields else events


def get_event_count(api):
    return get_json(api.get(f"/datasets/{api.dataset}"))["stats"]["events"]


def seed_dataset(api, wait_for_job, config=KNN):
    post_events(api, create_shop_events())
    wait_for_job(api.put("/models/default", json=config))
    return api


def get_recommendations(api, **body):
    return get_json(api.post("/recommendations", json=body))


def get_item_ids(response, source=None):
    return [item["item_id"] for item in response["items"] if source in (None, item["source"])]


def get_recommended_ids(api, **body):
    return get_item_ids(get_recommendations(api, **body))
