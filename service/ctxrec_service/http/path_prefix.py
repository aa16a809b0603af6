"""Serves the application under a reverse proxy's path prefix."""

from collections.abc import Awaitable, Sequence
from functools import partial
from urllib.parse import urlsplit

from fastapi.routing import iter_route_contexts
from starlette.datastructures import MutableHeaders
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ctxrec_service.errors import create_error_response
from ctxrec_service.settings import parse_path_prefix


class PathPrefixMiddleware:
    """Sets `path_prefix` in the ASGI scope, and adds it to `Location`.

    The prefix is `root_path`, which is removed from a path that has it, or else the header
    `X-Forwarded-Prefix`. The header affects only the URLs in its own response, never the routing,
    so its sender need not be trusted.

    Inner layers see paths without the prefix. ASGI's own `root_path` is unused, because the router
    would then match a different path than the permission check.
    """

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute], root_path: str) -> None:
        self._app = app
        self._root_path = root_path
        self._patterns = [route.path_regex for route in iter_route_contexts(routes)]
        # Whether a route's own path can start with `root_path`, as with `/recommendations`.
        self._is_ambiguous = any(
            (route.path or "").split("/")[1:2] == root_path.split("/")[1:2]
            for route in iter_route_contexts(routes)
        )

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        app = self._app
        if scope["type"] == "http":
            try:
                prefix = scope["path_prefix"] = self._root_path or _get_forwarded_prefix(scope)
            except ValueError as error:
                prefix, app = "", create_error_response(400, f"X-Forwarded-Prefix: {error}")
            if self._root_path:
                scope["path"] = self._remove_root_path(scope["path"])
            # The router redirects a path with a trailing slash.
            if prefix or scope["path"].endswith("/"):
                send = partial(_send_with_public_location, send, prefix)
        return app(scope, receive, send)

    def _remove_root_path(self, path: str) -> str:
        if not f"{path}/".startswith(f"{self._root_path}/"):
            return path
        if self._is_ambiguous and any(pattern.match(path) for pattern in self._patterns):
            return path
        return path.removeprefix(self._root_path) or "/"


def _get_forwarded_prefix(scope: Scope) -> str:
    for name, value in scope["headers"]:
        if name == b"x-forwarded-prefix":
            return parse_path_prefix(value.decode("latin-1"))
    return ""


async def _send_with_public_location(send: Send, prefix: str, message: Message) -> None:
    """Reduces `Location` to a path, so that the client keeps its scheme, host and port."""
    if message["type"] == "http.response.start":
        headers = MutableHeaders(scope=message)
        if location := headers.get("location"):
            headers["location"] = (
                prefix + urlsplit(location)._replace(scheme="", netloc="").geturl()
            )
    await send(message)
