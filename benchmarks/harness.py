"""Shared benchmark helpers: logs, a temporary service, timing, memory sampling and output."""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import httpx2
import psutil
import pyarrow as pa
from pyarrow import csv

import ctxrec
from ctxrec.data.interactions import Interactions
from ctxrec.synthetic.generator import SHAPES, generate_interactions
from ctxrec_service.server.postgres import EmbeddedPostgres
from tests.support.processes import CTXREC_COMMAND, ServiceProcess

ROW_FORMAT = "{:<40} {:<19} {:>18} {:>18} {:<20} {:>7} {:>7}  {}"
HEADER = ROW_FORMAT.format(
    "Benchmark", "Log", "ctxrec", "Baseline", "", "Ratio", "Target", ""
).rstrip()


@contextmanager
def run_baseline_module(
    module: str, environment: Mapping[str, str], *arguments: str
) -> Iterator[tuple[int, int]]:
    """Runs a server that takes a socket's descriptor. Yields its port and process id."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-m", module, str(listener.fileno()), *arguments]
        with subprocess.Popen(
            command, env={**os.environ, **environment}, pass_fds=[listener.fileno()]
        ) as process:
            try:
                yield listener.getsockname()[1], process.pid
            finally:
                process.terminate()


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the options that select logs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a directory of real logs, named NAME.csv.gz")
    parser.add_argument(
        "--logs", nargs="+", metavar="NAME", help=f"a file in --data, or {', '.join(SHAPES)}"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="size factor of generated logs")
    parser.add_argument("--repeats", type=int, default=5)
    return parser


def load_selected_logs(options: argparse.Namespace) -> Iterator[tuple[str, Interactions]]:
    """Yields (name, log) for `options.logs`, or by default for every real and generated log."""
    paths = sorted(options.data.glob("*.csv.gz")) if options.data else []
    file_names = [path.name.removesuffix(".csv.gz") for path in paths]
    real_logs = [name for name in file_names if not name.endswith(("_items", "_tags"))]
    for name in options.logs or [*real_logs, *SHAPES]:
        yield name, load_log(name, options.data, options.scale)


def load_log(name: str, data_directory: Path | None = None, scale: float = 1.0) -> Interactions:
    if name in SHAPES:
        return generate_interactions(SHAPES[name].scaled(scale)).to_interactions()
    if data_directory is None:
        raise SystemExit(f"{name} is not a generated log, so it needs --data")
    return ctxrec.read(data_directory / f"{name}.csv.gz")


def write_csv(log: Interactions, path: Path, ratings: bool = False) -> Path:
    """Writes the ids, timestamps and optionally `ratings` in time order, and returns `path`."""
    order = log.time.argsort(kind="stable")
    columns = {
        "user_id": pa.DictionaryArray.from_arrays(log.user[order], log.users.ids),
        "item_id": pa.DictionaryArray.from_arrays(log.item[order], log.items.ids),
        "timestamp": log.time[order],
    }
    if ratings and log.rating is not None:
        columns["rating"] = pa.array(log.rating[order], from_pandas=True)
    csv.write_csv(pa.table(columns), path)
    return path


@dataclass(frozen=True)
class Service:
    url: str
    database_url: str
    directory: Path
    process: ServiceProcess
    client: httpx2.Client

    def list_api_processes(self) -> list[psutil.Process]:
        children = psutil.Process(self.process.process.pid).children()
        return [child for child in children if "api" in child.cmdline()]

    def wait_for_job(self, response: httpx2.Response) -> dict[str, Any]:
        """Waits for the job in a 202 `response`, and returns its result."""
        job = response.raise_for_status().json()
        while job["status"] in ("queued", "running"):
            time.sleep(0.02)
            job = self.client.get(f"/jobs/{job['id']}").raise_for_status().json()
        if job["status"] != "succeeded":
            raise RuntimeError(f"The {job['kind']} job {job['status']}: {job['error']}")
        return job["result"]

    def import_log(self, log: Interactions, dataset: str = "default") -> None:
        """Imports `log` into `dataset`, with automatic builds disabled."""
        settings = {"rebuild_after_seconds": None}
        self.client.put(f"/datasets/{dataset}", json=settings).raise_for_status()
        path = write_csv(log, self.directory / "log.csv", ratings=True)
        with path.open("rb") as file:
            self.wait_for_job(
                self.client.post("/imports", params={"dataset": dataset}, content=file)
            )
        path.unlink()

    def build_model(self, name: str, config: Mapping[str, Any], dataset: str = "default") -> None:
        self.wait_for_job(
            self.client.put(f"/models/{name}", params={"dataset": dataset}, json=config)
        )


@contextmanager
def run_temporary_service(
    *options: str, env: Mapping[str, str] | None = None, command: Sequence[str] = CTXREC_COMMAND
) -> Iterator[Service]:
    """Runs `ctxrec serve OPTIONS` on a new PostgreSQL, and deletes both afterwards."""
    with (
        tempfile.TemporaryDirectory(prefix="ctxrec_benchmark_") as directory,
        EmbeddedPostgres(Path(directory)) as postgres,
        ServiceProcess(
            *("serve", "--port", "0", "--data-dir", directory, *options),
            env={"CTXREC_DATABASE_URL": postgres.url, **(env or {})},
            command=command,
        ) as process,
        httpx2.Client(base_url=process.url, timeout=3600) as client,
    ):
        yield Service(process.url, postgres.url, Path(directory), process, client)


def create_timer(function: Callable[[], object]) -> Callable[[], float]:
    """Returns a function that calls `function` and returns the elapsed seconds."""

    def measure() -> float:
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return measure


def measure_interleaved(
    measurements: Mapping[str, Callable[[], float]], repeats: int = 5
) -> dict[str, float]:
    """Returns the median of each measurement, run round-robin after one warm-up round."""
    rounds = [
        {name: measure() for name, measure in measurements.items()} for _ in range(repeats + 1)
    ]
    return {
        name: statistics.median(results[name] for results in rounds[1:]) for name in measurements
    }


def measure_median_ms(function: Callable[[], object], call_count: int) -> float:
    return 1_000 * statistics.median(create_timer(function)() for _ in range(call_count))


def get_child_cpu_seconds() -> float:
    """Returns the CPU time of the service and PostgreSQL, including exited child processes."""
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def get_memory_bytes(pid: int | None = None) -> int:
    """Returns the bytes used by a process tree: PSS on Linux, RSS elsewhere."""
    root, total = psutil.Process(pid), 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            usage = process.memory_full_info()
            total += getattr(usage, "pss", usage.rss)
    return total


class PeakMemory:
    """Samples `get_memory_bytes(pid)` during a `with` block. The maximum is in `.bytes`."""

    def __init__(self, pid: int | None = None) -> None:
        self.bytes = 0
        self._pid = pid
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()

    def _sample(self) -> None:
        while True:
            started = time.thread_time()
            self.bytes = max(self.bytes, get_memory_bytes(self._pid))
            # Sampling a large process is costly, so it is limited to a tenth of one core.
            if self._done.wait(max(0.1, 10 * (time.thread_time() - started))):
                return


def print_header() -> None:
    print(HEADER)


def print_ratio(
    label: str,
    log_name: str,
    value: float,
    baseline: float,
    baseline_name: str,
    target: float,
    unit: str = "s",
) -> None:
    """Prints a row with the speed-up over `baseline`. Units ending in `/s` are throughputs."""
    ratio = value / baseline if unit.endswith("/s") else baseline / value
    cells = (
        _format_value(value, unit),
        _format_value(baseline, unit),
        baseline_name,
        f"{ratio:.2f}x",
        f"{target:g}x",
    )
    print(
        ROW_FORMAT.format(label, log_name, *cells, "met" if ratio >= target else "MISSED"),
        flush=True,
    )


def print_measurement(
    label: str, log_name: str, value: float, unit: str, limit: float | None = None
) -> None:
    """Prints a row that has no baseline, with an optional upper `limit`."""
    target, status = ("", "") if limit is None else (f"<{limit:g}", "met")
    if limit is not None and value >= limit:
        status = "MISSED"
    print(
        ROW_FORMAT.format(label, log_name, _format_value(value, unit), "", "", "", target, status),
        flush=True,
    )


def _format_value(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if value >= 1000 else f"{value:.3g} {unit}"
