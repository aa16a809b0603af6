"""Opens a file, a data frame or a query, and streams its validated rows."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, cast
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.data.catalogue import Item
from ctxrec.data.times import format_time
from ctxrec.data.users import User
from ctxrec.errors import InputError
from ctxrec.io.column_aliases import ELEMENT_MARKER, normalize_name
from ctxrec.io.event_layouts import EventLayout, detect_event_layout
from ctxrec.io.events import EVENT_SCHEMA, EventReader
from ctxrec.io.fallbacks import FallbackResolver
from ctxrec.io.formats.arrow import FrameTable
from ctxrec.io.formats.detection import open_table
from ctxrec.io.formats.header import MissingHeaderError
from ctxrec.io.formats.input_file import InputFile
from ctxrec.io.formats.table import Chunk, Table, format_columns
from ctxrec.io.items import ItemReader
from ctxrec.io.list_detection import find_list_path, split_list_path
from ctxrec.io.merges import NO_MERGES, find_merges
from ctxrec.io.multi_pass import MultiPassTable, PeekedTable
from ctxrec.io.nested_lists import ExpandedTable
from ctxrec.io.options import ReadOptions
from ctxrec.io.parsers.strings import WRAPPED_IDS, all_match
from ctxrec.io.profiles import ReadProfile, compute_layout_key, get_saved_options
from ctxrec.io.report import ReadPlan, ReadSummary, RejectedRow
from ctxrec.io.row_errors import RowErrors
from ctxrec.io.schema_inference import ColumnMapping
from ctxrec.io.shared_file import SharedFile
from ctxrec.io.source import open_as_file
from ctxrec.io.users import UserReader
from ctxrec.kernels.arrays import Array

_SAMPLE_ROWS = 10_000
_MAX_PREVIEW_NUMBERS = 8
_MAX_PREVIEW_ROWS = 10
# After this many rejected rows, a mostly invalid file is rejected without reading the rest.
_EARLY_ABORT_ROWS = 1_000_000
_HINTS = {
    "user_id is empty": ". See the options `user_column` and `anonymous_column`",
    "item_id is empty": ". See the option `item_column`",
    "item_id is not text or a number": ". For a list of items, set the option `list_column`",
}


@dataclass(frozen=True)
class RowBatch:
    """The result of one chunk: its events, items or users, and its rejected rows."""

    events: pa.RecordBatch
    items: list[Item]
    users: list[User]
    rejected: pa.RecordBatch
    skipped_lines: Array
    merges: pa.RecordBatch
    """In MERGE_SCHEMA."""
    progress: float


@contextmanager
def open_reader(
    source: Any,
    options: ReadOptions | None = None,
    timezone: str = "UTC",
    query: str | None = None,
    max_cache_bytes: int = 0,
    profiles: Mapping[str, ReadProfile] | None = None,
    temporary_directory: Path | None = None,
) -> Iterator[Reader]:
    """Opens `source` and infers its schema. Raises InputError if it is unreadable.

    Args:
        source: A path, a binary stream, a `SharedFile`, a data frame, or a PostgreSQL URL.
        options: Overrides of the inferred format and column roles.
        timezone: The zone of times without an offset, unless `options` sets one.
        query: The SELECT statement, for a PostgreSQL URL.
        max_cache_bytes: The memory that may be used to avoid parsing a file twice.
        profiles: How earlier files were read, by their `Reader.layout_key`.
        temporary_directory: Where a stream, a query's result or a decompressed file is copied.
    """
    options, profiles = options or ReadOptions(), profiles or {}
    with ExitStack() as exit_stack:
        if isinstance(source, str | os.PathLike | io.BufferedIOBase):
            path = exit_stack.enter_context(open_as_file(source, query, temporary_directory))
            source = SharedFile(exit_stack.enter_context(path.open("rb")))
        if isinstance(source, SharedFile):
            file = InputFile(source, options.encoding, temporary_directory)
            table = _open_table(file, options, profiles, exit_stack)
            yield Reader(table, options, timezone, file.is_compressed, max_cache_bytes, profiles)
        else:
            yield Reader(FrameTable(source, options.columns), options, timezone)


def _open_table(
    file: InputFile, options: ReadOptions, profiles: Mapping[str, ReadProfile], stack: ExitStack
) -> Table:
    """A header with no known name is found by the columns that a profile's options name."""
    try:
        return open_table(file, options, stack)
    except MissingHeaderError:
        for key, profile in profiles.items():
            saved_options = options.model_copy(update=profile.get_reusable_options(options, ()))
            if saved_options.explicit_columns != options.explicit_columns:
                with suppress(MissingHeaderError):
                    table = open_table(file, saved_options, stack)
                    if compute_layout_key(table.column_names) == key:
                        return table
        raise


