"""A mixed workload that records acknowledged writes, for fault injection and the soak test."""

import itertools
import json
import math
import random
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import httpx2

from ctxrec.synthetic.shop import generate_shop

# `live` receives the writes. `static` never changes, so its expected rankings are known.
LIVE, STATIC = {"dataset": "live"}, {"dataset": "static"}
PROBE = {**STATIC, "model": "probe", "user_id": "u7", "at": "2099-01-01", "n": 20}
PROBE_CONFIGS = [{"algorithm": "item_knn", "k": k, "fill": False} for k in (3, 30)]
TIMEOUT_SECONDS = 180
# A slower response from a running replica counts as no response.
MAX_RESPONSE_SECONDS = 15


class Traffic:
    """Sends each request to a random replica, which may be down."""

    def __init__(self, urls: Sequence[str], seed: int, interval: float = 0.02) -> None:
        self._urls = urls
        self._interval = interval
        self._rng = random.Random(seed)
        self._client = httpx2.Client(timeout=60, limits=httpx2.Limits(keepalive_expiry=2))
        # The last time at which each replica was down; infinity while it is down.
        self._down_until = dict.fromkeys(urls, -math.inf)
        self._write_counter = itertools.count()
        self._stop = threading.Event()
        self._shop = generate_shop(200, seed=seed)
        self._expected_rankings: list[list[dict[str, Any]]] = []
        self.problems: list[str] = []
        self.no_response_count = 0
        self.slowest_response_seconds = 0.0
        self.statuses: Counter[int | None] = Counter()
        # Event counts by write name. A write's event ids start with its name.
        self.sent_counts: dict[str, int] = {}
        self.acknowledged: set[str] = set()
        self.job_ids: list[str] = []
        self.rankings_by_version: dict[int, set[str]] = defaultdict(set)

    def prepare(self, **live_settings: object) -> None:
        self.retry_request("PUT", "/datasets/static", json={"rebuild_after_seconds": None})
        self.retry_request(
            "PUT", "/datasets/live", json={"rebuild_after_seconds": 1, **live_settings}
        )
        self.retry_request("POST", "/interactions", params=STATIC, json=self._shop.events)
        for config in PROBE_CONFIGS:
            self._wait_for_job(
                self.retry_request("PUT", "/models/probe", params=STATIC, json=config)
            )
            self._expected_rankings.append(
                self.retry_request("GET", "/recommendations", params=PROBE)["items"]
            )
        first, second = self._expected_rankings
        assert first and second and first != second

    @contextmanager
    def run_in_background(self, steps: Sequence[Callable[[], None]]) -> Iterator[None]:
        """Runs each step in a loop on its own thread until the block exits."""

        def repeat(step: Callable[[], None]) -> None:
            while not self._stop.wait(self._interval):
                step()

        with ThreadPoolExecutor(len(steps)) as pool:
            loops = [pool.submit(repeat, step) for step in steps]
            try:
                yield
            finally:
                self._stop.set()
        for loop in loops:
            loop.result()

    @contextmanager
    def expect_downtime(self, url: str) -> Iterator[None]:
        """Requests to the replica at `url` that overlap the block may lose their connection."""
        self._down_until[url] = math.inf
        try:
            yield
        finally:
            self._down_until[url] = time.monotonic()

    def post_with_retries(self) -> None:
        name, events = self._create_events(self._rng.choice([1, 1, 20]))
        self.retry_request("POST", "/interactions", params=LIVE, json=events)
        self.acknowledged.add(name)

    def post_once(self) -> None:
        name, events = self._create_events(50)
        if self.try_request("POST", "/interactions", params=LIVE, json=events):
            self.acknowledged.add(name)

    def import_file(self) -> None:
        name, events = self._create_events(1000)
        lines = "\n".join(map(json.dumps, events))
        if job := self.try_request("POST", "/imports", params=LIVE, content=lines):
            result = self._wait_for_job(job)
            self.acknowledged.add(name)
            if result and result["accepted"] != len(events):
                self.problems.append(f"Import {job['id']} of {len(events)} rows reports {result}")

    def rebuild(self) -> None:
        config = self._rng.choice(PROBE_CONFIGS)
        if job := self.try_request("PUT", "/models/probe", params=STATIC, json=config):
            self._wait_for_job(job)

    def evaluate(self) -> None:
        plan = {"models": [{"algorithm": "item_knn", "k": self._rng.randint(1, 1000)}]}
        if job := self.try_request("POST", "/evaluate", params=STATIC, json=plan):
            self._wait_for_job(job)
        self._stop.wait(2)

    def recommend(self) -> None:
        user_id = self._rng.choice(self._shop.events)["user_id"]
        self.try_request("GET", "/recommendations", params={**LIVE, "user_id": user_id})
        if response := self.try_request("GET", "/recommendations", params=PROBE):
            self.rankings_by_version[response["version"]].add(json.dumps(response["items"]))
            if response["items"] not in self._expected_rankings:
                self.problems.append(f"Unexpected ranking: {response}")

    def try_request(self, method: str, path: str, url: str | None = None, **options: Any) -> Any:
        """Returns the JSON body, or None after a transport error or an error status."""
        url, started = url or self._rng.choice(self._urls), time.monotonic()
        try:
            response = self._client.request(method, url + path, **options)
        except httpx2.TransportError as error:
            self.statuses[None] += 1
            if isinstance(error, httpx2.TimeoutException) or started > self._down_until[url]:
                self._record_no_response(f"{method} {path}: {error!r}")
            return None
        if started > self._down_until[url]:
            seconds = time.monotonic() - started
            self.slowest_response_seconds = max(self.slowest_response_seconds, seconds)
            if seconds > MAX_RESPONSE_SECONDS:
                self._record_no_response(f"{method} {path} took {seconds:.0f} s")
        self.statuses[response.status_code] += 1
        if response.is_success:
            return response.json()
        if response.status_code != 503 or "Retry-After" not in response.headers:
            self.problems.append(f"{method} {path}: {response.status_code} {response.text}")
        return None

    def retry_request(self, method: str, path: str, **options: Any) -> Any:
        """Retries `try_request` until it succeeds, and returns the JSON body."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (body := self.try_request(method, path, **options)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{method} {path} never succeeded: {self.problems[-3:]}")
            time.sleep(0.1)
        return body

    def verify_replica(self, url: str) -> None:
        """Returns once the replica at `url` has stored an event and served a ranking."""
        name, events = self._create_events(1)
        self.retry_request("POST", "/interactions", url=url, params=LIVE, json=events)
        self.acknowledged.add(name)
        self.retry_request("GET", "/recommendations", url=url, params=PROBE)

    def _record_no_response(self, description: str) -> None:
        self.no_response_count += 1
        self.problems.append(f"No response: {description}")

    def _wait_for_job(self, job: dict[str, Any]) -> Any:
        self.job_ids.append(job["id"])
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while job["status"] in ("queued", "running") and time.monotonic() < deadline:
            time.sleep(0.1)
            job = self.retry_request("GET", f"/jobs/{job['id']}")
        if job["status"] != "succeeded":
            self.problems.append(f"A job did not succeed: {job}")
        return job["result"]

    def _create_events(self, count: int) -> tuple[str, list[dict[str, Any]]]:
        name = f"write{next(self._write_counter)}"
        self.sent_counts[name] = count
        now = time.time()
        return name, [
            {**event, "event_id": f"{name}-{index}", "timestamp": now}
            for index, event in enumerate(self._rng.choices(self._shop.events, k=count))
        ]
