"""Quotes that do not follow RFC 4180: backslash escapes, and stray quotes that pair up."""

import csv
import re

ESCAPED_QUOTE = "\ufdd0"
"""A Unicode noncharacter that replaces each `\\"` while the text is parsed."""

_NUMERIC = re.compile(r"[-+]?\d[\d\s:.,/TZ+-]*")
_DIGIT = re.compile(r"\d")
# This many complete rows in one cell imply a stray quote, even if the opening row is short.
_CONCLUSIVE_ROW_COUNT = 3


def has_backslash_escapes(text: str, delimiter: str) -> bool:
    """Whether a quoted cell has a `\\"` that is not a backslash followed by the closing quote."""
    if '\\"' not in text:
        return False
    separator = re.escape(delimiter)
    boundary = rf"{separator}\r\n"
    continuation = rf'[^"{boundary}]|"[{boundary}]|{separator} [^"]'
    return bool(re.search(rf'(?<![^{boundary}])"[^"\r\n]*\\"(?:{continuation})', text))


def mask_escaped_quotes(text: str, delimiter: str) -> str:
    """Replaces each `\\"` with `ESCAPED_QUOTE`, and unescapes the backslashes before a quote."""
    separator = re.escape(delimiter)

    def replace_escape(match: re.Match[str]) -> str:
        backslash_count, is_escaped = divmod(len(match[1]), 2)
        # Writers that do not escape backslashes end a cell with `\"` before the next quoted one.
        if is_escaped and match[2]:
            return match[0]
        return "\\" * backslash_count + (ESCAPED_QUOTE if is_escaped else '"')

    return re.sub(rf'(?<!\\)(\\++)"(?=({separator}"[^{separator}\r\n])?)', replace_escape, text)


def is_stray_quote_pair(lines: list[str], delimiter: str, column_count: int) -> bool:
    """Whether the `lines` of one multi-line record are separate rows joined by stray quotes.

    They are if the opening line is a complete row, and so are at least half of the others.
    """
    first_row = _split_row(lines[0], delimiter)
    is_complete = len(first_row) >= column_count
    if not is_complete and len(lines) <= _CONCLUSIVE_ROW_COUNT:
        return False
    rows = [_split_row(line, delimiter) for line in lines[1:] if line.strip()]
    row_count = sum(_resembles_row(row, first_row, column_count) for row in rows)
    return row_count >= max(len(rows) / 2, 1 if is_complete else _CONCLUSIVE_ROW_COUNT)


def _split_row(line: str, delimiter: str) -> list[str]:
    """Returns the cells of one line. A quote that is not closed on the line is ordinary text."""
    line = line.rstrip("\r\n")
    if '"' not in line:
        return line.split(delimiter)
    cells = next(csv.reader([line + "\n"], delimiter=delimiter))
    return cells[:-1] + cells[-1][:-1].split(delimiter) if cells[-1].endswith("\n") else cells


def _resembles_row(row: list[str], reference: list[str], column_count: int) -> bool:
    """Distinguishes a row like `reference` from prose with commas, by spacing and digits."""
    if len(row) < column_count or "".join(row[column_count:]).strip():
        return False
    if _is_spaced(row) and not _is_spaced(reference[:column_count]):
        return False
    return all(
        not cell or _DIGIT.search(cell) or not _NUMERIC.fullmatch(expected)
        for cell, expected in zip(row, reference, strict=False)
    )


def _is_spaced(row: list[str]) -> bool:
    return 2 * sum(cell.startswith(" ") for cell in row[1:]) >= len(row) - 1
