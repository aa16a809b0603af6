"""Selects the context that is kept by default: only values that many users share.

The users are counted over the whole file, since its first rows may be those of a few users.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_json

from ctxrec.data.strings import to_string
from ctxrec.io.column_aliases import get_explicit_key, is_count_column, normalize_name
from ctxrec.io.contexts import parse_json_object
from ctxrec.io.formats.table import Chunk, Table
from ctxrec.io.parsers.strings import NULL_WORDS, all_match, replace_with_null
from ctxrec.io.profiles import SharedValues
from ctxrec.io.schema_inference import ColumnMapping
from ctxrec.io.value_patterns import CONTACT_PATTERN, TIME_PATTERN
from ctxrec.limits import MAX_CONTEXT_KEYS, MAX_FILE_COLUMNS, MAX_ID_LENGTH

MIN_SHARED_USERS = 5
_MIN_FILE_USERS = 3
# A value's user count saturates here, and its users are then discarded.
_MAX_USERS_PER_VALUE = 1_000
_MAX_DISTINCT_VALUES = 20_000
_PAIR_SCHEMA = pa.schema({"value": pa.string(), "user": pa.string()})
_MAX_USER_COUNT = 100_000
_MAX_NUMERIC_CODES = 100
_MAX_KNOWN_VALUES = 1_000
_NUMBER = r"^-?\d+([.,]\d+)?$"
_MEASUREMENT = rf"(?i){TIME_PATTERN}|^\s*-?\d+[.,]\d*[1-9]\d*\s*$|^[\[{{]"

# (column, key in its JSON objects); the key is None for a column of scalars.
KeySource = tuple[str, str | None]


class ContextSelector:
    def __init__(self, table: Table, mapping: ColumnMapping, known: list[SharedValues]) -> None:
        """`known` are values that many users shared in earlier files. They are kept too."""
        self._table, self._mapping = table, mapping
        self._known_values = {(entry.column, entry.key): entry.values for entry in known}
        self._classified_columns: set[str] = set()

    def filter_chunk(self, chunk: Chunk) -> Chunk:
        """Nulls the values that few users share. Adds new columns to `mapping.extra_columns`."""
        columns = {}
        for column in filter(self._mapping.is_context_candidate, chunk.columns):
            if column not in self._classified_columns:
                self._classify_column(column)
            if column in self._mapping.extra_columns:
                shared, _ = self._shared_values[column, None]
                values = self._normalize_values(chunk, column)
                is_shared = pc.is_in(values.dictionary, shared)
                if is_shared.false_count:
                    columns[column] = pc.if_else(
                        is_shared.take(values.indices), chunk.get_strings(column), None
                    )
        if self._has_filtered_objects:
            json_column = self._mapping.fields["context"]
            encoded = chunk.get_strings(json_column).dictionary_encode()
            texts = [self._filter_object(text) for text in encoded.dictionary.to_pylist()]
            columns[json_column] = pa.array(texts, pa.string()).take(encoded.indices)
        return replace(chunk, columns=chunk.columns | columns)

    def get_shared_values(self) -> list[SharedValues]:
        """Returns the values that the chunks so far were allowed to keep, and the known ones."""
        values = dict(self._known_values)
        if self._classified_columns or self._has_filtered_objects:
            for (column, key), (shared, _) in self._shared_values.items():
                if len(shared) and (key is not None or column in self._mapping.extra_columns):
                    values[column, key] = shared.to_pylist()[:_MAX_KNOWN_VALUES]
        entries = [SharedValues(column=c, key=k, values=texts) for (c, k), texts in values.items()]
        return entries[-2 * MAX_CONTEXT_KEYS :]

    @property
    def _has_filtered_objects(self) -> bool:
        return "context" in self._mapping.fields and not self._mapping.keeps_whole_context

    def _classify_column(self, column: str) -> None:
        self._classified_columns.add(column)
        shared, other_count = self._shared_values[column, None]
        if not len(shared):
            if other_count:
                self._add_omission_note(f"{column!r:.64}")
        elif not get_explicit_key(column) and _is_measurement(column, shared):
            self._mapping.add_note(
                f"{column!r:.64} is not context: it has counts, amounts or times."
            )
        elif len(self._mapping.extra_columns) < MAX_CONTEXT_KEYS:
            self._mapping.extra_columns.append(column)
            if other_count:
                self._add_omission_note(f"{other_count:,} of the values of {column!r:.64}")

    def _add_omission_note(self, description: str) -> None:
        self._mapping.add_list_note(
            f"Context is kept only where {MIN_SHARED_USERS} or more users share each value, since "
            "other values may be personal data. See the option `context`. Omitted: ",
            description,
        )

    @cached_property
    def _shared_fields(self) -> set[tuple[str, str]]:
        """The (key, value) pairs that are kept in the column of JSON objects."""
        pairs: set[tuple[str, str]] = set()
        for (column, key), (shared, other_count) in self._shared_values.items():
            if key is not None:
                pairs.update((key, value) for value in shared.to_pylist())
                if other_count:
                    prefix = f"{other_count:,} of the values of " if len(shared) else ""
                    self._add_omission_note(f"{prefix}{key!r:.64} in {column!r}")
        return pairs

    def _filter_object(self, text: str) -> str:
        try:
            fields = parse_json_object("context", text).items()
        except ValueError:
            return text  # `read_contexts` rejects the row
        shared = self._shared_fields
        return to_json({k: v for k, v in fields if (k, to_string(v)) in shared}).decode()

    @cached_property
    def _shared_values(self) -> dict[KeySource, tuple[pa.Array, int]]:
        """Each key's (shared values, count of other values). Costs one pass over the table."""
        counters: dict[KeySource, ValueUserCounter] = defaultdict(ValueUserCounter)
        distinct_users = pa.array([], pa.string())
        for chunk in self._table.iter_chunks():
            user_ids = chunk.get_strings(self._mapping.fields["user_id"])
            users = replace_with_null(user_ids, NULL_WORDS)
            if len(distinct_users) < _MAX_USER_COUNT:
                distinct_users = pa.concat_arrays([distinct_users, users.drop_null()]).unique()
            for column in filter(self._mapping.is_context_candidate, chunk.columns):
                counters[column, None].add_rows(self._normalize_values(chunk, column), users)
            for source, values in self._split_objects(chunk):
                if source in counters or len(counters) < MAX_FILE_COLUMNS:
                    counters[source].add_rows(values, users)
        user_count = min(len(distinct_users), _MAX_USER_COUNT)
        results = {
            source: counter.find_shared_values(user_count, self._known_values.get(source, []))
            for source, counter in counters.items()
        }
        return defaultdict(lambda: (pa.array([], pa.string()), 0), results)

    def _normalize_values(self, chunk: Chunk, column: str) -> pa.DictionaryArray:
        """`France` and `FRANCE.` count as one value. Empty cells are null."""
        encoded = chunk.get_strings(column).dictionary_encode()
        texts = replace_with_null(pc.utf8_trim_whitespace(encoded.dictionary), NULL_WORDS)
        texts = pc.utf8_rtrim(pc.utf8_lower(pc.utf8_normalize(texts, "NFKD")), ".")
        return pa.DictionaryArray.from_arrays(encoded.indices, texts)

    def _split_objects(self, chunk: Chunk) -> Iterator[tuple[KeySource, pa.DictionaryArray]]:
        """Yields each scalar field of the JSON objects in the context column, as a column."""
        # In JSON, the mapping may not have reached the first record with this key.
        column = self._mapping.fields.get("context") or next(
            (name for name in chunk.columns if normalize_name(name) == "context"),
            None,
        )
        if column is None or self._mapping.keeps_whole_context:
            return
        encoded = chunk.get_strings(column).dictionary_encode()
        fields: dict[str, dict[int, str | None]] = defaultdict(dict)
        for index, text in enumerate(encoded.dictionary.to_pylist()):
            with suppress(ValueError):
                for key, value in parse_json_object("context", text).items():
                    if not isinstance(value, dict | list):
                        fields[key][index] = to_string(value)
        for key in sorted(fields, key=lambda key: -len(fields[key]))[:MAX_FILE_COLUMNS]:
            indices = pc.index_in(encoded.indices, pa.array(list(fields[key]), pa.int32()))
            values = pa.array(list(fields[key].values()), pa.string())
            yield (column, key), pa.DictionaryArray.from_arrays(indices, values)


