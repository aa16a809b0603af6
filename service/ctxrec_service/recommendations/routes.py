"""Routes for recommendations, similar items, reranking, why-not queries, batches and exports."""

from typing import Annotated

from fastapi import APIRouter, Body, Response
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.datastructures import State

from ctxrec.ranking.pins import validate_pins
from ctxrec_service.datasets.dependencies import CurrentDataset
from ctxrec_service.errors import ConflictError, NotFoundError
from ctxrec_service.http.dependencies import AppDatabase, Transaction
from ctxrec_service.http.direct_route import DirectRoute
from ctxrec_service.http.permissions import DatasetScope, requires
from ctxrec_service.http.routing import RawBodyRoute, document_body_as, validate_body
from ctxrec_service.http.schemas import DEFAULT_DATASET, DatasetName
from ctxrec_service.jobs.files import read_file
from ctxrec_service.jobs.queue import enqueue_job
from ctxrec_service.jobs.schemas import Job, set_location_header
from ctxrec_service.jobs_api.routes import RequestedJob
from ctxrec_service.models.repository import get_model_id
from ctxrec_service.recommendations.batch_response import create_batch_response
from ctxrec_service.recommendations.converters import parse_target_time
from ctxrec_service.recommendations.lifespan import AppRecommender, run_recommender
from ctxrec_service.recommendations.recommender import Recommender
from ctxrec_service.recommendations.scenario_cache import ServingScenario
from ctxrec_service.recommendations.schemas import (
    EXPORT_FILE_NAME,
    EXPORT_JOB_KIND,
    MAX_BATCH_REQUESTS,
    ListOptions,
    RecommendationRequest,
    Recommendations,
    RerankRequest,
    SimilarToCart,
    SimilarToItem,
    WhyNot,
    WhyNotRequest,
)
from ctxrec_service.scenarios.repository import get_scenario

_JSON_LINES = "application/x-ndjson"

router = APIRouter(tags=["recommendations"], lifespan=run_recommender, route_class=RawBodyRoute)
direct_router = APIRouter(
    tags=["recommendations"],
    route_class=DirectRoute,
    responses={
        404: {"description": "The dataset, model or scenario does not exist"},
        422: {"description": "A field is invalid or unknown"},
    },
)

_RequestBatch = Annotated[list[RecommendationRequest], Field(max_length=MAX_BATCH_REQUESTS)]


def _get_recommender(state: State) -> Recommender:
    recommender: Recommender = state.recommender
    return recommender


@direct_router.get("/recommendations", response_model=Recommendations)
@requires("read")
async def get_recommendations(state: State, dataset: str, request: RecommendationRequest) -> object:
    """Returns the top `n` items for a user, at a time and in a context."""
    return await _get_recommender(state).recommend(dataset, request)


@direct_router.post("/recommendations", response_model=Recommendations)
@requires("read")
async def recommend(state: State, dataset: str, request: RecommendationRequest) -> object:
    """Returns the top `n` items for a user or an anonymous history. Accepts every filter."""
    return await _get_recommender(state).recommend(dataset, request)


@direct_router.get("/similar", response_model=Recommendations)
@requires("read")
async def get_similar(state: State, dataset: str, request: SimilarToItem) -> object:
    """Returns the items most similar to `item_id`."""
    return await _get_recommender(state).recommend(dataset, request)


@direct_router.post("/similar", response_model=Recommendations)
@requires("read")
async def similar_to_cart(state: State, dataset: str, request: SimilarToCart) -> object:
    """Returns the items most similar to `item_ids`, without the seen items of `user_id`."""
    return await _get_recommender(state).recommend(dataset, request)


@direct_router.post("/rerank", response_model=Recommendations)
@requires("read")
async def rerank(state: State, dataset: str, request: RerankRequest) -> object:
    """Returns each of `item_ids` exactly once, reordered for the user."""
    return await _get_recommender(state).recommend(dataset, request.to_recommendation_request())


@direct_router.get("/recommendations/why-not", response_model=WhyNot)
@requires("read")
async def get_why_not(state: State, dataset: str, request: WhyNotRequest) -> object:
    """Returns why `item_id` is not in the list that the other parameters request."""
    return await _get_recommender(state).why_not(dataset, request)


@direct_router.post("/recommendations/why-not", response_model=WhyNot)
@requires("read")
async def why_not(state: State, dataset: str, request: WhyNotRequest) -> object:
    """Returns why `item_id` is not in the list that the other fields request."""
    return await _get_recommender(state).why_not(dataset, request)


@router.post("/recommendations/batch", response_model=list[Recommendations])
@requires("read")
async def recommend_batch(
    batch: Annotated[bytes, document_body_as(_RequestBatch), Body()],
    recommender: AppRecommender,
    dataset: DatasetName = DEFAULT_DATASET,
) -> Response:
    """Returns a response per request, in order, from a single version of each model."""
    return await create_batch_response(recommender, dataset, batch)


@router.post("/recommendations/exports", status_code=202)
@requires("admin")
async def export_recommendations(
    body: Annotated[bytes, document_body_as(ListOptions), Body()],
    dataset: CurrentDataset,
    connection: Transaction,
    response: Response,
) -> Job:
    """Starts a job that computes recommendations for every user who has events."""
    options = await validate_body(ListOptions.model_validate, body)
    if options.model is not None:
        await get_model_id(connection, dataset.id, options.model)  # 404 for an unknown model
    validate_pins(options.pins or (), dataset.settings.zone)
    if options.scenario is not None:
        scenario = await get_scenario(connection, dataset.id, options.scenario)
        request = RecommendationRequest(scenario=options.scenario)
        ServingScenario.from_scenario(scenario).check_route(request)
    params = options.model_dump(mode="json", by_alias=True, exclude_unset=True)
    params["at"] = parse_target_time(options, dataset.settings.zone)
    job = await enqueue_job(connection, EXPORT_JOB_KIND, dataset.id, params)
    return set_location_header(job, response)


@router.get(
    "/recommendations/exports/{job_id}",
    response_class=StreamingResponse,
    responses={200: {"content": {_JSON_LINES: {}}}},
)
@requires("read", DatasetScope.FILTERED)
async def download_recommendations(job: RequestedJob, database: AppDatabase) -> Response:
    """Returns a line per user: the response of `/recommendations`, with its `user_id`."""
    if job.kind != EXPORT_JOB_KIND:
        raise NotFoundError(f"Job {job.id} is not an export of recommendations")
    if job.status != "succeeded":
        raise ConflictError(f"The export has not succeeded: its status is {job.status}")
    return StreamingResponse(
        read_file(database, int(job.id), EXPORT_FILE_NAME),
        headers={"Content-Disposition": f'attachment; filename="{EXPORT_FILE_NAME}"'},
        media_type=_JSON_LINES,
    )
