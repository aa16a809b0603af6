"""Converts between a scenario's JSON and the text of its form."""

import json
from typing import Literal, NamedTuple

from ctxrec.errors import InputError
from ctxrec_service.dashboard.api_client import Json
from ctxrec_service.dashboard.forms import Form, parse_number
from ctxrec_service.scenarios.schemas import ScenarioFields

PIN_KEYS = ("position", "item_id", "from", "until")


class FormField(NamedTuple):
    syntax: Literal["text", "number", "lines", "counts", "json"]
    label: str
    placeholder: str = ""


_DECLARED_FIELDS = {
    "kind": FormField("text", "Kind"),
    "model": FormField("text", "Model"),
    "n": FormField("number", "Length", "10"),
    "diversity": FormField("number", "Diversity, 0 to 1", "0"),
    "exploration": FormField("number", "Exploration, 0 to 1", "0"),
    "max_per_category": FormField("number", "Max. per category", "No limit"),
    "categories": FormField("lines", "Categories, one per line", "Kitchen"),
    "max_per_attribute": FormField("counts", "Max. per attribute value", "parent_sku=1"),
    "max_impressions": FormField("json", "Max. ignored impressions", '{"count": 3, "days": 7}'),
    "where": FormField("json", "Attribute filters", '{"price": {"max": 50}}'),
    "boosts": FormField("json", "Boosts", '[{"categories": ["sale"], "factor": 2}]'),
    "exclude_event_types": FormField("json", "Event types that hide an item", '["purchase"]'),
}
# Any other field is edited as JSON, so that saving the form never drops one.
FORM_FIELDS = _DECLARED_FIELDS | {
    name: FormField("json", name)
    for name in ScenarioFields.model_fields
    if name not in (*_DECLARED_FIELDS, "pins")
}
# The names for error messages, without hints such as ", 0 to 1".
FIELD_LABELS = {"pins": "Pins"} | {
    name: field.label.partition(",")[0] for name, field in FORM_FIELDS.items()
}


def format_fields(scenario: Json) -> dict[str, str]:
    """Returns the text of each of FORM_FIELDS."""
    return {
        name: _format_value(scenario[name], field) if name in scenario else ""
        for name, field in FORM_FIELDS.items()
    }


def read_pin_rows(form: Form) -> list[dict[str, str]]:
    """Returns the text of each row of pins, including the empty rows."""
    columns = [form.get_all(f"pin.{key}") for key in PIN_KEYS]
    return [dict(zip(PIN_KEYS, row, strict=True)) for row in zip(*columns, strict=False)]


def parse_scenario(form: Form) -> Json:
    """Returns the body of `PUT /scenarios/{name}`. Raises InputError for unparsable text."""
    scenario = {
        name: _parse_value(form, name, field)
        for name, field in FORM_FIELDS.items()
        if form.get_text(name)
    }
    pins = [
        {key: text for key, text in row.items() if text}
        | {"position": parse_number(row["position"], f"pins.{index}.position")}
        for index, row in enumerate(read_pin_rows(form))
        if row["item_id"]
    ]
    return scenario | {"pins": pins} if pins else scenario


def _format_value(value: Json, field: FormField) -> str:
    match field.syntax:
        case "lines":
            return "\n".join(value)
        case "counts":
            return "\n".join(f"{name}={count}" for name, count in value.items())
        case "json":
            return json.dumps(value, ensure_ascii=False)
    return str(value)


def _parse_value(form: Form, name: str, field: FormField) -> object:
    lines = [line.strip() for line in form.get_text(name).splitlines() if line.strip()]
    match field.syntax:
        case "number":
            return form.get_number(name)
        case "lines":
            return lines
        case "counts":
            if any("=" not in line for line in lines):
                raise InputError(f"{name}: expected ATTRIBUTE=COUNT on each line")
            pairs = (line.rsplit("=", 1) for line in lines)
            return {key.strip(): parse_number(count, name) for key, count in pairs}
        case "json":
            return form.get_json(name)
    return form.get_text(name)
