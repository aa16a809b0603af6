"""Parses the fields of a submitted form. The API validates their values."""

from typing import Any

import orjson
from starlette.datastructures import QueryParams

from ctxrec.errors import InputError


class Form:
    """A URL-encoded form body. Getters raise InputError, naming the field, if parsing fails."""

    def __init__(self, body: bytes) -> None:
        self._fields = QueryParams(body)

    def get_text(self, name: str) -> str:
        """Returns the stripped value, or "" if the field is missing."""
        return self._fields.get(name, "").strip()

    def get_all(self, name: str) -> list[str]:
        """Returns the stripped values of a repeated field."""
        return [text.strip() for text in self._fields.getlist(name)]

    def get_text_list(self, name: str) -> list[str]:
        """Returns the non-empty parts of a comma-separated value."""
        return [part.strip() for part in self.get_text(name).split(",") if part.strip()]

    def get_number(self, name: str) -> float | None:
        """Returns None if the field is empty."""
        return parse_number(text, name) if (text := self.get_text(name)) else None

    def get_number_list(self, name: str) -> list[float]:
        return [parse_number(part, name) for part in self.get_text_list(name)]

    def get_number_map(self, prefix: str) -> dict[str, float]:
        """Returns `{KEY: number}` for the non-empty fields named `PREFIX.KEY`."""
        return {
            name.removeprefix(f"{prefix}."): parse_number(text, name)
            for name, text in self._fields.items()
            if name.startswith(f"{prefix}.") and text.strip()
        }

    def get_json(self, name: str) -> Any:
        try:
            return orjson.loads(self.get_text(name))
        except ValueError as error:
            raise InputError(f"{name}: not valid JSON: {error}") from None


def parse_number(text: str, field_name: str) -> float:
    """Returns an int for an integral value, as the API requires for fields such as `k`."""
    try:
        value = float(text)
        return int(value) if value == int(value) else value
    except ValueError, OverflowError:
        raise InputError(f"{field_name}: {text!r:.40} is not a number") from None
