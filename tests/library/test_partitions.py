"""A log that is read in partitions gives the same results as one in memory, locally and on Dask."""

import gc
import io
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctxrec
from ctxrec.data import clock, shuffle
from ctxrec.data.typical_items import find_typical_items
from ctxrec.fitting import compute_context_similarity
from ctxrec.io.read import encode_events
from ctxrec.kinds import tables
from ctxrec.partitions import blocks
from tests.support.logs import CONFIGS, DAY, START, generate_genre_columns

AT = START + 701 * DAY
ITEM_KNN = {"algorithm": "item_knn"}
ITEMS = [{"item_id": f"i{n}", "title": f"genre{n // 20} part{n % 7}"} for n in range(210)]
USERS = {f"u{n}": {"group": str(n % 10)} for n in range(0, 900, 2)}


def generate_table(users=900):
    """Has several event types, a bot, and a type, a key and values that only one user has."""
    columns, rng = generate_genre_columns(users=users), np.random.default_rng(0)
    user_ids = np.array(columns["user_ids"])
    user_ids[rng.random(len(user_ids)) < 0.12] = "bot"
    types = rng.choice(
        ["view", "purchase", "return", "impression"], len(user_ids), p=[0.6, 0.3, 0.05, 0.05]
    )
    is_unusual = user_ids == "u7"
    return pa.table(
        {
            "user_id": user_ids,
            "item_id": columns["item_ids"],
            "timestamp": columns["timestamps"],
            "event_type": np.where(is_unusual, "share", types),
            "rating": pa.array(columns["ratings"], mask=rng.random(len(types)) < 0.5),
            "value": pa.array(rng.integers(1, 90, len(types)), mask=types != "purchase"),
            "device": columns["context"]["device"],
            "shelf": pa.array(rng.choice(["a", "b"], len(types)), mask=~is_unusual),
        }
    )


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("partitions") / "events.parquet"
    parquet.write_table(generate_table(), path)
    return path


@pytest.fixture(scope="module")
def log(path):
    return ctxrec.read(path, context=["device", "shelf"])


@pytest.fixture(scope="module")
def partitioned(path):
    log = ctxrec.scan(path, context=["device", "shelf"], partition_events=3_000)
    assert len(log.partitions) == 4
    return log


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_BYTES", 300_000)
    monkeypatch.setattr(shuffle, "_CHUNK_ROWS", 1)


def list_events(log):
    log = log.gather()
    contexts = {key: values.to_strings() for key, values in log.context.items()}
    return [
        (
            log.users[user],
            log.items[log.item[row]],
            log.time[row],
            log.event_types[log.event_type_codes[row] if log.event_type else -1],
            [str(column[row]) for column in (log.rating, log.value) if column is not None],
            {key: values[row] for key, values in contexts.items() if values[row] is not None},
        )
        for row, user in enumerate(log.user)
    ]


def assert_similar_arrays(actual, expected):
    """Sums differ by rounding, which may reorder near ties or change a quantized value."""
    actual, expected = actual.to_arrays()[1], expected.to_arrays()[1]
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert actual[name].shape == array.shape, name
        is_equal = np.isclose(actual[name], array, rtol=1e-3, atol=1e-5, equal_nan=True)
        assert np.count_nonzero(~is_equal) <= 0.01 * array.size, name


def test_scan_reads_the_same_events(log, partitioned):
    assert list_events(partitioned) == list_events(log)
    assert partitioned.items.ids == log.items.ids


def test_statistics_are_equal(log, partitioned):
    assert ctxrec.describe(partitioned) == ctxrec.describe(log)
    arguments = "device", ["desktop", "mobile"], 5
    assert find_typical_items(partitioned, *arguments) == find_typical_items(log, *arguments)
    actual, expected = (compute_context_similarity(each, "shelf") for each in (partitioned, log))
    assert actual.labels == expected.labels
    np.testing.assert_allclose(actual.matrix, expected.matrix)


