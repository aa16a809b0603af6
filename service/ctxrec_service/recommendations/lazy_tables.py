"""Tracks the tables over all items that a model builds when a request first needs them."""

from typing import NamedTuple

from ctxrec.ranking.filters import Filters
from ctxrec.ranking.request import ANCHORED_KINDS, Kind, Request


class TableKey(NamedTuple):
    """The properties of a request that determine which of those tables it needs."""

    kind: Kind | None
    has_diversity: bool
    has_attribute_cap: bool
    has_exploration: bool


def get_table_key(request: Request) -> TableKey | None:
    """Returns None for a request that needs no such table."""
    if not (filters := request.filters):
        return request.kind and TableKey(request.kind, False, False, False)
    rules = filters.diversity, filters.max_per_attribute, filters.exploration
    return TableKey(request.kind, *map(bool, rules))


def create_warm_up_request(request: Request) -> Request:
    """Returns a request that needs the tables of `request`, and has no data of its user."""
    filters = request.filters and Filters.model_construct(
        diversity=request.filters.diversity,
        max_per_attribute=request.filters.max_per_attribute,
        exploration=request.filters.exploration,
    )
    similar_to = [""] if request.kind in ANCHORED_KINDS else []
    return Request(kind=request.kind, similar_to=similar_to, filters=filters)
