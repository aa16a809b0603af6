"""Builds the response of `/recommendations/batch` in memory that does not grow with the batch."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO

import orjson
from fastapi import Response
from fastapi.responses import StreamingResponse

from ctxrec_service.http.routing import validate_array
from ctxrec_service.recommendations.recommender import BatchSnapshot, PendingResponse, Recommender
from ctxrec_service.recommendations.schemas import MAX_BATCH_REQUESTS, RecommendationRequest

# A larger response is spooled to a temporary file, and streamed from there.
_MAX_IN_MEMORY_BYTES = 4 * 2**20


async def create_batch_response(recommender: Recommender, dataset: str, body: bytes) -> Response:
    """Ranks the JSON array of requests in `body`.

    One invalid request fails the batch, so nothing is sent or counted until all are ranked.
    """
    snapshot = BatchSnapshot()
    impression_callbacks: list[Callable[[], str]] = []
    validate = RecommendationRequest.model_validate
    with ExitStack() as cleanup:
        spool = cleanup.enter_context(SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES))
        async for chunk in validate_array(validate, body, MAX_BATCH_REQUESTS):
            async for responses in recommender.rank_batch(
                dataset, chunk, snapshot, len(impression_callbacks)
            ):
                await asyncio.to_thread(_write_lines, spool, responses)
                impression_callbacks += [pending.count_impression for pending in responses]
        byte_count = spool.tell()
        recommendation_ids = [count_impression() for count_impression in impression_callbacks]
        json_chunks = _iterate_json_array(spool, recommendation_ids)
        if byte_count <= _MAX_IN_MEMORY_BYTES:
            return Response(b"".join(json_chunks), media_type="application/json")
        cleanup.pop_all()  # `_iterate_json_array` closes the file
        return StreamingResponse(json_chunks, media_type="application/json")


def _write_lines(spool: IO[bytes], responses: list[PendingResponse]) -> None:
    for body, _ in responses:
        del body["recommendation_id"]
        spool.write(orjson.dumps(body, option=orjson.OPT_APPEND_NEWLINE))


def _iterate_json_array(spool: IO[bytes], recommendation_ids: list[str]) -> Iterator[bytes]:
    """Yields the spooled lines as one JSON array, each with its `recommendation_id`."""
    with spool:
        spool.seek(0)
        yield b"["
        for index, (recommendation_id, line) in enumerate(
            zip(recommendation_ids, spool, strict=True)
        ):
            prefix = orjson.dumps({"recommendation_id": recommendation_id})[:-1]
            yield b"%s%s,%s" % (b"," if index else b"", prefix, line[1:-1])
        yield b"]"
