"""Sends the largest requests within docs/limits.md, each to a new API process under a memory cap.

Reports the memory that each adds, and the longest delay of concurrent small requests, both in
wall time and in CPU time of the API process. Linux only.
"""

import argparse
import resource
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
import orjson
import psutil

from benchmarks.harness import Service, print_header, print_measurement, run_temporary_service
from ctxrec import limits
from ctxrec.evaluation.plan import MAX_RUNS, MAX_TEST_USERS
from ctxrec.synthetic.generator import Shape, generate_interactions
from ctxrec_service.http.json_scanning import MAX_JSON_VALUES
from ctxrec_service.http.request_limits import MAX_BODY_BYTES
from ctxrec_service.items.schemas import MAX_BATCH_ITEMS
from ctxrec_service.recommendations.schemas import MAX_BATCH_REQUESTS, MAX_CART_ITEMS, MAX_ITEM_IDS

MAX_ADDED_MB = 300
MAX_DELAY_SECONDS = 1
# Allocations fail beyond this much added data, so that a regression cannot exhaust the host.
MEMORY_CAP_BYTES = 2**30
LONG_HISTORY_EVENTS = 50_000


class Case(NamedTuple):
    name: str
    route: str
    create_body: Callable[[], object]
    expected_status: int = 200


def create_context(length: int) -> dict[str, str]:
    return {f"k{key}": f"{key}".ljust(length, "v") for key in range(limits.MAX_CONTEXT_KEYS)}


def create_list_options(item_ids: list[str]) -> dict[str, Any]:
    """Returns options with every list at its maximum length, which still leave items to rank."""
    terms = [f"t{index}" for index in range(limits.MAX_FILTER_TERMS)]
    selector = {"categories": terms, "where": {f"a{key}": {"not": terms} for key in range(32)}}
    unknown_ids = [f"unknown-{index}".ljust(50, "x") for index in range(MAX_ITEM_IDS)]
    return selector | {
        "n": limits.MAX_LIST_LENGTH,
        "explain": True,
        "context": create_context(limits.MAX_ID_LENGTH),
        "exclude": unknown_ids,
        "candidates": (item_ids + unknown_ids)[:MAX_ITEM_IDS],
        "exclude_event_types": terms,
        "boosts": [selector | {"factor": 1.1}] * 20,
        "max_per_category": 10_000,
    }


