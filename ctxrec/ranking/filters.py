"""The rules of a request or a scenario. `Filters` is their only declaration."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from ctxrec.data.catalogue import Categories, Number, Scalar, Scalars
from ctxrec.limits import MAX_CAPPED_ATTRIBUTES, MAX_IMPRESSION_DAYS, MAX_PINS
from ctxrec.ranking.pins import Pin
from ctxrec.schema import Label, Schema


class Range(Schema):
    """Numbers from `min` to `max`, both included."""

    min: Number | None = None
    max: Number | None = None

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a range needs min or max")
        return self


class Not(Schema):
    """Catalogue items that do not match the condition."""

    condition: Scalar | Scalars | Range = Field(alias="not")


Condition = Scalar | Scalars | Range | Not
Where = Annotated[dict[Label, Condition], Field(max_length=32)]


class Selector(Schema):
    categories: Categories | None = None
    """Items in any of these, or in a path below one, such as `Kitchen > Glass`."""
    where: Where | None = None
    """Attributes, each with a value, a list of values, `{"min", "max"}` or `{"not"}`."""


class Boost(Selector):
    factor: Annotated[float, Field(ge=1e-6, le=1e6, strict=True)]
    """Multiplies the scores of the items that match."""


Boosts = Annotated[list[Boost], Field(max_length=20)]
Cap = Annotated[int, Field(ge=1, le=10_000, strict=True)]


class MaxImpressions(Schema):
    count: Annotated[int, Field(ge=1, le=1_000, strict=True)]
    days: Annotated[float, Field(gt=0, le=MAX_IMPRESSION_DAYS, strict=True)]


class Filters(Selector):
    boosts: Boosts | None = None
    max_per_category: Cap | None = None
    """The most items of one category on a page."""
    max_per_attribute: (
        Annotated[dict[Label, Cap], Field(max_length=MAX_CAPPED_ATTRIBUTES)] | None
    ) = None
    """By attribute, the most items with one value of it, across pages."""
    pins: Annotated[list[Pin], Field(max_length=MAX_PINS)] | None = None
    """Items at fixed positions. They obey availability and filters."""
    diversity: Annotated[float, Field(ge=0, le=1, strict=True)] | None = None
    """How much relevance to trade for items unlike those above them, from 0 to 1."""
    exploration: Annotated[float, Field(ge=0, le=1, strict=True)] | None = None
    """The expected fraction of positions that go to items with few or no events."""
    max_impressions: MaxImpressions | None = None
    """Leaves out an item shown to the user `count` times in `days`, with no response."""


NO_FILTERS = Filters()
