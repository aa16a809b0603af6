"""The Prometheus counters and histograms of the API processes, and their exposition."""

import asyncio
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from prometheus_client import REGISTRY, Counter, Histogram, generate_latest
from prometheus_client.core import Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

_MAX_BUFFER_SECONDS = 0.02

_request_duration = Histogram(
    "ctxrec_request_duration_seconds",
    "Time from a request's headers to the end of its response",
    ["method", "route", "status"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
)
_posted_events = Counter("ctxrec_events_posted", "Events posted to /interactions", ["outcome"])
_accepted_events = _posted_events.labels("accepted")
_duplicate_events = _posted_events.labels("duplicate")
_served_items = Counter("ctxrec_recommended_items", "Items in served lists", ["source"])
_model_items = _served_items.labels("model")
_popular_items = _served_items.labels("popular")


class RequestMetrics:
    """Buffers the metrics of requests, because updates cost less in a batch. Not thread-safe."""

    def __init__(self) -> None:
        self._durations: list[tuple[str, str, int, float]] = []
        self._model_item_count = self._popular_item_count = 0

    def record_duration(self, method: str, route: str, status: int, seconds: float) -> None:
        """Call it on the event loop at the end of each request. `route` is a path template."""
        if not self._durations:
            asyncio.get_running_loop().call_later(_MAX_BUFFER_SECONDS, self.flush)
        self._durations.append((method, route, status, seconds))

    def count_items(self, model_count: int, popular_count: int) -> None:
        """Adds the items of one served list, by source, to `ctxrec_recommended_items`."""
        self._model_item_count += model_count
        self._popular_item_count += popular_count

    def flush(self) -> None:
        durations, self._durations = self._durations, []
        for method, route, status, seconds in durations:
            _get_duration_histogram(method, route, status).observe(seconds)
        _model_items.inc(self._model_item_count)
        _popular_items.inc(self._popular_item_count)
        self._model_item_count = self._popular_item_count = 0


request_metrics = RequestMetrics()
_get_duration_histogram = cache(_request_duration.labels)


def count_events(accepted_count: int, duplicate_count: int) -> None:
    """Adds the outcome of one POST /interactions to `ctxrec_events_posted`."""
    _accepted_events.inc(accepted_count)
    if duplicate_count:
        _duplicate_events.inc(duplicate_count)


@dataclass
class _StaticCollector(Collector):
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def render_metrics(gauges: list[Metric]) -> bytes:
    """Returns the metrics of all of this replica's processes, and `gauges`, in the text format."""
    collector: Collector = REGISTRY
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        collector = MultiProcessCollector(None)  # type: ignore[no-untyped-call]
    return generate_latest(_StaticCollector([*collector.collect(), *gauges]))
