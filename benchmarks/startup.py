"""Start-up times: `ctxrec --help`, and `ctxrec serve` until its first response."""

import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import median

import httpx2

from benchmarks.harness import (
    Service,
    create_argument_parser,
    create_timer,
    load_selected_logs,
    print_header,
    print_measurement,
)
from ctxrec.data.interactions import Interactions
from tests.support.processes import ServiceProcess

MAX_HELP_SECONDS = 0.3
MAX_WARM_SECONDS = 5


def time_help() -> float:
    command = [Path(sysconfig.get_path("scripts"), "ctxrec"), "--help"]
    return create_timer(partial(subprocess.run, command, capture_output=True, check=True))()


def start_service(directory: Path, env: Mapping[str, str]) -> ServiceProcess:
    """Uses the embedded PostgreSQL, whose start-up is included in the time."""
    return ServiceProcess("serve", "--port", "0", "--data-dir", directory / "data", env=env)


def benchmark_cold_start(
    directory: Path, env: Mapping[str, str], log_name: str, log: Interactions
) -> None:
    started = time.perf_counter()
    with (
        start_service(directory, env) as process,
        httpx2.Client(base_url=process.url, timeout=600) as client,
    ):
        print_measurement("Cold start, empty kernel cache", "", time.perf_counter() - started, "s")
        service = Service(process.url, "", directory, process, client)
        service.import_log(log)
        service.build_model("default", {"algorithm": "auto"})
        print_measurement(
            "  including import and `auto` build", log_name, time.perf_counter() - started, "s"
        )


def time_warm_start(directory: Path, env: Mapping[str, str], user_id: str) -> float:
    with httpx2.Client() as client:
        started = time.perf_counter()
        with start_service(directory, env) as process:
            response = client.get(f"{process.url}/recommendations", params={"user_id": user_id})
            assert response.raise_for_status().json()["version"]
            return time.perf_counter() - started


def main() -> None:
    options = create_argument_parser(__doc__).parse_args()
    print_header()
    seconds = median(time_help() for _ in range(options.repeats))
    print_measurement("ctxrec --help", "", seconds, "s", MAX_HELP_SECONDS)
    for log_name, log in load_selected_logs(options):
        with tempfile.TemporaryDirectory(prefix="ctxrec_benchmark_") as directory_name:
            directory = Path(directory_name)
            directory.chmod(0o711)  # under root, PostgreSQL runs as another user
            env = {"NUMBA_CACHE_DIR": str(directory / "kernels")}
            benchmark_cold_start(directory, env, log_name, log)
            seconds = median(
                time_warm_start(directory, env, log.users[0]) for _ in range(options.repeats)
            )
            print_measurement(
                "Warm start to the first response", log_name, seconds, "s", MAX_WARM_SECONDS
            )


if __name__ == "__main__":
    main()
