"""Jobs that read a dataset in partitions, locally and on Dask."""

import asyncio

import pyarrow as pa
import pytest
from pyarrow import csv

import ctxrec
from ctxrec.client import Client
from ctxrec.data.partitioned import PartitionedLog
from ctxrec.partitions import cluster
from ctxrec_service.db.database import open_database
from ctxrec_service.models.snapshot import load_snapshot
from ctxrec_service.settings import Settings
from tests.support.logs import DAY, START, generate_genre_columns
from tests.support.processes import ServiceProcess, find_free_port

AT = START + 701 * DAY
CONFIG = {"algorithm": "item_knn", "segmentation": {"factor": "device"}}


@pytest.fixture(scope="module")
def scheduler():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://"}
    with LocalCluster(n_workers=1, processes=False, **options) as local_cluster:
        yield local_cluster.scheduler


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    columns = generate_genre_columns(users=400)
    names = {"user_id": "user_ids", "item_id": "item_ids", "timestamp": "timestamps"}
    table = pa.table({name: columns[key] for name, key in names.items()} | columns["context"])
    csv.write_csv(table, path := tmp_path_factory.mktemp("log") / "events.csv")
    return path


@pytest.fixture(scope="module")
def module_database_url(new_database):
    return new_database()


@pytest.fixture(scope="module")
def client(module_database_url, scheduler, path):
    env = {
        "CTXREC_DATABASE_URL": module_database_url,
        "CTXREC_PARTITION_EVENTS": "2000",
        "CTXREC_DASK_SCHEDULER": scheduler.address,
    }
    options = "--port", "0", "--data-dir", path.parent / "data"
    with ServiceProcess("serve", *options, env=env) as service, Client(service.url) as client:
        client.put_dataset(rebuild_after_seconds=None)
        client.wait(client.import_file(path))
        yield client


def test_build_runs_on_dask_and_serves_the_lists_of_an_in_memory_fit(client, scheduler, path):
    client.wait(client.put_model("default", CONFIG | {"k": 50}))
    job = client.wait(client.put_model("default", CONFIG, gate=True))
    assert job["result"]["gate"]["cases"] > 30
    assert scheduler.n_tasks > 100
    model = ctxrec.fit(CONFIG, path)
    for user_id in ("u1", "u2", "u3"):
        options = {"at": AT, "context": {"device": "mobile"}}
        expected = [entry.item_id for entry in model.recommend(user_id, **options)]
        assert [
            item["item_id"] for item in client.recommend(user_id, **options)["items"]
        ] == expected


def test_snapshot_stays_local_if_the_scheduler_is_down(
    client, module_database_url, path, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    address = f"tcp://127.0.0.1:{find_free_port()}"
    settings = Settings(data_dir=tmp_path, partition_events=1_000, dask_scheduler=address)

    async def load():
        async with open_database(module_database_url) as database:
            return await load_snapshot(database, 1, settings)

    log = asyncio.run(load()).interactions
    assert isinstance(log, PartitionedLog)
    assert ctxrec.describe(log) == ctxrec.describe(path)
    assert "cannot reach the Dask scheduler" in caplog.text
