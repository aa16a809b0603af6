"""The item catalogue's routes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AsyncExitStack, contextmanager

import pytest

from ctxrec_service.datasets.repository import get_dataset_by_name
from ctxrec_service.db.database import open_database
from ctxrec_service.items.revisions import PRELOAD_INTERVAL_SECONDS, acquire_load_lock
from ctxrec_service.items.routes import MAX_UNSTAGED_INDEX_COST
from ctxrec_service.items.tasks import prune_deleted_items
from tests.service.shop import (
    create_shop_events,
    get_item_ids,
    get_json,
    get_recommendations,
    get_recommended_ids,
    post_events,
    put_items,
)
from tests.support.polling import wait_until
from tests.support.processes import run_sql


def list_items(api, **params):
    return get_json(api.get("/items", params=params))["items"]


def test_put_updates_only_given_fields(api):
    get_json(api.put(f"/datasets/{api.dataset}", json={"timezone": "Europe/Prague"}))
    attributes = {"kg": 2.5, "sizes": ["S", 2], "new": True, "far": 1e300, "gone": None}
    first = {"item_id": 7, "title": "Tent", "categories": ["camping"], "attributes": attributes}
    put_items(api, [{**first, "available_until": "2030-01-01"}])
    put_items(api, [{"item_id": "7", "available": False}, {"item_id": 7, "title": None}])
    [item] = list_items(api)
    assert float(item["attributes"].pop("far")) == 1e300
    assert item == {
        "item_id": "7",
        "title": None,
        "description": None,
        "embedding": None,
        "categories": ["camping"],
        "attributes": {"kg": 2.5, "sizes": ["S", 2], "new": True},
        "available": False,
        "available_from": None,
        "available_until": "2029-12-31T23:00:00Z",
    }
    put_items(api, [{"item_id": "7", "available": True}])
    item_ids = get_recommended_ids(api, categories=["camping"], where={"far": {"min": 1e299}}, at=0)
    assert item_ids == ["7"]


@pytest.mark.parametrize(
    ("invalid_fields", "expected_text"),
    [
        ({"available_from": "soon"}, "row 1: available_from"),
        ({"colour": "red"}, "colour"),
        ({"title": "a\0b"}, "title"),
        ({"attributes": {"size": {"eu": 42}}}, "size"),
    ],
)
def test_invalid_item_rejects_whole_request(api, invalid_fields, expected_text):
    response = api.put("/items", json=[{"item_id": "a"}, {"item_id": "b", **invalid_fields}])
    assert (response.status_code, expected_text in response.text) == (422, True), response.text
    assert list_items(api) == []


def test_search_and_pagination(api):
    titles = {"a/1": "Warm Tent", "b": "100% wool", "TENT-3": None, "d": "Stove"}
    put_items(api, [{"item_id": item_id, "title": value} for item_id, value in titles.items()])
    put_items(api, [{"item_id": "d", "categories": ["fire"]}])
    for params, expected in [
        ({"search": "tent"}, ["TENT-3", "a/1"]),
        ({"search": "%"}, ["b"]),
        ({"item_id": ["a/1", "zz"]}, ["a/1"]),
        ({"category": "fire"}, ["d"]),
        ({"cursor": get_json(api.get("/items?limit=3"))["next_cursor"]}, ["d"]),
    ]:
        assert [item["item_id"] for item in list_items(api, **params)] == expected


def test_item_without_events_matches_category_until_deleted(api):
    post_events(api, create_shop_events())
    put_items(api, [{"item_id": "kayak", "title": "Kayak", "categories": ["boats"]}])
    [item] = get_json(api.get("/recommendations?categories=boats"))["items"]
    assert (item["item_id"], item["title"]) == ("kayak", "Kayak")
    assert get_json(api.delete("/items?item_id=kayak&item_id=other")) == {"deleted": 1}
    assert list_items(api) == []
    assert get_recommended_ids(api, categories=["boats"]) == []
    assert "kayak" not in get_recommended_ids(api, n=100)
    put_items(api, [{"item_id": "kayak"}])
    assert list_items(api)[0]["title"] is None


def test_similar_falls_back_to_categories_for_item_without_events(api):
    post_events(api, create_shop_events())
    categories = {"kayak": ["boats", "camping"], "canoe": ["boats"], "lamp": ["camping"]}
    put_items(
        api, [{"item_id": item_id, "categories": value} for item_id, value in categories.items()]
    )
    item_ids = get_item_ids(get_json(api.get("/similar?item_id=kayak&n=3")))
    assert item_ids == ["lamp", "canoe", "book-0"]
    assert get_item_ids(get_json(api.get("/similar?item_id=kayak&categories=boats"))) == ["canoe"]


def test_deletion_is_applied_after_tombstone_is_pruned(
    api, server_database_url, call_in_transaction
):
    put_items(api, [{"item_id": "sledge", "categories": ["snow"]}])
    assert get_recommended_ids(api, categories=["snow"]) == ["sledge"]
    get_json(api.delete("/items?item_id=sledge"))
    run_sql(server_database_url, "UPDATE items SET deleted_at = deleted_at - interval '2 days'")
    call_in_transaction(prune_deleted_items)
    assert run_sql(server_database_url, "SELECT FROM items WHERE item_id = 'sledge'") == []
    assert get_recommended_ids(api, categories=["snow"]) == []


def create_large_change(category):
    """Returns items whose cost of indexing exceeds MAX_UNSTAGED_INDEX_COST."""
    attributes = {"sizes": list(range(1_000))}
    return [
        {"item_id": f"item-{index}", "categories": [category], "attributes": attributes}
        for index in range(MAX_UNSTAGED_INDEX_COST // 1_000 + 1)
    ]


@pytest.mark.parametrize("is_partial_update", [False, True])
def test_large_change_is_preloaded_before_it_is_required(
    api, server_database_url, is_partial_update
):
    def get_published_revision():
        query = "SELECT revision FROM catalogues JOIN datasets ON id = dataset_id WHERE name = $1"
        return run_sql(server_database_url, query, api.dataset)[0][0]

    def has_category(category):
        return bool(get_recommendations(api, categories=[category])["items"])

    put_items(api, create_large_change("old"))
    assert has_category("old")
    revision, change = get_published_revision(), create_large_change("new")
    if is_partial_update:
        change = [{"item_id": item["item_id"], "categories": ["new"]} for item in change]
    with ThreadPoolExecutor(2) as pool:
        with simulate_slow_preload(server_database_url, api.dataset):
            large_put = pool.submit(api.put, "/items", json=change)
            wait_until(lambda: has_category("new"))
            small_change = [{"item_id": "small", "categories": ["small"]}]
            small_put = pool.submit(api.put, "/items", json=small_change)
            finished, _ = wait([large_put, small_put], timeout=3 * PRELOAD_INTERVAL_SECONDS)
            assert (finished, get_published_revision()) == (set(), revision)
        get_json(large_put.result())
        assert get_published_revision() > revision
        get_json(small_put.result())
    assert (has_category("old"), has_category("new"), has_category("small")) == (False, True, True)


@contextmanager
def simulate_slow_preload(database_url, dataset_name):
    """Holds the lock that a process holds while it loads the dataset's catalogue."""

    async def acquire_lock():
        database = await stack.enter_async_context(open_database(database_url))
        connection = await stack.enter_async_context(database.snapshot())
        await acquire_load_lock(
            connection, (await get_dataset_by_name(connection, dataset_name)).id
        )

    stack = AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            runner.run(acquire_lock())
            yield
        finally:
            runner.run(stack.aclose())
