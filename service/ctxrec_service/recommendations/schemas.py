"""Request and response bodies of the recommendation routes."""

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from ctxrec.limits import MAX_HISTORY_EVENTS
from ctxrec.ranking.filters import Boosts
from ctxrec.ranking.request import Reason, Source, WhyNotReason
from ctxrec.schema import Schema
from ctxrec_service.http.schemas import Id, Name, TimeInput
from ctxrec_service.interactions.schemas import Context, EventFields
from ctxrec_service.scenarios.schemas import ScenarioFields

MAX_BATCH_REQUESTS = 1_000
MAX_CART_ITEMS = 1_000
MAX_ITEM_IDS = 100_000
MAX_RERANKED_ITEMS = 10_000
# The HTTP server accepts URLs of up to 64 KiB.
MAX_CURSOR_LENGTH = 60_000
EXPORT_JOB_KIND = "recommendation_export"
EXPORT_FILE_NAME = "recommendations.jsonl"

ItemIds = Annotated[list[Id], Field(max_length=MAX_ITEM_IDS)]
HistoryEvents = Annotated[list[EventFields], Field(max_length=MAX_HISTORY_EVENTS)]
FillReason = Literal["not_built", "no_history", "too_few_scores"]


class ListOptions(ScenarioFields):
    """The options of a recommendation request that do not identify the user."""

    scenario: Name | None = None
    """The scenario whose filters this request narrows, and whose other fields it overrides."""
    at: TimeInput | None = None
    """The time to recommend for. If omitted, it is now and the whole history is used."""
    context: Context | None = None
    """The target context. A value overrides the one derived from `at`."""
    exclude: ItemIds | None = None
    """Items to exclude from the response."""
    candidates: ItemIds | None = None
    """The only items to rank."""
    explain: bool = False
    """Adds `because` to each item."""


class RecommendationRequest(ListOptions):
    """A request for the top `n` items for a user or an anonymous history."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"user_id": "u1", "n": 5, "context": {"device": "mobile"}}]}
    )

    user_id: Id | None = None
    """If omitted, the request is anonymous."""
    history: HistoryEvents | None = None
    """Events added to the user's stored ones, for this request only."""
    cursor: Annotated[str, Field(max_length=MAX_CURSOR_LENGTH)] | None = None
    """The `next_cursor` of the previous response."""

    is_rerank: ClassVar[bool] = False

    @property
    def anchor_ids(self) -> list[str]:
        """The items that a `/similar` request ranks for."""
        return []


class SimilarToItem(RecommendationRequest):
    item_id: Id
    """The item to find similar items for."""

    @property
    def anchor_ids(self) -> list[str]:
        return [self.item_id]


class SimilarToCart(RecommendationRequest):
    """A request for items that go with all of `item_ids`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"item_ids": ["tent-2", "mat-4"]}]})

    item_ids: Annotated[list[Id], Field(min_length=1, max_length=MAX_CART_ITEMS)]

    @property
    def anchor_ids(self) -> list[str]:
        return self.item_ids


class WhyNotRequest(RecommendationRequest):
    """A recommendation request, with the item whose absence or rank is to be explained."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"user_id": "u1", "item_id": "tent-2"}]}
    )

    item_id: Id
    """The item to look up in the list that the other fields request."""
    similar_to: Annotated[list[Id], Field(max_length=MAX_CART_ITEMS)] | None = None
    """To look in a `/similar` list: the items of that request."""

    @property
    def anchor_ids(self) -> list[str]:
        return self.similar_to or []


class _RerankCandidates(RecommendationRequest):
    is_rerank = True


class RerankRequest(Schema):
    """A request to order `item_ids` for a user."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"user_id": "u1", "item_ids": ["tent-2", "mat-4"]}]}
    )

    item_ids: Annotated[list[Id], Field(max_length=MAX_RERANKED_ITEMS)]
    """The items to reorder. Their order breaks ties, and positions unscored new items."""
    user_id: Id | None = None
    history: HistoryEvents | None = None
    at: TimeInput | None = None
    context: Context | None = None
    model: Name | None = None
    boosts: Boosts | None = None
    scenario: Name | None = None
    """A `personalized` scenario that sets at most `model` and `boosts`."""

    def to_recommendation_request(self) -> RecommendationRequest:
        fields = dict(self)
        return _RerankCandidates.model_construct(candidates=fields.pop("item_ids"), **fields)


class RecommendedItem(BaseModel):
    item_id: str
    score: float = Field(description="Comparable only within one response")
    source: Source
    title: str | None = Field(default=None, description="Present if the catalogue has one")
    because: list[Reason] | None = Field(default=None, description="Present with `explain`")


class Recommendations(BaseModel):
    """A ranked list, best first."""

    recommendation_id: str = Field(description="Send it with the events that result from this list")
    scenario: str | None = Field(default=None, description="Present if the request names one")
    model: str
    version: int = Field(description="0 before the model's first build")
    context: dict[str, str]
    items: list[RecommendedItem]
    fill_reason: FillReason | None = Field(description="Why popular items were added, or null")
    next_cursor: str | None
    warnings: list[str] | None = Field(
        default=None,
        description="Present if a filter names an attribute or a category that no item has",
    )


class WhyNot(BaseModel):
    item_id: str
    reason: WhyNotReason
    rank: int | None = Field(description="The 1-based rank in a list of unlimited length")
    model: str
    version: int
