"""Writes `fixtures/` with release 0.1.0 (commit 22dac57), from generated data.

    PYTHONPATH=RELEASE_CHECKOUT python tests/compatibility/generate_fixtures.py

The imports are that release's module paths, so this script does not run against later code.
The fixtures record what users have stored. Never regenerate them with later code to pass a test.
The dump is written by the installed PostgreSQL, which must be the oldest supported one (15).
"""

import csv
import gzip
import json
import random
import shutil
import subprocess
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx2
from ctxrec.samples.shop import generate_shop
from interface import describe_callables, describe_commands, describe_types
from service.runtime.postgres import EmbeddedPostgres
from service.runtime.testing import ServiceProcess

import ctxrec
from ctxrec.client import Client

FIXTURES = Path(__file__).parent / "fixtures"
LOG_END = datetime(2025, 6, 1, tzinfo=UTC)
SETTINGS = {"timezone": "Europe/Prague", "event_weights": {"purchase": 3}}
CONFIGS = {
    "auto": {"algorithm": "auto"},
    "item_knn": {"algorithm": "item_knn"},
    "item_knn_segmented": {
        "algorithm": "item_knn",
        "decay": {"half_life_days": 90, "apply_to": "both"},
        "segmentation": {"factor": "device"},
    },
    "user_knn": {"algorithm": "user_knn"},
    "rating_knn": {"algorithm": "rating_knn"},
    "review_knn": {"algorithm": "review_knn", "event_types": ["purchase"], "window_days": 700},
    "popular": {"algorithm": "popular", "half_life_days": 30},
}
PLAN = {
    "models": [CONFIGS["item_knn"], CONFIGS["user_knn"], {"algorithm": "popular"}],
    "protocol": {"kind": "time_split", "folds": 2},
}
# Every request has an `at`, inside the log or after it, so no ranking depends on the current date.
REQUESTS = [
    {"user_id": user_id, "at": at, "context": context}
    for user_id in ("u2", "u7", "u30", "u111", "unknown")
    for at, context in [
        ("2025-06-01T01:00:00Z", {"device": "mobile"}),
        ("2025-01-15T18:00:00Z", {}),
    ]
]


def write_json(name, value):
    (FIXTURES / name).write_bytes(gzip.compress(json.dumps(value).encode(), mtime=0))


def generate_data():
    shop, generator = generate_shop(450, end=LOG_END), random.Random(0)
    for event in shop.events:
        if generator.random() < 0.5:
            event["rating"] = generator.randint(1, 5)
    lines = "".join(json.dumps(event) + "\n" for event in shop.events)
    (FIXTURES / "events.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
    with (FIXTURES / "orders.csv").open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["user_id", "item_id", "timestamp", "event_type", "channel"])
        for index in range(120):
            user_id, item = f"u{generator.randint(200, 240)}", generator.choice(shop.items)
            timestamp = (LOG_END - timedelta(hours=50 * index + 1)).isoformat()
            channel = generator.choice(["web", "store"])
            writer.writerow([user_id, item["item_id"], timestamp, "purchase", channel])
    return shop


def write_library_fixtures():
    log, rankings = ctxrec.read(FIXTURES / "events.jsonl.gz", settings=SETTINGS), {}
    (FIXTURES / "models").mkdir()
    summaries = {}
    for name, config in CONFIGS.items():
        model = ctxrec.fit(config, log)
        model.save(FIXTURES / "models" / f"{name}.npz")
        summaries[name] = model.summary()
        rankings[name] = [[item[:3] for item in model.recommend(**each)] for each in REQUESTS]
        assert any(source == "model" for each in rankings[name] for *_, source in each), name
    assert summaries["auto"]["validation"]["serving"] != "simple"
    report = ctxrec.evaluate(log, PLAN, store=FIXTURES / "resume")
    expected = {"settings": SETTINGS, "configs": CONFIGS, "requests": REQUESTS, "plan": PLAN}
    expected |= {"rankings": rankings, "summaries": summaries, "rows": report.rows()}
    write_json("library.json.gz", expected)


