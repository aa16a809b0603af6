"""Ingestion of impressions, webhook messages and nested exports, through each interface."""

import itertools
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import orjson

import ctxrec
from benchmarks.harness import (
    Service,
    create_argument_parser,
    create_timer,
    measure_median_ms,
    print_header,
    print_measurement,
    run_temporary_service,
)
from ctxrec.client import Client
from tests.support.exports import (
    START_TIME,
    Order,
    create_ga4_records,
    create_segment_messages,
    generate_orders,
)

ORDER_COUNT = 50_000
IMPRESSION_COUNT = 100_000
CALL_COUNT = 200
MESSAGES_PER_BATCH = 500
_JSON_HEADERS = {"Content-Type": "application/json"}


class _FrequentOrder(Order):
    @property
    def time(self) -> int:
        return START_TIME + 10 * self.number


def generate_frequent_orders(count: int) -> list[Order]:
    """Orders are ten seconds apart, so that a large file does not reach the future."""
    orders = generate_orders(count, customer_count=count // 3, sku_count=count // 10)
    return [_FrequentOrder(**vars(order)) for order in orders]


def import_with_cli(service: Service, dataset: str, path: Path) -> None:
    command = [sys.executable, "-m", "ctxrec_service", "import", path]
    options = ["--url", service.url, "--dataset", dataset]
    subprocess.run([*command, *options], check=True, capture_output=True)


def create_dataset(service: Service, name: str) -> str:
    service.client.put(f"/datasets/{name}", json={"rebuild_after_seconds": None}).raise_for_status()
    return name


def write_json_lines(records: list[dict[str, Any]], path: Path) -> Path:
    path.write_bytes(b"".join(orjson.dumps(record) + b"\n" for record in records))
    return path


def time_file(service: Service, label: str, path: Path) -> None:
    """Reads `path` with the library, and imports it over HTTP and with the CLI."""
    size = f"{len(ctxrec.read(path)):,} events"
    http_dataset, cli_dataset = (create_dataset(service, f"{path.stem}-{n}") for n in (1, 2))

    def import_over_http() -> None:
        params = {"dataset": http_dataset}
        service.wait_for_job(
            service.client.post("/imports", params=params, content=path.read_bytes())
        )

    for interface, call in {
        "ctxrec.read": partial(ctxrec.read, path),
        "HTTP": import_over_http,
        "CLI": partial(import_with_cli, service, cli_dataset, path),
    }.items():
        print_measurement(f"{label}: {interface}", size, create_timer(call)(), "s")


def time_nested_files(service: Service, scale: float) -> None:
    for order_count in (100, int(ORDER_COUNT * scale)):
        orders = generate_frequent_orders(order_count)
        for name, create_records in (
            ("GA4", create_ga4_records),
            ("Segment", create_segment_messages),
        ):
            path = service.directory / f"{name.lower()}-{order_count}.jsonl"
            time_file(service, f"{name} JSON lines", write_json_lines(create_records(orders), path))


def time_webhook(service: Service, scale: float) -> None:
    url = f"/webhooks/segment?dataset={create_dataset(service, 'webhook')}"
    orders = generate_frequent_orders(CALL_COUNT + 20 * MESSAGES_PER_BATCH)
    messages = (m for m in create_segment_messages(orders) if m["type"] == "track")
    for label, size, count in (("One order", 1, CALL_COUNT), ("A batch", MESSAGES_PER_BATCH, 15)):
        bodies = [orjson.dumps(list(itertools.islice(messages, size))) for _ in range(count)]

        def post_body(remaining: list[bytes] = bodies) -> None:
            response = service.client.post(url, content=remaining.pop(), headers=_JSON_HEADERS)
            response.raise_for_status()

        latency_ms = measure_median_ms(post_body, count)
        print_measurement(f"Webhook: {label.lower()}", f"{size} messages", latency_ms, "ms")


def generate_impressions() -> Iterator[dict[str, Any]]:
    """Lists of ten items, each shown to one of 5,000 users."""
    for index in itertools.count():
        user_id, item_id = f"u{index // 10 % 5_000}", f"i{index * 7919 % 20_000}"
        timestamp = 1_750_000_000 + index // 10
        yield {
            "user_id": user_id,
            "item_id": item_id,
            "event_type": "impression",
            "timestamp": timestamp,
        }


def time_impressions(service: Service, scale: float) -> None:
    impressions, count = generate_impressions(), int(IMPRESSION_COUNT * scale)
    dataset = create_dataset(service, "impressions")

    def post_list() -> None:
        body = list(itertools.islice(impressions, 10))
        service.client.post(
            "/interactions", params={"dataset": dataset}, json=body
        ).raise_for_status()

    print_measurement(
        "Impressions: HTTP", "10 events", measure_median_ms(post_list, CALL_COUNT), "ms"
    )
    events, size = list(itertools.islice(impressions, count)), f"{count:,} events"
    with Client(service.url, dataset=dataset) as client:
        seconds = create_timer(partial(client.add_events, events))()
    print_measurement("Impressions: add_events", size, seconds, "s")
    path = write_json_lines(events, service.directory / "impressions.jsonl")
    call = partial(import_with_cli, service, create_dataset(service, "impression-file"), path)
    print_measurement("Impressions: CLI import", size, create_timer(call)(), "s")


FEEDS = {"impressions": time_impressions, "webhook": time_webhook, "nested": time_nested_files}


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--feeds", nargs="+", choices=FEEDS, default=list(FEEDS))
    options = parser.parse_args()
    print_header()
    with run_temporary_service() as service:
        service.process.wait_for_output("The worker is ready")
        for name in options.feeds:
            FEEDS[name](service, options.scale)


if __name__ == "__main__":
    main()
