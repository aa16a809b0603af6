"""A report's runs as flat rows, to filter, sort and export. It operates on the report's JSON."""

import csv
import io
import json
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ctxrec.errors import InputError

Json = Mapping[str, Any]
Row = dict[str, Any]

_CONDITION_PATTERN = re.compile(r"\s*([^<>=!]*?)\s*(<=|>=|!=|=|<|>)(.*)", re.DOTALL)
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_COMPARISON_FIELDS = ("value", "low", "high", "relative", "outcome")


def to_rows(report: Json) -> list[Row]:
    """Returns rows with columns such as `decay.half_life_days` and `gain.relative`."""
    return [_to_row(run, report["splits"][run["split"]]["protocol"]) for run in report["runs"]]


def select_runs(report: Json, where: Sequence[str] = (), sort: str | None = None) -> dict[str, Any]:
    """Returns the report with the runs that meet all of `where`, such as `recall>0.1`.

    `sort` names a column, prefixed with `-` for descending order. Raises InputError for an unknown
    one.
    """
    rows = to_rows(report)
    columns, indices = _list_columns(rows), list(range(len(rows)))
    for condition in where:
        column, predicate = _parse_condition(condition)
        _require_column("where", column, columns)
        indices = [index for index in indices if predicate(rows[index].get(column))]
    if sort:
        _require_column("sort", column := sort.removeprefix("-"), columns)
        indices.sort(
            key=lambda index: _get_sort_key(rows[index].get(column)), reverse=sort[0] == "-"
        )
        indices.sort(key=lambda index: rows[index].get(column) is None)
    return {**report, "runs": [report["runs"][index] for index in indices]}


def to_csv(report: Json) -> str:
    """Returns the runs as CSV, with text that looks like a formula escaped."""
    from ctxrec.io.csv_escaping import escape_formula

    rows, text = to_rows(report), io.StringIO()
    columns, writer = _list_columns(rows) or ["number"], csv.writer(text)
    writer.writerow(columns)
    for row in rows:
        cells = map(row.get, columns)
        writer.writerow(
            escape_formula(cell) if isinstance(cell, str) else _format_cell(cell) for cell in cells
        )
    return text.getvalue()


def _to_row(run: Json, protocol: Json) -> Row:
    row = {"number": run["number"], "label": run["label"], "cases": run["cases"]}
    for name, value in run["metrics"].items():
        row[name] = value
        if name in run["intervals"]:
            row[f"{name}.low"], row[f"{name}.high"] = run["intervals"][name]
    for name, comparison in {"gain": run["gain"], **run["controls"]}.items():
        for part in _COMPARISON_FIELDS if comparison else ():
            row[name if part == "value" else f"{name}.{part}"] = comparison[part]
    row |= {"pareto": run["pareto"], "unreachable": run["unreachable"]}
    for name, value in run["config"].items():
        if name not in ("decay", "segmentation"):
            row[name] = value
        elif value:
            row |= {f"{name}.{part}": value[part] for part in value}
    row |= {f"protocol.{name}": protocol[name] for name in protocol if name != "test_users"}
    # A protocol's dump omits some defaults, such as `updates` of 0.
    swept = run["swept"].items()
    return row | {path: v for path, v in swept if path.startswith("protocol.") and path not in row}


def _list_columns(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _parse_condition(condition: str) -> tuple[str, Callable[[Any], bool]]:
    if not (match := _CONDITION_PATTERN.fullmatch(condition)):
        raise InputError(f"where: expected a condition such as k=10, not {condition!r:.80}")
    column, symbol, text = match[1], match[2], match[3].strip()
    try:
        number = float(text)
    except ValueError:
        number = None
    if symbol not in _COMPARISONS:

        def is_equal(cell: Any) -> bool:
            if _is_number(cell):
                return bool(cell == number)
            return _format_cell(cell) == text or (cell, text) == (None, "null")

        return column, lambda cell: is_equal(cell) == (symbol == "=")
    if number is None:
        raise InputError(f"where: {symbol} needs a number, not {text!r:.80}")
    return column, lambda cell: _is_number(cell) and _COMPARISONS[symbol](cell, number)


def _require_column(field: str, column: str, columns: list[str]) -> None:
    if column not in columns:
        raise InputError(
            f"{field}: no run has {column!r:.80}; the columns are {', '.join(columns)}"
        )


def _is_number(cell: Any) -> bool:
    return type(cell) in (int, float)


def _get_sort_key(cell: Any) -> tuple[float, str]:
    return (cell, "") if _is_number(cell) else (0, _format_cell(cell))


def _format_cell(cell: Any) -> str:
    return "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell)