def list_cases(item_ids: list[str]) -> Iterator[Case]:
    def create_events(context_length: int) -> list[dict[str, Any]]:
        fields = {"rating": 4, "event_type": "view", "context": create_context(context_length)}
        return [
            {"item_id": item_ids[index % len(item_ids)], "event_id": f"e{index}", **fields}
            for index in range(limits.MAX_HISTORY_EVENTS)
        ]

    def create_request(**fields: object) -> dict[str, Any]:
        history = create_events(context_length=30)
        return create_list_options(item_ids) | {"user_id": "long", "history": history, **fields}

    def create_items() -> list[dict[str, Any]]:
        attributes = {f"a{key}": f"v{key}" for key in range(limits.MAX_ATTRIBUTES)}
        fields = {"attributes": attributes, "categories": [f"t{index}" for index in range(49)]}
        return [{"item_id": f"new-{index}", **fields} for index in range(MAX_BATCH_ITEMS)]

    def create_plan() -> dict[str, Any]:
        users = [f"{index}".ljust(limits.MAX_ID_LENGTH, "u") for index in range(MAX_TEST_USERS)]
        model = {"algorithm": "item_knn", "repeats": {f"t{index}": True for index in range(250)}}
        grid = {"k": list(range(1, MAX_RUNS + 1))}
        return {"models": [model], "grid": grid, "protocol": {"test_users": users}}

    single, batch = "POST /recommendations", "POST /recommendations/batch"
    history = [{"item_id": "1"}] * limits.MAX_HISTORY_EVENTS
    cart, item_id = item_ids[:MAX_CART_ITEMS], item_ids[-1]
    yield Case("Every field", single, create_request)
    yield Case("Every field, item k-NN", single, lambda: create_request(model="knn"))
    yield Case("Every field, cart", "POST /similar", lambda: create_request(item_ids=cart))
    yield Case("Every field, why-not", f"{single}/why-not", lambda: create_request(item_id=item_id))
    yield Case("Every field, batch", batch, lambda: [create_request()])
    yield Case("Batch: 100 x 50,000 stored events", batch, lambda: [{"user_id": "long"}] * 100)
    yield Case("Batch: 190 x 10,000 sent events", batch, lambda: [{"history": history}] * 190)
    explained = {"history": [{"item_id": item_id}], "n": limits.MAX_LIST_LENGTH, "explain": True}
    yield Case(
        "Batch: 1,000 x 500 explained items", batch, lambda: [explained] * MAX_BATCH_REQUESTS
    )
    nulls = {"candidates": [None] * MAX_ITEM_IDS}
    yield Case("Batch: 60 x 100,000 nulls", batch, lambda: [nulls] * 60, 422)
    yield Case("32 MiB of empty arrays", single, lambda: [[]] * (MAX_BODY_BYTES // 3 - 1), 422)
    nested_count = MAX_JSON_VALUES // 8 - 1
    nested = {"a": {"a": {"a": {}}}}
    yield Case("2,000,000 nested values", "PUT /models/x", lambda: [nested] * nested_count, 422)
    yield Case(
        "10,000 events",
        "POST /interactions",
        lambda: [event | {"user_id": "poster"} for event in create_events(context_length=90)],
    )
    yield Case("10,000 items", "PUT /items", create_items)
    yield Case("A page of 10,000 items", "GET /items?search=new-&limit=10000", lambda: None)
    yield Case(
        "A page of 10,000 events", "GET /interactions?user_id=poster&limit=10000", lambda: None
    )
    yield Case("Plan of 1,000 runs", "POST /evaluate", create_plan, 202)
    yield Case(
        "Every field, export", f"{single}/exports", lambda: create_list_options(item_ids), 202
    )


def prepare_dataset(service: Service) -> list[str]:
    """Loads a log, a catalogue and two models, and returns the item ids."""
    log = generate_interactions(Shape(users=2_000, items=20_000, events=100_000)).to_interactions()
    service.import_log(log)
    item_ids, send = list(log.items.ids), service.client.request
    for start in range(0, len(item_ids), MAX_BATCH_ITEMS):
        chunk = item_ids[start : start + MAX_BATCH_ITEMS]
        items = [{"item_id": item_id, "categories": ["t1"]} for item_id in chunk]
        send("PUT", "/items", json=items).raise_for_status()
    service.build_model("default", {"algorithm": "auto"})
    service.build_model("knn", {"algorithm": "item_knn"})
    for start in range(0, LONG_HISTORY_EVENTS, limits.MAX_BATCH_EVENTS):
        indices = range(start, start + limits.MAX_BATCH_EVENTS)
        events = [{"user_id": "long", "item_id": item_ids[i % len(item_ids)]} for i in indices]
        send("POST", "/interactions", json=events).raise_for_status()
    return item_ids


def measure_delays(url: str, process: psutil.Process, done: threading.Event) -> tuple[float, float]:
    """Returns the longest wall time of a small request, and the most CPU time spent during one."""
    wall_seconds, cpu_seconds = 0.0, 0.0
    with httpx2.Client(base_url=url, timeout=600, verify=False) as client:
        while not done.wait(0.01):
            wall_start, cpu_start = time.perf_counter(), sum(process.cpu_times()[:2])
            client.get("/recommendations", params={"user_id": "1"}).raise_for_status()
            wall_seconds = max(wall_seconds, time.perf_counter() - wall_start)
            cpu_seconds = max(cpu_seconds, sum(process.cpu_times()[:2]) - cpu_start)
    return wall_seconds, cpu_seconds


def run_case(service: Service, case: Case, restart: bool) -> None:
    body, client = orjson.dumps(case.create_body()), service.client
    if restart:  # a heap grown by an earlier case would hide this case's allocations
        service.list_api_processes()[0].kill()
        time.sleep(1)
    for model in ("default", "knn"):
        query = {"user_id": "1", "model": model, "explain": True}
        client.get("/recommendations", params=query).raise_for_status()
    process, done = service.list_api_processes()[0], threading.Event()
    before = process.memory_info()
    process.rlimit(resource.RLIMIT_DATA, (before.data + MEMORY_CAP_BYTES, resource.RLIM_INFINITY))
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak RSS
    with ThreadPoolExecutor(1) as pool:
        delays = pool.submit(measure_delays, service.url, process, done)
        try:
            method, path = case.route.split()
            headers = {"Content-Type": "application/json"}
            response = client.request(method, path, content=body, headers=headers)
            client.get("/recommendations").raise_for_status()  # loads a changed catalogue
        finally:
            done.set()
    if response.status_code != case.expected_status:
        raise RuntimeError(f"{case.name}: status {response.status_code}: {response.text[:300]}")
    if response.status_code == 202:
        client.post(f"/jobs/{response.json()['id']}/cancel")
    peak_kib = Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    size = f"{len(body) / 2**20:.1f} MiB"
    added_mb = (int(peak_kib) * 1024 - before.rss) / 1e6
    print_measurement(case.name, f"{size}, memory", added_mb, "MB", MAX_ADDED_MB)
    for clock, seconds in zip(("delay", "CPU"), delays.result(), strict=True):
        print_measurement(case.name, f"{size}, {clock}", seconds, "s", MAX_DELAY_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=[""], help="substrings of case names")
    parser.add_argument("--no-restart", action="store_true", help="reuse one API process")
    options = parser.parse_args()
    print_header()
    with run_temporary_service("--workers", "1") as service:
        for case in list_cases(prepare_dataset(service)):
            if any(part in case.name for part in options.cases):
                run_case(service, case, restart=not options.no_restart)


if __name__ == "__main__":
    main()
