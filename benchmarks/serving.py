"""Single-process throughput of GET /recommendations against a baseline, and p99 latency."""

import asyncio
import gc
import itertools
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

import asyncpg
import httpx2
import numpy as np
import psutil
import uvloop
from implicit.nearest_neighbours import CosineRecommender
from scipy.sparse import csr_matrix

from benchmarks.harness import (
    Service,
    create_argument_parser,
    create_timer,
    load_selected_logs,
    measure_interleaved,
    print_header,
    print_measurement,
    print_ratio,
    run_baseline_module,
    run_temporary_service,
)
from benchmarks.load_generator import (
    SAMPLE_SIZE,
    encode_request,
    measure_throughput,
    sample_request_paths,
    send_at_fixed_rate,
)
from ctxrec.data.interactions import Interactions
from tests.support.processes import run_sql

TARGET_RATIOS = {"item_knn": 4, "auto": 2.5}
REQUESTS_PER_SECOND = 1_000
EVENTS_PER_SECOND = 100


@contextmanager
def run_baseline_server(service: Service, log: Interactions) -> Iterator[tuple[str, int]]:
    """Starts `baseline_serving` on the service's database, and yields its URL and process id."""
    model = CosineRecommender(K=11)  # K includes the item itself
    matrix = csr_matrix((np.ones(len(log)), (log.user, log.item)))
    with warnings.catch_warnings(action="ignore"):  # implicit's matrix conversion
        model.fit(matrix, show_progress=False)
    model.save(service.directory / "model.npz")
    (service.directory / "items.json").write_text(json.dumps(log.items.ids))
    env = {
        "DATABASE_URL": service.database_url,
        "DATASET_ID": str(uvloop.run(vacuum_database(service))),
    }
    directory = str(service.directory)
    with run_baseline_module("benchmarks.baseline_serving", env, directory) as (port, pid):
        url = f"http://127.0.0.1:{port}"
        httpx2.get(f"{url}/recommendations?user_id=unknown", timeout=60).raise_for_status()
        yield url, pid


async def vacuum_database(service: Service) -> int:
    """Vacuums and checkpoints, so that neither runs during a measurement.

    Returns the dataset id.
    """
    connection = await asyncpg.connect(service.database_url)
    try:
        await connection.execute("VACUUM ANALYZE")
        await connection.execute("CHECKPOINT")
        return await connection.fetchval("SELECT id FROM datasets WHERE name = 'default'")
    finally:
        await connection.close()


def benchmark_throughput(
    service: Service, log_name: str, log: Interactions, seconds: int, repeats: int
) -> None:
    cpu_microseconds: dict[str, list[float]] = {
        server_name: [] for server_name in [*TARGET_RATIOS, "baseline"]
    }

    def measure_rate(server_name: str, url: str, pid: int, paths: list[str]) -> float:
        before = sum(psutil.Process(pid).cpu_times()[:2])
        response_count, per_second = measure_throughput(url, paths, seconds)
        cpu_microseconds[server_name].append(
            (sum(psutil.Process(pid).cpu_times()[:2]) - before) / response_count * 1e6
        )
        return per_second

    api_pid = next(
        process.pid for process in service.process.list_processes() if "api" in process.cmdline()
    )
    measurements = {
        m: partial(measure_rate, m, service.url, api_pid, sample_request_paths(log, model=m))
        for m in TARGET_RATIOS
    }
    with run_baseline_server(service, log) as baseline:
        measurements["baseline"] = partial(
            measure_rate, "baseline", *baseline, sample_request_paths(log)
        )
        rates = measure_interleaved(measurements, repeats)
    for model, target in TARGET_RATIOS.items():
        label = f"GET /recommendations, {model}"
        print_ratio(
            label, log_name, rates[model], rates["baseline"], "FastAPI, implicit", target, "req/s"
        )
        cpu_costs = median(cpu_microseconds[model]), median(cpu_microseconds["baseline"])
        print_ratio(
            "  API process CPU per request", log_name, *cpu_costs, "FastAPI, implicit", target, "us"
        )


