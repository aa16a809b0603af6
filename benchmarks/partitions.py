"""Time and memory of builds from a Parquet file that is read in partitions, locally and on Dask."""

import argparse
import logging
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import pyarrow as pa
import pyarrow.parquet as parquet

import ctxrec
from benchmarks.harness import print_header, print_measurement
from ctxrec.data.partitioned import Log
from ctxrec.limits import DEFAULT_PARTITION_EVENTS
from ctxrec.synthetic.generator import Shape, generate_interactions

GB = 2**30
MAX_MEMORY_GB = 6
EVENTS_PER_USER = 10
ROW_GROUP_SIZE = 1_000_000
COMPARED_USER_IDS = [f"u{number}" for number in range(2_000)]
AT = "2025-01-01"


def write_parquet(shape: Shape, path: Path) -> None:
    log = generate_interactions(shape)
    user_ids, item_ids = pa.array(log.user_ids.labels), pa.array(log.item_ids.labels)
    schema = pa.schema({"user_id": pa.string(), "item_id": pa.string(), "timestamp": pa.float64()})
    with parquet.ParquetWriter(path, schema) as writer:
        for start in range(0, shape.events, ROW_GROUP_SIZE):
            rows = slice(start, start + ROW_GROUP_SIZE)
            users = user_ids.take(log.user_ids.codes[rows])
            items = item_ids.take(log.item_ids.codes[rows])
            writer.write_table(pa.table([users, items, log.timestamps[rows]], schema=schema))


def get_peak_gb() -> float:
    """Returns this process's peak resident memory, which includes mapped files. Linux only.

    `getrusage` would report the parent's peak, if that was higher.
    """
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / GB


def build(log: Log, algorithm: str, label: str, size: str, **options: Any) -> pa.Table:
    """Prints the time and the peak memory so far, and returns some users' lists."""
    started, cpu_started = time.perf_counter(), time.process_time()
    model = ctxrec.fit({"algorithm": algorithm}, log, **options)
    model.to_arrays()  # in memory, this fits the tables of the kinds
    print_measurement(f"`{algorithm}` {label}", size, time.perf_counter() - started, "s")
    print_measurement("  CPU time of this process", size, time.process_time() - cpu_started, "s")
    print_measurement("  peak memory so far", size, get_peak_gb(), "GB", MAX_MEMORY_GB)
    return model.recommend_many(COMPARED_USER_IDS, at=AT)


def read_log(path: Path, size: str, read: Callable[..., Log], **options: Any) -> Log:
    started = time.perf_counter()
    log = read(path, **options)
    print_measurement(f"`{read.__name__}`", size, time.perf_counter() - started, "s")
    print_measurement("  peak memory", size, get_peak_gb(), "GB")
    return log


def run_in_memory(path: Path, size: str, options: argparse.Namespace) -> list[pa.Table]:
    log = read_log(path, size, ctxrec.read)
    return [build(log, algorithm, "in memory", size) for algorithm in options.algorithms]


def run_on_disk(path: Path, size: str, options: argparse.Namespace) -> list[pa.Table]:
    log = read_log(path, size, ctxrec.scan, partition_events=options.partition_events)
    return [build(log, algorithm, "in partitions", size) for algorithm in options.algorithms]


def run_on_dask(path: Path, size: str, options: argparse.Namespace) -> list[pa.Table]:
    """Kills one worker during the last build. Its nanny then starts another."""
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=options.workers,
        threads_per_worker=1,
        memory_limit=int(options.worker_gb * GB),
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=logging.ERROR,
    )
    killed_pids = []

    def kill_midway(fraction: float) -> None:
        if fraction > 0.2 and not killed_pids:
            killed_pids.append(cluster.workers[0].pid)
            psutil.Process(killed_pids[0]).kill()

    with cluster, Client(cluster) as client:
        scan_options = {"partition_events": options.partition_events}
        with read_log(
            path, size, ctxrec.scan, scheduler=cluster.scheduler_address, **scan_options
        ) as log:
            lists = [
                build(log, algorithm, "on Dask", size, progress=kill_midway)
                for algorithm in options.algorithms
            ]
        peak_gb = max(client.run(get_peak_gb).values())
    print_measurement("  peak memory of a worker", size, peak_gb, "GB", options.worker_gb)
    print_measurement("  workers killed", size, len(killed_pids), "")
    return lists


MODES = {"memory": run_in_memory, "disk": run_on_disk, "dask": run_on_dask}


def run_in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=float, default=100e6)
    parser.add_argument("--items", type=int, default=50_000)
    parser.add_argument("--algorithms", nargs="+", default=["item_knn", "auto"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["disk"])
    parser.add_argument("--partition-events", type=int, default=DEFAULT_PARTITION_EVENTS)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--worker-gb", type=float, default=1.5, help="each worker's memory limit")
    options = parser.parse_args()
    event_count, lists = int(options.events), {}
    size = f"{event_count / 1e6:g}M"
    print_header()
    with TemporaryDirectory() as directory:
        path = Path(directory) / "events.parquet"
        shape = Shape(event_count // EVENTS_PER_USER, options.items, event_count)
        run_in_new_process(write_parquet, shape, path)
        for mode in options.modes:
            lists[mode] = run_in_new_process(MODES[mode], path, size, options)
    if lists.keys() >= {"disk", "dask"}:
        if lists["disk"] != lists["dask"]:
            raise SystemExit("Dask gave other lists or scores than the local build")
        print(f"Dask gave the same lists and scores for {len(COMPARED_USER_IDS):,} users")


if __name__ == "__main__":
    main()
