"""The cost of a public key's checks, and another key's latency while one key is flooded."""

import re
import statistics
import subprocess
import time

from benchmarks.harness import (
    get_child_cpu_seconds,
    load_log,
    print_header,
    print_measurement,
    run_temporary_service,
)
from ctxrec.client import Client

ADMIN_KEY = "benchmark-admin-key"
SECONDS = 4
UNLIMITED = {"rate_limit": 10**6, "client_rate_limit": 10**6}


def start_load(url: str, key: str, token: str = "") -> subprocess.Popen[str]:
    headers = [f"-HAuthorization: Bearer {key}", *([f"-HX-User-Token: {token}"] if token else [])]
    command = ["wrk", "-t1", "-c16", f"-d{SECONDS}s", *headers, url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def count_requests(load: subprocess.Popen[str]) -> int:
    return int(re.findall(r"(\d+) requests in", load.communicate()[0])[0])


def measure_latency(client: Client) -> float:
    """Returns the median of sequential requests, in milliseconds."""
    latencies, deadline = [], time.perf_counter() + SECONDS - 0.5
    while (started := time.perf_counter()) < deadline:
        client.recommend()
        latencies.append(time.perf_counter() - started)
    return 1_000 * statistics.median(latencies)


def main() -> None:
    print_header()
    with (
        run_temporary_service(env={"CTXREC_API_KEY": ADMIN_KEY}) as service,
        Client(service.url, api_key=ADMIN_KEY) as client,
    ):
        service.client.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
        service.import_log(load_log("posters"))
        service.build_model("default", {"algorithm": "auto"})
        limited = client.create_key("public")["key"]
        unlimited = client.create_key("public", **UNLIMITED)["key"]
        visitor = service.client.post("/visitors").json()
        url = f"{service.url}/recommendations?user_id={visitor['user_id']}"
        user_token = client.create_user_token(visitor["user_id"])["token"]
        for label, key, token in (
            ("CPU per request: admin key", ADMIN_KEY, ""),
            ("  public key, user", unlimited, user_token),
            ("  public key, visitor", unlimited, visitor["token"]),
        ):
            started = get_child_cpu_seconds()
            request_count = count_requests(start_load(url, key, token))
            cpu_seconds = get_child_cpu_seconds() - started
            print_measurement(label, "posters", 1e6 * cpu_seconds / request_count, "µs")
        print_measurement("Another key's latency: idle", "posters", measure_latency(client), "ms")
        flood = start_load(url, limited, visitor["token"])
        print_measurement("  during a flood", "posters", measure_latency(client), "ms")
        print_measurement("  the flood", "posters", count_requests(flood) / SECONDS, "requests/s")


if __name__ == "__main__":
    main()
