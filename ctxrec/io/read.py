"""Reads a whole log (`ctxrec.read`), one user's history, items or user attributes into memory."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from ctxrec.data.catalogue import Item
from ctxrec.data.categorical import Categorical
from ctxrec.data.context_json import split_context_json
from ctxrec.data.interactions import Interactions
from ctxrec.data.settings import DEFAULT_EVENT_TYPE, LogSettings
from ctxrec.data.users import User, resolve_merges
from ctxrec.errors import InputError
from ctxrec.io.column_aliases import EVENT_ALIASES, normalize_name
from ctxrec.io.duplicates import (
    find_duplicate_candidates,
    get_identity_fields,
    mask_first_occurrences,
)
from ctxrec.io.events import EVENT_SCHEMA
from ctxrec.io.formats.arrow import FrameTable
from ctxrec.io.options import ReadOptions
from ctxrec.io.parsers.strings import cast_to_strings
from ctxrec.io.reader import Reader, open_reader
from ctxrec.io.report import ReadSummary
from ctxrec.kernels.arrays import Array

MAX_CACHE_BYTES = 256 * 2**20
"""The largest parsed file that is kept between the pass that selects context and the next."""
_TEXT_FIELDS = ("user_id", "item_id", "event_type", "context")
_OTHER_FIELDS = ("timestamp", "rating", "event_id", "recommendation_id", "order_id", "value")
_USER_COLUMN = "(user)"
_USER_ALIASES = [name for name in EVENT_ALIASES["user_id"] if not name.startswith("session")]
_HISTORY_FIELDS = ["item_id", "timestamp", "event_type", "rating", "context"]


class RejectedRowsWarning(UserWarning):
    """Some rows were invalid, and were omitted from the log."""


def read(
    source: Any,
    *,
    query: str | None = None,
    settings: LogSettings | Mapping[str, Any] | None = None,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Interactions:
    """Reads a whole log into memory. Duplicate rows count once, as in an import.

    Args:
        source: The path of a CSV, JSON, Parquet or Excel file, which may be compressed, or a
            binary stream of one; a pandas, Polars or Arrow table; a dict of columns; or a
            PostgreSQL URL.
        query: The SELECT statement to run. Required with a PostgreSQL URL, and invalid without.
        settings: The time zone, event weights and negative event types.
        progress: Called with the fraction of the source read, from 0 to 1.
        **options: The fields of `ReadOptions`, such as `user_column`, `context` and `date_order`.

    Warns:
        RejectedRowsWarning: Some rows are invalid. They are omitted.
        UserWarning: There is no timestamp column. Every event gets the current time.

    Raises:
        InputError: The source is not a readable table of events, a required column is missing,
            the date order is ambiguous, most rows are invalid, or the query fails.
        pydantic.ValidationError: An option or a setting is unknown or invalid.
        OSError: The file cannot be opened.
    """
    read_options = ReadOptions(**options)
    settings = resolve_settings(settings, read_options)
    with open_reader(source, read_options, settings.timezone, query, MAX_CACHE_BYTES) as reader:
        interactions = read_interactions(reader, settings, progress)
    warn_about_events(reader.get_summary())
    return interactions


def resolve_settings(
    settings: LogSettings | Mapping[str, Any] | None, options: ReadOptions
) -> LogSettings:
    settings = LogSettings.model_validate(settings or {})
    if options.timezone and "timezone" not in settings.model_fields_set:
        return settings.model_copy(update={"timezone": options.timezone})
    return settings


def warn_about_events(summary: ReadSummary) -> None:
    warn_about_rejected_rows(summary, stack_level=4)
    if "timestamp" not in summary.mapping:
        message = "no timestamp column was found, so every event gets the current time"
        warnings.warn(message, stacklevel=3)


def read_items(source: Any, timezone: str = "UTC") -> Iterator[Item]:
    """Reads a file or a data frame of catalogue items. Warns and raises as `read` does."""
    with open_reader(source, ReadOptions(kind="items"), timezone) as reader:
        for batch in reader:
            yield from batch.items
    warn_about_rejected_rows(reader.get_summary())


def read_users(source: Any, **options: Any) -> list[User]:
    """Reads a file or a data frame of user attributes. Warns and raises as `read` does."""
    with open_reader(source, ReadOptions(kind="users", **options)) as reader:
        users = [user for batch in reader for user in batch.users]
    warn_about_rejected_rows(reader.get_summary())
    return users


def warn_about_rejected_rows(summary: ReadSummary, stack_level: int = 3) -> None:
    if summary.rejected:
        examples = "; ".join(f"line {row.line}: {row.reason}" for row in summary.problems[:3])
        message = f"{summary.rejected:,} invalid rows were omitted ({examples})"
        warnings.warn(message, RejectedRowsWarning, stacklevel=stack_level)


def read_interactions(
    reader: Reader, settings: LogSettings, progress: Callable[[float], None] | None = None
) -> Interactions:
    """Consumes `reader` and returns its events without duplicates. Raises InputError."""
    chunks = collect_columns(iterate_events(reader, progress))
    aliases, identity_fields = resolve_merges(reader.merges, {}), get_identity_fields(reader.plan)
    return encode_events(chunks, aliases, identity_fields, settings, time.time())


def iterate_events(
    reader: Reader, progress: Callable[[float], None] | None
) -> Iterator[pa.RecordBatch]:
    if (kind := reader.plan.kind) != "events":
        missing = "user" if kind == "items" else "item"
        raise InputError(f"the file has {kind}, not events: it has no column of {missing} ids")
    for batch in reader:
        yield batch.events
        if progress:
            progress(batch.progress)


def collect_columns(batches: Iterable[pa.RecordBatch]) -> dict[str, list[pa.Array]]:
    """Returns the chunks of each field, with text dictionary-encoded."""
    chunks: dict[str, list[pa.Array]] = defaultdict(list)
    nulls = lru_cache(pa.nulls)  # the empty columns of a batch share one buffer
    for batch in batches:
        for field in _TEXT_FIELDS:
            chunks[field].append(batch[field].dictionary_encode())
        for field in _OTHER_FIELDS:
            column = batch[field]
            is_empty = column.null_count == len(column)
            chunks[field].append(nulls(len(column), column.type) if is_empty else column)
    return chunks


def encode_events(
    chunks: dict[str, list[pa.Array]],
    aliases: Mapping[str, str],
    identity_fields: list[str],
    settings: LogSettings,
    now: float,
) -> Interactions:
    """Consumes `chunks`, and drops duplicates. An event with no timestamp gets `now`."""
    categoricals = {field: _to_categorical(chunks.pop(field, [])) for field in _TEXT_FIELDS}
    if aliases:
        visitors = categoricals["user_id"]
        merged = Categorical.from_values([aliases.get(label, label) for label in visitors.labels])
        categoricals["user_id"] = merged[visitors.codes]
    events = pa.table(
        {field: column.codes for field, column in categoricals.items()}
        | {
            field: pa.chunked_array(chunks.pop(field, []), EVENT_SCHEMA.field(field).type)
            for field in _OTHER_FIELDS
        }
    )
    times = pc.fill_null(events["timestamp"], round(now, 6)).to_numpy()
    duplicates = _find_duplicates(events.select(identity_fields), times)
    numbers = {
        field: events[field].to_numpy()
        for field in ("rating", "value")
        if events[field].null_count < len(events)
    }
    del events
    if len(duplicates):
        mask = np.ones(len(times), np.bool_)
        mask[duplicates] = False
        categoricals = {field: column[mask] for field, column in categoricals.items()}
        times, numbers = times[mask], {field: column[mask] for field, column in numbers.items()}
    users, items, types, contexts = categoricals.values()
    return Interactions.from_arrays(
        users,
        items,
        times,
        event_types=None if set(types.labels) <= {DEFAULT_EVENT_TYPE} else types,
        ratings=numbers.get("rating"),
        values=numbers.get("value"),
        context=split_context_json(contexts),
        settings=settings,
    )


def _find_duplicates(events: pa.Table, times: Array) -> Array:
    """Returns the rows that repeat an earlier row's `event_id`, or all of its identity fields."""
    users, items = (events[field].to_numpy() for field in ("user_id", "item_id"))
    rows = find_duplicate_candidates(users, items, times)
    candidates = events.take(rows)
    duplicates: Array = rows[
        ~mask_first_occurrences(candidates) & candidates["timestamp"].is_valid()
    ]
    if events["event_id"].null_count == len(events):
        return duplicates
    ids = events.select(["event_id"])
    reused_id_rows = np.flatnonzero(~mask_first_occurrences(ids) & ids["event_id"].is_valid())
    return np.asarray(np.union1d(duplicates, reused_id_rows))


