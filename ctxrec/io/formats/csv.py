"""CSV and other delimited text.

Arrow parses each block in which every line is one complete row. Other blocks (multi-line cells,
ragged rows, stray quotes) are parsed by the `csv` module, which reports line numbers.
"""

import csv
import io
from _csv import Reader
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from ctxrec.errors import InputError
from ctxrec.io.csv_escaping import EXPORT_HEADERS, USER_EXPORT_COLUMNS, unescape_formulas
from ctxrec.io.formats.csv_quoting import (
    ESCAPED_QUOTE,
    has_backslash_escapes,
    is_stray_quote_pair,
    mask_escaped_quotes,
)
from ctxrec.io.formats.header import MAX_HEADER_SEARCH_ROWS, Header, find_header, require_header
from ctxrec.io.formats.input_file import BLOCK_BYTES, InputFile
from ctxrec.io.formats.table import Chunk, MalformedRow, Table, build_chunk
from ctxrec.io.options import ReadOptions
from ctxrec.limits import MAX_FILE_ROW_LENGTH

_SEPARATORS = [",", ";", "\t", "|", "::", " "]
# The parsers need a one-byte delimiter, so a longer separator is first replaced with this one.
_UNIT_SEPARATOR = "\x1f"


class CsvTable(Table):
    format = "csv"
    separator: str

    def __init__(self, file: InputFile, options: ReadOptions) -> None:
        self._file = file
        # The limit is process-wide, so it is never lowered. `iter_line_blocks` bounds a line.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_ROW_LENGTH + 2 * BLOCK_BYTES))
        self.encoding = file.encoding
        lines = _split_lines(file.head_text, MAX_HEADER_SEARCH_ROWS)
        if lines and lines[0].count("\0") > 1:
            raise InputError(
                "the file is not CSV, JSON, Parquet or xlsx. If it is UTF-16 text with no byte "
                "order mark, set the option `encoding` to utf-16-le"
            )
        self.separator, header = _detect_separator(lines, options)
        self.column_names = require_header(header, options).names
        self._skipped_lines = header.rows_before_data
        self._delimiter = _get_delimiter(self.separator)
        header_and_first_row = lines[max(self._skipped_lines - 1, 0) : self._skipped_lines + 1]
        self._has_padding = self.separator == " " or any(
            self._is_padded(line) for line in header_and_first_row
        )
        is_export = self.column_names in (*EXPORT_HEADERS, USER_EXPORT_COLUMNS)
        self.is_verbatim = is_export and not self._has_padding

    def _is_padded(self, line: str) -> bool:
        """Whether the line is formatted like `a, b, c` or `a ,b ,c`."""
        padded_count = max(line.count(self.separator + " "), line.count(" " + self.separator))
        return 0 < line.count(self.separator) <= padded_count

    def iter_chunks(self) -> Iterator[Chunk]:
        line_number, incomplete_row, has_escapes = 1, "", False
        for text, progress in self._file.iter_line_blocks():
            if line_number <= self._skipped_lines:
                skipped = _split_lines(text, self._skipped_lines - line_number + 1)
                line_number, text = line_number + len(skipped), text[sum(map(len, skipped)) :]
            if self._delimiter != self.separator:
                text = text.replace(self.separator, self._delimiter)
            if not self.is_verbatim and (
                has_escapes or has_backslash_escapes(text, self._delimiter)
            ):
                text, has_escapes = mask_escaped_quotes(text, self._delimiter), True
            text, incomplete_row = incomplete_row + text, ""
            if chunk := self._parse_with_arrow(text, line_number, progress):
                line_number += len(chunk)
            else:
                chunk, line_number, incomplete_row = self._parse_by_row(text, line_number, progress)
            chunk.columns = {
                name: self._normalize_cells(cells) for name, cells in chunk.columns.items()
            }
            if has_escapes:
                _restore_quotes(chunk)
            yield chunk

    def _normalize_cells(self, cells: pa.Array) -> pa.Array:
        if self.is_verbatim:
            return unescape_formulas(cells)
        return pc.utf8_trim_whitespace(cells) if self._has_padding else cells

    def _parse_with_arrow(self, text: str, first_line: int, progress: float) -> Chunk | None:
        """Returns None unless every line of `text` is one complete row."""
        has_quotes = '"' in text
        if has_quotes and self._has_padding:
            return None
        data = text.encode()
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(
                    column_names=self.column_names, use_threads=False, block_size=len(data) + 1
                ),
                arrow_csv.ParseOptions(delimiter=self._delimiter, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(
                    column_types=dict.fromkeys(self.column_names, pa.string()), check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = {name: table[name].combine_chunks() for name in self.column_names}
        if has_quotes and any(_has_line_break(cells) for cells in columns.values()):
            return None
        return Chunk(columns, np.arange(first_line, first_line + len(table)), progress)

    def _parse_by_row(self, text: str, first_line: int, progress: float) -> tuple[Chunk, int, str]:
        """Returns (chunk, next line number, text of a row that continues in the next block)."""
        lines, column_count = _split_lines(text), len(self.column_names)
        rows: list[list[str]] = []
        line_numbers: list[int] = []
        malformed_rows: list[MalformedRow] = []
        parsed_line_count = len(lines)
        for index, cells in self._iter_records(lines, has_more_blocks=progress < 1):
            if cells is None:
                parsed_line_count = index
            elif isinstance(cells, str):
                malformed_rows.append((first_line + index, cells, lines[index]))
            elif len(cells) > column_count and "".join(cells[column_count:]).strip():
                reason = f"the row has {len(cells)} cells, but the file has {column_count} columns"
                malformed_rows.append((first_line + index, reason, lines[index]))
            elif cells:
                rows.append(cells[:column_count])
                line_numbers.append(first_line + index)
        chunk = build_chunk(self.column_names, rows, line_numbers, progress)
        chunk.malformed_rows = malformed_rows
        return chunk, first_line + parsed_line_count, "".join(lines[parsed_line_count:])

    def _iter_records(
        self, lines: list[str], has_more_blocks: bool
    ) -> Iterator[tuple[int, list[str] | str | None]]:
        """Yields (line index, cells) for each record; an error message or None replaces the cells.

        None means that the record continues in the next block.
        """
        index = 0
        while index < len(lines):
            start = index
            reader = self._create_reader(map(lines.__getitem__, range(start, len(lines))))
            try:
                for cells in reader:
                    end = start + reader.line_num
                    if end - index > 1 and self._is_stray_quote_pair(lines[index:end]):
                        break
                    yield index, cells
                    index = end
                else:
                    return
            except csv.Error as error:
                is_incomplete = has_more_blocks and "end of data" in str(error)
                if is_incomplete and sum(map(len, lines[index:])) <= MAX_FILE_ROW_LENGTH:
                    yield index, None
                    return
            # A stray quote rejects only its own line. The lines that it spanned are parsed one by
            # one, which keeps the time linear, except the last, which may open a valid multi-line
            # cell.
            end = max(index + 1, start + reader.line_num - 1)
            yield from enumerate(map(self._parse_line, lines[index:end]), index)
            index = end

    def _create_reader(self, lines: Iterable[str], strict: bool = True) -> Reader:
        return csv.reader(
            lines, delimiter=self._delimiter, skipinitialspace=self._has_padding, strict=strict
        )

    def _is_stray_quote_pair(self, lines: list[str]) -> bool:
        return not self.is_verbatim and is_stray_quote_pair(
            lines, self._delimiter, len(self.column_names)
        )

    def _parse_line(self, line: str) -> list[str] | str:
        """Returns the cells of a record that must end on this line, or an error message."""
        if len(line) > MAX_FILE_ROW_LENGTH:
            return f"the row is longer than {MAX_FILE_ROW_LENGTH:,} characters"
        with suppress(csv.Error):
            return next(self._create_reader([line]))
        cells = next(self._create_reader([line], strict=False))
        is_unclosed = line.count('"') % 2 or cells[-1].endswith(("\n", "\r"))
        return "a quote is not closed" if is_unclosed else cells


def _detect_separator(lines: list[str], options: ReadOptions) -> tuple[str, Header]:
    def try_separator(separator: str) -> tuple[str, Header]:
        delimiter = _get_delimiter(separator)
        rows = [_split_cells(line.replace(separator, delimiter), delimiter) for line in lines]
        return separator, find_header(rows, options)

    if options.separator:
        return try_separator(options.separator)
    best = max(map(try_separator, _SEPARATORS[:-1]), key=lambda pair: pair[1].score)
    # Names and titles contain spaces, so a space is the separator of last resort.
    if best[1].score[1] > 1:
        return best
    return max(best, try_separator(" "), key=lambda pair: pair[1].score)


def _get_delimiter(separator: str) -> str:
    return separator if len(separator.encode()) == 1 else _UNIT_SEPARATOR


def _split_lines(text: str, count: int | None = None) -> list[str]:
    return list(islice(io.StringIO(text, newline=""), count))


def _split_cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _restore_quotes(chunk: Chunk) -> None:
    for name, cells in chunk.columns.items():
        chunk.columns[name] = pc.replace_substring(cells, ESCAPED_QUOTE, '"')
    chunk.malformed_rows = [
        (line, reason, text.replace(ESCAPED_QUOTE, '\\"'))
        for line, reason, text in chunk.malformed_rows
    ]


def _has_line_break(cells: pa.Array) -> bool:
    data = (cells.buffers()[2] or pa.py_buffer(b"")).to_pybytes()
    return b"\n" in data or b"\r" in data
