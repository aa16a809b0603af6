"""The interface of every format: a table that is read in chunks."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.errors import InputError
from ctxrec.io.parsers.strings import NULL_WORDS, cast_to_strings, replace_with_null
from ctxrec.kernels.arrays import Array, BoolArray
from ctxrec.limits import MAX_FILE_COLUMNS

CHUNK_ROWS = 100_000

MalformedRow = tuple[int, str, str]
"""(line number, reason, row text)."""


@dataclass
class Chunk:
    """Consecutive rows of a table. `progress` is the fraction of the source read, from 0 to 1."""

    columns: dict[str, pa.Array]
    line_numbers: Array
    progress: float
    malformed_rows: list[MalformedRow] = field(default_factory=list)
    """Rows that could not be parsed into cells."""
    json_values: dict[str, list[Any]] = field(default_factory=dict)
    """For JSON, the original values of each column that has other types than strings."""
    element_suffixes: pa.Array | None = None
    """After the expansion of a nested list, each row's index in it: `:0`, or empty for no list."""
    non_id_masks: dict[str, BoolArray] = field(default_factory=dict)
    """For JSON, the cells that are lists, objects or booleans, in each column that has any."""

    def __len__(self) -> int:
        return len(self.line_numbers)

    def get_column(self, name: str | None) -> pa.Array:
        """Returns the column with its original type; all null if the chunk has no column `name`."""
        return self.columns[name] if name in self.columns else pa.nulls(len(self), pa.string())

    def get_strings(self, name: str | None) -> pa.Array:
        return cast_to_strings(self.get_column(name))

    def get_trimmed(self, name: str | None) -> pa.Array:
        """Returns the column as trimmed strings; null for an empty cell or one of NULL_WORDS."""
        return replace_with_null(pc.utf8_trim_whitespace(self.get_strings(name)), NULL_WORDS)

    def get_cells(self, name: str, is_verbatim: bool) -> list[str | None]:
        """Returns None for an empty cell.

        Unless `is_verbatim`, trims cells and reads NULL as None.
        """
        cells = self.get_strings(name).to_pylist()
        if is_verbatim:
            return [cell or None for cell in cells]
        return [None if (text := (cell or "").strip()) in NULL_WORDS else text for cell in cells]

    def take(self, rows: Array) -> Chunk:
        columns = {name: _take_rows(column, rows) for name, column in self.columns.items()}
        indices = rows.tolist() if self.json_values else []
        return Chunk(
            columns,
            self.line_numbers[rows],
            self.progress,
            [],
            {name: [cells[index] for index in indices] for name, cells in self.json_values.items()},
            None if self.element_suffixes is None else self.element_suffixes.take(rows),
            {name: mask[rows] for name, mask in self.non_id_masks.items()},
        )

    def drop_columns(self, names: Container[str]) -> Chunk:
        return replace(
            self,
            columns={name: cells for name, cells in self.columns.items() if name not in names},
            json_values={k: cells for k, cells in self.json_values.items() if k not in names},
            non_id_masks={k: mask for k, mask in self.non_id_masks.items() if k not in names},
        )


def _take_rows(column: pa.Array, rows: Array) -> pa.Array:
    try:
        return column.take(rows)
    except pa.ArrowNotImplementedError:  # Polars' string views
        return cast_to_strings(column).take(rows)


class Table:
    format: str
    column_names: list[str]
    encoding: str | None = None
    separator: str | None = None
    is_verbatim = True
    """False for hand-edited files, in which cells are trimmed and `NULL` is a missing value."""

    @property
    def default_decimal_mark(self) -> str:
        """Spreadsheets separate cells with semicolons in locales that have a decimal comma."""
        return "," if self.separator == ";" else "."

    def iter_chunks(self) -> Iterator[Chunk]:
        """Yields every chunk from the start. Several iterators may be open at once."""
        raise NotImplementedError


class TableView(Table):
    """A table that is derived from `table`, and has its format."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.format, self.column_names = table.format, table.column_names
        self.encoding, self.separator = table.encoding, table.separator
        self.is_verbatim = table.is_verbatim


def check_column_count(count: int) -> None:
    if count > MAX_FILE_COLUMNS:
        raise InputError(f"the file has more than {MAX_FILE_COLUMNS:,} columns")


def format_columns(columns: Iterable[str]) -> str:
    return ", ".join(f"{column!r:.60}" for column in list(columns)[:40])


def make_unique_names(cells: Sequence[str]) -> list[str]:
    """Names blank columns by position, and suffixes duplicate names with their position."""
    check_column_count(len(cells))
    names: dict[str, None] = {}
    for position, cell in enumerate(cells, 1):
        name = (
            cell.encode(errors="replace").decode().replace("\0", "").strip() or f"column {position}"
        )
        while name in names:
            name = f"{name} ({position})"
        names[name] = None
    return list(names)


def build_chunk(
    names: list[str], rows: Sequence[Sequence[str]], line_numbers: list[int], progress: float
) -> Chunk:
    """Transposes `rows` into a chunk. Short rows are padded with empty cells."""
    cells = zip_longest(names, *rows, fillvalue="")
    columns = {
        name: pa.array(column[1:], pa.string()) for name, column in zip(names, cells, strict=False)
    }
    return Chunk(columns, np.array(line_numbers, np.int64), progress)
