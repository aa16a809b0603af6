"""The exception for invalid input, and the formatting of validation errors."""

from typing import Any


class InputError(ValueError):
    """The data or the request is invalid; the message names the field and the cause."""


def format_error_detail(detail: Any) -> str:
    """Formats a message, or a list of Pydantic validation errors, on one line."""
    if not isinstance(detail, list):
        return str(detail)
    messages = []
    for error in detail:
        parts = error["loc"]
        # FastAPI starts a location with the part of the request.
        location = ".".join(map(str, parts[parts[:1] in (["body"], ["query"]) :]))
        message = error["msg"].removeprefix("Value error, ")
        messages.append(f"{location}: {message}" if location else message)
    return "; ".join(messages)
