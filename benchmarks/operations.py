"""Client-side timings of statistics, exports, trend detection, erasure and the Python client."""

import asyncio
import itertools
import time
from functools import partial

import numpy as np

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
from ctxrec.client import AsyncClient, Client
from ctxrec.data.interactions import Interactions
from ctxrec.data.times import DAY
from ctxrec_service.datasets.schemas import DatasetSettings

CALL_COUNT = 300
CLIENT_EVENT_COUNT = 50_000
REQUEST_COUNT = 5_000
TASK_COUNT = 16
MIN_TREND_USERS = 50
MAX_TREND_SECONDS = 75


def time_statistics(client: Client, log_name: str) -> None:
    def wait_for_statistics() -> None:
        while not client.get_dataset()["stats"]["current"]:
            time.sleep(0.02)

    print_measurement(
        "Statistics after an import", log_name, create_timer(wait_for_statistics)(), "s"
    )
    print_measurement(
        "Statistics, cached", log_name, measure_median_ms(client.get_dataset, 20), "ms"
    )


def time_exports(client: Client, log_name: str, service: Service, event_count: int) -> None:
    for format in ("jsonl", "csv", "parquet"):
        export = partial(client.export_events, service.directory / "export", format)
        seconds = create_timer(export)()
        print_measurement(f"Export as {format}", log_name, event_count / seconds, "events/s")


def time_client(client: Client, log_name: str, service: Service, log: Interactions) -> None:
    users = itertools.cycle(log.users.ids)
    latency_ms = measure_median_ms(lambda: client.recommend(next(users)), CALL_COUNT)
    print_measurement("Client: recommend", log_name, latency_ms, "ms")

    async def recommend_concurrently() -> None:
        async def recommend_in_loop() -> None:
            for _ in range(REQUEST_COUNT // TASK_COUNT):
                await async_client.recommend(next(users))

        async with AsyncClient(service.url, dataset=log_name) as async_client:
            await asyncio.gather(*(recommend_in_loop() for _ in range(TASK_COUNT)))

    requests = [{"user_id": next(users)} for _ in range(REQUEST_COUNT)]
    events = [{"user_id": next(users), "item_id": n % 1000} for n in range(CLIENT_EVENT_COUNT)]
    for label, count, unit, call in [
        (
            f"recommend, {TASK_COUNT} tasks",
            REQUEST_COUNT,
            "requests/s",
            lambda: asyncio.run(recommend_concurrently()),
        ),
        ("recommend_many", REQUEST_COUNT, "requests/s", lambda: client.recommend_many(requests)),
        ("add_events", CLIENT_EVENT_COUNT, "events/s", lambda: client.add_events(events)),
        (
            "events",
            CLIENT_EVENT_COUNT,
            "events/s",
            lambda: _read_events(client, CLIENT_EVENT_COUNT),
        ),
    ]:
        print_measurement(f"Client: {label}", log_name, count / create_timer(call)(), unit)
    latency_ms = measure_median_ms(lambda: client.add_event(**events[0]), CALL_COUNT)
    print_measurement("Client: add_event", log_name, latency_ms, "ms")


def _read_events(client: Client, count: int) -> None:
    next(itertools.islice(client.events(), count, None))


def time_trend(client: Client, log_name: str, log: Interactions) -> None:
    """Times until a new item is recommended, under default settings.

    The item gets as many users as the most popular item has in an average week.
    """
    client.put_dataset(rebuild_after_seconds=DatasetSettings().rebuild_after_seconds)
    weeks = max(1, np.ptp(log.time) / (7 * DAY))
    user_count = max(MIN_TREND_USERS, int(np.bincount(log.item).max() / weeks))
    client.add_events(
        {"user_id": user, "item_id": "trending"} for user in log.users.ids[:user_count]
    )
    started = time.perf_counter()
    while time.perf_counter() - started < 2 * MAX_TREND_SECONDS and not any(
        item["item_id"] == "trending" for item in client.recommend(log.users[-1])["items"]
    ):
        time.sleep(0.2)
    seconds = time.perf_counter() - started
    print_measurement(
        "Time to recommend a trending item", log_name, seconds, "s", MAX_TREND_SECONDS
    )
    client.put_dataset(rebuild_after_seconds=None)


def time_erasure(client: Client, log_name: str, log: Interactions) -> None:
    most_active_user = log.users[int(np.diff(log.indptr).argmax())]
    started = time.perf_counter()
    job = client.erase_user(most_active_user)
    print_measurement(
        "Erasing the most active user", log_name, 1000 * (time.perf_counter() - started), "ms"
    )
    client.wait(job)
    print_measurement(
        "  including the purge of `auto`", log_name, time.perf_counter() - started, "s"
    )


def main() -> None:
    options = create_argument_parser(__doc__).parse_args()
    print_header()
    with run_temporary_service() as service:
        for log_name, log in load_selected_logs(options):
            service.import_log(log, log_name)
            with Client(service.url, dataset=log_name) as client:
                time_statistics(client, log_name)
                time_exports(client, log_name, service, len(log))
                service.build_model("default", {"algorithm": "auto"}, log_name)
                time_trend(client, log_name, log)
                time_client(client, log_name, service, log)
                time_erasure(client, log_name, log)
                client.delete_dataset()


if __name__ == "__main__":
    main()
