"""Reads and validates JSON bodies that are too frequent or too large for FastAPI's own parsing."""

import asyncio
import codecs
import json
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import PlainValidator, ValidationError
from starlette.types import Receive

from ctxrec.errors import InputError
from ctxrec_service.errors import create_validation_error
from ctxrec_service.http.json_scanning import check_json_limits, split_json_array

# A larger body is processed in a thread, so that the event loop keeps serving.
MAX_INLINE_BODY_BYTES = 2**17
CHUNK_BYTES = 2**19


class _UnparsedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            self._body = await receive_body(self.receive)
        return self._body

    async def json(self) -> bytes:
        return await self.body()


class RawBodyRoute(APIRoute):
    """A route whose endpoint receives the body as bytes. See `document_body_as`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_unparsed(request: Request) -> Response:
            return await handle(_UnparsedRequest(request.scope, request.receive))

        return handle_unparsed


def document_body_as(body_type: object) -> PlainValidator:
    """Returns an annotation that gives a RawBodyRoute's `bytes` the schema of `body_type`."""
    return PlainValidator(lambda body: body, json_schema_input_type=body_type)


async def receive_body(receive: Receive) -> bytes:
    """Returns the body without a copy: `RequestLimitMiddleware` delivers it as one message."""
    body: bytes = (await receive())["body"]
    return body


async def process_body[Result](process: Callable[[bytes], Result], body: bytes) -> Result:
    """Returns `process(body)`, computed in a thread if `body` exceeds MAX_INLINE_BODY_BYTES."""
    if len(body) <= MAX_INLINE_BODY_BYTES:
        return process(body)
    return await asyncio.to_thread(process, body)


def read_json(body: bytes, name: str = "The body") -> object:
    """Returns the parsed JSON, or raises InputError with a message that starts with `name`."""
    try:
        return json.loads(body)
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None


def validate_content[Valid](
    validate: Callable[[object], Valid], content: object, *location: str | int
) -> Valid:
    """Returns `validate(content)`, or raises RequestValidationError as FastAPI would.
    `location` is the prefix of each error's `loc`, and starts with "body" or "query".
    """
    try:
        return validate(content)
    except ValidationError as error:
        errors = error.errors(include_url=False, include_input=False)
        located_errors = [{**entry, "loc": (*location, *entry["loc"])} for entry in errors]
        raise RequestValidationError(located_errors) from None


async def validate_body[Valid](validate: Callable[[object], Valid], body: bytes) -> Valid:
    """Returns the parsed and validated body. Raises InputError or RequestValidationError."""
    return await process_body(
        lambda body: validate_content(validate, read_json(body), "body"), body
    )


async def validate_array[Valid](
    validate: Callable[[object], Valid], body: bytes, max_length: int
) -> AsyncIterator[list[Valid]]:
    """Yields the validated elements of a JSON array in one or more chunks of about CHUNK_BYTES.

    Raises:
        InputError: An element is not valid JSON, or exceeds a limit of `check_json_limits`.
        RequestValidationError: `body` is not an array, is longer than `max_length`, or has an
            invalid element.
    """
    elements = _validate_elements(validate, body, max_length)

    def read_chunk(_: bytes) -> tuple[list[Valid], bool]:
        chunk, byte_count = [], 0
        for element, size in elements:
            chunk.append(element)
            if (byte_count := byte_count + size) >= CHUNK_BYTES:
                return chunk, False
        return chunk, True

    is_last = False
    while not is_last:
        chunk, is_last = await process_body(read_chunk, body)
        yield chunk


def _validate_elements[Valid](
    validate: Callable[[object], Valid], body: bytes, max_length: int
) -> Iterator[tuple[Valid, int]]:
    """Yields each validated element with its size in bytes."""
    body = body.removeprefix(codecs.BOM_UTF8)
    spans = split_json_array(body, max_length)
    if spans is None:
        check_json_limits(body)
        read_json(body)
        raise create_validation_error(("body",), "list_type", "Input should be a valid list")
    if len(spans) > max_length:
        raise create_validation_error(
            ("body",), "too_long", f"List should have at most {max_length} items"
        )
    for index, span in enumerate(spans):
        element, name = body[span], f"Element {index} of the body"
        check_json_limits(element, name, outer_depth=1)
        yield validate_content(validate, read_json(element, name), "body", index), len(element)
