"""Time and disk space of deleting a large dataset and of applying retention to it.

A small dataset is stored after the large one, and receives events and requests throughout.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import httpx2
import numpy as np

from benchmarks.harness import (
    Service,
    create_argument_parser,
    print_header,
    print_measurement,
    run_temporary_service,
)
from ctxrec.data.times import DAY, HOUR
from tests.support.processes import run_sql

EVENT_COUNT = 30_000_000
LOG_DAYS = 100
SMALL_FRACTION = 0.01
REQUEST_INTERVAL_SECONDS = 0.02

# Users are random, with ten events each. The times span $3 to $4, in the order of `position`.
_INSERT_EVENTS = """
    WITH dataset AS (
        INSERT INTO dataset_changes (dataset_id, revision, kind, first_event_id, last_event_id,
                                     highest_event_id, event_count)
        SELECT id, 1, 'added', 1, $2::int, $2::int, $2::int FROM datasets WHERE name = $1
        RETURNING dataset_id)
    INSERT INTO events (dataset_id, id, user_id, item_id, time, event_type)
    SELECT dataset_id, n, 'u' || abs(hashint4(n) % ($2::int / 10)), 'i' || n % 50000,
           $3::float8 + ($4::float8 - $3::float8) * {position}, 'view'
    FROM (SELECT dataset_id, generate_series(1, $2::int) AS n FROM dataset) generated"""
_SELECT_INDEXES = """SELECT indexname, indexdef FROM pg_indexes
    WHERE tablename = 'events' AND indexname = 'events_by_user'"""


def generate_events(service: Service, event_count: int, is_shuffled: bool) -> None:
    """Builds the index by user afterwards, which is faster, as full as random inserts leave it."""
    url, now = service.database_url, time.time()
    [(index_name, definition)] = run_sql(url, _SELECT_INDEXES)
    run_sql(url, f"DROP INDEX {index_name}")
    statement = _INSERT_EVENTS.format(position="random()" if is_shuffled else "n / $2::int")
    for name, count in (("large", event_count), ("small", int(event_count * SMALL_FRACTION))):
        service.client.put(f"/datasets/{name}", json={"rebuild_after_seconds": None})
        run_sql(url, statement, name, count, now - LOG_DAYS * DAY - HOUR, now)
        # Otherwise `describe` jobs would load the log during the measurements.
        run_sql(
            url,
            """INSERT INTO jobs (dataset_id, kind, params, status, finished_at)
               SELECT id, 'describe', '{"urgent": true}', 'failed', now() FROM datasets
               WHERE name = $1""",
            name,
        )
    run_sql(url, f"{definition} WITH (fillfactor = 70)")
    run_sql(url, f"ALTER INDEX {index_name} RESET (fillfactor)")
    run_sql(url, "VACUUM ANALYZE events")


@contextmanager
def measure_latency(service: Service, size: str) -> Iterator[None]:
    """Prints the small dataset's latencies during the block. A failed request raises afterwards."""
    responses: dict[str, list[httpx2.Response]] = {"list": [], "post": []}
    is_done = threading.Event()
    client = httpx2.Client(base_url=service.url, params={"dataset": "small"}, timeout=60)

    def send_requests() -> None:
        while not is_done.wait(REQUEST_INTERVAL_SECONDS):
            event = {"user_id": f"u{len(responses['list'])}", "item_id": "i1"}
            query = {"user_id": event["user_id"]}
            responses["list"].append(client.get("/recommendations", params=query))
            responses["post"].append(client.post("/interactions", json=event))

    with client:
        client.get("/recommendations", params={"user_id": "u0"}).raise_for_status()
        thread = threading.Thread(target=send_requests)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()
    for name, sent in responses.items():
        seconds = [response.raise_for_status().elapsed.total_seconds() for response in sent]
        for label, quantile in (("p99", 0.99), ("maximum", 1)):
            latency = 1000 * float(np.quantile(seconds, quantile))
            print_measurement(f"  a {name} meanwhile, {label}", size, latency, "ms")


def wait_for_new_job(service: Service, kind: str, previous_count: int) -> dict[str, Any]:
    """Returns the newest job of `kind` once it has succeeded, with its duration as `seconds`."""
    while True:
        jobs = service.client.get("/jobs", params={"kind": kind}).json()["jobs"]
        if len(jobs) > previous_count and (job := jobs[0])["finished_at"]:
            if job["status"] != "succeeded":
                raise RuntimeError(f"The {kind} job {job['status']}: {job['error']}")
            started, finished = map(datetime.fromisoformat, (job["started_at"], job["finished_at"]))
            return job | {"seconds": (finished - started).total_seconds()}
        time.sleep(0.2)


def print_disk_use(label: str, size: str, service: Service) -> None:
    query = """SELECT pg_total_relation_size('events') + pg_total_relation_size('event_blocks'),
        (SELECT sum(event_count)::bigint FROM datasets, LATERAL (
            SELECT event_count FROM dataset_changes WHERE dataset_id = datasets.id
            ORDER BY revision DESC LIMIT 1) latest)"""
    [(byte_count, event_count)] = run_sql(service.database_url, query)
    print_measurement(label, size, byte_count / 2**20, "MB")
    print_measurement("  per stored event", size, byte_count / event_count, "bytes")


def measure_compaction(service: Service, size: str) -> None:
    query = "SELECT FROM jobs WHERE kind = 'compact'"
    if run_sql(service.database_url, query):
        print_measurement(
            "Compaction", size, wait_for_new_job(service, "compact", 0)["seconds"], "s"
        )
    else:
        print("No compaction was due")


def measure_deletion(service: Service, size: str) -> None:
    started = time.perf_counter()
    service.client.delete("/datasets/large").raise_for_status()
    print_measurement(
        "Deleting the dataset: the response", size, time.perf_counter() - started, "s"
    )
    while run_sql(service.database_url, "TABLE deleted_datasets"):
        time.sleep(0.5)
    print_measurement("  until its last event is deleted", size, time.perf_counter() - started, "s")


def measure_retention(service: Service, size: str, expired_fraction: float) -> None:
    steps = {
        "First expiry, with nothing to delete": 2 * LOG_DAYS,
        "Expiry of an hour of events": LOG_DAYS,
        f"Expiry of {expired_fraction:.0%} of the events": round(LOG_DAYS * (1 - expired_fraction)),
    }
    for index, (label, days) in enumerate(steps.items()):
        service.client.put("/datasets/large", json={"retention_days": days}).raise_for_status()
        job = wait_for_new_job(service, "expire", index)
        print_measurement(label, size, job["seconds"], "s")
        print_measurement("  deleted", size, job["result"]["deleted"], "events")


def main() -> None:
    parser = create_argument_parser(__doc__)
    operations = ["deletion", "retention"]
    parser.add_argument("--operations", nargs="+", choices=operations, default=operations)
    parser.add_argument("--expired", type=float, default=0.75, help="the fraction that expires")
    parser.add_argument("--shuffled", action="store_true", help="store the events in random order")
    options = parser.parse_args()
    event_count = int(EVENT_COUNT * options.scale)
    size = f"{event_count:,} events"
    print_header()
    for operation in options.operations:
        with run_temporary_service() as service:
            generate_events(service, event_count, options.shuffled)
            print_disk_use("On disk before", size, service)
            with measure_latency(service, size):
                if operation == "deletion":
                    measure_deletion(service, size)
                else:
                    measure_retention(service, size, options.expired)
                measure_compaction(service, size)
            print_disk_use("On disk after", size, service)


if __name__ == "__main__":
    main()
