"""The settings that say how a log's events are interpreted."""

from functools import cache, lru_cache
from typing import Annotated
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, Field

from ctxrec.data.event_types import (
    CART_REMOVAL_TYPES,
    IMPRESSION_TYPE,
    get_by_event_type,
    get_synonyms,
    normalize_event_type,
    normalize_event_types,
)
from ctxrec.limits import MAX_EVENT_TYPES, MAX_EVENT_WEIGHT
from ctxrec.schema import Label, Schema

DEFAULT_EVENT_TYPE = "view"
NEGATIVE_WEIGHT = -1.0

_get_zone_names = cache(available_timezones)


def _validate_timezone(name: str) -> str:
    if name != "UTC" and name not in _get_zone_names():
        raise ValueError(f"{name[:64]!r} is not an IANA time zone, such as 'Europe/Prague'")
    return name


TimeZone = Annotated[str, AfterValidator(_validate_timezone)]
EventWeight = Annotated[float, Field(ge=0, le=MAX_EVENT_WEIGHT, strict=True)]
EventWeights = Annotated[dict[Label, EventWeight], Field(max_length=MAX_EVENT_TYPES)]
EventTypes = Annotated[list[Label], Field(max_length=MAX_EVENT_TYPES)]


class LogSettings(Schema):
    timezone: TimeZone = "UTC"
    """The IANA zone of the time factors, and of times written without an offset."""
    event_weights: EventWeights = Field(default_factory=dict)
    """An unlisted type has weight 1, or 0 for a cart removal or an impression. A listed 0 only
    marks an item as seen."""
    negative_event_types: EventTypes = Field(default_factory=lambda: ["dislike", "return"])
    """Types that cancel the user's earlier positive events on an item, and exclude it.
    `return` includes refunds and cancellations. Letter case is ignored."""

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)

    def get_negative_types(self) -> frozenset[str]:
        """The normalized negative types, with those synonyms that have no weight of their own."""
        return _expand_negative_types(tuple(self.negative_event_types), tuple(self.event_weights))

    def is_impression(self, event_type: str) -> bool:
        """Returns whether `event_type` is `impression`, and no setting gives it another meaning."""
        if normalize_event_type(event_type) != IMPRESSION_TYPE:
            return False
        listed_types = normalize_event_types([*self.event_weights, *self.negative_event_types])
        return IMPRESSION_TYPE not in listed_types

    def get_weight(self, event_type: str) -> float:
        """Returns the weight of `event_type`, or NEGATIVE_WEIGHT."""
        normalized = normalize_event_type(event_type)
        if normalized in self.get_negative_types():
            return NEGATIVE_WEIGHT
        default = 0.0 if normalized in CART_REMOVAL_TYPES or normalized == IMPRESSION_TYPE else 1.0
        return get_by_event_type(self.event_weights, event_type, default)


@lru_cache(maxsize=256)
def _expand_negative_types(negative: tuple[str, ...], weighted: tuple[str, ...]) -> frozenset[str]:
    listed = normalize_event_types(negative)
    return listed | (get_synonyms(listed) - normalize_event_types(weighted))
