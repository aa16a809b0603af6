"""A large catalogue is loaded from a stored snapshot, plus the changes since."""

from itertools import batched

import numpy as np
import pytest

from ctxrec.ranking.filters import Selector
from ctxrec_service.datasets.repository import get_dataset_by_name
from ctxrec_service.items import loader
from ctxrec_service.items.snapshots import MIN_CHANGED_ITEMS
from ctxrec_service.items.tasks import enqueue_snapshot_jobs, prune_deleted_items
from tests.service.shop import get_json, get_recommended_ids, put_items
from tests.support.processes import run_sql

IDS = [f"i{number}" for number in range(MIN_CHANGED_ITEMS)]
OLD_IDS = [f"old{number}" for number in range(loader.MIN_REMOVED_ROWS_TO_COMPACT + 1)]


@pytest.fixture
def load_catalogue(api, call_in_transaction, monkeypatch):
    """Loads the catalogue as a new process does. Returns it, and the count of items indexed."""

    def load():
        async def count_and_apply(catalogue, documents, removed_ids):
            counts.append(len(documents))
            return await apply_changes(catalogue, documents, removed_ids)

        async def load_all(connection):
            dataset = await get_dataset_by_name(connection, api.dataset)
            return await loader.load_catalogue(connection, dataset.id, loader.NO_CATALOGUE)

        counts = []
        monkeypatch.setattr(loader, "_apply_changes", count_and_apply)
        return call_in_transaction(load_all).catalogue, sum(counts)

    apply_changes = loader._apply_changes
    return load


@pytest.fixture
def import_items(api, wait_for_job):
    def import_file(category, item_ids=IDS):
        rows = [f"{id_},Mug {id_},{category},{n % 7}\n" for n, id_ in enumerate(item_ids)]
        wait_for_job(api.post("/imports", content="item_id,title,category,price\n" + "".join(rows)))

    return import_file


def delete_old_items(api):
    for item_ids in batched(OLD_IDS, 1_000, strict=False):
        get_json(api.delete("/items", params={"item_id": item_ids}))


def find_ids(catalogue, **selector):
    return set(np.array(catalogue.ids)[catalogue.match(Selector(**selector))])


def test_import_stores_snapshot_and_later_changes_apply(api, import_items, load_catalogue):
    import_items("Kitchen > Mugs")
    put_items(api, [{"item_id": "i1", "title": "Kayak", "categories": ["boats"]}])
    get_json(api.delete("/items?item_id=i2"))
    catalogue, indexed_count = load_catalogue()
    assert indexed_count == 1
    assert find_ids(catalogue, categories=["Kitchen"]) == set(IDS) - {"i1", "i2"}
    assert find_ids(catalogue, where={"price": 3}) == set(IDS[3::7])
    assert catalogue.get_titles(["i0", "i1", "i2"]) == ["Mug i0", "Kayak", None]
    assert get_recommended_ids(api, categories=["boats"]) == ["i1"]
    import_items("Garden")
    assert load_catalogue()[1] == 0
    assert get_recommended_ids(api, categories=["boats"]) == []
    assert len(get_recommended_ids(api, categories=["Garden"])) == 10


@pytest.mark.parametrize("cause", ["pruned tombstone", "newer format", "no snapshot"])
def test_unusable_snapshot_is_ignored_and_replaced(
    api, import_items, load_catalogue, call_in_transaction, server_database_url, wait_for_job, cause
):
    def execute(statement):
        condition = " WHERE dataset_id = (SELECT id FROM datasets WHERE name = $1)"
        run_sql(server_database_url, statement + condition, api.dataset)

    import_items("Mugs", [*IDS, "deleted"])
    get_json(api.delete("/items?item_id=deleted"))
    if cause == "pruned tombstone":
        execute("UPDATE items SET deleted_at = deleted_at - interval '2 days'")
        call_in_transaction(prune_deleted_items)
    elif cause == "newer format":
        execute("UPDATE catalogue_snapshots SET format = format + 1")
    else:
        execute("DELETE FROM catalogue_snapshots")
    assert find_ids(load_catalogue()[0], categories=["Mugs"]) == set(IDS)
    call_in_transaction(enqueue_snapshot_jobs)
    jobs = get_json(api.get("/jobs", params={"kind": "index_catalogue"}))["jobs"]
    assert wait_for_job(jobs[0])["result"] == {"items": len(IDS)}
    catalogue, indexed_count = load_catalogue()
    assert (find_ids(catalogue, categories=["Mugs"]), indexed_count) == (set(IDS), 0)


def test_snapshot_omits_removed_rows_once_they_are_most(api, import_items, load_catalogue):
    import_items("Old", OLD_IDS)
    delete_old_items(api)
    import_items("New")
    catalogue, indexed_count = load_catalogue()
    assert (sorted(catalogue.ids), indexed_count) == (sorted(IDS), 0)


def test_load_compacts_a_snapshot_whose_items_were_deleted(api, import_items, load_catalogue):
    import_items("Old", [*OLD_IDS, "kept"])
    delete_old_items(api)
    assert load_catalogue()[0].ids == ["kept"]
