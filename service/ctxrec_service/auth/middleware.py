"""The middleware that authenticates and authorizes every request outside PUBLIC_PATHS."""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, cast

from fastapi import HTTPException
from fastapi.routing import iter_route_contexts
from starlette.datastructures import QueryParams
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from ctxrec_service.auth.csrf import has_loopback_host, has_remote_client, is_cross_site
from ctxrec_service.auth.key_cache import ADMIN_GRANT, ApiKeyCache, Grant
from ctxrec_service.auth.public.gateway import (
    PublicGateway,
    create_preflight_response,
    is_preflight,
)
from ctxrec_service.db.database import DATABASE_ERRORS
from ctxrec_service.errors import (
    DATABASE_UNAVAILABLE_MESSAGE,
    NotFoundError,
    UnavailableError,
    create_error_response,
)
from ctxrec_service.http.permissions import (
    PUBLIC_PATHS,
    SCOPE_RANKS,
    DatasetScope,
    Permission,
    get_permission,
)
from ctxrec_service.http.schemas import DEFAULT_DATASET


class AuthMiddleware:
    """Checks the API key against the route's permission, before the body is read.

    It sets `key_id`, `key_scope` and `key_dataset` in the ASGI scope, from the key's `Grant`. A
    public key's request goes to `PublicGateway` instead.
    """

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        # `Any`, because uvicorn declares its own ASGI types.
        gateway: Any = PublicGateway(app)
        self._get_public_app = cache(partial(ProxyHeadersMiddleware, gateway))
        self._routes = [
            (route.path_regex, route.methods, get_permission(route.endpoint))
            for route in iter_route_contexts(routes)
        ]
        self._find_permission_cached = lru_cache(maxsize=256)(self._find_permission)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in PUBLIC_PATHS:
            try:
                app = await self._select_app(scope)
            except DATABASE_ERRORS:
                unavailable = UnavailableError(DATABASE_UNAVAILABLE_MESSAGE)
                app = create_error_response(503, unavailable.detail, unavailable.headers)
            except HTTPException as error:
                app = create_error_response(error.status_code, error.detail, error.headers)
        await app(scope, receive, send)

    async def _select_app(self, scope: Scope) -> ASGIApp:
        key_cache, headers = scope["app"].state.key_cache, dict(scope["headers"])
        if is_preflight(scope, headers):
            return await create_preflight_response(key_cache, headers[b"origin"])
        grant = await _authenticate(key_cache, headers)
        scope["key_id"], scope["key_dataset"] = grant.key_id, grant.dataset
        scope["key_scope"] = grant.scope
        if grant.public:
            scope["public_grant"] = grant.public
            return cast(ASGIApp, self._get_public_app(scope["app"].state.settings.trusted_proxies))
        if grant.scope != "admin" or grant.dataset is not None:
            self._authorize(grant, scope)
        return self._app

    def _authorize(self, grant: Grant, scope: Scope) -> None:
        """Raises a 403 if `grant` lacks the route's permission, or a 404 if no route matches."""
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        required_scope, dataset_scope = self._find_permission_cached(method, scope["path"])
        if SCOPE_RANKS[grant.scope] < SCOPE_RANKS[required_scope]:
            raise HTTPException(
                403, f"This route requires {required_scope} scope; the key has {grant.scope} scope"
            )
        if grant.dataset is not None and not _is_limited_to(grant.dataset, dataset_scope, scope):
            hint = f"; add ?dataset={grant.dataset}" if dataset_scope is DatasetScope.QUERY else ""
            raise HTTPException(403, f"This key is only for the dataset {grant.dataset!r}{hint}")

    def _find_permission(self, method: str, path: str) -> Permission:
        """Returns the permission of the first matching route, which the router also selects."""
        for pattern, methods, permission in self._routes:
            if pattern.match(path) and method in (methods or [method]):
                return permission
        raise NotFoundError("No route matches this method and path")


async def _authenticate(key_cache: ApiKeyCache, headers: Mapping[bytes, bytes]) -> Grant:
    """Returns the grant of the Bearer token or Basic password. Raises a 401 or a 403."""
    scheme, _, credentials = headers.get(b"authorization", b"").partition(b" ")
    is_bearer = scheme.lower() == b"bearer"
    key = credentials.strip() if is_bearer else credentials and _decode_basic_password(credentials)
    grant = await key_cache.get_grant(key)
    if grant is not None and is_bearer:
        return grant
    if grant is None and not key_cache.is_empty:
        # The Basic challenge makes a browser prompt for the key, for the dashboard and /docs.
        accepts_html = b"text/html" in headers.get(b"accept", b"")
        challenge = {"WWW-Authenticate": 'Basic realm="ctxrec"' if accepts_html else "Bearer"}
        message = "This key is unknown or revoked" if key else "Send Authorization: Bearer KEY"
        raise HTTPException(401, message, challenge)
    # Either no key exists, or it came as Basic credentials, which a browser attaches by itself.
    # Both cases are open to CSRF.
    if grant is None and not has_loopback_host(headers):
        raise HTTPException(403, "While no API key exists, Host must be localhost or 127.0.0.1")
    # A proxy on this machine can replace Host with the loopback address that it connects to.
    if grant is None and has_remote_client(headers):
        raise HTTPException(403, "While no API key exists, a proxy's remote clients are rejected")
    if is_cross_site(headers):
        raise HTTPException(403, "Cross-site request rejected: Origin must match Host")
    return grant or ADMIN_GRANT


def _decode_basic_password(credentials: bytes) -> bytes:
    try:
        return b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""


def _is_limited_to(dataset: str, dataset_scope: DatasetScope, scope: Scope) -> bool:
    """Returns True if the request can access no dataset other than `dataset`."""
    if dataset_scope is DatasetScope.PATH:
        return bool(scope["path"].split("/")[2] == dataset)
    if dataset_scope is DatasetScope.QUERY:
        requested = QueryParams(scope["query_string"]).getlist("dataset")
        return set(requested or [DEFAULT_DATASET]) == {dataset}
    return dataset_scope is DatasetScope.FILTERED
