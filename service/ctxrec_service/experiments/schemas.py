"""Request and response bodies of the experiment routes."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from ctxrec_service.http.schemas import Name, StrictModel

MAX_SPLIT_MODELS = 20

# How a list was requested. Rates are comparable only within one type.
TrafficType = Literal["split", "direct", "similar", "rerank", "export"]


class SplitChange(StrictModel):
    shares: dict[Name, Annotated[float, Field(ge=0, le=1e6, strict=True)]] = Field(
        max_length=MAX_SPLIT_MODELS,
        description="Each model's relative share of the users",
        examples=[{"default": 90, "challenger": 10}],
    )

    @model_validator(mode="after")
    def _validate_shares(self) -> Self:
        if not any(self.shares.values()):
            raise ValueError("at least one share must be above 0")
        return self


class TrafficSplit(BaseModel):
    shares: dict[str, float] = Field(description="Empty while traffic is not split")
    started_at: datetime | None


class Rate(BaseModel):
    """A mean over the served lists, with its 95% confidence interval."""

    rate: float
    low: float
    high: float


class Outcome(BaseModel):
    lists: int = Field(description="Impressions: the number of lists served")
    clicks: int = Field(
        description="Lists with an event other than an impression, a cart removal or a negative one"
    )
    conversions: int = Field(description="Lists with at least one event of a conversion type")
    click_rate: Rate
    conversion_rate: Rate
    revenue: float = Field(description="The total `value` of the events of a conversion type")
    revenue_per_list: Rate


class VersionOutcome(Outcome):
    version: int


class ModelOutcome(Outcome):
    model: str
    traffic: TrafficType
    versions: list[VersionOutcome] = Field(description="The newest 100 versions")


class ScenarioOutcome(Outcome):
    scenario: str | None = Field(description="Null for requests that named no scenario")


class Results(BaseModel):
    results: list[ModelOutcome]
    scenarios: list[ScenarioOutcome]
