"""GET parameters are derived from the Pydantic model of the POST body."""

from typing import Annotated

import pytest
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field

from ctxrec_service.http.query_string import QueryParser
from ctxrec_service.http.schemas import TimeInput
from tests.service.shop import CAMPING, get_item_ids, get_json, put_items


class ExampleRequest(BaseModel):
    limit: Annotated[int, Field(strict=True)] | None = None
    since: TimeInput | None = None
    tags: list[str] | None = None
    labels: dict[str, str] | None = None
    matrix: list[list[int]] | None = None
    groups: dict[str, list[str]] | None = None
    name: str


PARSER = QueryParser(ExampleRequest)


def test_scalar_list_and_map_fields_are_parsed():
    dataset, fields = PARSER.parse_fields(
        b"name=a+b&limit=2&tags=x&tags=y&labels.a.b=1&labels%5Bc.d%5D=2&dataset=shop"
        b"&since=2026-07-04T17:30+02:00"
    )
    assert dataset == "shop"
    assert PARSER.validate_fields(fields) == ExampleRequest(
        name="a b",
        limit=2,
        tags=["x", "y"],
        labels={"a.b": "1", "c.d": "2"},
        since="2026-07-04T17:30+02:00",
    )


def test_openapi_parameters_omit_nested_fields_and_list_required_first():
    names = [parameter["name"] for parameter in PARSER.build_openapi_parameters()]
    assert names == ["name", "limit", "since", "tags", "labels"]


@pytest.mark.parametrize("name", ["nmae", "matrix", "groups.a", "labels", "tags[0]"])
def test_unknown_parameter_error_lists_valid_names(name):
    with pytest.raises(RequestValidationError) as raised:
        PARSER.parse_fields(f"{name}=1".encode())
    [error] = raised.value.errors()
    assert error["loc"] == ("query", name)
    assert error["msg"].endswith("dataset, labels.KEY, limit, name, since, tags")


def test_max_per_category_is_accepted_as_get_parameter(api):
    items = [{"item_id": item_id, "categories": ["camping"]} for item_id in CAMPING]
    put_items(api, items)
    assert len(get_item_ids(get_json(api.get("/recommendations?max_per_category=2")))) == 2
