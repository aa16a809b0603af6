"""Terminal output: lines, tables and progress bars, with control characters escaped.

Rich is imported on first use, to keep `ctxrec --help` fast.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ctxrec.text import escape_control_characters, format_fields, format_table

_READER_OPTION_NAME = re.compile(r"`(\w+_column|columns|date_order|encoding|kind|query)`")


def replace_option_names(message: str) -> str:
    """Replaces reader option names in `message` with flags: `date_order` with --date-order."""
    return _READER_OPTION_NAME.sub(lambda match: "--" + match[1].replace("_", "-"), message)


def print_line(text: str = "") -> None:
    print(escape_control_characters(text))


def print_to_stderr(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_read_warnings(summary: Mapping[str, Any]) -> None:
    """Prints the notes and row errors of a file reader's summary to stderr."""
    for note in summary["notes"]:
        print_to_stderr(f"Note: {replace_option_names(note)}")
    if summary["rejected"]:
        print_to_stderr(f"Rejected rows: {summary['rejected']:,}")
    for row_error in summary["problems"]:
        print_to_stderr(f"  line {row_error['line']}: {row_error['reason']}")


def format_timestamp(timestamp: str | None) -> str | None:
    """Formats an ISO 8601 UTC timestamp as `YYYY-MM-DD HH:MM:SS`."""
    return timestamp and timestamp[:19].replace("T", " ")


def print_table(rows: Iterable[Mapping[str, object]], empty_message: str = "No results.") -> None:
    """Prints `rows` without their empty columns, or `empty_message` if no column remains."""
    print(format_table(rows, empty_message, sys.stdout.isatty()))


def print_fields(fields: Mapping[str, object]) -> None:
    """Prints one name and value per line, omitting empty values."""
    print(format_fields(fields, sys.stdout.isatty()))


@contextmanager
def show_progress(label: str, total: float | None = 1) -> Iterator[Callable[[float], None]]:
    """Shows a progress bar on stderr if it is a terminal, and yields a callback that updates it.

    The callback takes the completed amount out of `total`, or a byte count if `total` is None.
    """
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn() if total else progress.FileSizeColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as progress_bar:
        task = progress_bar.add_task(escape_control_characters(label), total=total)
        yield lambda completed: progress_bar.update(task, completed=completed)