@pytest.mark.parametrize(
    "config", [ITEM_KNN, ITEM_KNN | {"binary": True}, *CONFIGS[1:]], ids=lambda c: c["algorithm"]
)
def test_model_equals_the_one_fitted_in_memory(log, partitioned, config):
    actual, expected = ctxrec.fit(config, partitioned), ctxrec.fit(config, log)
    assert_similar_arrays(actual, expected)
    for user_id in ("u3", "u7", "unknown"):
        items, other_items = (
            [entry.item_id for entry in model.recommend(user_id, at=AT)]
            for model in (actual, expected)
        )
        assert items == other_items


def test_auto_has_the_same_tables_and_training_data(log, partitioned):
    config = {"algorithm": "auto", "objective": {"value": True}}
    expected = ctxrec.fit(config, log, items=ITEMS, users=USERS)
    assert expected.summary()["user_attributes"] == ["group"]
    refitted = ctxrec.fit(config, partitioned, items=ITEMS, users=USERS, previous=expected)
    assert_similar_arrays(refitted, expected)
    actual, summary = ctxrec.fit(config, partitioned).summary(), expected.summary()
    assert actual["repeats"] == summary["repeats"]
    for name, value in summary["validation"].items():
        is_number = isinstance(value, int | float)
        assert actual["validation"][name] == (pytest.approx(value, rel=0.1) if is_number else value)


def test_loaded_model_reads_histories_from_partitions(log, partitioned, tmp_path):
    model = ctxrec.fit(ITEM_KNN, log)
    model.save(tmp_path / "model.npz")
    loaded = ctxrec.Model.load(tmp_path / "model.npz", partitioned)
    user_ids = ["u9", "unknown", "u1", "bot"]
    assert loaded.recommend_many(user_ids, at=AT) == model.recommend_many(user_ids, at=AT)
    actual, expected = (each.recommend_many(at=AT).to_pylist() for each in (loaded, model))
    assert sorted(actual, key=lambda row: (row["user_id"], row["rank"])) == expected


@settings(max_examples=15, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([1, 40, 2_500]), st.sampled_from([1, 3, 300]))
def test_duplicates_and_merges_across_chunks_are_read_as_in_memory(seed, row_count, user_count):
    rng = np.random.default_rng(seed)

    def draw(high, null_fraction=0.0):
        values = rng.integers(high, size=row_count).astype(str)
        return pa.array(np.char.add("x", values), mask=rng.random(row_count) < null_fraction)

    table = pa.table(
        {
            "user_id": draw(user_count, 0.3),
            "anonymous_id": pa.array([f"a{n}" for n in rng.integers(50, size=row_count)]),
            "item_id": draw(3),
            "timestamp": START + rng.integers(4, size=row_count),
            "event_id": draw(row_count, 0.8),
        }
    )
    table = pa.Table.from_batches(table.to_batches(700))
    options = {"event_id_column": "event_id"}
    partitioned = ctxrec.scan(table, partition_events=1_000, **options)
    assert list_events(partitioned) == list_events(ctxrec.read(table, **options))


@pytest.mark.parametrize("event_type", ["view", "return"])
def test_partitions_with_no_positive_event_or_one_user_are_fitted(event_type):
    table = {
        "user_id": ["a"] * 1_500 + [f"u{n}" for n in range(1_000)],
        "item_id": np.arange(2_500) % 40,
        "timestamp": START + np.arange(2_500),
        "event_type": [event_type] * 1_500 + ["return"] * 1_000,
    }
    partitioned, log = ctxrec.scan(table, partition_events=1_000), ctxrec.read(table)
    for config in {"algorithm": "auto"}, ITEM_KNN:
        assert_similar_arrays(ctxrec.fit(config, partitioned), ctxrec.fit(config, log))


def test_clock_by_groups_of_events_is_close_to_exact(log, partitioned, monkeypatch):
    expected = clock.Clock.fit(log).get_model_times(log.time)
    monkeypatch.setattr(clock, "_MAX_STEPS", 1_000)
    timeline = clock.Clock.fit(partitioned)
    assert timeline.clock.newest_timestamp == log.max_timestamp
    np.testing.assert_allclose(timeline.get_model_times(log.time), expected, rtol=0, atol=3 * DAY)


