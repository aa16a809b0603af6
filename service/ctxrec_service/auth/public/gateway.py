"""Admits the requests of public keys: CORS, rate limits, user tokens and the request policy."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from urllib.parse import parse_qs

import orjson
from fastapi import HTTPException, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ctxrec.errors import InputError
from ctxrec_service.auth.key_cache import ApiKeyCache, PublicGrant
from ctxrec_service.auth.public.policy import LIST_PATHS, MAX_BODY_BYTES, ROUTES, RequestPolicy
from ctxrec_service.auth.public.rate_limits import RateLimiter
from ctxrec_service.auth.public.tokens import Claims, TokenError, verify_token
from ctxrec_service.db.database import DATABASE_ERRORS
from ctxrec_service.errors import (
    DATABASE_UNAVAILABLE_MESSAGE,
    UnavailableError,
    create_error_response,
)
from ctxrec_service.http.json_scanning import check_json_limits
from ctxrec_service.http.routing import read_json

_PATHS = sorted({path for _, path in ROUTES})
_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Headers": "Authorization, Content-Type, X-User-Token, X-Request-ID",
    "Access-Control-Max-Age": "7200",
    "Vary": "Origin",
}


def is_preflight(scope: Scope, headers: Mapping[bytes, bytes]) -> bool:
    return scope["method"] == "OPTIONS" and b"origin" in headers and scope["path"] in _PATHS


async def create_preflight_response(key_cache: ApiKeyCache, origin: bytes) -> Response:
    """A preflight has no key, so any public key's origin passes. The request is checked again."""
    origin_text = origin.decode("latin-1")
    if not await key_cache.is_known_origin(origin_text):
        raise HTTPException(403, f"No public key allows the origin {origin_text!r:.200}")
    return Response(None, 204, {"Access-Control-Allow-Origin": origin_text, **_PREFLIGHT_HEADERS})


class PublicGateway:
    """Calls `app` with a restricted request. The ASGI scope must have `public_grant`.

    It sets `token_claims` in the scope. The body is checked when `app` receives it, so that
    `RequestLimitMiddleware` accounts for slow uploads and reports the errors.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._rate_limiter = RateLimiter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        grant: PublicGrant = scope["public_grant"]
        app, headers = self._app, dict(scope["headers"])
        try:
            if (origin := headers.get(b"origin")) is not None:
                if (origin_text := origin.decode("latin-1")) not in grant.options.origins:
                    raise HTTPException(403, f"This key's origins lack {origin_text!r:.200}")
                send = partial(_send_with_cors_headers, send, origin)
            await self._rate_limiter.admit_request(grant, (scope.get("client") or [""])[0])
            if (route := (scope["method"], scope["path"])) not in ROUTES:
                allowed = ", ".join(map(" ".join, ROUTES))
                raise HTTPException(403, f"A key with public scope can only call {allowed}")
            _select_dataset(scope, grant.dataset)
            claims = scope["token_claims"] = await _read_token(scope, headers, grant)
            policy = RequestPolicy(grant.options, claims.sub if claims else None)
            if scope["path"] in LIST_PATHS:
                send = _hide_scores(send)
            if scope["method"] == "GET":
                policy.check_list_query(scope["query_string"])
            else:
                restrict = ROUTES[route]
                receive = _restrict_body(receive, partial(restrict, policy) if restrict else None)
        except HTTPException as error:
            app = create_error_response(error.status_code, error.detail, error.headers)
        except InputError as error:
            app = create_error_response(422, str(error))
        await app(scope, receive, send)


async def _send_with_cors_headers(send: Send, origin: bytes, message: Message) -> None:
    if message["type"] == "http.response.start":
        message["headers"] = [
            *message["headers"],
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", b"Retry-After, X-Request-ID"),
            (b"vary", b"Origin"),
        ]
    await send(message)


def _hide_scores(send: Send) -> Send:
    """Replaces each score of a list by 1 / rank: a model's score can reveal an item's margin."""
    start: Message = {}

    async def send_without_scores(message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            start.update(message)
            return
        if start:
            response = orjson.loads(message["body"])
            for rank, item in enumerate(response["items"], 1):
                item["score"] = 1 / rank
            message["body"] = orjson.dumps(response)
            MutableHeaders(scope=start)["content-length"] = str(len(message["body"]))
            await send(start)
        await send(message)

    return send_without_scores


def _select_dataset(scope: Scope, dataset: str) -> None:
    """Makes the key's `dataset` the default, and raises a 403 if the request names another."""
    query = parse_qs(scope["query_string"].decode(errors="replace"), keep_blank_values=True)
    if "dataset" not in query:
        scope["query_string"] += f"&dataset={dataset}".encode()
    elif set(query["dataset"]) != {dataset}:
        raise HTTPException(403, f"This key is only for the dataset {dataset!r}")


async def _read_token(
    scope: Scope, headers: Mapping[bytes, bytes], grant: PublicGrant
) -> Claims | None:
    if not (token := headers.get(b"x-user-token")):
        return None
    state = scope["app"].state
    claims = verify_token(token, state.key_cache.get_token_secrets(grant.dataset))
    # A merged visitor's id resolves to an account, and the token stays on the device after logout.
    try:
        if claims.visitor and await state.merge_checker.submit(grant.dataset, claims.sub):
            raise TokenError("this visitor has been merged into a user; send that user's token")
    except DATABASE_ERRORS:
        raise UnavailableError(DATABASE_UNAVAILABLE_MESSAGE) from None
    return claims


def _restrict_body(receive: Receive, restrict: Callable[[object], object] | None) -> Receive:
    """Returns a `receive` that yields the restricted body as one message."""

    async def receive_restricted() -> Message:
        body = b""
        while (message := await receive())["type"] == "http.request":
            if len(body := body + message["body"]) > MAX_BODY_BYTES:
                limit = f"{MAX_BODY_BYTES // 2**10} KiB"
                raise HTTPException(413, f"The body exceeds a public key's limit of {limit}")
            if not message.get("more_body"):
                check_json_limits(body)
                body = json.dumps(restrict(read_json(body))).encode() if restrict else b""
                return {"type": "http.request", "body": body, "more_body": False}
        return message

    return receive_restricted
