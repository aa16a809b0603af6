"""Converts chunks to events, validated by the rules of `POST /interactions`."""

import time
import unicodedata
from collections.abc import Iterator
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.data.event_types import IMPRESSION_TYPE, normalize_event_type
from ctxrec.data.settings import DEFAULT_EVENT_TYPE
from ctxrec.data.times import DAY, MIN_TIMESTAMP, QUARTER_HOUR
from ctxrec.io.column_aliases import ELEMENT_MARKER
from ctxrec.io.context_selection import ContextSelector
from ctxrec.io.contexts import CONTEXT_TYPE, read_contexts
from ctxrec.io.event_values import ValueReader
from ctxrec.io.formats.table import Chunk, Table
from ctxrec.io.itemless_rows import find_itemless_rows
from ctxrec.io.options import DateOrder, ReadOptions
from ctxrec.io.parsers.numbers import parse_numbers
from ctxrec.io.parsers.strings import NULL_WORDS, cast_to_strings, replace_with_null, to_mask
from ctxrec.io.parsers.times import TimeParser
from ctxrec.io.profiles import ReadProfile
from ctxrec.io.reversals import ReversalReader
from ctxrec.io.row_errors import RowErrors
from ctxrec.io.schema_inference import RATING_TYPE_PATTERN, ColumnMapping
from ctxrec.io.value_patterns import EMAIL_PATTERN
from ctxrec.limits import MAX_FUTURE_SECONDS, MAX_RATING

EVENT_SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        "user_id": pa.string(),
        "item_id": pa.string(),
        "timestamp": pa.float64(),
        "event_type": pa.string(),
        "rating": pa.float64(),
        "event_id": pa.string(),
        "recommendation_id": pa.string(),
        "order_id": pa.string(),
        "value": pa.float64(),
        "context": CONTEXT_TYPE,
    }
)
_SUSPICIOUS_ID = r"^\s+\S|\S\s+$|^(NULL|null|\\N|#N/A|\d+\.0)$"
_ROUNDED_ID = r"^\d[.,]\d{1,5}E\+[12]\d$"
_TOTAL_LABEL = (
    r"(?i)^\s*((.+ |sub-?|grand)?totals?( g[eé]n[eé]ral)?|totale|totaal|sum|summe|gesamt\w*)"
    r"\s*(:.*|\(.*\))?\s*$"
)
# A column with times after 1973 has calendar times, not step numbers counted from 0.
_MIN_CALENDAR_SECONDS = 1e8
_EMAIL_SAMPLE_ROWS = 1_000


