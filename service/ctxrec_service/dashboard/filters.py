"""Jinja filters that format numbers, times and configs. Filter names are the function names."""

import calendar
import json
from datetime import UTC, datetime, tzinfo
from typing import Any

from jinja2 import pass_context
from jinja2.runtime import Context

from ctxrec.config import parse_config
from ctxrec.evaluation.config_labels import format_config
from ctxrec_service.dashboard.charts import escape_label

_MISSING = "\N{EN DASH}"
_METRIC_ACRONYMS = ("map", "ndcg", "mrr", "auc")
_SECONDS_PER_UNIT = {"years": 365.25 * 86_400, "days": 86_400, "h": 3_600, "min": 60}
_TIME_FACTOR_LABELS = {
    "hour": {str(hour): f"{hour:02}:00" for hour in range(24)},
    "month": {str(month): calendar.month_abbr[month] for month in range(1, 13)},
    "day_of_week": {day.lower(): day[:3] for day in calendar.day_name},
}


def format_number(value: float | None) -> str:
    """Rounds to an integer from 100 up, and to three significant digits below that."""
    if value is None:
        return _MISSING
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_count(count: float, plural_noun: str) -> str:
    """Returns, for example, `1 event` or `2 events`."""
    return f"{format_number(count)} {plural_noun.removesuffix('s') if count == 1 else plural_noun}"


def format_percent(fraction: float | None) -> str:
    return _MISSING if fraction is None else f"{format_number(fraction * 100)}%"


def format_signed_percent(fraction: float | None) -> str:
    return _MISSING if fraction is None else f"{fraction:+,.1%}".replace("-", "\N{MINUS SIGN}")


def format_metric_value(value: float | None) -> str:
    return _MISSING if value is None else f"{value:.4f}"


def format_interval(bounds: list[float]) -> str:
    return "\N{EN DASH}".join(f"{bound:.4f}".removeprefix("0") for bound in bounds)


def format_metric_name(name: str) -> str:
    is_acronym = name.partition("@")[0] in _METRIC_ACRONYMS
    return name.upper() if is_acronym else format_identifier(name).capitalize()


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.{1 if seconds < 10 else 0}f} s"


def format_value(value: Any) -> str:
    """Formats any JSON value as one line of text."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float) or value is None:
        return format_number(value)
    if isinstance(value, dict):
        return ", ".join(f"{format_identifier(key)}: {format_value(value[key])}" for key in value)
    return ", ".join(map(format_value, value)) if isinstance(value, list) else str(value)


def format_exact_value(value: Any) -> str:
    """Like `format_value`, but numbers and keys are unchanged: `2013`, `unit_price: 19.99`."""
    if isinstance(value, dict):
        return ", ".join(f"{key}: {format_exact_value(value[key])}" for key in value)
    if isinstance(value, list):
        return ", ".join(map(format_exact_value, value))
    return value if isinstance(value, str) else json.dumps(value).removesuffix(".0")


def format_identifier(name: str) -> str:
    return name.replace("_", " ")


def format_model_config(config: dict[str, Any]) -> str:
    return format_config(parse_config(config))


def format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def format_context_value(value: str, factor: str) -> str:
    """Returns a display label for an hour, month or weekday, and any other `value` unchanged."""
    return _TIME_FACTOR_LABELS.get(factor, {}).get(value, value)


def to_datetime(timestamp: datetime | str | float, timezone: tzinfo) -> datetime:
    """Converts a datetime, an ISO 8601 string or Unix time to a datetime in `timezone`."""
    if isinstance(timestamp, datetime):
        return timestamp.astimezone(timezone)
    if isinstance(timestamp, str):
        return datetime.fromisoformat(timestamp).astimezone(timezone)
    return datetime.fromtimestamp(timestamp, timezone)


@pass_context
def format_time(
    template_context: Context,
    timestamp: datetime | str | float | None,
    pattern: str = "%d %b %Y, %H:%M",
) -> str:
    """Formats `timestamp` with the strftime `pattern`, in the dataset's time zone."""
    if timestamp is None:
        return _MISSING
    timezone = template_context["page"].dataset.settings.zone
    return to_datetime(timestamp, timezone).strftime(pattern).removeprefix("0")


def format_elapsed(start: str, end: str | None = None) -> str:
    """Formats the duration between two ISO 8601 timestamps. `end` defaults to now."""
    end_time = datetime.fromisoformat(end) if end else datetime.now(UTC)
    return format_duration(max(0, (end_time - datetime.fromisoformat(start)).total_seconds()))


FILTERS = {
    function.__name__: function
    for function in (
        escape_label,
        format_context_value,
        format_count,
        format_duration,
        format_elapsed,
        format_exact_value,
        format_identifier,
        format_interval,
        format_json,
        format_metric_name,
        format_metric_value,
        format_model_config,
        format_number,
        format_percent,
        format_signed_percent,
        format_time,
        format_value,
    )
}
