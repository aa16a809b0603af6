"""Runs models: concurrent requests share one call, and slow calls run in a thread pool."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from weakref import WeakKeyDictionary

from ctxrec.ranking.filters import Not, Selector
from ctxrec.ranking.request import RecommendationResult, Request
from ctxrec.resources import get_cpu_count
from ctxrec_service.http.batching import Batcher
from ctxrec_service.recommendations.lazy_tables import create_warm_up_request, get_table_key
from ctxrec_service.recommendations.model_cache import ServingModel

# A batch runs inline, on the event loop, if its estimated CPU time is below both limits. A thread
# would cost more than such a call, and would contend with the loop for the GIL.
MAX_INLINE_REQUEST_SECONDS = 0.003
MAX_INLINE_BATCH_SECONDS = 0.03
MAX_INLINE_IDS = 2_000
MAX_INLINE_ITEMS = 100_000
# The weight of the latest batch in the moving average of CPU time per request.
_SMOOTHING_FACTOR = 0.25


class InferenceRunner:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._executor = ThreadPoolExecutor(max(2, get_cpu_count()), "inference")
        self._batcher = Batcher(self._run_batch, should_isolate=lambda _: True, serial=False)
        self._seconds_per_request: WeakKeyDictionary[ServingModel, float] = WeakKeyDictionary()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    def run_in_thread[Result](self, function: Callable[[], Result]) -> asyncio.Future[Result]:
        return self._loop.run_in_executor(self._executor, function)

    def recommend(
        self, serving_model: ServingModel, request: Request
    ) -> asyncio.Future[RecommendationResult]:
        """Ranks `request` in a batch with concurrent requests, or alone if it is expensive."""
        key = get_table_key(request)
        if key and key not in serving_model.warm_up_requests:
            serving_model.warm_up_requests[key] = create_warm_up_request(request)
        has_tables = key is None or key in serving_model.built_tables
        if has_tables and not _is_expensive(serving_model, request):
            return self._batcher.submit(serving_model, request)

        def rank_alone() -> RecommendationResult:
            [result] = serving_model.model.recommend_batch([request])
            if key:
                serving_model.built_tables.add(key)
            return result

        return self.run_in_thread(rank_alone)

    async def _run_batch(
        self, serving_model: ServingModel, requests: list[Request]
    ) -> list[RecommendationResult]:
        estimate = self._seconds_per_request.get(serving_model, MAX_INLINE_REQUEST_SECONDS)
        if (
            estimate < MAX_INLINE_REQUEST_SECONDS
            and estimate * len(requests) < MAX_INLINE_BATCH_SECONDS
        ):
            results, seconds = _time_batch(serving_model, requests)
        else:
            results, seconds = await self.run_in_thread(
                partial(_time_batch, serving_model, requests)
            )
        latest = seconds / len(requests)
        average = self._seconds_per_request.get(serving_model, latest)
        self._seconds_per_request[serving_model] = average + _SMOOTHING_FACTOR * (latest - average)
        return results


def _time_batch(
    serving_model: ServingModel, requests: list[Request]
) -> tuple[list[RecommendationResult], float]:
    """Returns the results of `requests`, and the CPU seconds that they took."""
    start = time.thread_time()
    return serving_model.model.recommend_batch(requests), time.thread_time() - start


def _count_terms(selector: Selector) -> int:
    conditions = (selector.where or {}).values()
    operands = [term.condition if isinstance(term, Not) else term for term in conditions]
    operands.append(list(selector.categories or ()))
    return sum(len(operand) if isinstance(operand, list) else 1 for operand in operands)


def _is_expensive(serving_model: ServingModel, request: Request) -> bool:
    id_count = len(request.history.times) + len(request.exclude) + len(request.candidates or ())
    id_count += len(request.served)
    boosts = request.filters and request.filters.boosts
    for selector in (request.filters, request.scenario_selector, *(boosts or ())):
        id_count += _count_terms(selector) if selector else 0
    if request.explain or id_count > MAX_INLINE_IDS:
        return True
    # Compiling a request's rules takes a pass over all items.
    has_rules = request.filters or request.scenario_selector
    if has_rules or request.similar_to or request.candidates or request.at is not None:
        model = serving_model.model
        return len(model.items) + len(model.catalogue.ids) > MAX_INLINE_ITEMS
    return False