def populate_database(client, shop):
    """Returns the ids of the import job and of the evaluation job."""
    client.put_dataset(rebuild_after_seconds=None, **SETTINGS)
    client.put_items(shop.items)
    client.put_items([{"item_id": shop.items[0]["item_id"], "available": False}])
    client.add_events(shop.events)
    client.add_event(user_id="visitor-1", item_id=shop.items[1]["item_id"], timestamp=1.74e9)
    client.merge_users("visitor-1", "u7")
    import_job = client.wait(client.import_file(FIXTURES / "orders.csv"))
    client.wait(client.put_model("item_knn", {"algorithm": "item_knn", "k": 3}))
    for name, config in CONFIGS.items():
        job = client.wait(client.put_model("default" if name == "auto" else name, config))
        assert job["result"]["kind"] == "full"
    assert client.get_model()["summary"]["validation"]["serving"] != "simple"
    evaluation_job = client.wait(client.evaluate(PLAN))
    client.put_split({"default": 60, "item_knn": 40})
    for index in range(1, 41):
        response = client.recommend(f"u{index}", at=LOG_END)
        if index % 4 == 0:
            client.add_event(
                user_id=f"u{index}",
                item_id=response["items"][0]["item_id"],
                timestamp=LOG_END - timedelta(minutes=index),
                event_type="purchase" if index % 8 == 0 else "click",
                recommendation_id=response["recommendation_id"],
            )
    return import_job["id"], evaluation_job["id"]


def record_responses(http, import_id, evaluation_id):
    today = datetime.now(UTC).date()
    period = f"since={today - timedelta(days=1)}&until={today + timedelta(days=2)}"
    paths = [
        "/datasets/shop",
        "/keys",
        f"/jobs/{import_id}",
        f"/evaluate/{evaluation_id}",
        "/interactions?dataset=shop&limit=10000",
        "/items?dataset=shop&limit=1000",
        "/models?dataset=shop",
        "/experiments/split?dataset=shop",
        f"/experiments/results?dataset=shop&{period}",
    ]
    return {path: http.get(path).raise_for_status().json() for path in paths}


def record_rankings(client):
    requests = [*REQUESTS, REQUESTS[0] | {"user_id": "visitor-1"}]
    named = [each | {"model": model["name"]} for model in client.models() for each in requests]
    split = [REQUESTS[0] | {"user_id": f"u{index}"} for index in range(1, 21)]
    responses = [client.recommend(**request) for request in named + split]
    return [
        [request, {field: response[field] for field in ("model", "version", "items")}]
        for request, response in zip(named + split, responses, strict=True)
    ]


def write_service_fixtures(shop, directory):
    with EmbeddedPostgres(directory / "postgres") as postgres:
        arguments = ["serve", "--port", "0", "--data-dir", directory / "service"]
        environment = {"CTXREC_DATABASE_URL": postgres.url}
        with ServiceProcess(*arguments, env=environment) as service:
            client = Client(service.url, dataset="shop")
            job_ids = populate_database(client, shop)
            keys = {"admin": client.create_key("admin", name="operator")["key"]}
            client = Client(service.url, dataset="shop", api_key=keys["admin"])
            keys["read"] = client.create_key("read", name="storefront", dataset="shop")["key"]
        # Stopping the service has flushed its impression counts.
        dump = ["--format=custom", "--compress=9", "--file", FIXTURES / "database.dump"]
        subprocess.run([postgres.binaries / "pg_dump", *dump, postgres.url], check=True)
        with ServiceProcess(*arguments, "--no-jobs", env=environment) as service:
            headers = {"Authorization": f"Bearer {keys['admin']}"}
            http = httpx2.Client(base_url=service.url, headers=headers)
            expected = {"keys": keys, "import_id": job_ids[0], "evaluation_id": job_ids[1]}
            expected["responses"] = record_responses(http, *job_ids)
            client = Client(service.url, dataset="shop", api_key=keys["admin"])
            write_json("service.json.gz", expected | {"rankings": record_rankings(client)})
            write_json("openapi.json.gz", http.get("/openapi.json").raise_for_status().json())


def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    interface = {
        "commands": describe_commands(),
        "callables": describe_callables(),
        "types": describe_types(),
    }
    write_json("interface.json.gz", interface)
    shop = generate_data()
    write_library_fixtures()
    with tempfile.TemporaryDirectory() as directory:
        write_service_fixtures(shop, Path(directory))


if __name__ == "__main__":
    main()
