"""Time, memory and disk use of import, `auto` build, serving and evaluation as the data grows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.harness import (
    PeakMemory,
    Service,
    create_argument_parser,
    get_child_cpu_seconds,
    print_header,
    print_measurement,
    run_temporary_service,
    write_csv,
)
from benchmarks.load_generator import measure_throughput
from ctxrec.synthetic.generator import Shape, generate_interactions
from tests.support.processes import run_sql

GB = 2**30
MAX_MEMORY_GB = 8
SERVING_SECONDS = 5
SAMPLED_USER_COUNT = 5_000
# Named EVENTS-ITEMS. The second has 10x the items of the first, and the third 10x the events.
SIZES = {
    "3M-50k": Shape(users=300_000, items=50_000, events=3_000_000),
    "3M-500k": Shape(users=300_000, items=500_000, events=3_000_000),
    "30M-50k": Shape(users=3_000_000, items=50_000, events=30_000_000),
}


@contextmanager
def measure_step(label: str, size: str, service: Service) -> Iterator[None]:
    """Prints the block's wall time, CPU time and peak memory. Memory excludes PostgreSQL."""
    started, cpu_started = time.perf_counter(), get_child_cpu_seconds()
    with PeakMemory(service.process.process.pid) as peak:
        yield
    print_measurement(label, size, time.perf_counter() - started, "s")
    print_measurement("  CPU time", size, get_child_cpu_seconds() - cpu_started, "s")
    print_measurement("  peak memory", size, peak.bytes / GB, "GB", MAX_MEMORY_GB)


def run_size(service: Service, size: str, shape: Shape, is_evaluated: bool) -> None:
    client = service.client
    path = write_csv(generate_interactions(shape).to_interactions(), service.directory / "log.csv")
    client.put("/datasets/default", json={"rebuild_after_seconds": None}).raise_for_status()
    with measure_step("Import", size, service), path.open("rb") as file:
        service.wait_for_job(client.post("/imports", content=file))
    path.unlink()
    _print_table_size("  events on disk", size, service, "events")

    with measure_step("`auto` build", size, service):
        service.build_model("default", {"algorithm": "auto"})
    _print_table_size("  model on disk", size, service, "model_arrays")

    users = np.random.default_rng(0).integers(shape.users, size=SAMPLED_USER_COUNT)
    paths = [f"/recommendations?user_id=u{user}" for user in users]
    with measure_step("First response", size, service):
        client.get(paths[0]).raise_for_status()
    measure_throughput(service.url, paths, 1)
    rate = measure_throughput(service.url, paths, SERVING_SECONDS)[1]
    print_measurement("Serving, one process", size, rate, "requests/s")

    if not is_evaluated:
        return
    with measure_step("Evaluating `auto`", size, service):
        service.wait_for_job(client.post("/evaluate", json={"models": [{"algorithm": "auto"}]}))


def _print_table_size(label: str, size: str, service: Service, table: str) -> None:
    [(total,)] = run_sql(service.database_url, f"SELECT pg_total_relation_size('{table}')")
    print_measurement(label, size, total / GB, "GB")


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--skip-evaluation", action="store_true")
    options = parser.parse_args()
    print_header()
    for size in options.sizes:
        name = size if options.scale == 1 else f"{size} x {options.scale:g}"
        with run_temporary_service() as service:
            run_size(service, name, SIZES[size].scaled(options.scale), not options.skip_evaluation)


if __name__ == "__main__":
    main()
