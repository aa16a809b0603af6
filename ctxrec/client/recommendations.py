"""Client operations that return or export recommendations."""

from collections.abc import Iterable, Sequence
from itertools import batched
from pathlib import Path
from typing import Unpack

from ctxrec.client.base import BaseClient, FilePath, RequestFlow, Transfer, quote_segment
from ctxrec.client.transports import operation
from ctxrec.client.types import (
    Id,
    Job,
    ListOptions,
    RecommendationRequest,
    Recommendations,
    RequestOptions,
    RerankOptions,
    WhyNot,
)

_REQUESTS_PER_BATCH = 1_000


class RecommendationOperations(BaseClient):
    @operation
    def recommend(
        self, user_id: Id | None = None, **options: Unpack[RequestOptions]
    ) -> RequestFlow[Recommendations]:
        """Returns the top items for `user_id`, or for an anonymous `history` if it is None."""
        return self._request("POST", "/recommendations", {"user_id": user_id, **options})

    @operation
    def recommend_many(
        self, requests: Iterable[RecommendationRequest]
    ) -> RequestFlow[list[Recommendations]]:
        """Returns one response per request, in order.

        Each batch of 1,000 uses one model version.
        """
        responses: list[Recommendations] = []
        for batch in batched(requests, _REQUESTS_PER_BATCH, strict=False):
            responses += yield from self._request("POST", "/recommendations/batch", batch)
        return responses

    @operation
    def similar(
        self, item_ids: Id | Sequence[Id], **options: Unpack[RecommendationRequest]
    ) -> RequestFlow[Recommendations]:
        """Returns the items most related to one item, or to a cart of items."""
        is_cart = isinstance(item_ids, Iterable) and not isinstance(item_ids, str)
        cart = item_ids if is_cart else [item_ids]
        return self._request("POST", "/similar", {"item_ids": cart, **options})

    @operation
    def rerank(
        self, item_ids: Sequence[Id], user_id: Id | None = None, **options: Unpack[RerankOptions]
    ) -> RequestFlow[Recommendations]:
        """Returns each of `item_ids` exactly once, reordered for the user."""
        body = {"item_ids": item_ids, "user_id": user_id, **options}
        return self._request("POST", "/rerank", body)

    @operation
    def why_not(
        self,
        user_id: Id | None,
        item_id: Id,
        *,
        similar_to: Sequence[Id] | None = None,
        **options: Unpack[RequestOptions],
    ) -> RequestFlow[WhyNot]:
        """Explains why `item_id` is absent from the list of `recommend`, or of `similar_to`."""
        body = {"user_id": user_id, "item_id": item_id, "similar_to": similar_to, **options}
        return self._request("POST", "/recommendations/why-not", body)

    @operation
    def export_recommendations(self, **options: Unpack[ListOptions]) -> RequestFlow[Job]:
        """Starts a job that recommends for every user. See `download_recommendations`."""
        return self._request("POST", "/recommendations/exports", options, idempotent=False)

    @operation
    def download_recommendations(self, job_id: str, path: FilePath) -> RequestFlow[None]:
        """Saves a finished export to `path`, as JSON Lines."""
        route = f"/recommendations/exports/{quote_segment(job_id)}"
        return self._request("GET", route, dataset_scoped=False, download=Transfer(Path(path)))
