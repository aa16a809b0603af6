"""Formats values and tables as text, with control characters escaped.

Rich is imported on first use, to keep `ctxrec --help` fast.
"""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence

# C0 and C1 controls, Unicode line separators, and bidirectional formatting characters.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_UNLIMITED_WIDTH = 100_000


def escape_control_characters(text: str) -> str:
    """Backslash-escapes control characters, and characters that stdout cannot encode."""
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_cell(value: object) -> str:
    """Formats a JSON value on one line. None and empty collections become `-`."""
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.4g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_format_nested(entry)}" for key, entry in value.items()) or "-"
    if isinstance(value, list):
        return ", ".join(map(_format_nested, value)) or "-"
    return str(value)


def _format_nested(value: object) -> str:
    return f"({format_cell(value)})" if isinstance(value, Mapping | list) else format_cell(value)


def format_table(
    rows: Iterable[Mapping[str, object]], empty_message: str, is_terminal: bool = False
) -> str:
    """Returns `rows` without their empty columns, or `empty_message` if no column remains.

    With `is_terminal`, the header is bold and cells wrap at the terminal's width.
    """
    rows = list(rows)
    columns = [
        column
        for column in dict.fromkeys(column for row in rows for column in row)
        if not all(_is_empty(row.get(column)) for row in rows)
    ]
    if not columns:
        return escape_control_characters(empty_message)
    cells = [[row.get(column) for column in columns] for row in rows]
    return _render_table(columns, cells, is_terminal, show_header=True)


def format_fields(fields: Mapping[str, object], is_terminal: bool) -> str:
    """Returns one name and value per line, omitting empty values."""
    rows = [[name, format_cell(value)] for name, value in fields.items() if not _is_empty(value)]
    return _render_table(["", ""], rows, is_terminal, show_header=False)


def _is_empty(value: object) -> bool:
    return value in (None, [], {})


def _render_table(
    columns: list[str], rows: Sequence[Sequence[object]], is_terminal: bool, show_header: bool
) -> str:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # Cells are wrapped in Text so that Rich does not interpret markup in them.
    table = Table(box=None, show_header=show_header, pad_edge=False, header_style="bold")
    for index, column in enumerate(columns):
        is_numeric = all(type(row[index]) in (int, float, type(None)) for row in rows)
        header = Text(escape_control_characters(column))
        table.add_column(header, justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(format_cell(value))) for value in row))
    console = Console() if is_terminal else Console(width=_UNLIMITED_WIDTH, color_system=None)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