def generate_event_requests(log: Interactions) -> Iterator[bytes]:
    for row in itertools.cycle(np.random.default_rng(1).integers(len(log), size=SAMPLE_SIZE)):
        user = np.searchsorted(log.indptr, row, "right") - 1
        event = {"user_id": log.users[user], "item_id": log.items[log.item[row]]}
        yield encode_request("/interactions", json.dumps(event).encode())


async def rebuild_continuously(service: Service) -> None:
    """Queues automatic rebuilds of `default` one after another, with no cooldown between them."""
    queue_rebuild = """
        INSERT INTO jobs (dataset_id, kind, params, key)
        SELECT dataset_id, 'rebuild', json_build_object('model', 'default', 'model_id', models.id),
               'build:' || dataset_id || ':default'
        FROM models JOIN datasets ON datasets.id = dataset_id
        WHERE models.name = 'default' AND datasets.name = 'default' RETURNING id"""
    # With `relearn_at` in the past, every rebuild is a full one.
    expire_weights = "UPDATE model_versions SET relearn_at = now()"
    async with httpx2.AsyncClient(base_url=service.url, verify=False) as client:
        while True:
            await asyncio.to_thread(run_sql, service.database_url, expire_weights)
            [(job_id,)] = await asyncio.to_thread(run_sql, service.database_url, queue_rebuild)
            job = {"id": job_id, "status": "queued"}
            while job["status"] in ("queued", "running"):
                await asyncio.sleep(0.5)
                job = (await client.get(f"/jobs/{job['id']}")).json()
            if job["status"] != "succeeded":
                raise RuntimeError(job["error"])


async def measure_p99_ms(
    service: Service, log: Interactions, model: str, seconds: int, rebuilding: bool
) -> float:
    port = service.client.base_url.port
    assert port
    reads = itertools.cycle(
        [encode_request(path) for path in sample_request_paths(log, model=model)]
    )
    gc.freeze()  # or GC pauses in this process would count as server latency
    async with asyncio.TaskGroup() as tasks:
        builder = tasks.create_task(rebuild_continuously(service)) if rebuilding else None
        tasks.create_task(
            send_at_fixed_rate(port, generate_event_requests(log), EVENTS_PER_SECOND, seconds)
        )
        latencies = await send_at_fixed_rate(port, reads, REQUESTS_PER_SECOND, seconds)
        if builder:
            builder.cancel()
    return float(np.percentile(latencies, 99)) * 1_000


def benchmark_latency(service: Service, log_name: str, log: Interactions, seconds: int) -> None:
    service.build_model("default", {"algorithm": "auto"})
    for rebuilding, model in itertools.product((False, True), TARGET_RATIOS):
        settings = {"rebuild_after_seconds": 0 if rebuilding else None}
        service.client.put("/datasets/default", json=settings).raise_for_status()
        p99_ms = uvloop.run(measure_p99_ms(service, log, model, seconds, rebuilding))
        label = f"p99 at 1,000/s, {model}{', rebuild' if rebuilding else ''}"
        print_measurement(label, log_name, p99_ms, "ms", 15 if rebuilding else 5)


def main() -> None:
    benchmarks = ["throughput", "latency"]
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    parser.add_argument("--seconds", type=int, default=3, help="per run; 5x for latency")
    options = parser.parse_args()
    print_header()
    for log_name, log in load_selected_logs(options):
        with run_temporary_service("--workers", "1") as service:
            service.import_log(log)
            for model in TARGET_RATIOS:
                service.build_model(model, {"algorithm": model})
                time_first_response = create_timer(
                    partial(service.client.get, f"/recommendations?model={model}")
                )
                print_measurement(
                    f"First response after a PUT, {model}",
                    log_name,
                    time_first_response() * 1_000,
                    "ms",
                )
            uvloop.run(vacuum_database(service))
            if "throughput" in options.only:
                benchmark_throughput(service, log_name, log, options.seconds, options.repeats)
            if "latency" in options.only:
                benchmark_latency(service, log_name, log, 5 * options.seconds)


if __name__ == "__main__":
    main()
