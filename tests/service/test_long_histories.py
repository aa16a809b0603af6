"""Every change to a cached long history is visible in the next response."""

import asyncio

import pytest

from ctxrec.ranking.history_columns import MIN_ENCODED_LENGTH
from ctxrec_service.db.database import open_database
from ctxrec_service.recommendations import long_histories
from ctxrec_service.recommendations.history_loader import HistoryLoader
from ctxrec_service.recommendations.repository import (
    ALL_FIELDS,
    HISTORY_SESSION_SETTINGS,
    NO_FIELDS,
    read_histories,
)
from tests.service.shop import (
    BOOKS,
    CAMPING,
    START,
    create_events,
    get_item_ids,
    get_json,
    get_recommendations,
    post_events,
    seed_dataset,
)
from tests.support.processes import run_sql

END = START + 60 * MIN_ENCODED_LENGTH


def test_seen_items_of_long_history_follow_each_change(api, wait_for_job):
    seed_dataset(api, wait_for_job)
    post_events(api, create_events("long", ["tent"] + ["mat"] * MIN_ENCODED_LENGTH))

    def get_seen_items(**fields):
        response = get_recommendations(api, user_id="long", n=50, **fields)
        return {*CAMPING, *BOOKS}.difference(get_item_ids(response))

    assert get_seen_items() == {"tent", "mat"}
    post_events(api, create_events("long", ["lamp"], END + 60, event_id="lamp"))
    assert get_seen_items() == {"tent", "mat", "lamp"}
    assert get_seen_items(history=[{"item_id": "stove"}]) == set(CAMPING)
    assert get_seen_items(at=START + 30) == {"tent"}
    get_json(api.delete("/interactions", params={"event_id": "lamp"}))
    assert get_seen_items() == {"tent", "mat"}
    wait_for_job(api.delete("/users?user_id=long"))
    assert get_seen_items() == set()


@pytest.fixture
def loader(server_database_url):
    """Yields a HistoryLoader, its database, and a function that runs a coroutine on their loop."""
    with asyncio.Runner() as runner:
        context = open_database(server_database_url, 2, HISTORY_SESSION_SETTINGS)
        database = runner.run(context.__aenter__())
        yield HistoryLoader(database), database, runner.run
        runner.run(context.__aexit__(None, None, None))


def test_cached_history_equals_stored_history(api, wait_for_job, loader, server_database_url):
    history_loader, database, run = loader

    def load_and_compare(fields=ALL_FIELDS):
        """Returns the labels of the item column, which are replaced only by a complete read."""
        actual = run(history_loader.load_history(api.dataset, "long", fields))
        [expected] = run(read_histories(database, api.dataset, ["long"], fields))
        assert (actual.user_id, actual.event_ids) == (expected.user_id, expected.event_ids)
        assert [column and list(column) for column in actual.events] == list(expected.events)
        return actual.events.item_ids.labels

    post_events(api, create_events("long", BOOKS * (MIN_ENCODED_LENGTH // len(BOOKS))))
    assert load_and_compare(NO_FIELDS) is not (labels := load_and_compare())
    for events in (
        create_events("other", CAMPING),
        create_events("long", ["tent"], END, rating=4, context={"device": "tv"}, event_id="a"),
        create_events("long", ["mat", "lamp"], END - 60, event_type="return"),
    ):
        post_events(api, events)
        assert load_and_compare() is labels
    wait_for_job(api.post("/imports", content=f"user_id,item_id,timestamp\nlong,x,{END - 90}\n"))
    get_json(api.post("/users/merge", json={"source": "visitor", "target": "other"}))
    assert load_and_compare() is labels

    get_json(api.post("/users/merge", json={"source": "other", "target": "long"}))
    load_and_compare()
    post_events(api, create_events("long", ["backdated"], START - 60))
    load_and_compare()
    get_json(api.delete("/interactions", params={"event_id": "a"}))
    load_and_compare()
    post_events(api, create_events("account", ["stove"]))
    get_json(api.post("/users/merge", json={"source": "long", "target": "account"}))
    load_and_compare()
    # The change log is pruned up to the latest change, so the first of these is not in it.
    for item_id in "y", "z":
        post_events(api, create_events("long", [item_id], END + 60))
    prune = """
        DELETE FROM dataset_changes change USING datasets WHERE name = $1 AND dataset_id = id
            AND revision < (SELECT max(revision) FROM dataset_changes WHERE dataset_id = id)"""
    run_sql(server_database_url, prune, api.dataset)
    load_and_compare()


def test_cache_evicts_least_recently_used_and_erased(api, wait_for_job, loader, monkeypatch):
    history_loader, _, run = loader
    cache = history_loader.long_histories
    monkeypatch.setattr(long_histories, "MAX_CACHED_BYTES", 100 * MIN_ENCODED_LENGTH)
    for user_id in "abc":
        post_events(api, create_events(user_id, ["tent"] * MIN_ENCODED_LENGTH))
    for user_id in "abac":
        run(history_loader.load_history(api.dataset, user_id, NO_FIELDS))
    run(cache.evict_stale())
    assert [(api.dataset, user_id) in cache for user_id in "abc"] == [True, False, True]
    wait_for_job(api.delete("/users?user_id=a"))
    run(cache.evict_stale())
    assert (api.dataset, "a") not in cache