class Reader:
    """Iterate it once, for a `RowBatch` per chunk. Raises InputError if most rows are invalid."""

    def __init__(
        self,
        table: Table,
        options: ReadOptions,
        timezone: str,
        is_compressed: bool = False,
        max_cache_bytes: int = 0,
        profiles: Mapping[str, ReadProfile] | None = None,
        fixed_layout: EventLayout | None = None,
    ) -> None:
        """With `fixed_layout`, `plan` is complete only after the rows are read."""
        self._is_compressed = is_compressed
        table = PeekedTable(table)
        sample = _read_sample(table)
        has_fixed_columns = bool(table.column_names)
        layout = fixed_layout or detect_event_layout(sample)
        # The keys of JSON records vary between files, so only the outer ones identify a layout.
        outer_keys = [layout.name] if layout else [name.split(".")[0] for name in sample.columns]
        self.layout_key = compute_layout_key(table.column_names or outer_keys)
        self._profile = (profiles or {}).get(self.layout_key) or ReadProfile()
        reused_options = self._profile.get_reusable_options(options, sample.columns)
        if "context" in reused_options and not has_fixed_columns:
            reused_options["context"] = _filter_present(reused_options["context"], sample)
        self.options = options = options.model_copy(update=reused_options)
        """The options in effect, with those of the layout's profile."""
        if options.kind not in (None, "events"):
            layout = None
        if list_path := find_list_path(table, sample, layout, options):
            table = PeekedTable(
                reduce(ExpandedTable, split_list_path(list_path), cast(Table, table))
            )
            sample = _read_sample(table, None if layout else list_path + ELEMENT_MARKER)
        self._mapping = ColumnMapping(sample, options, layout, list_path, has_fixed_columns)
        reused = [f"`{k}` {value!r:.200}" for k, value in reused_options.items() if k != "kind"]
        if reused:
            self._mapping.add_note(
                f"Options are reused from the last import of this layout: {', '.join(reused)}. "
                "See the option `reuse_options`."
            )
        self._id_patterns = {} if table.is_verbatim else self._detect_wrapped_ids(sample)
        self._fallback_resolver = FallbackResolver(self._mapping)
        self._table = MultiPassTable(table, self._normalize_ids, max_cache_bytes)
        sample = next(self._normalize_ids(iter([sample])))
        zone = ZoneInfo(options.timezone or timezone)
        self._converter: EventReader | ItemReader | UserReader
        if self._mapping.kind == "users":
            self._converter = UserReader(self._table, self._mapping)
        elif self._mapping.kind == "items":
            self._converter = ItemReader(self._table, self._mapping, sample, options, zone)
        else:
            arguments = self._table, self._mapping, sample, options, zone
            self._converter = EventReader(*arguments, self._profile)
        if not fixed_layout:
            self._converter.read(sample, RowErrors(sample))  # infers file-wide formats
        if table.encoding == "cp1252" and not options.encoding:
            self._mapping.add_note("The text is read as Windows-1252. See the option `encoding`.")
        self._row_count = self._rejected_count = self._skipped_count = 0
        self.merges: dict[str, str] = {}
        """The first user of each anonymous id so far. The events keep their anonymous ids."""
        self._time_bounds: list[float] = []
        self._preview: list[dict[str, Any]] = []
        self._rejected_preview: list[RejectedRow] = []

    @property
    def plan(self) -> ReadPlan:
        return ReadPlan(
            kind=self._mapping.kind,
            format=self._table.format,
            compressed=self._is_compressed,
            encoding=self._table.encoding,
            separator=self._table.separator,
            layout=self._mapping.layout.name if self._mapping.layout else None,
            list_column=self._mapping.list_column,
            columns=self._mapping.columns,
            mapping=self._mapping.fields | self._mapping.value_fields,
            context=self._mapping.extra_columns,
            ignored=self._mapping.ignored_columns,
            date_order=self._converter.date_order,
            notes=self._mapping.notes,
        )

    @property
    def has_inferred_reversals(self) -> bool:
        """Whether a status or a quantity has set the event type of any row so far."""
        return self._mapping.has_inferred_reversals

    @property
    def default_event_type(self) -> str | None:
        return self._converter.default_type if isinstance(self._converter, EventReader) else None

    def __iter__(self) -> Iterator[RowBatch]:
        for batch in self.iter_batches():
            self._update_summary(batch)
            if self._rejected_count > _EARLY_ABORT_ROWS:
                self._check_rejection_rate()
            yield batch
        self._check_rejection_rate()
        if self._skipped_count and not self._row_count and not self.merges:
            raise InputError(
                f"none of the {self._skipped_count:,} rows has an item id: choose one of "
                f"{format_columns(self._mapping.columns)} with the option `item_column` or "
                "`list_column`"
            )

    def iter_batches(self) -> Iterator[RowBatch]:
        """Like iteration, but keeps no summary, and accepts any number of invalid rows."""
        for chunk in self._table.consume_chunks():
            if len(chunk) or chunk.malformed_rows:
                yield self._convert_chunk(chunk)

    def get_summary(self) -> ReadSummary:
        """Returns the summary of the rows read so far."""
        return ReadSummary(
            **self.plan.model_dump(),
            rows=self._row_count,
            rejected=self._rejected_count,
            skipped=self._skipped_count,
            merged=len(self.merges),
            first_time=format_time(min(self._time_bounds)) if self._time_bounds else None,
            last_time=format_time(max(self._time_bounds)) if self._time_bounds else None,
            preview=self._preview,
            problems=self._rejected_preview,
        )

    def get_profile(self) -> ReadProfile:
        """Returns how the file was read. Call it after the last row."""
        converter, shared_values = self._converter, []
        if isinstance(converter, EventReader):
            shared_values = converter.context_selector.get_shared_values()
        return ReadProfile(
            options=get_saved_options(self.options) | {"kind": self._mapping.kind},
            date_order=converter.date_order or self._profile.date_order,
            context=shared_values,
        )

    def dry_run(self) -> ReadSummary:
        """Reads and discards every row, and returns the summary."""
        for _ in self:
            pass
        return self.get_summary()

    def _detect_wrapped_ids(self, sample: Chunk) -> dict[str, str]:
        """Returns the pattern of each id column whose values all match one of WRAPPED_IDS."""
        patterns = {}
        id_fields = ("user_id", "item_id", "order_id")
        for column in (c for field in id_fields for c in self._mapping.get_source_columns(field)):
            for pattern, example in WRAPPED_IDS.items():
                if all_match(sample.get_strings(column), pattern):
                    patterns[column] = pattern
                    self._mapping.add_note(f"Every id in {column!r} is like {example}, read as 12.")
        return patterns

    def _normalize_ids(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        return self._fallback_resolver.resolve_chunks(map(self._unwrap_ids, chunks))

    def _unwrap_ids(self, chunk: Chunk) -> Chunk:
        ids = {
            column: pc.replace_substring_regex(chunk.get_strings(column), pattern, r"\1")
            for column, pattern in self._id_patterns.items()
        }
        # Events need only the strings, and a chunk without JSON values is small enough to cache.
        json_values = {} if self._mapping.kind == "events" else chunk.json_values
        return replace(chunk, columns=chunk.columns | ids, json_values=json_values)

    def _convert_chunk(self, chunk: Chunk) -> RowBatch:
        self._mapping.add_columns(chunk)
        errors = RowErrors(chunk)
        errors.check_types(self._mapping.get_source_columns)
        events, items, users = pa.RecordBatch.from_pylist([], EVENT_SCHEMA), [], []
        merges = NO_MERGES
        if isinstance(self._converter, EventReader):
            events = self._converter.read(chunk, errors)
            merges = find_merges(chunk, self._mapping, errors)
        elif isinstance(self._converter, UserReader):
            users = self._converter.read(chunk, errors)
        else:
            items = self._converter.read_merged(chunk, errors)
        rejected = errors.to_record_batch(self._table.separator)
        skipped_lines = chunk.line_numbers[errors.skipped_mask]
        return RowBatch(events, items, users, rejected, skipped_lines, merges, chunk.progress)

    def _update_summary(self, batch: RowBatch) -> None:
        self._row_count += len(batch.events) + len(batch.items) + len(batch.users)
        self._rejected_count += len(batch.rejected)
        self._skipped_count += len(batch.skipped_lines)
        sources, targets = (batch.merges[name].to_pylist() for name in ("source", "target"))
        for source, target in zip(sources, targets, strict=True):
            self.merges.setdefault(source, target)
        bounds = pc.min_max(batch.events["timestamp"]).as_py().values()
        self._time_bounds += [seconds for seconds in bounds if seconds is not None]
        capacity = _MAX_PREVIEW_ROWS - len(self._preview)
        self._preview += map(_format_preview_row, batch.events[:capacity].to_pylist())
        self._preview += (
            _format_preview_row(record.model_dump(exclude_unset=True))
            for record in (*batch.items[:capacity], *batch.users[:capacity])
        )
        capacity = _MAX_PREVIEW_ROWS - len(self._rejected_preview)
        rejected_rows = batch.rejected[:capacity].to_pylist()
        self._rejected_preview += map(RejectedRow.model_validate, rejected_rows)

    def _check_rejection_rate(self) -> None:
        if self._rejected_count > self._row_count:
            examples = "; ".join(
                f"line {row.line}: {row.reason}" for row in self._rejected_preview[:3]
            )
            total = self._rejected_count + self._row_count
            reason = self._rejected_preview[0].reason
            hint = _HINTS.get(reason, "") if self._mapping.kind == "events" else ""
            raise InputError(
                f"{self._rejected_count:,} of {total:,} rows are invalid, "
                f"so the whole file is rejected ({examples}){hint}"
            )


def _filter_present(names: list[str], sample: Chunk) -> list[str]:
    """Drops the JSON keys that `sample` lacks. A list's keys appear only after its expansion."""
    present_names = set(map(normalize_name, sample.columns))
    return [n for n in names if ELEMENT_MARKER in n or normalize_name(n) in present_names]


def _read_sample(table: PeekedTable, column_prefix: str | None = None) -> Chunk:
    """Returns the first rows of the first chunk that has a column with `column_prefix`, if any."""

    def is_usable(chunk: Chunk) -> bool:
        return bool(chunk) and any(name.startswith(column_prefix or "") for name in chunk.columns)

    malformed_rows = []
    first_chunk = table.first_chunk
    for chunk in [first_chunk] if first_chunk and is_usable(first_chunk) else table.iter_chunks():
        if is_usable(chunk):
            if len(chunk) > _SAMPLE_ROWS:
                return chunk.take(np.arange(_SAMPLE_ROWS))
            return replace(chunk, malformed_rows=[])
        malformed_rows += chunk.malformed_rows[:1]
    if column_prefix and not malformed_rows:
        return _read_sample(table)
    if not table.column_names:
        cause = "".join(f" (line {line}: {reason})" for line, reason, _ in malformed_rows[:1])
        raise InputError(f"the file has no rows{cause}")
    return Chunk(
        dict.fromkeys(table.column_names, pa.array([], pa.string())), np.empty(0, np.int64), 1
    )


def _format_preview_row(row: dict[str, Any]) -> dict[str, Any]:
    """Formats a row as the HTTP API returns it."""
    preview = {
        field: value for field, value in row.items() if value is not None and field != "line"
    }
    for field in preview.keys() & {"timestamp", "available_from", "available_until"}:
        preview[field] = format_time(preview[field])
    if "embedding" in preview:
        preview["embedding"] = preview["embedding"][:_MAX_PREVIEW_NUMBERS]
    if "context" in preview:
        preview["context"] = json.loads(preview["context"])
    return preview
