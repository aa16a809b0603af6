"""The canonical string form of ids and context values."""

import json
import math
from collections.abc import Mapping
from datetime import date, time

import numpy as np

_MAX_EXACT_INTEGER = 2.0**53
_to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def to_string(value: object) -> str | None:
    """Returns None for a missing value. Whole floats lose the fraction: 12.0 is `12`."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return str(int(value) if value.is_integer() and abs(value) < _MAX_EXACT_INTEGER else value)
    if isinstance(value, dict | list):
        return _to_json(value)
    if isinstance(value, bytes):
        return value.hex()
    return value.isoformat() if isinstance(value, date | time) else str(value)


def normalize_context(context: Mapping[str, object] | None) -> dict[str, str]:
    """Returns `context` with string values, and without keys whose value is missing."""
    strings = {key: to_string(value) for key, value in (context or {}).items()}
    return {key: text for key, text in strings.items() if text is not None}