def _is_measurement(column: str, values: pa.Array) -> bool:
    """Whether the distinct `values` are counts, amounts, times or structures rather than labels."""
    if pc.match_substring_regex(values, _MEASUREMENT).true_count >= 0.2 * len(values):
        return True
    return all_match(values, _NUMBER) and (
        is_count_column(column) or len(values) > _MAX_NUMERIC_CODES
    )


class ValueUserCounter:
    """Counts the distinct users of each value of one context key, in bounded memory.

    The result depends on the set of (value, user) pairs, not on their order or frequency.
    """

    def __init__(self) -> None:
        self._pairs = _PAIR_SCHEMA.empty_table()
        self._saturated = pa.array([], pa.string())
        self._overflowed = False

    def add_rows(self, values: pa.DictionaryArray, users: pa.Array) -> None:
        """Rows with a null value or a null user do not count."""
        if self._overflowed:
            return
        labels = values.dictionary
        # Tested per distinct value: in a large file, nearly every row has a saturated one.
        is_unsaturated = pc.and_not(labels.is_valid(), pc.is_in(labels, self._saturated))
        indices = pc.indices_nonzero(is_unsaturated.take(values.indices))
        columns = [labels.take(values.indices.take(indices)), users.take(indices)]
        rows = pa.table(columns, schema=_PAIR_SCHEMA).drop_null()
        if not len(rows):
            return
        grouped = pa.concat_tables([self._pairs, rows]).group_by(rows.column_names, False)
        self._pairs = grouped.aggregate([]).select(rows.column_names)
        distinct, counts = pc.value_counts(self._pairs["value"]).flatten()
        if len(distinct) + len(self._saturated) > _MAX_DISTINCT_VALUES:
            self._overflowed, self._pairs = True, _PAIR_SCHEMA.empty_table()
        elif len(saturated := distinct.filter(pc.greater_equal(counts, _MAX_USERS_PER_VALUE))):
            self._saturated = pa.concat_arrays([self._saturated, saturated])
            self._pairs = self._pairs.filter(pc.invert(pc.is_in(self._pairs["value"], saturated)))

    def find_shared_values(self, user_count: int, known_values: list[str]) -> tuple[pa.Array, int]:
        """Returns the values that may be kept, and the number of other values.

        Only `known_values` are kept if the key as a whole identifies individuals.
        """
        if self._overflowed:
            return self._saturated[:0], _MAX_DISTINCT_VALUES
        distinct, counts = pc.value_counts(self._pairs["value"]).flatten()
        values = pa.concat_arrays([distinct, self._saturated])
        counts = pa.concat_arrays([counts, pa.repeat(_MAX_USERS_PER_VALUE, len(self._saturated))])
        is_label = pc.and_not(
            pc.less_equal(pc.utf8_length(values), MAX_ID_LENGTH),
            pc.match_substring_regex(values, CONTACT_PATTERN),
        )
        min_users = MIN_SHARED_USERS
        # If every user has each of several values, those values describe no user.
        if user_count <= MIN_SHARED_USERS:
            key_user_count = max(len(self._pairs["user"].unique()), _MIN_FILE_USERS)
            if pc.equal(counts, key_user_count).true_count > 1:
                min_users = key_user_count
        is_shared = pc.and_(is_label, pc.greater_equal(counts, min_users))
        # The number of distinct postcodes or street addresses grows with the user count.
        is_coarse = is_shared.true_count <= max(50, 3 * math.sqrt(user_count))
        is_mostly_shared = 2 * counts.filter(is_shared).to_numpy().sum() > counts.to_numpy().sum()
        shared = values.filter(is_shared) if is_coarse and is_mostly_shared else values[:0]
        shared = pa.concat_arrays([shared, pa.array(known_values, pa.string())]).unique()
        return shared, pc.is_in(values, shared).false_count
