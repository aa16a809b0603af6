"""Infers whether a file's rows are events, items or users."""

import re

import pyarrow.compute as pc

from ctxrec.io.column_aliases import (
    EMAIL_ALIASES,
    EVENT_ALIASES,
    ITEM_ALIASES,
    ORDER_ALIASES,
    USER_ALIASES,
    USER_ATTRIBUTE_NAMES,
    normalize_name,
)
from ctxrec.io.formats.table import Chunk
from ctxrec.io.options import RowKind
from ctxrec.io.product_layouts import detect_layout
from ctxrec.io.value_patterns import TIME_PATTERN, compute_match_fraction

_ITEM_ATTRIBUTE = re.compile(r".*price|brand|manufacturer|vendor|colou?r|creationtimestamp")
_ITEM_TIME = re.compile(r"(creation|release|publi|launch|update|modified).*")
_USER_COLUMN = re.compile(r".*(user|customer|visitor|session|person|member).*")
# A log of this many rows in which no item repeats is improbable.
_MIN_DISTINCT_ROWS = 20


def infer_kind(sample: Chunk, fields: dict[str, str]) -> RowKind:
    """Returns `events` if the kind is ambiguous, since misread events would be lost.

    `fields` has the columns that options set.
    """
    names = {normalize_name(column) for column in sample.columns}

    def has_field(aliases: dict[str, list[str]], field: str) -> bool:
        return field in fields or not names.isdisjoint(aliases[field])

    if not names.isdisjoint(ORDER_ALIASES) or "anonymous_id" in fields:
        return "events"
    if has_field(EVENT_ALIASES, "user_id"):
        has_event_fields = any(has_field(EVENT_ALIASES, f) for f in ("item_id", "event_type"))
        return "users" if not has_event_fields and _describes_users(sample, fields) else "events"
    if detect_layout(sample.columns):
        return "items"
    names.discard("type")  # as likely an event's type as an item's
    has_item_fields = any(has_field(ITEM_ALIASES, f) for f in ITEM_ALIASES if f != "item_id")
    columns = {normalize_name(column): column for column in sample.columns}
    id_columns = (columns[name] for name in ITEM_ALIASES["item_id"] if name in columns)
    column = fields.get("item_id") or next(id_columns, None)
    if has_item_fields:
        distinct_count = pc.count_distinct(sample.get_strings(column)).as_py()
        return "items" if distinct_count >= len(sample) * 0.6 else "events"
    is_catalogue = column and fields.keys() <= {"item_id"} and _has_only_attributes(sample, column)
    return "items" if is_catalogue else "events"


def _has_only_attributes(sample: Chunk, id_column: str) -> bool:
    """Whether no item id repeats, and no other column may be an event's user, time or type."""
    ids = sample.get_trimmed(id_column).drop_null()
    names = {column: normalize_name(column) for column in sample.columns if column != id_column}
    event_names = {*EMAIL_ALIASES, *EVENT_ALIASES["timestamp"], *EVENT_ALIASES["event_type"]}
    has_event_column = any(
        name in event_names - {"type"}
        or _USER_COLUMN.fullmatch(name)
        or (
            not _ITEM_TIME.fullmatch(name)
            and compute_match_fraction(sample, column, TIME_PATTERN) > 0.9
        )
        for column, name in names.items()
    )
    resembles_catalogue = any(map(_ITEM_ATTRIBUTE.fullmatch, names.values())) or (
        len(names) > 1 and len(ids) >= _MIN_DISTINCT_ROWS
    )
    return resembles_catalogue and not has_event_column and len(ids.unique()) >= 0.99 * len(ids) > 0


def _describes_users(sample: Chunk, fields: dict[str, str]) -> bool:
    """Whether the user ids are distinct, and a column has the name of a user attribute."""
    columns = {normalize_name(column): column for column in sample.columns}
    id_columns = (columns[name] for name in USER_ALIASES["user_id"] if name in columns)
    ids = sample.get_trimmed(fields.get("user_id") or next(id_columns, None)).drop_null()
    return (
        not columns.keys().isdisjoint(USER_ATTRIBUTE_NAMES)
        and columns.keys().isdisjoint(("timestamp", "eventtime", "rating"))
        and pc.count_distinct(ids).as_py() >= len(ids) * 0.9
    )
