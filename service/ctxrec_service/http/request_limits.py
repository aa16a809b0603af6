"""Rejects requests that are too large, or that exceed this process's capacity."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fastapi import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ctxrec.errors import InputError
from ctxrec_service.errors import UnavailableError, create_error_response
from ctxrec_service.http.json_scanning import check_json_limits
from ctxrec_service.http.permissions import PUBLIC_PATHS
from ctxrec_service.http.routing import process_body

MAX_BODY_BYTES = 32 * 2**20
MAX_BUFFERED_BYTES = 4 * MAX_BODY_BYTES
# Under overload, one key's incomplete uploads keep at most this fraction of the slots or bytes.
MAX_UPLOAD_FRACTION = 0.25
# Extra slots and bytes, as a fraction of each limit, for keys that use little of it.
RESERVE_FRACTION = 0.25
# A file import is streamed, and its route has its own size limit.
_STREAMED_PATH = "/imports"
# These routes call `validate_array`, which applies the JSON limits to each element.
_ARRAY_ROUTES = {("POST", "/recommendations/batch"), ("PUT", "/items"), ("PUT", "/users")}
# Probes and metrics must work under overload.
_EXEMPT_PATHS = PUBLIC_PATHS | {"/metrics"}


@dataclass(eq=False, slots=True)
class _Request:
    scope: Scope
    buffered_bytes: int = 0
    has_complete_body: bool = False
    is_evicted: bool = False

    @property
    def key_id(self) -> str | None:
        """The API key, as identified by `AuthMiddleware`."""
        return self.scope.get("key_id")


class RequestLimitMiddleware:
    """Buffers each body, and limits its size (413), its JSON structure (422) and the load (503).

    The load limits are `requests_max` concurrent requests and MAX_BUFFERED_BYTES of bodies. So that
    one key cannot starve the others, a request that exceeds either limit first evicts incomplete
    uploads, and then tries the reserve. A complete request is never evicted: it may be mid-write.
    """

    def __init__(self, app: ASGIApp, requests_max: int) -> None:
        self._app = app
        self._requests_max = requests_max
        self._requests: set[_Request] = set()
        self._buffered_bytes = 0
        # Requests that await more of their body, longest idle first.
        self._uploads: dict[_Request, asyncio.Timeout] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _EXEMPT_PATHS:
            return await self._app(scope, receive, send)
        app, request = self._app, _Request(scope)
        try:
            try:
                self._acquire_slot(request)
                if scope["path"] == _STREAMED_PATH:
                    receive = self._make_evictable(request, receive)
                elif scope["method"] != "GET":
                    receive = _replay_body(await self._read_body(request, receive), receive)
            except HTTPException as error:
                app = create_error_response(error.status_code, error.detail, error.headers)
            except InputError as error:
                app = create_error_response(422, str(error))
            await app(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self._release(request)

    def _acquire_slot(self, request: _Request) -> None:
        limit = self._requests_max
        if len(self._requests) >= limit and not (
            self._evict_upload(_get_slot_usage, limit)
            or self._fits_in_reserve(request, 1, _get_slot_usage, limit)
        ):
            raise UnavailableError(f"Overloaded: the limit is {limit} concurrent requests")
        self._requests.add(request)

    def _acquire_bytes(self, request: _Request, byte_count: int) -> None:
        _check_body_size(request.buffered_bytes + byte_count)
        limit = MAX_BUFFERED_BYTES
        while byte_count and self._buffered_bytes + byte_count > limit:
            if self._evict_upload(_get_byte_usage, limit):
                continue
            if self._fits_in_reserve(request, byte_count, _get_byte_usage, limit):
                break
            raise UnavailableError(
                f"Overloaded: the limit is {limit // 2**20} MiB of concurrent request bodies"
            )
        request.buffered_bytes += byte_count
        self._buffered_bytes += byte_count

    def _fits_in_reserve(
        self, request: _Request, amount: int, get_usage: Callable[[_Request], int], limit: int
    ) -> bool:
        """Returns True if the key's usage plus `amount` is at most the free part of the reserve.

        With this dynamic threshold, a key gets about half of what is free, and leaves the rest.
        """
        free = math.ceil((1 + RESERVE_FRACTION) * limit) - sum(map(get_usage, self._requests))
        key_id = request.key_id
        key_usage = sum(get_usage(other) for other in self._requests if other.key_id == key_id)
        return key_usage + amount <= free

    def _release(self, request: _Request) -> None:
        self._requests.discard(request)
        self._buffered_bytes -= request.buffered_bytes
        request.buffered_bytes = 0

    def _evict_upload(self, get_usage: Callable[[_Request], int], limit: int) -> bool:
        """Aborts the longest-idle upload of a key over MAX_UPLOAD_FRACTION of `limit`.

        Returns False if there is none.
        """
        usage_by_key: Counter[str | None] = Counter()
        for upload in self._uploads:
            usage_by_key[upload.key_id] += get_usage(upload)
        for upload in self._uploads:
            key_usage = usage_by_key[upload.key_id]
            if get_usage(upload) and key_usage > MAX_UPLOAD_FRACTION * limit:
                upload.is_evicted = True
                self._uploads.pop(upload).reschedule(0)
                self._release(upload)
                return True
        return False

    def _make_evictable(self, request: _Request, receive: Receive) -> Receive:
        async def receive_unless_evicted() -> Message:
            if request.has_complete_body:
                return await receive()
            try:
                async with asyncio.timeout(None) as self._uploads[request]:
                    message = await receive()
            except TimeoutError:
                pass
            finally:
                self._uploads.pop(request, None)
            if request.is_evicted:
                raise UnavailableError("Overloaded: this key has too many incomplete uploads")
            request.has_complete_body = not message.get("more_body")
            return message

        return receive_unless_evicted

    async def _read_body(self, request: _Request, receive: Receive) -> bytes:
        scope, buffer = request.scope, bytearray()
        _check_body_size(int(dict(scope["headers"]).get(b"content-length", 0)))
        receive = self._make_evictable(request, receive)
        while not request.has_complete_body:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self._acquire_bytes(request, len(message["body"]))
            buffer += message["body"]
        body = bytes(buffer)
        buffer.clear()
        if (scope["method"], scope["path"]) not in _ARRAY_ROUTES:
            await process_body(check_json_limits, body)
        return body


def _get_slot_usage(_: _Request) -> int:
    return 1


def _get_byte_usage(request: _Request) -> int:
    return request.buffered_bytes


def _check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        limit = f"{MAX_BODY_BYTES // 2**20} MiB"
        raise HTTPException(413, f"The body exceeds the limit of {limit}; send files to /imports")


def _replay_body(body: bytes, receive: Receive) -> Receive:
    """Returns a `receive` that yields `body` as one message, and then delegates to `receive`."""
    pending: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_body_first() -> Message:
        return pending.pop() if pending else await receive()

    return receive_body_first
