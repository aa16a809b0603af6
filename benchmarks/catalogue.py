"""A large catalogue of titles: import, updates, listing, search, and reloads by the API process."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.feeds import import_with_cli
from benchmarks.harness import (
    create_argument_parser,
    create_timer,
    measure_median_ms,
    print_header,
    print_measurement,
    run_temporary_service,
)
from ctxrec.client import Client
from ctxrec.synthetic.generator import Shape, generate_interactions

ITEM_COUNT = 500_000
PUT_COUNT = 10_000
WORD_COUNT = 30_000


def write_catalogue(item_count: int, path: Path) -> Path:
    """Each title has five random words, whose frequencies follow Zipf's law."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(w) for w in rng.choice(list("abcdefghiklmnoprstu"), (WORD_COUNT, 6))])
    word_indices = (WORD_COUNT ** rng.random((item_count, 5))).astype(int) - 1
    columns = {
        "item_id": [f"i{index}" for index in range(item_count)],
        "title": [" ".join(title).title() for title in words[word_indices].tolist()],
        "category": [f"c{index % 20} > d{index % 300}" for index in range(item_count)],
        "brand": [f"b{index % 1_000}" for index in range(item_count)],
        "price": rng.integers(100, 20_000, item_count) / 100,
    }
    csv.write_csv(pa.table(columns), path)
    return path


def main() -> None:
    options = create_argument_parser(__doc__).parse_args()
    item_count = int(ITEM_COUNT * options.scale)
    size, versions = f"{item_count:,} items", itertools.count()
    print_header()
    with run_temporary_service() as service, Client(service.url) as client:

        def get_items(**params: str | int) -> None:
            service.client.get("/items", params=params).raise_for_status()

        def change_items(count: int) -> None:
            title = f"Edition {next(versions)}"
            client.put_items({"item_id": f"i{index}", "title": title} for index in range(count))

        def recommend_after_change(count: int) -> None:
            change_items(count)
            client.recommend("u1")

        log = generate_interactions(Shape(users=2_000, items=2_000, events=20_000))
        service.import_log(log.to_interactions())
        service.build_model("default", {"algorithm": "auto"})
        path = write_catalogue(item_count, service.directory / "items.csv")
        for label, call in {
            "Import with the CLI": partial(import_with_cli, service, "default", path),
            "The next list, which loads the catalogue": partial(client.recommend, "u1"),
        }.items():
            print_measurement(label, size, create_timer(call)(), "s")
        put_count = min(PUT_COUNT, item_count)
        for label, call in {
            "A list": partial(client.recommend, "u1"),
            "PUT of one item, and the next list": partial(recommend_after_change, 1),
            f"PUT of {put_count:,} items, and the next list": partial(
                recommend_after_change, put_count
            ),
            "PUT of one item": partial(change_items, 1),
            "A page of 100 items": partial(get_items, limit=100),
            "A page of one subcategory": partial(get_items, limit=100, category="c7 > d7"),
            "A category with no item": partial(get_items, limit=100, category="none"),
            "Search for frequent text": partial(get_items, limit=100, search="ab"),
            "Search with no match": partial(get_items, limit=100, search="zebra"),
        }.items():
            print_measurement(label, size, measure_median_ms(call, options.repeats), "ms")


if __name__ == "__main__":
    main()
