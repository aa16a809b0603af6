"""Throughput of event ingestion and loading, compared with baselines on the same table."""

import asyncio
import itertools
import json
import time
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import asyncpg
import uvloop

from benchmarks.harness import (
    Service,
    create_argument_parser,
    load_selected_logs,
    measure_interleaved,
    print_header,
    print_ratio,
    run_baseline_module,
    run_temporary_service,
    write_csv,
)
from benchmarks.load_generator import CONNECTION_COUNT, encode_request
from ctxrec.data.interactions import Interactions
from ctxrec_service.datasets.interaction_loader import load_interactions
from ctxrec_service.datasets.repository import get_dataset_by_name
from ctxrec_service.db.database import open_database
from ctxrec_service.db.tables.events import events

SINGLE_EVENT_COUNT = 4_000
BATCH_SIZE = 1_000
MAX_BATCHED_EVENTS = 100_000
DATASET = "ingest"

Row = tuple[str, str, float]

INSERT_UNNEST = """
    INSERT INTO events (dataset_id, id, user_id, item_id, time, event_type)
    SELECT $1, $2::bigint + n, user_id, item_id, time, 'view'
    FROM unnest($3::text[], $4::text[], $5::float8[]) WITH ORDINALITY e(user_id, item_id, time, n)
    ON CONFLICT DO NOTHING"""
# The columns that a build reads. Unlike ctxrec, the baseline need not preserve arrival order.
COPY_OUT = """SELECT time, rating, user_id, item_id, event_type, context FROM events
    WHERE dataset_id = $1"""


class IngestRunner:
    """Runs each measurement on an empty table, in a dataset with automatic builds disabled."""

    def __init__(self, service: Service, repeats: int) -> None:
        self.service = service
        self.repeats = repeats
        self.dataset_id = 0

    def reset(self) -> None:
        self.run_sql(lambda connection: connection.execute("TRUNCATE events; CHECKPOINT"))
        self.service.client.delete(f"/datasets/{DATASET}")
        self.service.client.put(f"/datasets/{DATASET}", json={"rebuild_after_seconds": None})
        query = "SELECT id FROM datasets WHERE name = $1"
        self.dataset_id = self.run_sql(lambda connection: connection.fetchval(query, DATASET))

    def run_sql(self, function: Callable[[asyncpg.Connection], Coroutine[Any, Any, Any]]) -> Any:
        async def run() -> Any:
            connection = await asyncpg.connect(self.service.database_url)
            try:
                return await function(connection)
            finally:
                await connection.close()

        return uvloop.run(run())

    def measure_rates(
        self, run_ctxrec: Callable[[], object], run_baseline: Callable[[], object]
    ) -> tuple[float, float]:
        """Returns the median events stored per second by ctxrec and by the baseline."""

        def measure(function: Callable[[], object]) -> float:
            self.reset()
            started = time.perf_counter()
            function()
            seconds = time.perf_counter() - started
            return self.run_sql(lambda c: c.fetchval("SELECT count(*) FROM events")) / seconds

        measurements = {
            "ctxrec": lambda: measure(run_ctxrec),
            "baseline": lambda: measure(run_baseline),
        }
        medians = measure_interleaved(measurements, self.repeats)
        return medians["ctxrec"], medians["baseline"]


def get_first_rows(log: Interactions, count: int) -> list[Row]:
    order = log.time.argsort(kind="stable")[:count]
    columns = log.user[order].tolist(), log.item[order].tolist(), log.time[order].tolist()
    return [(log.users[user], log.items[item], at) for user, item, at in zip(*columns, strict=True)]


def to_event(row: Row) -> dict[str, object]:
    return dict(zip(("user_id", "item_id", "timestamp"), row, strict=True))


def post_all(port: int, path: str, bodies: list[bytes], connections: int) -> None:
    """Posts over raw sockets, because an HTTP client would use more CPU than either server."""

    async def send(pending_bodies: Iterator[bytes]) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in pending_bodies:
            writer.write(encode_request(path, body))
            response = await reader.readuntil(b"}")
            if not response.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(response.decode())
        writer.close()

    async def send_all() -> None:
        pending_bodies = iter(bodies)
        await asyncio.gather(*(send(pending_bodies) for _ in range(connections)))

    uvloop.run(send_all())


def post_to_service(runner: IngestRunner, bodies: list[bytes], connections: int) -> None:
    port = runner.service.client.base_url.port
    assert port
    post_all(port, f"/interactions?dataset={DATASET}", bodies, connections)


