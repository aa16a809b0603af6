"""The interaction loader and the change log."""

import asyncio
import random
from datetime import timedelta

import numpy as np
import pytest

from ctxrec_service.datasets import changes
from ctxrec_service.datasets import interaction_loader as loader
from ctxrec_service.datasets.repository import delete_events, get_dataset_by_id
from ctxrec_service.db.database import open_database
from ctxrec_service.db.tables.events import events
from ctxrec_service.interactions.repository import EventBatch
from ctxrec_service.interactions.schemas import Event
from ctxrec_service.interactions.writer import EventWriter
from tests.support.processes import run_sql

DEFAULT_DATASET_ID = 1


@pytest.fixture
def run_with_database(database_url):
    """Runs `function(database)` to completion."""

    async def with_database(function):
        async with open_database(database_url) as database:
            return await function(database)

    return lambda function: asyncio.run(with_database(function))


@pytest.fixture
def call_in_snapshot(run_with_database):
    """Runs `function(connection, ...)` to completion, in a snapshot transaction."""

    async def in_snapshot(database, function, arguments, options):
        async with database.snapshot() as connection:
            return await function(connection, *arguments, **options)

    return lambda function, *arguments, **options: run_with_database(
        lambda database: in_snapshot(database, function, arguments, options)
    )


@pytest.fixture
def write_events(run_with_database):
    def write_batch(*rows):
        batch = [Event(**{"user_id": "u", "timestamp": 1, **row}) for row in rows]
        run_with_database(
            lambda database: EventWriter(database).write(
                "default", EventBatch(batch, is_array=True)
            )
        )

    return write_batch


def get_item_ids(interactions):
    return [interactions.items[code] for code in interactions.item]


def test_fields_round_trip_across_blocks(write_events, call_in_snapshot, monkeypatch):
    monkeypatch.setattr(loader, "BLOCK_BYTES", 1)
    monkeypatch.setattr(loader, "BLOCKS_PER_CONCAT", 2)
    item_ids = ["007", "NA", "null", 'a,"b"', "line\nbreak\r", "\\.", " ", "\ufeffü"] * 1_000
    rows = [
        {
            "item_id": item,
            "timestamp": 1.7e9 + n // 16 + 0.000_001,
            "event_type": str(n % 16),
            "rating": n % 5 or None,
            "context": {"page": item, **({"rare": ""} if n == 1 else {})} if n % 2 else None,
        }
        for n, item in enumerate(item_ids)
    ]
    write_events(*rows)
    interactions = call_in_snapshot(loader.load_interactions, DEFAULT_DATASET_ID)
    assert get_item_ids(interactions) == item_ids
    assert interactions.time.tolist() == [row["timestamp"] for row in rows]
    assert interactions.event_type.to_strings() == [row["event_type"] for row in rows]
    assert np.nan_to_num(interactions.rating).tolist() == [row["rating"] or 0 for row in rows]
    for key in ("page", "rare"):
        assert interactions.context[key].to_strings() == [
            (row["context"] or {}).get(key) for row in rows
        ]


def test_empty_dataset_loads(call_in_snapshot):
    assert len(call_in_snapshot(loader.load_interactions, DEFAULT_DATASET_ID)) == 0


def test_revision_and_newest_filters(write_events, call_in_snapshot, run_with_database):
    for batch in ("ab", "bc", "de"):
        write_events(*({"item_id": item} for item in batch))
    expected_by_option = {"after": "cde", "newest": "e"}
    for option, expected in expected_by_option.items():
        assert get_item_ids(
            call_in_snapshot(loader.load_interactions, DEFAULT_DATASET_ID, **{option: 1})
        ) == list(expected)
    ranges = run_with_database(
        lambda database: changes.get_added_id_ranges(database.pool, DEFAULT_DATASET_ID, 1, 2)
    )
    assert get_item_ids(call_in_snapshot(loader.load_id_ranges, DEFAULT_DATASET_ID, ranges)) == [
        "c"
    ]
    for revision, highest_id, expected in [(1, 10**9, "ab"), (2, 10**9, "abc"), (3, 1, "a")]:
        ranges = call_in_snapshot(
            loader.find_id_ranges_at, DEFAULT_DATASET_ID, revision, highest_id
        )
        interactions = call_in_snapshot(loader.load_id_ranges, DEFAULT_DATASET_ID, ranges)
        assert get_item_ids(interactions) == list(expected)
    assert (
        get_item_ids(call_in_snapshot(loader.load_interactions, DEFAULT_DATASET_ID, after=3)) == []
    )


def test_pruning_changes_keeps_event_count(
    write_events, call_in_snapshot, run_with_database, database_url, monkeypatch
):
    write_events({"item_id": "a"}, {"item_id": "b"})
    run_with_database(
        lambda database: delete_events(database, DEFAULT_DATASET_ID, events.c.item_id == "a")
    )
    write_events({"item_id": "c"})
    monkeypatch.setattr(changes, "CHANGE_RETENTION", timedelta(0))
    call_in_snapshot(changes.prune_changes)
    write_events({"item_id": "d"})
    assert run_sql(database_url, "SELECT revision FROM dataset_changes ORDER BY 1") == [(3,), (4,)]
    assert call_in_snapshot(get_dataset_by_id, DEFAULT_DATASET_ID).event_count == 3
    assert get_item_ids(
        call_in_snapshot(loader.load_interactions, DEFAULT_DATASET_ID, after=3)
    ) == ["d"]


def test_concurrent_writers_store_and_count_each_event_once(run_with_database, call_in_snapshot):
    all_events = [
        Event(user_id="u", item_id=n, timestamp=1, event_id=n % 2 * n or None) for n in range(300)
    ]
    batches = [random.Random(seed).sample(all_events, 100) for seed in range(12)]

    async def write_concurrently(database):
        writes = (
            EventWriter(database).write("default", EventBatch(batch, is_array=True))
            for batch in batches
        )
        return sum(receipt.accepted for receipt in await asyncio.gather(*writes))

    distinct = {event.item_id for batch in batches for event in batch}
    assert (
        run_with_database(write_concurrently)
        == call_in_snapshot(get_dataset_by_id, DEFAULT_DATASET_ID).event_count
        == len(distinct)
    )
    assert sorted(
        get_item_ids(call_in_snapshot(loader.load_interactions, DEFAULT_DATASET_ID))
    ) == sorted(distinct)