class EventReader:
    """Converts the chunks of `table`. `sample` is its first rows, for inferring value formats."""

    def __init__(
        self,
        table: Table,
        mapping: ColumnMapping,
        sample: Chunk,
        options: ReadOptions,
        zone: ZoneInfo,
        profile: ReadProfile,
    ) -> None:
        self._table, self._mapping, self._fields = table, mapping, mapping.fields
        self._layout = layout = mapping.layout
        self.default_type = (
            options.event_type or (layout and layout.event_type) or DEFAULT_EVENT_TYPE
        )
        self._has_email_ids = False
        self._canonical_types: dict[str, str] = {}
        self._max_timestamp = time.time() + MAX_FUTURE_SECONDS
        name = self._fields.get("timestamp", "timestamp")
        self._time_parser = TimeParser(
            name,
            self._get_time_cells(sample),
            self._iter_time_cells,
            zone,
            options.date_order,
            profile.date_order,
        )
        self._has_calendar_times = False
        self._reversals = ReversalReader(table, mapping, sample)
        self._values = ValueReader(table, mapping, options.value_column)
        self.context_selector = ContextSelector(table, mapping, profile.context)
        self._add_warnings(self.context_selector.filter_chunk(sample))

    @property
    def date_order(self) -> DateOrder | None:
        return self._time_parser.order

    def read(self, chunk: Chunk, errors: RowErrors) -> pa.RecordBatch:
        """Returns the valid rows in EVENT_SCHEMA, and adds the invalid ones to `errors`."""
        users, items = (chunk.get_strings(self._fields[field]) for field in ("user_id", "item_id"))
        errors.skip_rows(find_itemless_rows(chunk, self._mapping))
        self._warn_about_email_ids(users)
        errors.check_ids("user_id", users, required=True)
        errors.check_ids("item_id", items, required=True)
        if not self._table.is_verbatim:
            self._reject_summary_rows(chunk, errors)
        columns = [
            pa.array(chunk.line_numbers),
            users,
            items,
            self._read_timestamps(chunk, errors),
            self._read_event_types(chunk, errors),
            self._read_ratings(chunk, errors),
            self._read_optional_ids("event_id", chunk, errors),
            self._read_optional_ids("recommendation_id", chunk, errors),
            self._read_optional_ids("order_id", chunk, errors),
            self._values.read(chunk, errors),
            read_contexts(
                self.context_selector.filter_chunk(chunk),
                self._fields.get("context"),
                self._mapping.extra_columns,
                self._table.is_verbatim,
                errors,
            ),
        ]
        events = pa.record_batch(columns, schema=EVENT_SCHEMA)
        return events.filter(~errors.invalid_mask) if errors.invalid_mask.any() else events

    def _warn_about_email_ids(self, users: pa.Array) -> None:
        if not self._has_email_ids and _find_first_match(users[:_EMAIL_SAMPLE_ROWS], EMAIL_PATTERN):
            self._has_email_ids = True
            self._mapping.add_note(
                "User ids are email addresses, which are personal data: they are stored as they "
                "are, and any `read` key can list them. To use other ids, see the option "
                "`user_column`."
            )

    def _reject_summary_rows(self, chunk: Chunk, errors: RowErrors) -> None:
        """Rejects totals and repeated headers that timestamp validation does not catch."""
        user_column, item_column = self._fields["user_id"], self._fields["item_id"]
        reason = "the row is a header or a total, not an event"
        if "timestamp" not in self._fields:
            users = chunk.get_strings(user_column)
            labels = users.unique()
            labels = labels.filter(pc.match_substring_regex(labels, _TOTAL_LABEL))
            is_header = pc.and_(
                pc.equal(users, user_column), pc.equal(chunk.get_strings(item_column), item_column)
            )
            errors.add_rows(to_mask(pc.is_in(users, labels)) | to_mask(is_header), reason)
        # The last valid row may be a total that has a time, or its label in the first column.
        for row in np.flatnonzero(~errors.invalid_mask)[-1:].tolist():
            for column in (user_column, self._mapping.columns[0]):
                cells = chunk.get_strings(column)
                # A label that occurs on other rows is an id.
                if _find_first_match(cells[row : row + 1], _TOTAL_LABEL) and (
                    pc.equal(cells, cells[row]).true_count == 1
                ):
                    errors.add_row(row, reason)

    def _compose_times(self, chunk: Chunk) -> pa.Array:
        """Joins the year, month, day and any time-of-day columns into one string column."""

        def get_part(field: str) -> pa.Array:
            texts = pc.utf8_trim_whitespace(
                chunk.get_strings(self._fields.get(field)).fill_null("")
            )
            return pc.replace_substring_regex(texts, r"\.0$", "")

        years = pc.replace_substring_regex(get_part("year"), r"^([7-9]\d)$", r"19\1")
        years = pc.replace_substring_regex(years, r"^(\d\d)$", r"20\1")
        dates = pc.binary_join_element_wise(years, get_part("month"), get_part("timestamp"), "-")
        if "time_of_day" in self._fields:
            return dates
        parts = (pc.utf8_lpad(get_part(field), 2, "0") for field in ("hour", "minute", "second"))
        times_of_day = pc.binary_join_element_wise(*parts, ":")
        return pc.binary_join_element_wise(dates, times_of_day, " ")

    def _get_time_cells(self, chunk: Chunk) -> pa.Array:
        cells = chunk.get_column(self._fields.get("timestamp"))
        if "year" in self._fields:
            cells = self._compose_times(chunk)
        if "time_of_day" not in self._fields:
            return cells
        times_of_day = pc.utf8_trim_whitespace(
            chunk.get_strings(self._fields["time_of_day"]).fill_null("")
        )
        return pc.binary_join_element_wise(
            pc.utf8_trim_whitespace(cast_to_strings(cells)), times_of_day, " "
        )

    def _iter_time_cells(self) -> Iterator[pa.Array]:
        return map(self._get_time_cells, self._table.iter_chunks())

    def _read_timestamps(self, chunk: Chunk, errors: RowErrors) -> pa.Array:
        if "timestamp" not in self._fields:
            return pa.nulls(len(chunk), pa.float64())
        cells = self._get_time_cells(chunk)
        seconds = self._time_parser.parse(cells)
        if not ((seconds >= MIN_TIMESTAMP) & (seconds <= self._max_timestamp)).all():
            texts = cast_to_strings(cells)
            errors.add_cells(~np.isfinite(seconds), texts, _format_time_error)
            errors.add_cells(
                seconds < MIN_TIMESTAMP, texts, "timestamp {!r:.64} is before 1970".format
            )
            future_reason = "timestamp {!r:.64} is more than 24 hours in the future"
            errors.add_cells(seconds > self._max_timestamp, texts, future_reason.format)
        if self._time_parser.has_default_order:
            self._mapping.add_note(
                f"The dates are ambiguous, and are read as {self.date_order}, as in the last file "
                "of this layout. See the option `date_order`."
            )
        self._has_calendar_times |= bool((seconds > _MIN_CALENDAR_SECONDS).any())
        if self._has_calendar_times and not self._mapping.is_export and (seconds < DAY).any():
            placeholder_reason = (
                "timestamp {!r:.64} is 1 January 1970, a placeholder for a missing time"
            )
            # Midnight in any zone: UTC offsets are whole quarters of an hour.
            is_epoch = np.isin(seconds, np.arange(0, DAY, QUARTER_HOUR))
            errors.add_cells(is_epoch, cast_to_strings(cells), placeholder_reason.format)
        return pa.array(seconds)

    def _read_event_types(self, chunk: Chunk, errors: RowErrors) -> pa.Array:
        types = self._read_optional_ids("event_type", chunk, errors)
        if "event_type" in self._fields and not self._table.is_verbatim:
            types = self._normalize_spelling(types)
        if self._layout and (impression_types := self._layout.impression_types):
            distinct = types.drop_null().unique().to_pylist()
            labels = [text for text in distinct if normalize_event_type(text) in impression_types]
            if labels:
                types = pc.if_else(pc.is_in(types, pa.array(labels)), IMPRESSION_TYPE, types)
                for label in labels:
                    self._mapping.add_list_note("Read as `impression`: ", f"{label!r:.64}")
        return self._reversals.override_types(chunk, types).fill_null(self.default_type)

    def _normalize_spelling(self, types: pa.Array) -> pa.Array:
        """Replaces each event type with its most frequent spelling: `View` becomes `view`."""
        encoded = types.dictionary_encode()
        texts = encoded.dictionary.to_pylist()
        counts = np.bincount(encoded.indices.drop_null().to_numpy(), minlength=len(texts))
        for _, text in sorted(zip(counts.tolist(), texts, strict=True), reverse=True):
            self._canonical_types.setdefault(_fold_text(text), text)
        canonical = [self._canonical_types[_fold_text(text)] for text in texts]
        if canonical == texts:
            return types
        self._mapping.add_note(
            "Event types that differ only in spelling or letter case are merged."
        )
        return pa.array(canonical, pa.string()).take(encoded.indices)

    def _read_ratings(self, chunk: Chunk, errors: RowErrors) -> pa.Array:
        if "rating" not in self._fields:
            return pa.nulls(len(chunk), pa.float64())
        cells = chunk.get_strings(self._fields["rating"])
        if self._mapping.has_event_values:
            types = chunk.get_strings(self._fields.get("event_type"))
            cells = pc.if_else(pc.match_substring_regex(types, RATING_TYPE_PATTERN), cells, None)
        has_decimal_comma = self._table.default_decimal_mark == ","
        ratings, reasons = parse_numbers(cells, has_decimal_comma)
        if reasons:
            invalid_mask = to_mask(pc.is_in(cells, pa.array(list(reasons))))
            errors.add_cells(
                invalid_mask, cells, lambda text: f"rating {text!r:.64} {reasons[text]}"
            )
        errors.add_rows(np.abs(ratings) > MAX_RATING, f"rating is beyond ±{MAX_RATING:,.0f}")
        return pa.array(ratings, mask=np.isnan(ratings))

    def _read_optional_ids(self, field: str, chunk: Chunk, errors: RowErrors) -> pa.Array:
        ids = chunk.get_strings(self._fields.get(field))
        if ids.null_count == len(ids):
            return ids
        if field == "event_type" and not self._table.is_verbatim:
            ids = pc.utf8_trim_whitespace(ids)
        ids = replace_with_null(ids, [""] if self._table.is_verbatim else NULL_WORDS)
        is_parent_id = ELEMENT_MARKER not in self._fields[field]
        if field == "event_id" and is_parent_id and chunk.element_suffixes is not None:
            ids = pc.binary_join_element_wise(ids, chunk.element_suffixes, "")
        errors.check_ids(field, ids)
        return ids

    def _add_warnings(self, sample: Chunk) -> None:
        add_note = self._mapping.add_note
        if "timestamp" not in self._fields:
            add_note(
                "No timestamp column was found, so every event gets the current time. "
                "See the option `time_column`."
            )
        if self._time_parser.has_serial_dates:
            add_note("The times are read as spreadsheet serial dates.")
        for field in ("user_id", "item_id"):
            ids = sample.get_strings(self._fields[field])
            if suspicious_id := _find_first_match(ids, _SUSPICIOUS_ID):
                add_note(f"Ids are not normalized, so {suspicious_id!r:.64} is a distinct {field}.")
            if rounded_id := _find_first_match(ids, _ROUNDED_ID):
                add_note(
                    f"The {field} {rounded_id} looks rounded by a spreadsheet, which makes "
                    "different ids equal. Export the file again, with that column as text."
                )
        for column in self._mapping.extra_columns:
            cells = sample.get_strings(column)
            if variants := _find_spelling_variants(cells, self._table.is_verbatim):
                add_note(f"Context is kept as written, so {variants} differ in {column!r:.64}.")


def _find_first_match(texts: pa.Array, pattern: str) -> str | None:
    return next(iter(texts.filter(pc.match_substring_regex(texts, pattern))[:1].to_pylist()), None)


def _find_spelling_variants(texts: pa.Array, is_verbatim: bool) -> str | None:
    """Formats the first two values that differ only in case, spacing or Unicode form, if any."""
    seen: dict[str, str] = {}
    for text in (texts if is_verbatim else pc.utf8_trim_whitespace(texts)).unique().to_pylist():
        if text and (first := seen.setdefault(_fold_text(text.strip()), text)) != text:
            return f"{first!r:.64} and {text!r:.64}"
    return None


def _format_time_error(text: str | None) -> str:
    return (
        f"timestamp {text!r:.64} is not a time" if text and text.strip() else "timestamp is empty"
    )


def _fold_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")