def benchmark_single_events(runner: IngestRunner, log_name: str, log: Interactions) -> None:
    rows = dict.fromkeys(get_first_rows(log, SINGLE_EVENT_COUNT))
    bodies = [json.dumps(to_event(row)).encode() for row in rows]
    environment = {"DATABASE_URL": runner.service.database_url}
    with run_baseline_module("benchmarks.baseline_ingest", environment) as (port, _):
        rates = runner.measure_rates(
            lambda: post_to_service(runner, bodies, CONNECTION_COUNT),
            lambda: post_all(port, f"/events/{runner.dataset_id}", bodies, CONNECTION_COUNT),
        )
    print_ratio("Single events over HTTP", log_name, *rates, "FastAPI, SQLAlchemy", 2, "events/s")


def benchmark_batches(runner: IngestRunner, log_name: str, log: Interactions) -> None:
    rows = get_first_rows(log, MAX_BATCHED_EVENTS)
    batches = [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]
    bodies = [json.dumps([to_event(row) for row in batch]).encode() for batch in batches]
    columns = [list(zip(*batch, strict=True)) for batch in batches]

    async def insert(connection: asyncpg.Connection) -> None:
        for first_id, batch in zip(itertools.count(0, BATCH_SIZE), columns):
            await connection.execute(INSERT_UNNEST, runner.dataset_id, first_id, *batch)

    rates = runner.measure_rates(
        lambda: post_to_service(runner, bodies, 1), lambda: runner.run_sql(insert)
    )
    print_ratio("Batches over HTTP", log_name, *rates, "INSERT ... unnest", 0.5, "events/s")


def import_file(runner: IngestRunner, path: Path) -> None:
    with path.open("rb") as file:
        response = runner.service.client.post(f"/imports?dataset={DATASET}", content=file)
    runner.service.wait_for_job(response)


def benchmark_import(runner: IngestRunner, log_name: str, path: Path) -> None:
    """Times ctxrec from upload to job completion. The baseline copies pre-encoded rows."""
    binary_path = path.with_suffix(".copy")
    runner.reset()
    import_file(runner, path)
    # Uses the id of dataset `default`, because the service purges the rows of deleted datasets.
    columns = [column.name for column in events.columns]
    values = ", ".join("1" if name == "dataset_id" else name for name in columns)
    query = f"SELECT {values} FROM events ORDER BY dataset_id, id"
    runner.run_sql(
        lambda connection: connection.copy_from_query(query, output=binary_path, format="binary")
    )
    rates = runner.measure_rates(
        lambda: import_file(runner, path),
        lambda: runner.run_sql(
            lambda c: c.copy_to_table(
                "events", source=binary_path, columns=columns, format="binary"
            )
        ),
    )
    binary_path.unlink()
    print_ratio("File import", log_name, *rates, "binary COPY in", 0.6, "events/s")


def benchmark_loading(runner: IngestRunner, log_name: str, path: Path) -> None:
    async def measure_ctxrec() -> float:
        async with open_database(runner.service.database_url) as db, db.snapshot() as connection:
            dataset = await get_dataset_by_name(connection, DATASET)
            started = time.perf_counter()
            interactions = await load_interactions(connection, dataset.id)
            return len(interactions) / (time.perf_counter() - started)

    async def discard(_: bytes) -> None:
        pass

    async def measure_baseline(connection: asyncpg.Connection) -> float:
        started = time.perf_counter()
        status = await connection.copy_from_query(
            COPY_OUT, runner.dataset_id, output=discard, format="binary"
        )
        return int(status.split()[1]) / (time.perf_counter() - started)

    runner.reset()
    import_file(runner, path)
    runner.run_sql(lambda connection: connection.execute("VACUUM ANALYZE events"))
    measurements = {
        "ctxrec": lambda: asyncio.run(measure_ctxrec()),
        "baseline": lambda: runner.run_sql(measure_baseline),
    }
    rates = measure_interleaved(measurements, runner.repeats).values()
    print_ratio("Loading the log for a build", log_name, *rates, "binary COPY out", 0.5, "events/s")


def main() -> None:
    benchmarks = ["single", "batches", "import", "load"]
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    options = parser.parse_args()
    print_header()
    with run_temporary_service() as service:
        runner = IngestRunner(service, options.repeats)
        for log_name, log in load_selected_logs(options):
            path = write_csv(log, service.directory / "log.csv")
            if "single" in options.only:
                benchmark_single_events(runner, log_name, log)
            if "batches" in options.only:
                benchmark_batches(runner, log_name, log)
            if "import" in options.only:
                benchmark_import(runner, log_name, path)
            if "load" in options.only:
                benchmark_loading(runner, log_name, path)


if __name__ == "__main__":
    main()
