"""The route class of the highest-traffic endpoints, which bypasses FastAPI's request handling."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from inspect import getdoc
from typing import Any, get_type_hints

import orjson
from fastapi.routing import APIRoute
from starlette.datastructures import State
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from ctxrec_service.http.query_string import QueryParser, parse_dataset_name
from ctxrec_service.http.routing import receive_body, validate_body, validate_content
from ctxrec_service.http.schemas import DEFAULT_DATASET, DatasetName

type DirectEndpoint = Callable[[State, str, Any], Awaitable[object]]

_JSON_CONTENT_TYPE = b"content-type", b"application/json"


class DirectRoute(APIRoute):
    """A route that FastAPI documents but does not run: its dependency injection and response
    validation cost more than these endpoints' own work.

    The endpoint is `async def endpoint(state, dataset, request)`. It receives `app.state`, the
    dataset name and the request, and returns a value that orjson can serialize. If `request` is
    annotated with a Pydantic model, it is validated from the query string of a GET or from the
    body of a POST. If it is annotated with `bytes`, it is the unparsed body.

    Add these routes to `app.router.routes`: `include_router` would replace their handlers.
    """

    def __init__(self, path: str, endpoint: DirectEndpoint, **options: Any) -> None:
        self._endpoint = endpoint
        self._request_type = get_type_hints(endpoint)["request"]
        self._query_parser: QueryParser | None = None
        body_model = None
        if "GET" in options["methods"]:
            self._query_parser = QueryParser(self._request_type)
            options["openapi_extra"] = {"parameters": self._query_parser.build_openapi_parameters()}
        elif self._request_type is not bytes:
            body_model = self._request_type
        options["name"] = options["operation_id"] = endpoint.__name__
        options["description"] = getdoc(endpoint)
        stub = _create_openapi_stub(body_model)
        vars(stub).update(vars(endpoint))  # copies the permission that `requires` set
        super().__init__(path, stub, **options)
        self.app = self._handle_request

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        # Every request is tested against these routes, whose paths have no parameters.
        if not scope["path"].endswith(self.path):
            return Match.NONE, {}
        return super().matches(scope)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _send_json(send, await self.compute_response(scope, receive))

    async def compute_response(self, scope: Scope, receive: Receive) -> bytes:
        """Validates the request, and returns the endpoint's result as JSON."""
        request: object
        if self._query_parser is not None:
            dataset, fields = self._query_parser.parse_fields(scope["query_string"])
            request = validate_content(self._query_parser.validate_fields, fields, "query")
        else:
            dataset = parse_dataset_name(scope["query_string"])
            request = body = await receive_body(receive)
            if self._request_type is not bytes:
                request = await validate_body(self._request_type.model_validate, body)
        return orjson.dumps(await self._endpoint(scope["app"].state, dataset, request))


class DirectRouteMiddleware:
    """Runs a DirectRoute whose method and path match exactly, without FastAPI's inner layers.

    It must be the innermost middleware. Any other request, such as a HEAD, goes to the router.
    """

    def __init__(
        self, app: ASGIApp, routes: Sequence[BaseRoute], exception_handlers: Mapping[Any, Any]
    ) -> None:
        self._app = app
        self._routes = {
            (method, route.path): route
            for route in routes
            if isinstance(route, DirectRoute)
            for method in route.methods or ()
        }
        self._handle_exception = ExceptionMiddleware(_reraise, exception_handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not (
            route := self._routes.get((scope["method"], scope["path"]))
        ):
            return await self._app(scope, receive, send)
        scope["route"] = route
        try:
            body = await route.compute_response(scope, receive)
        except Exception as error:
            await self._handle_exception({**scope, "error": error}, receive, send)
        else:
            await _send_json(send, body)


async def _reraise(scope: Scope, receive: Receive, send: Send) -> None:
    raise scope.pop("error")


async def _send_json(send: Send, body: bytes) -> None:
    headers = [(b"content-length", b"%d" % len(body)), _JSON_CONTENT_TYPE]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _create_openapi_stub(body_model: type | None) -> Callable[..., None]:
    """Returns a function from whose signature FastAPI documents `dataset` and the body."""

    def without_body(dataset: DatasetName = DEFAULT_DATASET) -> None: ...

    def with_body(body: Any, dataset: DatasetName = DEFAULT_DATASET) -> None: ...

    with_body.__annotations__["body"] = body_model
    return without_body if body_model is None else with_body
