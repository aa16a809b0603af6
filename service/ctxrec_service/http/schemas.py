"""Types that the request and response bodies of every resource share."""

from datetime import tzinfo
from typing import Annotated

from fastapi import Query
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    StringConstraints,
    WithJsonSchema,
)
from pydantic_core import CoreSchema, core_schema

from ctxrec.data.times import format_time, parse_time
from ctxrec.errors import InputError
from ctxrec.limits import MAX_ID_LENGTH
from ctxrec.schema import NO_NUL_PATTERN, FailFastModel

NAME_PATTERN = r"^[A-Za-z0-9_-]{1,64}$"


class StrictModel(FailFastModel):
    """A request body that rejects unknown fields, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def _create_union(message: str, *choices: CoreSchema) -> GetPydanticSchema:
    """Returns a union of `choices` that fails with one error, `message`, not one per choice."""
    schema = core_schema.union_schema(
        list(choices),
        mode="left_to_right",
        custom_error_type="invalid_value",
        custom_error_message=message,
    )
    return GetPydanticSchema(lambda *_: schema)


_ID_STRING = core_schema.str_schema(
    min_length=1, max_length=MAX_ID_LENGTH, pattern=NO_NUL_PATTERN, strict=True
)
_INTEGER_AS_STRING = core_schema.no_info_after_validator_function(
    str, core_schema.int_schema(strict=True)
)

Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
# PostgreSQL cannot store a NUL. Pattern matching also rejects a lone surrogate.
Text = Annotated[str, StringConstraints(pattern=NO_NUL_PATTERN)]
Id = Annotated[
    str,
    _create_union(
        f"Expected text of 1 to {MAX_ID_LENGTH} characters without a NUL, or an integer",
        _ID_STRING,
        core_schema.chain_schema([_INTEGER_AS_STRING, _ID_STRING]),
    ),
    PlainSerializer(str, return_type=str),
    WithJsonSchema({"type": "string", "minLength": 1, "maxLength": MAX_ID_LENGTH}),
]
# An unparsed timestamp. `parse_time_field` converts it with the dataset's time zone.
TimeInput = Annotated[
    str | float,
    _create_union(
        "Expected ISO 8601 text, Unix seconds or Unix milliseconds",
        core_schema.str_schema(max_length=64, pattern=NO_NUL_PATTERN, strict=True),
        core_schema.float_schema(allow_inf_nan=False, strict=True),
    ),
    Field(description="ISO 8601, Unix seconds or Unix milliseconds"),
]
# Unix seconds in Python, ISO 8601 in UTC in a response.
TimeOutput = Annotated[float, PlainSerializer(format_time, return_type=str)]


def parse_time_field(field: str, value: str | float, zone: tzinfo) -> float:
    """Returns `value` in Unix seconds, or raises InputError prefixed with `field`."""
    try:
        return parse_time(value, zone)
    except InputError as error:
        raise InputError(f"{field}: {error}") from None


DEFAULT_DATASET = "default"
DatasetName = Annotated[str, Query(alias="dataset", description="The dataset's name")]


class Deletion(BaseModel):
    deleted: int
