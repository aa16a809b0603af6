"""Latency of sequential HTTP requests by algorithm and request type, and memory sharing."""

import itertools
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import httpx2
import numpy as np
import psutil

from benchmarks.harness import (
    Service,
    create_argument_parser,
    create_timer,
    load_selected_logs,
    measure_median_ms,
    print_header,
    print_measurement,
    run_temporary_service,
)
from ctxrec.data.interactions import Interactions
from ctxrec.limits import MAX_BATCH_EVENTS

Body = dict[str, Any]

MB = 2**20
CALL_COUNT = 200
CATEGORY_COUNT = 500
LONG_HISTORY_LENGTH, LONG_HISTORY_CALL_COUNT, MAX_LONG_HISTORY_MS = 100_000, 25, 10
PROCESS_COUNT = 3
BY_HOUR = {"segmentation": {"factor": "hour"}}
MODELS: dict[str, Body] = {
    "auto": {"algorithm": "auto"},
    "item_knn": {"algorithm": "item_knn"},
    "item_knn-by-hour": {"algorithm": "item_knn", **BY_HOUR},
    "user_knn": {"algorithm": "user_knn"},
    "user_knn-by-hour": {"algorithm": "user_knn", **BY_HOUR},
    "rating_knn": {"algorithm": "rating_knn", "window_days": 120},
}


def get_recommendations(service: Service, body: Body) -> Body:
    return service.client.post("/recommendations", json=body).raise_for_status().json()


def measure_request_ms(service: Service, bodies: Iterator[Body]) -> float:
    return measure_median_ms(lambda: get_recommendations(service, next(bodies)), CALL_COUNT)


def generate_bodies(log: Interactions, **fields: Any) -> Iterator[Body]:
    users = np.random.default_rng(0).integers(len(log.users), size=CALL_COUNT)
    return ({"user_id": log.users[user], **fields} for user in itertools.cycle(users))


def send_in_batches(service: Service, method: str, path: str, rows: list[Body]) -> None:
    for start in range(0, len(rows), MAX_BATCH_EVENTS):
        batch = rows[start : start + MAX_BATCH_EVENTS]
        service.client.request(method, path, json=batch).raise_for_status()


def add_catalogue_and_long_history(service: Service, log: Interactions) -> None:
    items = [
        {
            "item_id": item_id,
            "categories": [f"c{index % CATEGORY_COUNT}"],
            "attributes": {"price": index % 997},
        }
        for index, item_id in enumerate(log.items.ids)
    ]
    send_in_batches(service, "PUT", "/items", items)
    rows = np.random.default_rng(0).integers(len(log), size=LONG_HISTORY_LENGTH)
    events = [
        {
            "user_id": "long-history",
            "item_id": log.items[item],
            "timestamp": log.newest_timestamp - index,
        }
        for index, item in enumerate(log.item[rows])
    ]
    send_in_batches(service, "POST", "/interactions", events)


def add_deep_cursor(service: Service, body: Body) -> Body:
    """Returns `body` with a cursor at offset 990."""
    for _ in range(2):
        body = body | {"cursor": get_recommendations(service, body | {"n": 495})["next_cursor"]}
    return body


def time_requests(service: Service, log_name: str, log: Interactions, model: str) -> None:
    prices = ({"where": {"price": {"min": low, "max": low + 2}}} for low in itertools.count())
    scenarios = {
        f"1 category of {CATEGORY_COUNT}": generate_bodies(log, model=model, categories=["c7"]),
        "a new price range": map(
            dict.__or__, generate_bodies(log, model=model), prices, strict=False
        ),
        "1,000 candidates": generate_bodies(log, model=model, candidates=log.items.ids[:1_000]),
        "explained": generate_bodies(log, model=model, explain=True),
        "page 100": (add_deep_cursor(service, body) for body in generate_bodies(log, model=model)),
    }
    for scenario, bodies in scenarios.items():
        prepared_bodies = list(itertools.islice(bodies, CALL_COUNT))
        print_measurement(
            f"  {scenario}", log_name, measure_request_ms(service, iter(prepared_bodies)), "ms"
        )


def time_long_history(service: Service, log_name: str, log: Interactions, model: str) -> None:
    """A deletion makes the first request read the whole history; each later one follows a post."""
    body = {"user_id": "long-history", "model": model}
    time_request = create_timer(partial(get_recommendations, service, body))
    event = {"user_id": "long-history", "item_id": log.items[0]}
    service.client.post("/interactions", json=event | {"event_id": model}).raise_for_status()
    service.client.delete("/interactions", params={"event_id": model}).raise_for_status()
    first_seconds, seconds = time_request(), []
    for _ in range(LONG_HISTORY_CALL_COUNT):
        service.client.post("/interactions", json=event).raise_for_status()
        seconds.append(time_request())
    label = f"  a user with {LONG_HISTORY_LENGTH:,} events"
    print_measurement(label, log_name, 1_000 * median(seconds), "ms", MAX_LONG_HISTORY_MS)
    print_measurement("    first request", log_name, 1_000 * first_seconds, "ms")


def print_shared_memory(service: Service, log_name: str, models: list[str]) -> None:
    """Prints the size of the model files' mappings in the API processes."""
    with httpx2.Client(base_url=service.url, headers={"Connection": "close"}) as client:
        for model in models * 10 * PROCESS_COUNT:
            client.get("/recommendations", params={"model": model}).raise_for_status()
    api_processes = [
        process for process in service.process.list_processes() if "api" in process.cmdline()
    ]
    mappings = [m for api in api_processes for m in psutil.Process(api.pid).memory_maps()]
    model_mappings = [m for m in mappings if m.path.startswith(str(service.directory))]
    print_measurement(
        f"Models mapped by {len(api_processes)} processes",
        log_name,
        sum(m.size for m in model_mappings) / MB,
        "MB",
    )
    print_measurement("  resident (PSS)", log_name, sum(m.pss for m in model_mappings) / MB, "MB")
    print_measurement(
        "  private copies", log_name, sum(m.anonymous for m in model_mappings) / MB, "MB", 1
    )


def main() -> None:
    options = create_argument_parser(__doc__).parse_args()
    print_header()
    for log_name, log in load_selected_logs(options):
        with run_temporary_service("--workers", str(PROCESS_COUNT)) as service:
            service.import_log(log)
            models = [name for name in MODELS if name != "rating_knn" or log.rating is not None]
            for model in models:
                service.build_model(model, MODELS[model])
            add_catalogue_and_long_history(service, log)
            for model in models:
                latency_ms = measure_request_ms(service, generate_bodies(log, model=model))
                print_measurement(f"Single request, {model}", log_name, latency_ms, "ms")
                if model in ("auto", "item_knn"):
                    time_requests(service, log_name, log, model)
                    time_long_history(service, log_name, log, model)
            print_shared_memory(service, log_name, models)


if __name__ == "__main__":
    main()
