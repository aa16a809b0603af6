"""Pins: items that an editor places at fixed positions, optionally for a period."""

from collections.abc import Sequence
from datetime import UTC, date, tzinfo
from functools import lru_cache
from itertools import combinations
from math import inf
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, StrictFloat, StrictStr

from ctxrec.data.times import parse_time
from ctxrec.errors import InputError
from ctxrec.limits import MAX_PAGED_ITEMS
from ctxrec.schema import Label, Schema

_parse_time = lru_cache(maxsize=4_096)(parse_time)


def _validate_time(value: str | float) -> str | float:
    parse_time(value, UTC)
    return value


_PinTime = Annotated[
    Annotated[StrictStr, Field(max_length=64)] | StrictFloat,
    BeforeValidator(lambda value: value.isoformat() if isinstance(value, date) else value),
    AfterValidator(_validate_time),
]


class Pin(Schema):
    """An item at a fixed position, while `from <= at < until`."""

    item_id: Annotated[Label, BeforeValidator(lambda id_: str(id_) if type(id_) is int else id_)]
    position: Annotated[int, Field(ge=1, le=MAX_PAGED_ITEMS, strict=True)]
    """Counted from 1, across pages."""
    start: _PinTime | None = Field(default=None, alias="from")
    """ISO 8601 or Unix time. Without an offset, it is in the dataset's time zone."""
    until: _PinTime | None = None

    def get_period(self, zone: tzinfo) -> tuple[float, float]:
        return (
            -inf if self.start is None else _parse_time(self.start, zone),
            inf if self.until is None else _parse_time(self.until, zone),
        )


def list_active_pins(pins: Sequence[Pin], at: float, zone: tzinfo) -> tuple[tuple[int, str], ...]:
    """Returns the (position, item id) of the pins that apply at `at`, by position."""
    positions = {}
    for pin in pins:
        start, end = pin.get_period(zone)
        if start <= at < end:
            positions[pin.item_id] = pin.position
    return tuple(sorted(zip(positions.values(), positions, strict=True)))


def validate_pins(pins: Sequence[Pin], zone: tzinfo) -> None:
    """Raises InputError for an empty period, or for simultaneous pins of one position or item."""
    periods = [pin.get_period(zone) for pin in pins]
    for index, (start, end) in enumerate(periods):
        if start >= end:
            raise InputError(f"pins.{index}: until must be later than from")
    for (index, pin), (other_index, other) in combinations(enumerate(pins), 2):
        if pin.position == other.position:
            conflict = f"position {pin.position}"
        elif pin.item_id == other.item_id:
            conflict = f"item_id {pin.item_id!r}"
        else:
            continue
        starts, ends = zip(periods[index], periods[other_index], strict=True)
        if max(starts) < min(ends):
            raise InputError(
                f"pins: entries {index} and {other_index} both have {conflict}, "
                "and their periods overlap"
            )
