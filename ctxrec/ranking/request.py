"""A recommendation request and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NotRequired, get_args

from typing_extensions import TypedDict

from ctxrec.data.users import UserAttributes
from ctxrec.errors import InputError
from ctxrec.ranking.filters import Filters, Selector

Kind = Literal["personalized", "trending", "new_items", "buy_again", "similar", "bought_together"]
ANCHORED_KINDS: tuple[Kind, ...] = ("similar", "bought_together")
"""The kinds that rank for given items, `similar_to`, rather than for a user."""
Source = Literal["model", "popular", "pinned", "exploration", "input"]
SOURCES: tuple[Source, ...] = get_args(Source)
"""Indexed by the codes of `RankedLists.source`."""
MAX_NEW_USER_EVENTS = 4
"""A user's attributes affect their lists up to this many positive interactions."""


class History(NamedTuple):
    """One user's events as parallel columns, by time and then arrival.

    A long history should have `EncodedColumn`s, with a `Vocabulary` as the labels of `item_ids`.
    """

    item_ids: Sequence[str]
    times: Sequence[float]
    event_types: Sequence[str] | None = None
    ratings: Sequence[float | None] | None = None
    contexts: Sequence[Mapping[str, str] | None] | None = None

    def slice_events(self, span: slice) -> History:
        return History(*(column and column[span] for column in self))  # type: ignore[arg-type]


EMPTY_HISTORY = History((), ())


@dataclass(slots=True)
class Request:
    user_id: str | None = None
    history: History = EMPTY_HISTORY
    at: float | None = None
    """The time to recommend for. If None, it is now and the whole history is used."""
    context: Mapping[str, str] = field(default_factory=dict)
    n: int = 10
    exclude: Sequence[str] = ()
    candidates: Sequence[str] | None = None
    exclude_event_types: Sequence[str] | None = None
    similar_to: Sequence[str] = ()
    """Items that replace the history as the query; the history then only marks seen items."""
    filters: Filters | None = None
    explain: bool = False
    kind: Kind | None = None
    """By default, `similar` with `similar_to`, and else `personalized`."""
    scenario_selector: Selector | None = None
    """The filters of a scenario, which items must pass in addition to `filters`."""
    served: Sequence[str] = ()
    """The items of the earlier pages, in order."""
    is_rerank: bool = False
    """Whether to return each of the distinct `candidates`, regardless of exclusions."""
    user_attributes: UserAttributes | None = None
    impressions: History = EMPTY_HISTORY
    """The user's impressions that `history` lacks, in any order."""


def validate_kind(request: Request) -> None:
    """Raises InputError if `request.kind` is unknown, or does not suit `request.similar_to`."""
    if (kind := request.kind) is None:
        return
    if kind not in get_args(Kind):
        raise InputError(f"kind must be one of {', '.join(get_args(Kind))}, not {kind!r}")
    if (kind in ANCHORED_KINDS) != bool(request.similar_to):
        raise InputError(
            f"kind {kind} {'takes no' if request.similar_to else 'requires'} similar_to"
        )


class Reason(TypedDict):
    """One contribution to a score. An item's contributions sum to its score."""

    kind: Literal[
        "history", "context", "popularity", "rating", "boost", "pin", "exploration", "other"
    ]
    contribution: float
    item_id: NotRequired[str]
    """The history item that the contribution is attributed to."""
    context: NotRequired[dict[str, str]]


class RecommendationResult(NamedTuple):
    context: dict[str, str]
    item_ids: list[str]
    scores: list[float]
    sources: list[Source]
    because: list[list[Reason]] | None = None


WhyNotReason = Literal[
    "recommended",
    "ranked",
    "seen",
    "disliked",
    "excluded",
    "ignored",
    "unavailable",
    "filtered",
    "capped",
    "no_score",
    "unknown",
]


class WhyNotResult(NamedTuple):
    """The rule that excludes an item from a list, or its rank."""

    reason: WhyNotReason
    rank: int | None = None
