"""Rewrites Pydantic's JSON schemas into equivalent forms that client generators type precisely.

The document is edited in place.
"""

from collections.abc import Iterator
from typing import Any

type JsonSchema = dict[str, Any]

SCHEMA_PREFIX = "#/components/schemas/"
# The schemas whose `config` is stored JSON, and so a plain dict in Python.
_SCHEMAS_WITH_CONFIG = ("ModelInfo", "ModelVersion", "Run", "Comparison")


def simplify_schemas(document: dict[str, Any]) -> None:
    components: dict[str, JsonSchema] = document["components"]["schemas"]
    operations = [operation for path in document["paths"].values() for operation in path.values()]
    bodies = [media["schema"] for each in operations for media in _list_request_media(each)]
    parameters = [parameter for each in operations for parameter in each.get("parameters", [])]
    responses = [
        (media_type, media)
        for operation in operations
        for response in operation["responses"].values()
        for media_type, media in response.get("content", {}).items()
    ]
    for parameter in parameters:
        parameter["schema"] = remove_null(parameter["schema"])
    for media_type, media in responses:
        is_text = media_type.startswith("text/")
        media.setdefault("schema", {"type": "string"} | ({} if is_text else {"format": "binary"}))

    inline_roots = [*bodies, *(each["schema"] for each in parameters)]
    inline_roots += [media["schema"] for _, media in responses]
    for schema in _list_nested_schemas(inline_roots, components):
        _name_shared_schema(schema, components)
    for schema in _list_nested_schemas(inline_roots, components):
        schema.pop("title", None)  # Pydantic derives it from the field's name
        _convert_pattern_properties(schema)
    for name in _SCHEMAS_WITH_CONFIG:
        config = components[name]["properties"]["config"]
        _replace_with_reference(config.get("anyOf", [config])[0], "ModelConfig")
    _require_defaults_in_responses(components, bodies)


def remove_null(schema: JsonSchema) -> JsonSchema:
    """Returns the schema of `T` from that of `T | None`: a query string cannot express null."""
    match schema.get("anyOf"):
        case [dict() as inner_schema, {"type": "null"}]:
            return inner_schema
    return schema


def _convert_pattern_properties(schema: JsonSchema) -> None:
    """Moves a map's key pattern to `propertyNames`, as generators ignore `patternProperties`."""
    for pattern, value_schema in schema.pop("patternProperties", {}).items():
        schema["additionalProperties"] = value_schema
        schema["propertyNames"] = schema.get("propertyNames", {}) | {"pattern": pattern}


def _list_request_media(operation: dict[str, Any]) -> list[dict[str, Any]]:
    return list(operation.get("requestBody", {}).get("content", {}).values())


def _list_nested_schemas(
    inline_roots: list[JsonSchema], components: dict[str, JsonSchema]
) -> list[JsonSchema]:
    """Returns every schema of the document, except the components themselves."""
    children = [child for each in components.values() for child in _list_children(each)]
    return [schema for root in [*inline_roots, *children] for schema in _iter_schemas(root)]


def _list_children(schema: JsonSchema) -> list[JsonSchema]:
    children = [schema.get("items"), schema.get("additionalProperties")]
    for keyword in ("properties", "patternProperties"):
        children += schema.get(keyword, {}).values()
    for keyword in ("anyOf", "oneOf", "prefixItems"):
        children += schema.get(keyword, [])
    return [child for child in children if isinstance(child, dict)]


def _iter_schemas(schema: JsonSchema) -> Iterator[JsonSchema]:
    """Yields `schema` and those inside it. It follows no `$ref`."""
    yield schema
    for child in _list_children(schema):
        yield from _iter_schemas(child)


def _name_shared_schema(schema: JsonSchema, components: dict[str, JsonSchema]) -> None:
    """Moves an inlined model, or the union of model configs, to `components`."""
    if "properties" in schema and "title" in schema:
        name = schema["title"]
        components.setdefault(name, dict(schema))
        schema.clear()
        _replace_with_reference(schema, name)
    elif schema.get("discriminator", {}).get("propertyName") == "algorithm":
        components["ModelConfig"] = {key: schema[key] for key in ("oneOf", "discriminator")}
        _replace_with_reference(schema, "ModelConfig")


def _replace_with_reference(schema: JsonSchema, name: str) -> None:
    for keyword in schema.keys() - {"description", "examples"}:
        del schema[keyword]
    schema["$ref"] = SCHEMA_PREFIX + name


def _require_defaults_in_responses(
    components: dict[str, JsonSchema], bodies: list[JsonSchema]
) -> None:
    """A response always has a field with a default. FastAPI lists no default of None."""
    request_names: set[str] = set()
    pending = list(bodies)
    while pending:
        for schema in _iter_schemas(pending.pop()):
            name = schema.get("$ref", "").removeprefix(SCHEMA_PREFIX)
            if name and name not in request_names:
                request_names.add(name)
                pending.append(components[name])
    for name in components.keys() - request_names:
        required = components[name].get("required", [])
        for field, schema in components[name].get("properties", {}).items():
            if "default" in schema and field not in required:
                components[name]["required"] = required = [*required, field]
