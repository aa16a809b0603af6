"""The serving pipeline: load the history, select the model, rank, and count the impression."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ctxrec.errors import InputError
from ctxrec.ranking.explanations import MAX_REASONS
from ctxrec.ranking.request import RecommendationResult, Request, Source
from ctxrec_service.db.database import Database
from ctxrec_service.db.tables.models import DEFAULT_MODEL
from ctxrec_service.errors import NotFoundError
from ctxrec_service.experiments.impressions import ImpressionCounter
from ctxrec_service.experiments.schemas import TrafficType
from ctxrec_service.items.revisions import read_catalogue_revisions
from ctxrec_service.monitoring.metrics import request_metrics
from ctxrec_service.recommendations.converters import JsonObject, to_library_request, to_response
from ctxrec_service.recommendations.history_loader import HistoryLoader
from ctxrec_service.recommendations.inference import MAX_INLINE_IDS, InferenceRunner
from ctxrec_service.recommendations.model_cache import ModelCache, ServingModel
from ctxrec_service.recommendations.repository import (
    ALL_FIELDS,
    NO_FIELDS,
    DatasetRevisions,
    HistoryFields,
    UserHistory,
    get_impression_fields,
)
from ctxrec_service.recommendations.scenario_cache import (
    NO_SCENARIO,
    ScenarioCache,
    ServingScenario,
)
from ctxrec_service.recommendations.schemas import RecommendationRequest, WhyNot, WhyNotRequest
from ctxrec_service.settings import Settings

# A batch is ranked in chunks of about this many history events, excluded ids and output values.
_MAX_CHUNK_COST = 100_000


class _PreparedRequest(NamedTuple):
    api_request: RecommendationRequest
    request: Request
    serving_model: ServingModel
    traffic: TrafficType


class PendingResponse(NamedTuple):
    """A response whose impression has not been counted yet."""

    body: JsonObject
    count_impression: Callable[[], str]
    """Counts the impression, and returns its `recommendation_id`."""

    def finalize(self) -> JsonObject:
        """Counts the impression, and returns `body` with its `recommendation_id`."""
        self.body["recommendation_id"] = self.count_impression()
        return self.body


@dataclass(frozen=True)
class BatchSnapshot:
    """The model versions and scenarios that a batch has used, by name."""

    models: dict[str, ServingModel] = field(default_factory=dict)
    scenarios: dict[str | None, ServingScenario] = field(
        default_factory=lambda: {None: NO_SCENARIO}
    )


class _BatchEntry(NamedTuple):
    row: int
    api_request: RecommendationRequest
    scenario: ServingScenario
    history: UserHistory
    serving_model: ServingModel
    traffic: TrafficType

    def estimate_cost(self) -> int:
        request = self.api_request
        id_count = len(self.history.events.times) + len(request.exclude or ())
        return id_count + request.n * (1 + MAX_REASONS * request.explain)


class Recommender:
    """Serves every dataset in one process.

    Its methods raise NotFoundError for an unknown dataset, model or scenario, and InputError for
    an invalid request. `history_database` is a separate pool, so that other queries cannot delay
    histories.
    """

    def __init__(self, database: Database, history_database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._history_loader = HistoryLoader(history_database)
        self._inference = InferenceRunner()
        self._model_caches: dict[int, ModelCache] = {}
        self._scenario_cache = ScenarioCache(database)
        # By dataset, requested model and scenario. The history query also determines the model, so
        # it reads the fields that earlier requests needed, and is repeated if the model needs more.
        self._history_fields: dict[tuple[str, str | None, str | None], HistoryFields] = {}
        self.impression_counter = ImpressionCounter()

    def close(self) -> None:
        self._inference.close()

    async def recommend(self, dataset: str, request: RecommendationRequest) -> JsonObject:
        """Returns a `Recommendations`, and counts it as an impression."""
        revisions, prepared = await self._prepare_request(dataset, request)
        result = await self._inference.recommend(prepared.serving_model, prepared.request)
        return self._create_response(revisions, prepared, result).finalize()

    async def preview(
        self, dataset: str, request: RecommendationRequest, draft: ServingScenario = NO_SCENARIO
    ) -> JsonObject:
        """Returns a `Recommendations` without counting an impression.

        `draft` is an unsaved scenario, which applies if `request` names none.
        """
        revisions, prepared = await self._prepare_request(dataset, request, draft)
        result = await self._inference.recommend(prepared.serving_model, prepared.request)
        return self._create_response(revisions, prepared, result).body

    async def why_not(self, dataset: str, request: WhyNotRequest) -> JsonObject:
        """Returns a `WhyNot`: the rank of `request.item_id`, or the rule that excludes it."""
        _, prepared = await self._prepare_request(dataset, request)
        serving_model = prepared.serving_model
        reason, rank = await self._inference.run_in_thread(
            lambda: serving_model.model.why_not(prepared.request, request.item_id)
        )
        return WhyNot(
            item_id=request.item_id,
            reason=reason,
            rank=rank,
            model=serving_model.name,
            version=serving_model.version_number,
        ).model_dump()

    async def rank_batch(
        self,
        dataset: str,
        requests: Sequence[RecommendationRequest],
        snapshot: BatchSnapshot,
        first_row: int = 0,
        is_export: bool = False,
    ) -> AsyncIterator[list[PendingResponse]]:
        """Yields the responses in order, in chunks of bounded cost.

        Args:
            snapshot: Missing models and scenarios are added to it, so that calls that share it
                use the same ones.
            first_row: The index of `requests[0]` in error messages.
            is_export: Whether the impressions count as `export` traffic.
        """
        user_ids = [request.user_id for request in requests]
        revisions, resolved_ids = await self._history_loader.resolve_users(dataset, user_ids)
        for scenario_name in {request.scenario for request in requests}:
            if scenario_name and scenario_name not in snapshot.scenarios:
                scenario = await self._scenario_cache.get_scenario(scenario_name, revisions)
                snapshot.scenarios[scenario_name] = scenario
        selections = []
        for row, (request, user_id) in enumerate(
            zip(requests, resolved_ids, strict=True), first_row
        ):
            scenario = snapshot.scenarios[request.scenario]
            try:
                request = scenario.apply(request)
            except InputError as error:
                raise InputError(f"request {row}: {error}") from None
            selections.append(
                (request, scenario, *_select_model(request, scenario, user_id, revisions))
            )
        fields = ALL_FIELDS if any(request.history for request in requests) else NO_FIELDS
        fields = fields.union(*(get_impression_fields(selection[0]) for selection in selections))
        for name in {name for _, _, name, _ in selections}:
            if name not in snapshot.models:
                snapshot.models[name] = await self._get_cache(revisions).get_model(name, revisions)
            fields |= snapshot.models[name].model.history_fields

        def rank_chunk(entries: list[_BatchEntry]) -> list[PendingResponse]:
            return [self._create_response(revisions, *pair) for pair in _rank_entries(entries)]

        histories = self._history_loader.iterate_histories(dataset, user_ids, fields)
        chunk, cost = [], 0
        for index, (request, scenario, name, traffic) in enumerate(selections):
            history, traffic = await anext(histories), "export" if is_export else traffic
            entry = _BatchEntry(
                first_row + index, request, scenario, history, snapshot.models[name], traffic
            )
            chunk.append(entry)
            cost += entry.estimate_cost()
            if cost >= _MAX_CHUNK_COST or index == len(requests) - 1:
                yield await self._inference.run_in_thread(partial(rank_chunk, chunk))
                chunk, cost = [], 0

    async def get_serving_model(self, dataset: str, name: str) -> ServingModel:
        revisions = (await self._history_loader.load_history(dataset, None, NO_FIELDS)).revisions
        return await self._get_cache(revisions).get_model(name, revisions)

    async def refresh_caches(self) -> None:
        """Refreshes or evicts cached models, since a replaced version may hold an erased user."""
        await self._history_loader.long_histories.evict_stale()
        for cache in list(self._model_caches.values()):
            try:
                is_in_use = await cache.refresh()
            except NotFoundError:
                is_in_use = False
            if not is_in_use:
                del self._model_caches[cache.dataset_id]
                self._scenario_cache.evict(cache.dataset_id)
                self._history_fields = {
                    key: fields
                    for key, fields in self._history_fields.items()
                    if key[0] != cache.dataset_name
                }

    async def preload_catalogues(self) -> None:
        """Starts loading the staged catalogue revisions of the cached datasets."""
        if caches := dict(self._model_caches):
            for revisions in await read_catalogue_revisions(self._database, list(caches)):
                if revisions.latest > revisions.published:
                    await caches[revisions.dataset_id].preload_catalogue(revisions.latest)

    async def _prepare_request(
        self, dataset: str, original: RecommendationRequest, scenario: ServingScenario = NO_SCENARIO
    ) -> tuple[DatasetRevisions, _PreparedRequest]:
        key = dataset, original.model, original.scenario
        fields = ALL_FIELDS if original.history else self._history_fields.get(key, NO_FIELDS)
        fields |= get_impression_fields(original)
        while True:
            history = await self._history_loader.load_history(dataset, original.user_id, fields)
            revisions = history.revisions
            if original.scenario:
                scenario = await self._scenario_cache.get_scenario(original.scenario, revisions)
            api_request = scenario.apply(original)
            name, traffic = _select_model(api_request, scenario, history.user_id, revisions)
            serving_model = await self._get_cache(revisions).get_model(name, revisions)
            required = serving_model.model.history_fields | get_impression_fields(api_request)
            if required <= fields:
                break
            fields |= required
            # Fields that depend on more than the key are not remembered.
            if original.history or original.max_impressions or original.at is not None:
                required = serving_model.model.history_fields
            self._history_fields[key] = self._history_fields.get(key, NO_FIELDS) | required
        request_events, zone = api_request.history, serving_model.zone
        if request_events and len(request_events) + len(history.events.times) > MAX_INLINE_IDS:
            request = await asyncio.to_thread(
                to_library_request, api_request, scenario, history, zone
            )
        else:
            request = to_library_request(api_request, scenario, history, zone)
        return revisions, _PreparedRequest(api_request, request, serving_model, traffic)

    def _get_cache(self, revisions: DatasetRevisions) -> ModelCache:
        if (cache := self._model_caches.get(revisions.dataset_id)) is None:
            cache = ModelCache(self._database, self._settings, revisions)
            self._model_caches[revisions.dataset_id] = cache
        return cache

    def _create_response(
        self, revisions: DatasetRevisions, prepared: _PreparedRequest, result: RecommendationResult
    ) -> PendingResponse:
        api_request, request, serving_model, traffic = prepared
        if not serving_model.version_number and request.kind in (None, "personalized"):
            # The fallback model's own ranking is labelled `popular`.
            sources: list[Source] = [
                "popular" if source == "model" else source for source in result.sources
            ]
            result = result._replace(sources=sources)
        count_impression = partial(
            self._count_impression,
            revisions,
            serving_model,
            traffic,
            request.user_id,
            api_request.scenario,
            (result.sources.count("model"), result.sources.count("popular")),
        )
        body = to_response(api_request, request, result, serving_model)
        return PendingResponse(body, count_impression)

    def _count_impression(
        self,
        revisions: DatasetRevisions,
        serving_model: ServingModel,
        traffic: TrafficType,
        user_id: str | None,
        scenario: str | None,
        item_counts: tuple[int, int],
    ) -> str:
        if traffic != "export":
            request_metrics.count_items(*item_counts)
        return self.impression_counter.count_impression(
            revisions.dataset_id,
            revisions.split_id,
            serving_model.name,
            serving_model.model_id,
            serving_model.version_number,
            traffic,
            user_id,
            scenario,
        )


def _select_model(
    request: RecommendationRequest,
    scenario: ServingScenario,
    user_id: str | None,
    revisions: DatasetRevisions,
) -> tuple[str, TrafficType]:
    """Returns the name of the requested, assigned or default model, and the traffic type."""
    name = request.model or DEFAULT_MODEL
    traffic: TrafficType = "direct"
    if revisions.assigner and request.model is None and user_id is not None:
        assigned_name = revisions.assigner.assign_model(user_id)
        if assigned_name in revisions.models:
            name, traffic = assigned_name, "split"
    if request.is_rerank:
        return name, "rerank"
    if request.anchor_ids:
        return name, "similar"
    # The other kinds are the same under every model, so they would dilute a comparison.
    return name, traffic if scenario.kind in (None, "personalized") else "direct"


def _rank_entries(
    entries: list[_BatchEntry],
) -> list[tuple[_PreparedRequest, RecommendationResult]]:
    """Ranks `entries` with one call per model, and returns the results in their order."""
    prepared_requests = []
    requests_by_model: dict[ServingModel, list[Request]] = defaultdict(list)
    for row, api_request, scenario, history, serving_model, traffic in entries:
        try:
            request = to_library_request(api_request, scenario, history, serving_model.zone)
        except InputError as error:
            raise InputError(f"request {row}: {error}") from None
        prepared_requests.append(_PreparedRequest(api_request, request, serving_model, traffic))
        requests_by_model[serving_model].append(request)
    results = {
        serving_model: iter(serving_model.model.recommend_batch(requests))
        for serving_model, requests in requests_by_model.items()
    }
    return [(prepared, next(results[prepared.serving_model])) for prepared in prepared_requests]
