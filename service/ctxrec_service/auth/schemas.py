"""Request and response bodies of `/keys`, `/tokens` and `/visitors`."""

import re
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, StrictBool, model_validator

from ctxrec_service.http.permissions import KeyScope
from ctxrec_service.http.schemas import Id, Name, StrictModel, Text, TimeOutput

MAX_TOKEN_SECONDS = 366 * 86_400
_ORIGIN = re.compile(r"[a-z][a-z\d+.-]*://([a-z\d_.-]+|\[[a-f\d:]+\])(:\d{1,5})?", re.ASCII)
_DEFAULT_PORT = re.compile(r"(http://.*):80$|(https://.*):443$")


def _normalize_origin(text: str) -> str:
    """Returns the origin as a browser sends it."""
    origin = text.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise ValueError(
            "expected an ASCII origin such as https://shop.example, with no path or wildcard"
        )
    return _DEFAULT_PORT.sub(r"\1\2", origin)


def _create_optional_field(description: str) -> Any:
    return Field(default=None, description=description, exclude_if=lambda value: value is None)


_Origin = Annotated[str, Field(max_length=256), AfterValidator(_normalize_origin)]
_RateLimit = Annotated[int, Field(strict=True, ge=1, le=1_000_000)]


class PublicOptions(BaseModel):
    """The stored options of a public key, with their defaults."""

    origins: list[str] = []
    event_types: list[str] | None = None
    allow_values: bool = False
    rate_limit: int = 200
    client_rate_limit: int = 25


class _KeyFields(StrictModel):
    scope: KeyScope
    name: Text = Field(default="", max_length=256, description="A label for the key's purpose")
    dataset: Name | None = Field(default=None, description="The only dataset that it may access")
    origins: Annotated[list[_Origin], Field(max_length=100)] | None = _create_optional_field(
        "The pages that may use a public key. An app sends no origin"
    )
    event_types: Annotated[list[Id], Field(max_length=100)] | None = _create_optional_field(
        "The only event types that a public key may post. By default, all"
    )
    allow_values: StrictBool | None = _create_optional_field(
        "Whether a public key may post an event's `value`. By default, false"
    )
    rate_limit: _RateLimit | None = _create_optional_field(
        "A public key's requests per second and API process. By default, 200"
    )
    client_rate_limit: _RateLimit | None = _create_optional_field(
        "The same for each client IP address. By default, 25"
    )


class KeyRequest(_KeyFields):
    @model_validator(mode="after")
    def _validate_scope(self) -> Self:
        if self.scope == "public" and self.dataset is None:
            raise ValueError("a key with scope public needs a dataset")
        if self.scope != "public" and (fields := self._dump_public_options()):
            raise ValueError(f"only a key with scope public can have {', '.join(fields)}")
        return self

    def get_public_options(self) -> PublicOptions | None:
        return PublicOptions(**self._dump_public_options()) if self.scope == "public" else None

    def _dump_public_options(self) -> dict[str, Any]:
        return self.model_dump(include=set(PublicOptions.model_fields))


class Key(_KeyFields):
    id: str
    created_at: datetime


class NewKey(Key):
    key: str = Field(description="The secret. It is returned once; only its hash is stored")
    token_secret: str | None = _create_optional_field(
        "Signs a public key's user tokens. It is returned once; keep it on your server"
    )


class KeyPage(BaseModel):
    keys: list[Key]
    next_cursor: str | None


class TokenRequest(StrictModel):
    user_id: Id
    expires_in: int = Field(
        default=86_400, strict=True, ge=1, le=MAX_TOKEN_SECONDS, description="In seconds"
    )


class UserToken(BaseModel):
    user_id: str
    token: str = Field(description="Send it as the header `X-User-Token`")
    expires_at: TimeOutput
