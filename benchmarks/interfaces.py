"""Latency of each kind of request under `auto`, through Python, HTTP and the CLI."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched, count
from typing import Any, NamedTuple

import numpy as np

import ctxrec
from benchmarks.harness import (
    create_argument_parser,
    create_timer,
    measure_median_ms,
    print_header,
    print_measurement,
    run_temporary_service,
)
from ctxrec.data.interactions import Interactions
from ctxrec.limits import MAX_BATCH_EVENTS
from ctxrec.synthetic.generator import Shape, generate_interactions

Body = dict[str, Any]

# The log, and the number of titles in the catalogue.
SIZES = {
    "small": (Shape(2_000, 500, 20_000), 1_000),
    "large": (Shape(100_000, 50_000, 500_000), 500_000),
}
CALL_COUNT, CLI_CALL_COUNT = 50, 3
BATCH_SIZE, RERANKED_COUNT, CATEGORY_COUNT = 1_000, 100, 500
FILTER_FIELDS = "categories", "where", "boosts", "max_per_attribute", "diversity", "exploration"
CLI_FEATURES = "personalized", "explained", "trending", "similar", "rerank"


class Inputs(NamedTuple):
    log: Interactions
    items: list[Body]


def generate_inputs(shape: Shape, title_count: int) -> Inputs:
    """The catalogue has the log's items, and then items without events."""
    log = generate_interactions(shape).to_interactions()
    item_ids = [*log.items.ids, *(f"new-{n}" for n in range(title_count - len(log.items)))]
    words = (np.random.default_rng(0).zipf(1.3, (title_count, 6)) % 50_000).tolist()
    items = [
        {
            "item_id": item_id,
            "title": " ".join(f"w{word}" for word in words[row]),
            "categories": [f"c{row % CATEGORY_COUNT}"],
            "attributes": {"price": row % 997, "parent_sku": row // 4},
        }
        for row, item_id in enumerate(item_ids)
    ]
    return Inputs(log, items)


def generate_requests(inputs: Inputs) -> dict[str, Iterator[tuple[str, Body]]]:
    """Returns, by feature, an endless stream of distinct (route, body) pairs."""
    log, rng = inputs.log, np.random.default_rng(0)

    def sample_items(item_count: int, has_events: bool = True) -> list[str]:
        if has_events:
            return [log.items[item] for item in rng.choice(log.item, item_count)]
        return [inputs.items[row]["item_id"] for row in rng.choice(len(inputs.items), item_count)]

    def generate(route: str, get_fields: Callable[[int], Body]) -> Iterator[tuple[str, Body]]:
        for index in count():
            yield route, {"user_id": log.users[rng.integers(len(log.users))], **get_fields(index)}

    recommend, similar = partial(generate, "recommendations"), partial(generate, "similar")
    boosts = [{"factor": 2, "where": {"price": {"max": 100}}}]
    return {
        "personalized": recommend(lambda _: {}),
        "explained": recommend(lambda _: {"explain": True}),
        "trending": recommend(lambda _: {"scenario": "trending"}),
        "new_items": recommend(lambda _: {"scenario": "new_items"}),
        "buy_again": recommend(lambda _: {"scenario": "buy_again"}),
        "similar": similar(lambda _: {"item_ids": sample_items(1)}),
        "similar, any title": similar(lambda _: {"item_ids": sample_items(1, False)}),
        "bought_together": similar(
            lambda _: {"item_ids": sample_items(3), "scenario": "bought_together"}
        ),
        "rerank": generate("rerank", lambda _: {"item_ids": sample_items(RERANKED_COUNT)}),
        "rerank, any titles": generate(
            "rerank", lambda _: {"item_ids": sample_items(RERANKED_COUNT, False)}
        ),
        "a new category": recommend(lambda n: {"categories": [f"c{n % CATEGORY_COUNT}"]}),
        "a new price range": recommend(lambda n: {"where": {"price": {"min": n, "max": 900}}}),
        "a new boost": recommend(lambda n: {"boosts": [boosts[0] | {"factor": 2 + n}]}),
        "cap and diversity": recommend(
            lambda _: {"max_per_attribute": {"parent_sku": 1}, "diversity": 0.3}
        ),
        "exploration": recommend(lambda _: {"exploration": 0.2}),
    }


def call_model(model: ctxrec.Model, route: str, body: Body) -> object:
    if route == "rerank":
        return model.rerank(body["item_ids"], body["user_id"])
    return model.recommend(
        body["user_id"],
        similar_to=body.get("item_ids", ()),
        filters={name: body[name] for name in FILTER_FIELDS if name in body} or None,
        explain=body.get("explain", False),
        kind=body.get("scenario"),
    )


def call_cli(url: str, route: str, body: Body) -> object:
    arguments = ["recommend", body["user_id"]]
    if route != "recommendations":
        arguments = [route, *body["item_ids"], "--user", body["user_id"]]
    arguments += ["--scenario", body["scenario"]] if "scenario" in body else []
    arguments += ["--explain"] if "explain" in body else []
    command = [sys.executable, "-m", "ctxrec_service", *arguments, "--url", url]
    return subprocess.run(command, capture_output=True, check=True)


def time_requests(
    interface: str, size: str, inputs: Inputs, send: Callable[[str, Body], object]
) -> None:
    """Prints each feature's first call, which may build tables, and the median of later ones."""
    for feature, requests in generate_requests(inputs).items():
        if interface == "CLI" and feature not in CLI_FEATURES:
            continue
        call_count = CLI_CALL_COUNT if interface == "CLI" else CALL_COUNT
        calls = iter([partial(send, *next(requests)) for _ in range(call_count + 1)])
        first_ms = 1_000 * create_timer(next(calls))()
        median_ms = measure_median_ms(lambda calls=calls: next(calls)(), call_count)
        print_measurement(f"{interface}: {feature}", size, median_ms, "ms")
        if interface != "CLI":
            print_measurement("  first call", size, first_ms, "ms")


def time_batch(interface: str, size: str, recommend_many: Callable[[], object]) -> None:
    rate = 1_000 * BATCH_SIZE / measure_median_ms(recommend_many, 3)
    print_measurement(f"{interface}: batch of {BATCH_SIZE:,} users", size, rate, "lists/s")


def benchmark_library(size: str, inputs: Inputs, model: ctxrec.Model) -> None:
    time_requests("Python", size, inputs, partial(call_model, model))
    time_batch("Python", size, partial(model.recommend_many, inputs.log.users.ids[:BATCH_SIZE]))


def benchmark_service(size: str, inputs: Inputs) -> None:
    with run_temporary_service("--workers", "1") as service:
        service.import_log(inputs.log)
        for batch in batched(inputs.items, MAX_BATCH_EVENTS, strict=False):
            service.client.put("/items", json=batch).raise_for_status()
        service.build_model("default", {"algorithm": "auto"})

        def post(route: str, body: object) -> object:
            return service.client.post(f"/{route}", json=body).raise_for_status().json()

        time_requests("HTTP", size, inputs, post)
        requests = [{"user_id": user_id} for user_id in inputs.log.users.ids[:BATCH_SIZE]]
        time_batch("HTTP", size, partial(post, "recommendations/batch", requests))
        time_requests("CLI", size, inputs, partial(call_cli, service.url))


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--only", choices=["library", "service"])
    options = parser.parse_args()
    print_header()
    for size in options.sizes:
        inputs = generate_inputs(*SIZES[size])
        if options.only != "service":
            model = ctxrec.fit({"algorithm": "auto"}, inputs.log, items=inputs.items)
            benchmark_library(size, inputs, model)
        if options.only != "library":
            benchmark_service(size, inputs)


if __name__ == "__main__":
    main()
