"""The routes and fields that a public key may use. Whatever is not listed here is forbidden.

Values of a wrong type pass through, for the route's own validation to report.
"""

import re
import time
from collections.abc import Callable, Collection
from datetime import UTC
from hashlib import blake2b
from typing import Any
from urllib.parse import parse_qsl

from fastapi import HTTPException

from ctxrec.data.event_types import normalize_event_type, normalize_event_types
from ctxrec.data.settings import DEFAULT_EVENT_TYPE
from ctxrec.errors import InputError
from ctxrec_service.auth.public.tokens import TokenError
from ctxrec_service.auth.schemas import PublicOptions
from ctxrec_service.http.schemas import parse_time_field

MAX_BODY_BYTES = 64 * 2**10
# The limit of `n`, of a `history`, and of the events in one request.
MAX_ENTRIES = 100
MAX_CLOCK_SKEW_SECONDS = 60
MAX_RATING = 10

# Not `at`, which shows unreleased items and dates a user's events; nor `where`, `boosts` and
# `max_per_attribute`, which reveal catalogue attributes such as a margin. A scenario can set those.
_LIST_FIELDS = frozenset(
    """user_id scenario model n item_id item_ids context history exclude candidates categories
    exclude_event_types max_per_category diversity exploration max_impressions
    cursor""".split()  # noqa: SIM905
)
_HISTORY_FIELDS = frozenset({"item_id", "event_type", "rating", "context"})
_EVENT_FIELDS = _HISTORY_FIELDS | {
    "user_id",
    "timestamp",
    "event_id",
    "recommendation_id",
    "order_id",
    "value",
}
_MAP_PARAMETER = re.compile(r"^context[.\[].*", re.DOTALL)


class RequestPolicy:
    """Checks one request. `user_id` is that of its verified token, or None if it has none.

    The methods raise a 401, a 403 or InputError.
    """

    def __init__(self, options: PublicOptions, user_id: str | None) -> None:
        self._options, self._user_id = options, user_id

    def check_list_query(self, query_string: bytes) -> None:
        for name, value in parse_qsl(query_string.decode(errors="replace"), keep_blank_values=True):
            if name != "dataset" and (name, value) != ("explain", "false"):
                self.restrict_list_request({_MAP_PARAMETER.sub("context", name): value})

    def restrict_list_request(self, request: Any) -> Any:
        if not isinstance(request, dict):
            return request
        request = _restrict_fields(request, _LIST_FIELDS)
        self._check_user(request.get("user_id"))
        if not _is_at_most(request.get("n") or 0, MAX_ENTRIES):
            raise InputError(f"n: expected a number, of at most {MAX_ENTRIES} with a public key")
        if isinstance(history := request.get("history"), list):
            _check_length("history", history)
            request["history"] = [_restrict_fields(event, _HISTORY_FIELDS) for event in history]
        return request

    def restrict_events(self, body: Any) -> Any:
        if not isinstance(body, list):
            return self._restrict_event(body)
        _check_length("The body", body)
        return [self._restrict_event(event) for event in body]

    def _restrict_event(self, event: Any) -> Any:
        if not isinstance(event, dict):
            return event
        event = _restrict_fields(event, _EVENT_FIELDS)
        self._check_user(event.get("user_id"))
        if "value" in event and not self._options.allow_values:
            raise HTTPException(403, "value: this public key was created without allow_values")
        if (allowed_types := self._options.event_types) is not None:
            event_type = normalize_event_type(str(event.get("event_type", DEFAULT_EVENT_TYPE)))
            if event_type not in normalize_event_types(allowed_types):
                raise HTTPException(403, f"event_type: this key may post only {allowed_types}")
        # One extreme rating would rescale all others.
        if isinstance(rating := event.get("rating"), int | float) and not 0 <= rating <= MAX_RATING:
            raise InputError(f"rating: a public key may post only 0 to {MAX_RATING}")
        if isinstance(event.get("timestamp"), str | int | float):
            event["timestamp"] = parse_time_field("timestamp", event["timestamp"], UTC)
            if abs(event["timestamp"] - time.time()) > MAX_CLOCK_SKEW_SECONDS:
                raise HTTPException(
                    403, "timestamp: a public key may post only the current time; omit the field"
                )
        # An id is unique in the dataset, so a caller could otherwise probe or occupy another's.
        if type(event_id := event.get("event_id")) in (str, int):
            digest = blake2b(ascii((self._user_id, str(event_id))).encode(), digest_size=16)
            event["event_id"] = f"public-{digest.hexdigest()}"
        return event

    def _check_user(self, user_id: object) -> None:
        if user_id is None:
            return
        if self._user_id is None:
            raise TokenError("with a public key, a request that names a user_id needs this header")
        if str(user_id) != self._user_id:
            raise HTTPException(403, "user_id: X-User-Token was issued for another user")


type BodyRestriction = Callable[[RequestPolicy, Any], Any]

# The allowed routes, each with the restriction of its JSON body, if it has one.
ROUTES: dict[tuple[str, str], BodyRestriction | None] = {
    ("GET", "/recommendations"): None,
    ("GET", "/similar"): None,
    ("POST", "/recommendations"): RequestPolicy.restrict_list_request,
    ("POST", "/similar"): RequestPolicy.restrict_list_request,
    ("POST", "/rerank"): RequestPolicy.restrict_list_request,
    ("POST", "/interactions"): RequestPolicy.restrict_events,
    ("POST", "/visitors"): None,
}
LIST_PATHS = frozenset({"/recommendations", "/similar", "/rerank"})


def _restrict_fields(fields: Any, allowed_names: Collection[str]) -> Any:
    """Drops nulls and `explain: false`, and raises a 403 for other fields not in the list."""
    if not isinstance(fields, dict):
        return fields
    fields = {
        name: value
        for name, value in fields.items()
        if value is not None and not (name == "explain" and value is False)
    }
    for name in fields.keys() - allowed_names:
        allowed = ", ".join(sorted(allowed_names))
        raise HTTPException(403, f"A public key cannot set {name!r:.64}; it can set {allowed}")
    return fields


def _is_at_most(number: Any, limit: int) -> bool:
    try:
        return float(number) <= limit
    except TypeError, ValueError, OverflowError:
        return False


def _check_length(name: str, entries: list[Any]) -> None:
    if len(entries) > MAX_ENTRIES:
        raise InputError(f"{name} has over {MAX_ENTRIES} events, the limit for a public key")
