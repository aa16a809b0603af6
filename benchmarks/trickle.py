"""The cost of a trickle of events under default settings: write-ahead log, CPU and model lag."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from benchmarks.harness import (
    Service,
    create_argument_parser,
    get_child_cpu_seconds,
    load_selected_logs,
    print_header,
    print_measurement,
    run_temporary_service,
)
from ctxrec.data.interactions import Interactions
from ctxrec.synthetic.generator import Shape, generate_interactions
from tests.support.processes import run_sql

SMALL_LOG = Shape(users=150, items=100, events=1_000)
MAX_LAG_SECONDS = 90
# Not measured: it loads each model, and ends when the first refresh is due.
WARM_UP_SECONDS = 60

_SELECT_WAL_POSITION = "SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint"
_SELECT_MAX_LAG = """
    SELECT coalesce(max(extract(epoch FROM now() - changes.created_at)), 0)::float8
    FROM models JOIN model_versions live ON live.id = live_id
    JOIN dataset_changes changes
        ON changes.dataset_id = models.dataset_id AND changes.revision = live.revision + 1"""


def run_trickle(
    service: Service, log: Interactions, datasets: list[str], interval: float, seconds: float
) -> tuple[float, float, float]:
    """Sends each dataset an event, and requests a list, every `interval` seconds.

    Returns the MB of write-ahead log per minute, the cores used, and the highest lag in seconds.
    """
    rng = np.random.default_rng(0)
    step, started = interval / len(datasets), time.monotonic()
    [(first_position,)] = run_sql(service.database_url, _SELECT_WAL_POSITION)
    cpu_before, max_lag, next_sample = get_child_cpu_seconds(), 0.0, started
    for index in range(int(seconds / step)):
        time.sleep(max(started + index * step - time.monotonic(), 0))
        params = {"dataset": datasets[index % len(datasets)]}
        user, item = log.users[rng.choice(log.user)], log.items[rng.choice(log.item)]
        event = {"user_id": user, "item_id": item}
        service.client.post("/interactions", params=params, json=event).raise_for_status()
        service.client.get("/recommendations", params=params | {"user_id": user}).raise_for_status()
        if time.monotonic() >= next_sample:
            max_lag = max(max_lag, run_sql(service.database_url, _SELECT_MAX_LAG)[0][0])
            next_sample += 4
    elapsed = time.monotonic() - started
    [(last_position,)] = run_sql(service.database_url, _SELECT_WAL_POSITION)
    megabytes_per_minute = (last_position - first_position) / 1e6 / elapsed * 60
    return megabytes_per_minute, (get_child_cpu_seconds() - cpu_before) / elapsed, max_lag


def copy_dataset(service: Service, source: str, target: str) -> None:
    """Copies the events and the built model in SQL, which is much faster than another build."""
    service.client.put(f"/datasets/{target}", json={"rebuild_after_seconds": None})
    query = "SELECT d.id, m.id FROM datasets d JOIN models m ON dataset_id = d.id WHERE d.name = $1"
    [(old_dataset, old_model)] = run_sql(service.database_url, query, source)
    [(dataset, model)] = run_sql(service.database_url, query, target)
    [(version,)] = run_sql(service.database_url, "SELECT nextval('model_versions_id_seq')")
    copies = "".join(
        f"""INSERT INTO {table} SELECT copied.* FROM {table} original, jsonb_populate_record(
            original, '{json.dumps(changes)}') copied WHERE original.{condition};"""
        for table, condition, changes in [
            ("events", f"dataset_id = {old_dataset}", {"dataset_id": dataset}),
            ("dataset_changes", f"dataset_id = {old_dataset}", {"dataset_id": dataset}),
            ("model_arrays", f"model_id = {old_model}", {"model_id": model}),
            ("model_versions", f"model_id = {old_model}", {"model_id": model, "id": version}),
        ]
    )
    promotion = f"UPDATE models SET live_id = {version}, last_number = 1 WHERE id = {model};"
    run_sql(service.database_url, f"DO $$ BEGIN {copies} {promotion} END $$")


def measure_rebuild_writes(service: Service) -> float:
    """Returns the MB of write-ahead log for storing a copy of a model, and deleting it later."""
    url = service.database_url
    [(first_position,)] = run_sql(url, _SELECT_WAL_POSITION)
    for statement in (
        """INSERT INTO model_arrays SELECT models.id, 'copy ' || digest, position, data
           FROM model_arrays, model_versions live JOIN models ON live_id = live.id
           WHERE strpos(manifest::text, digest) > 0""",
        "CHECKPOINT",
        "DELETE FROM model_arrays WHERE starts_with(digest, 'copy ')",
        "CHECKPOINT",
        "VACUUM model_arrays",
    ):
        run_sql(url, statement)
    return float(run_sql(url, _SELECT_WAL_POSITION)[0][0] - first_position) / 1e6


@contextmanager
def run_warm_service(
    log: Interactions, dataset_count: int, interval: float
) -> Iterator[tuple[Service, list[str]]]:
    """Yields the service and the names of its datasets, each with `log` and a built `auto`."""
    log = replace(log, time=log.time - log.time.max() + time.time())
    datasets = [f"shop-{index}" for index in range(dataset_count)]
    with run_temporary_service() as service:
        service.import_log(log, datasets[0])
        service.build_model("default", {"algorithm": "auto"}, datasets[0])
        for dataset in datasets[1:]:
            copy_dataset(service, datasets[0], dataset)
        for dataset in datasets:
            settings = {"rebuild_after_seconds": 60}  # the default, which `import_log` unsets
            service.client.put(f"/datasets/{dataset}", json=settings).raise_for_status()
        # Otherwise the clean-up after the import would count.
        run_sql(service.database_url, "VACUUM ANALYZE")
        run_trickle(service, log, datasets, interval, WARM_UP_SECONDS)
        # A page's first change after a checkpoint logs the whole page, so each run includes one.
        run_sql(service.database_url, "CHECKPOINT")
        yield service, datasets


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--datasets", type=int, default=100, help="small datasets; 0 skips them")
    parser.add_argument("--no-logs", action="store_true", help="run only the small datasets")
    parser.set_defaults(logs=["posters"], scale=0.4)
    options = parser.parse_args()
    print_header()
    for name, log in () if options.no_logs else load_selected_logs(options):
        with run_warm_service(log, 1, 2) as (service, datasets):
            megabytes, _, lag = run_trickle(service, log, datasets, 2, options.seconds)
            rebuild_megabytes = measure_rebuild_writes(service)
        print_measurement("Write-ahead log, 30 events a minute", name, megabytes, "MB/min", 1)
        print_measurement("  highest model lag", name, lag, "s", MAX_LAG_SECONDS)
        print_measurement("  and for each rebuild", name, rebuild_megabytes, "MB")
    if options.datasets:
        log = generate_interactions(SMALL_LOG).to_interactions()
        with run_warm_service(log, options.datasets, 30) as (service, datasets):
            _, cores, lag = run_trickle(service, log, datasets, 30, options.seconds)
        label = f"{options.datasets} datasets, an event every 30 s"
        print_measurement(label, f"{len(log)} events", cores, "cores", 0.1)
        print_measurement("  highest model lag", "", lag, "s", MAX_LAG_SECONDS)


if __name__ == "__main__":
    main()