def test_sample_has_whole_histories_of_recent_users(log, partitioned):
    since = np.quantile(log.time, 0.9)
    sample = partitioned.gather(2_000, since)
    assert 2_000 <= len(sample) < len(log) / 2
    assert (sample.time[sample.indptr[1:] - 1] >= since).all()
    assert list_events(sample) == list_events(
        log.take_users(log.users.get_indices(sample.users.ids))
    )


def test_peak_allocation_of_a_fit_does_not_follow_the_log(tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "_MAX_STEPS", 10_000)
    monkeypatch.setattr(tables, "SAMPLE_EVENTS", 20_000)

    def measure_peak_bytes(count):
        rng = np.random.default_rng(0)
        users, items = rng.integers(count // 10, size=count), rng.integers(50, size=count)
        table = {"user_id": users, "item_id": items, "timestamp": START + np.arange(count)}
        partitioned = ctxrec.scan(table, partition_events=20_000, directory=tmp_path)
        tracemalloc.start()
        try:
            ctxrec.fit(ITEM_KNN, partitioned)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    ctxrec.fit(ITEM_KNN, ctxrec.scan(generate_table(200), partition_events=1_000))  # loads kernels
    assert measure_peak_bytes(400_000) < 2 * measure_peak_bytes(60_000)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition_events": 10}, "partition_events must be an integer of at least 1,000"),
        ({"directory": "no-such-directory"}, "temporary file in no-such-directory"),
    ],
)
def test_invalid_option_is_rejected(path, options, message):
    with pytest.raises(ctxrec.InputError, match=message):
        ctxrec.scan(path, **options)


def test_model_outlives_its_closed_log(log, path, tmp_path):
    with ctxrec.scan(path) as partitioned:
        model = ctxrec.fit(ITEM_KNN, partitioned)
    model.save(tmp_path / "model.npz")
    options = {"history": ["i1"], "at": AT, "kind": "trending"}
    assert model.recommend(**options) == ctxrec.fit(ITEM_KNN, log).recommend(**options)
    with pytest.raises(ctxrec.InputError, match="the log is closed"):
        model.recommend("u1")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("partition_events", [1_000, 10**6])
def test_temporary_files_are_in_directory_and_freed_on_exit(
    path, tmp_path, monkeypatch, partition_events
):
    def list_mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line for line in lines if str(tmp_path) in line]

    def encode_and_count_mappings(*arguments):
        mapping_counts.append(len(list_mappings()))
        return encode_events(*arguments)

    mapping_counts, stream = [], io.BytesIO(path.read_bytes())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    monkeypatch.setattr("ctxrec.io.scan.encode_events", encode_and_count_mappings)
    monkeypatch.setattr("ctxrec.partitions.disk._CONCURRENT_TASKS", 1)
    options = {"context": ["device"], "partition_events": partition_events}
    with ctxrec.scan(stream, directory=tmp_path, **options) as partitioned:
        model = ctxrec.fit(ITEM_KNN, partitioned)
    gc.collect()
    assert set(mapping_counts) == {0}
    assert model.recommend(history=["i1"])
    assert list_mappings() == []


def test_dask_gives_the_same_lists_after_a_worker_is_killed(log, path, partitioned, monkeypatch):
    from distributed import Client, LocalCluster

    monkeypatch.setattr(blocks, "MAX_BLOCK_BYTES", 4_000_000)
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        worker, killed_pids = psutil.Process(cluster.workers[0].pid), []

        def kill_midway(fraction):
            if fraction > 0.2 and not killed_pids:
                assert client.has_what()[cluster.workers[0].worker_address]
                worker.kill()
                killed_pids.append(worker.pid)

        auto = ctxrec.fit({"algorithm": "auto"}, log)
        runs = [(CONFIGS[2], {"progress": kill_midway}), (auto.config, {"previous": auto})]
        source = ctxrec.scan(path, context=["device", "shelf"], partition_events=3_000)
        with source.distribute(cluster.scheduler_address) as distributed:
            for config, options in runs:
                actual = ctxrec.fit(config, distributed, **options).recommend_many(at=AT)
                assert killed_pids
                assert actual == ctxrec.fit(config, partitioned, **options).recommend_many(at=AT)
        for closed in (distributed, source):
            with pytest.raises(ctxrec.InputError, match="the log is closed"):
                ctxrec.describe(closed)
