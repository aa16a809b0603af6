"""The strict Pydantic base of configs, their shared field types, and validation errors."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, ValidationError
from pydantic_core import CoreSchema

from ctxrec.errors import InputError, format_error_detail
from ctxrec.limits import MAX_ID_LENGTH

NO_NUL_PATTERN = r"^[^\x00]*$"

Label = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH, pattern=NO_NUL_PATTERN)]


def _set_fail_fast(node: Any) -> None:
    if isinstance(node, dict):
        if node.get("type") in ("list", "dict"):
            node["fail_fast"] = True
        node = [child for key, child in node.items() if key not in ("default", "metadata")]
    if isinstance(node, list | tuple):
        for child in node:
            _set_fail_fast(child)


class FailFastModel(BaseModel):
    # Every list and dict field stops at its first invalid entry: errors are far larger than input.

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        schema = handler(source)
        _set_fail_fast(handler.resolve_ref_schema(schema))
        return schema


class Schema(FailFastModel):
    """Immutable, and rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def parse_as[Parsed: Schema](schema: type[Parsed], value: object, name: str) -> Parsed:
    """Returns `value` validated as `schema`, or raises InputError prefixed with `name`."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        raise InputError(f"{name}: {format_error_detail(error.errors())}") from None
