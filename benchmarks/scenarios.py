"""Single-process throughput of scenarios, relative to a plain GET /recommendations."""

from functools import partial
from itertools import batched
from statistics import median
from urllib.parse import urlencode

import numpy as np

from benchmarks.harness import (
    Service,
    create_argument_parser,
    load_selected_logs,
    measure_interleaved,
    print_header,
    print_measurement,
    print_ratio,
    run_temporary_service,
)
from benchmarks.load_generator import measure_throughput
from ctxrec.data.interactions import Interactions
from ctxrec.limits import MAX_BATCH_EVENTS
from tests.support.processes import run_sql

TARGET_RATIO, SAMPLE_SIZE = 0.7, 20_000
RULES = "pins, cap, diversity, impressions"
LISTS_PER_USER, MAX_SAMPLED_USERS = 3, 5_000


def put_catalogue(service: Service, log: Interactions) -> None:
    """Adds an entry per item, with a title of five words and four variants to a parent."""
    words = np.random.default_rng(0).zipf(1.3, (len(log.items) // 4 + 1, 4)) % 5_000
    items = (
        {
            "item_id": item_id,
            "title": " ".join(f"w{word}" for word in [*words[item // 4], item % 4]),
            "categories": [f"c{item // 4 % 40}"],
            "attributes": {"parent_sku": item // 4},
        }
        for item, item_id in enumerate(log.items.ids)
    )
    for batch in batched(items, MAX_BATCH_EVENTS, strict=False):
        service.client.put("/items", json=batch).raise_for_status()


def post_impressions(service: Service, user_ids: list[str]) -> None:
    """Posts LISTS_PER_USER impressions of each user's list, which `max_impressions` excludes."""
    for batch in batched(user_ids, 200, strict=False):
        requests = [{"user_id": user_id} for user_id in batch]
        responses = service.client.post("/recommendations/batch", json=requests).json()
        events = [
            request | {"item_id": item["item_id"], "event_type": "impression"}
            for request, response in zip(requests, responses, strict=True)
            for item in response["items"]
        ]
        for _ in range(LISTS_PER_USER):
            service.client.post("/interactions", json=events).raise_for_status()


def prepare_paths(service: Service, log: Interactions) -> dict[str, list[str]]:
    """Stores the scenario and its impressions, and returns the paths of each measurement."""
    pins = [{"item_id": log.items[row], "position": 2 + 3 * row, "from": 0} for row in (0, 1)]
    scenario = {
        "pins": pins,
        "max_per_attribute": {"parent_sku": 1},
        "diversity": 0.3,
        "max_impressions": {"count": LISTS_PER_USER, "days": 7},
    }
    service.client.put("/scenarios/home", json=scenario).raise_for_status()
    rng = np.random.default_rng(0)
    user_ids = rng.permutation(log.users.ids)[:MAX_SAMPLED_USERS].tolist()
    post_impressions(service, user_ids)
    anchors = [log.items[item] for item in rng.choice(log.item, SAMPLE_SIZE)]

    def list_paths(route: str, name: str, ids: list[str], **parameters: str) -> list[str]:
        return [f"{route}?{urlencode({name: id_, **parameters})}" for id_ in ids]

    list_user_paths = partial(list_paths, "/recommendations", "user_id", user_ids)
    return {
        "plain": list_user_paths(),
        RULES: list_user_paths(scenario="home"),
        **{kind: list_user_paths(scenario=kind) for kind in ("trending", "new_items", "buy_again")},
        **{
            kind: list_paths("/similar", "item_id", anchors, scenario=kind)
            for kind in ("similar", "bought_together")
        },
    }


def benchmark_scenarios(
    service: Service, log_name: str, log: Interactions, seconds: int, repeats: int
) -> None:
    paths = prepare_paths(service, log)
    run_sql(service.database_url, "VACUUM ANALYZE")
    [api] = service.list_api_processes()
    cpu_microseconds: dict[str, list[float]] = {name: [] for name in paths}

    def measure_rate(name: str) -> float:
        before = sum(api.cpu_times()[:2])
        response_count, per_second = measure_throughput(service.url, paths[name], seconds)
        cpu_microseconds[name].append((sum(api.cpu_times()[:2]) - before) / response_count * 1e6)
        return per_second

    rates = measure_interleaved({name: partial(measure_rate, name) for name in paths}, repeats)
    costs = {name: median(values[1:]) for name, values in cpu_microseconds.items()}
    for label, values, unit in ((RULES, rates, "req/s"), ("  API process CPU", costs, "us")):
        print_ratio(label, log_name, values[RULES], values["plain"], "plain", TARGET_RATIO, unit)
    for kind in list(paths)[2:]:
        print_measurement(kind, log_name, rates[kind], "req/s")
        print_measurement("  API process CPU", log_name, costs[kind], "us")


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seconds", type=int, default=2, help="per run")
    options = parser.parse_args()
    print_header()
    for log_name, log in load_selected_logs(options):
        with run_temporary_service("--workers", "1") as service:
            service.import_log(log)
            put_catalogue(service, log)
            service.build_model("default", {"algorithm": "auto"})
            benchmark_scenarios(service, log_name, log, options.seconds, options.repeats)


if __name__ == "__main__":
    main()
