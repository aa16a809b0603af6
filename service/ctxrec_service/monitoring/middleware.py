"""The middleware for request ids, latency metrics, access logs and unhandled exceptions."""

import itertools
import logging
import re
import secrets
from collections.abc import Awaitable
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ctxrec_service.errors import create_error_response
from ctxrec_service.monitoring.logs import current_request_id
from ctxrec_service.monitoring.metrics import request_metrics

SLOW_REQUEST_SECONDS = 5
_REQUEST_ID_HEADER = b"x-request-id"
_VALID_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
# nginx's status code for a request that got no response.
_CLIENT_CLOSED_REQUEST = 499

logger = logging.getLogger(__name__)


class MonitoringMiddleware:
    """Sets `X-Request-ID`, records the duration, and turns an unhandled exception into a 500.

    It logs each 500 and each request slower than SLOW_REQUEST_SECONDS, or every request if
    `log_all_requests` is set.
    """

    def __init__(self, app: ASGIApp, log_all_requests: bool) -> None:
        self._app = app
        self._log_all_requests = log_all_requests
        self._id_prefix = secrets.token_hex(6).encode()
        self._id_counter = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started_at = perf_counter()
        status = _CLIENT_CLOSED_REQUEST
        request_id = self._get_or_create_request_id(scope)
        current_request_id.set(request_id.decode())

        def send_with_request_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (_REQUEST_ID_HEADER, request_id)]
            return send(message)

        try:
            await self._app(scope, receive, send_with_request_id)
        except Exception:
            if status != _CLIENT_CLOSED_REQUEST:
                # The response has started, so uvicorn can only close the connection.
                status = 500
                raise
            logger.exception("Unhandled exception in a request")
            detail = f"Internal server error, logged with request_id {request_id.decode()}"
            await create_error_response(500, detail)(scope, receive, send_with_request_id)
        finally:
            self._record_request(scope, status, perf_counter() - started_at)

    def _get_or_create_request_id(self, scope: Scope) -> bytes:
        for name, value in scope["headers"]:
            if name == _REQUEST_ID_HEADER and _VALID_REQUEST_ID.fullmatch(value):
                return bytes(value)
        return b"%s-%x" % (self._id_prefix, next(self._id_counter))

    def _record_request(self, scope: Scope, status: int, seconds: float) -> None:
        # Only the path template is recorded: URLs contain user ids and have unbounded cardinality.
        method, route = scope["method"], getattr(scope.get("route"), "path", "")
        request_metrics.record_duration(method, route, status, seconds)
        if self._log_all_requests or status == 500 or seconds > SLOW_REQUEST_SECONDS:
            fields = {"method": method, "route": route, "status": status}
            logger.info(
                "%s %s: %d", method, route, status, extra={**fields, "seconds": round(seconds, 4)}
            )
