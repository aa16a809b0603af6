"""The time from posting a file to the first trained `auto` model, beside another version's."""

import shlex
import statistics
import time
from contextlib import ExitStack

from benchmarks.harness import (
    Service,
    create_argument_parser,
    load_selected_logs,
    print_header,
    print_measurement,
    print_ratio,
    run_temporary_service,
    write_csv,
)

POLL_SECONDS = 0.1


def start_import(service: Service, dataset: str, content: bytes, **settings: object) -> float:
    """Imports into a new dataset, and returns the time at which the upload started."""
    service.client.put(f"/datasets/{dataset}", json=settings).raise_for_status()
    started = time.perf_counter()
    service.wait_for_job(
        service.client.post("/imports", params={"dataset": dataset}, content=content)
    )
    return started


def measure_automatic_build(service: Service, dataset: str, content: bytes) -> tuple[float, float]:
    """Returns the seconds until the first trained version is live, and until its job ends."""
    client, params = service.client, {"dataset": dataset}
    started = start_import(service, dataset, content)
    while not (model := client.get("/models/default", params=params).json())["version"]:
        time.sleep(POLL_SECONDS)
    first_seconds = time.perf_counter() - started
    if model["summary"]["validation"] is None:
        raise SystemExit(f"{dataset} has too few events to train on")
    jobs = client.get("/jobs", params=params).json()["jobs"]
    job_id = next(job["id"] for job in jobs if job["kind"] == "rebuild")
    service.wait_for_job(client.get(f"/jobs/{job_id}"))
    return first_seconds, time.perf_counter() - started


def measure_requested_build(service: Service, dataset: str, content: bytes) -> float:
    """Requests the build, so that no `rebuild_after_seconds` is included."""
    started = start_import(service, dataset, content, rebuild_after_seconds=None)
    service.build_model("default", {"algorithm": "auto"}, dataset)
    return time.perf_counter() - started


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--baseline", metavar="COMMAND", help="runs another version's `ctxrec`")
    parser.set_defaults(logs=["posters"], scale=0.4, repeats=3)
    options = parser.parse_args()
    print_header()
    with ExitStack() as stack:
        service = stack.enter_context(run_temporary_service())
        service.process.wait_for_output("The worker is ready")
        baseline = options.baseline and stack.enter_context(
            run_temporary_service(command=shlex.split(options.baseline))
        )
        for name, log in load_selected_logs(options):
            content = write_csv(log, service.directory / "log.csv", ratings=True).read_bytes()
            runs = [
                (
                    *measure_automatic_build(service, dataset, content),
                    measure_requested_build(baseline, dataset, content) if baseline else 0,
                )
                for dataset in (f"{name}-{run}" for run in range(options.repeats))
            ]
            first, full, other = map(statistics.median, zip(*runs, strict=True))
            label = f"First model of {len(log):,} events"
            if baseline:
                print_ratio(label, name, first, other, "baseline", 2)
            else:
                print_measurement(label, name, first, "s")
            print_measurement("  until the full build", name, full, "s")


if __name__ == "__main__":
    main()
