"""Response bodies of the context routes, and the cached profile behind them."""

from pydantic import BaseModel, Field


class ContextSimilarity(BaseModel):
    labels: list[str]
    matrix: list[list[float]] = Field(description="A row and a column for each label")


class TypicalItem(BaseModel):
    item_id: str
    title: str | None = None
    events: int
    lift: float = Field(description="P(item | context value) / P(item)")


class TypicalItems(BaseModel):
    contexts: dict[str, list[TypicalItem]]


class FactorProfile(BaseModel):
    """A factor's similarity matrices by kind, and its typical items by label."""

    labels: list[str]
    matrices: dict[str, list[list[float]]]
    typical: dict[str, list[TypicalItem]]
