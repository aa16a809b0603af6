"""Dashboard page load times in Chromium, from navigation until the last chart is rendered."""

import shutil
from functools import partial

from playwright.sync_api import Page, sync_playwright

from benchmarks.harness import (
    create_argument_parser,
    create_timer,
    load_selected_logs,
    measure_interleaved,
    print_header,
    print_measurement,
    run_temporary_service,
)

PATHS = {
    "Data": "/",
    "Upload": "/dashboard/upload",
    "Context": "/dashboard/context",
    "Evaluations": "/dashboard/evaluations",
    "Explorer": "/dashboard/explorer",
    "Scenarios": "/dashboard/scenarios",
    "Models": "/dashboard/models",
}
MAX_SECONDS = 1
DECAY_CONFIG = {"algorithm": "item_knn", "decay": {"half_life_days": 7}}
SWEEP = {
    "models": [{"algorithm": "item_knn"}],
    "grid": {"decay.half_life_days": [1, 7, 30]},
    "protocol": {"kind": "time_split", "max_cases": 2_000},
}
_IS_COMPLETE = """() => !document.querySelector(
    "[data-figure]:not(:has(.main-svg)), [data-refresh] + .empty")"""


def open_page(page: Page, url: str) -> None:
    page.goto(url)
    page.wait_for_function(_IS_COMPLETE, timeout=0)


def main() -> None:
    options = create_argument_parser(__doc__).parse_args()
    print_header()
    with run_temporary_service() as service, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for log_name, log in load_selected_logs(options):
            service.import_log(log, log_name)
            timers = {
                title: create_timer(
                    partial(open_page, page, f"{service.url}{path}?dataset={log_name}")
                )
                for title, path in PATHS.items()
            }
            # The first load of these pages waits for a job that scans the log.
            for title in ("Data", "Context"):
                print_measurement(
                    f"{title} page, first after an import", log_name, timers[title](), "s"
                )
            service.build_model("default", DECAY_CONFIG, log_name)
            service.build_model("classic", {"algorithm": "item_knn"}, log_name)
            service.wait_for_job(
                service.client.post("/evaluate", params={"dataset": log_name}, json=SWEEP)
            )
            for title, seconds in measure_interleaved(timers, options.repeats).items():
                print_measurement(f"{title} page", log_name, seconds, "s", MAX_SECONDS)
            service.client.delete(f"/datasets/{log_name}").raise_for_status()


if __name__ == "__main__":
    main()
