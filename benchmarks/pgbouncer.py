"""The service through PgBouncer in session and transaction mode, against a direct connection."""

import itertools
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import orjson

from benchmarks.harness import (
    Service,
    create_argument_parser,
    create_timer,
    load_selected_logs,
    measure_interleaved,
    measure_median_ms,
    print_header,
    print_ratio,
)
from benchmarks.load_generator import measure_throughput, sample_request_paths
from ctxrec.data.interactions import Interactions
from ctxrec_service.server.postgres import EmbeddedPostgres
from tests.support.pgbouncer import run_pgbouncer
from tests.support.processes import ServiceProcess, run_sql

MODES = ("direct", "session", "transaction")
TARGET_RATIO = 0.8
SEQUENTIAL_REQUESTS = 200
KNN = {"algorithm": "item_knn"}


def start_service(stack: ExitStack, postgres_url: str, mode: str) -> Service:
    """Starts a service with its own database, so that its worker runs its jobs."""
    run_sql(postgres_url, f"CREATE DATABASE {mode}_mode")
    url = direct_url = postgres_url.replace("/postgres?", f"/{mode}_mode?")
    if mode != "direct":
        url = stack.enter_context(run_pgbouncer(direct_url, mode))
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    arguments = ("serve", "--port", "0", "--data-dir", directory)
    process = stack.enter_context(ServiceProcess(*arguments, env={"CTXREC_DATABASE_URL": url}))
    client = stack.enter_context(httpx2.Client(base_url=process.url, timeout=3600))
    return Service(process.url, direct_url, directory, process, client)


def measure_median_latency(service: Service, get_request: Callable[[], tuple[str, bytes]]) -> float:
    """Returns the median milliseconds of sequential requests, each a path and an optional body."""
    connection = HTTPConnection(urlsplit(service.url).netloc)

    def send_request() -> None:
        path, body = get_request()
        method = "POST" if body else "GET"
        connection.request(method, path, body or None, {"Content-Type": "application/json"})
        response = connection.getresponse()
        content = response.read()
        if response.status != 200:
            raise RuntimeError(content.decode())

    with closing(connection):
        return measure_median_ms(send_request, SEQUENTIAL_REQUESTS)


def benchmark_log(
    services: dict[str, Service], log_name: str, log: Interactions, seconds: int, repeats: int
) -> None:
    for service in services.values():
        service.import_log(log, log_name)
        service.build_model("default", KNN, log_name)
        run_sql(service.database_url, "VACUUM ANALYZE")
    paths = sample_request_paths(log, dataset=log_name)
    path_cycle, counter = itertools.cycle(paths), itertools.count()

    def get_event_request() -> tuple[str, bytes]:
        event = {"user_id": f"new-{next(counter)}", "item_id": log.items[0]}
        return f"/interactions?dataset={log_name}", orjson.dumps(event)

    def measure_import(service: Service) -> float:
        return create_timer(lambda: service.import_log(log, f"import-{next(counter)}"))()

    measurements: list[tuple[str, str, Callable[[Service], float]]] = [
        (
            "GET /recommendations",
            "req/s",
            lambda service: measure_throughput(service.url, paths, seconds)[1],
        ),
        (
            "  median, one at a time",
            "ms",
            partial(measure_median_latency, get_request=lambda: (next(path_cycle), b"")),
        ),
        ("POST one event", "ms", partial(measure_median_latency, get_request=get_event_request)),
        (
            "Build item_knn",
            "s",
            lambda service: create_timer(lambda: service.build_model("default", KNN, log_name))(),
        ),
        ("Import", "s", measure_import),
    ]
    for label, unit, measure in measurements:
        timers = {mode: partial(measure, service) for mode, service in services.items()}
        results = measure_interleaved(timers, repeats)
        for mode in MODES[1:]:
            values = results[mode], results["direct"]
            print_ratio(f"{label}, {mode}", log_name, *values, "direct", TARGET_RATIO, unit)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=2, help="the duration of a throughput run")
    parser.set_defaults(logs=["posters"])
    options = parser.parse_args()
    print_header()
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="ctxrec_benchmark_"))
        postgres = stack.enter_context(EmbeddedPostgres(Path(directory)))
        services = {mode: start_service(stack, postgres.url, mode) for mode in MODES}
        for log_name, log in load_selected_logs(options):
            benchmark_log(services, log_name, log, options.seconds, options.repeats)


if __name__ == "__main__":
    main()