def _to_categorical(chunks: list[pa.Array]) -> Categorical:
    return Categorical.from_values(pa.chunked_array(chunks, pa.dictionary(pa.int32(), pa.string())))


def read_history(frame: Any, timezone: str) -> list[dict[str, Any]]:
    """Returns the rows of `frame` as event dicts, parsed as by `read` but with no user column.

    Raises InputError if a row is invalid or the rows belong to several users.
    """
    table = FrameTable(frame, None).table
    if not len(table):
        return []
    _require_single_user(table)
    table = table.append_column(_USER_COLUMN, pa.repeat("user", len(table)))
    options = ReadOptions(kind="events", user_column=_USER_COLUMN)
    try:
        with open_reader(table, options, timezone) as reader:
            events = [
                row for batch in reader for row in batch.events.select(_HISTORY_FIELDS).to_pylist()
            ]
    except InputError as error:
        raise InputError(f"history: {error}") from None
    if problems := reader.get_summary().problems:
        raise InputError(f"history: row {problems[0].line}: {problems[0].reason}")
    return [event | {"context": from_json(event["context"] or "{}")} for event in events]


def _require_single_user(table: pa.Table) -> None:
    indices = {normalize_name(column): index for index, column in enumerate(table.column_names)}
    index = next((indices[name] for name in _USER_ALIASES if name in indices), None)
    if index is None:
        return
    user_count = pc.count_distinct(cast_to_strings(table[index].combine_chunks())).as_py()
    if user_count > 1:
        raise InputError(
            f"history: the column {table.column_names[index]!r} has {user_count:,} users; "
            "pass the rows of one user"
        )
