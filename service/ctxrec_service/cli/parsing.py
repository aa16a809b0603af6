"""Parsers for structured argument values.

Each raises `typer.BadParameter` for invalid text, naming the argument or flag in `param_hint`.
"""

import json
from pathlib import Path
from typing import Any

import typer


def parse_json_object(text: str, param_hint: str) -> dict[str, Any]:
    """Parses a JSON object from `text`, or from a file if `text` is `@FILE`."""
    try:
        value = json.loads(Path(text[1:]).read_bytes() if text.startswith("@") else text)
        json.dumps(value, allow_nan=False)  # rejects NaN and infinity
    except (ValueError, RecursionError) as error:
        raise typer.BadParameter(f"not valid JSON: {error}", param_hint=param_hint) from None
    if not isinstance(value, dict):
        raise typer.BadParameter("expected a JSON object", param_hint=param_hint)
    return value


def parse_model_config(text: str, param_hint: str) -> dict[str, Any]:
    """Parses a model config from an algorithm name, JSON or `@FILE`."""
    return {"algorithm": text} if text.isidentifier() else parse_json_object(text, param_hint)


def parse_key_values(texts: list[str] | None, param_hint: str) -> dict[str, str]:
    """Parses `NAME=VALUE` arguments."""
    for text in texts or []:
        if "=" not in text:
            raise typer.BadParameter(f"expected NAME=VALUE, not {text!r}", param_hint=param_hint)
    return dict(text.split("=", 1) for text in texts or [])


def parse_key_numbers(texts: list[str] | None, param_hint: str) -> dict[str, float]:
    """Parses `NAME=NUMBER` arguments."""
    values = {key: parse_value(text) for key, text in parse_key_values(texts, param_hint).items()}
    for key, value in values.items():
        if type(value) not in (int, float):
            message = f"{key!r} must be a number, not {value!r}"
            raise typer.BadParameter(message, param_hint=param_hint)
    return values


def parse_value(text: str) -> Any:
    """Returns `text` decoded as JSON, or unchanged if it is not valid JSON."""
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    return value


def drop_unset(**values: Any) -> dict[str, Any]:
    """Returns `values` without the entries that are None, `[]` or `{}`."""
    return {name: value for name, value in values.items() if value not in (None, [], {})}
