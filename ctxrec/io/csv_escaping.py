"""Reversible escaping of spreadsheet formulas in CSV (against CSV injection)."""

import re

import pyarrow as pa
import pyarrow.compute as pc

EXPORT_COLUMNS = [
    "user_id",
    "item_id",
    "timestamp",
    "event_type",
    "rating",
    "context",
    "event_id",
    "recommendation_id",
    "order_id",
    "value",
]
# The header of an export, with and without the columns that release 0.1.0 lacked.
EXPORT_HEADERS = (EXPORT_COLUMNS, EXPORT_COLUMNS[:-2])
USER_EXPORT_COLUMNS = ["user_id", "attributes"]
# An already escaped formula gets one more apostrophe, so that unescaping is exact.
_FORMULA = r"('*[=+\-@\t\r])"


def escape_formula(text: str) -> str:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return re.sub(f"^{_FORMULA}", r"'\1", text)


def escape_formulas(texts: pa.Array) -> pa.Array:
    """Applies `escape_formula` to a column."""
    return pc.replace_substring_regex(texts, f"^{_FORMULA}", r"'\1")


def unescape_formulas(texts: pa.Array) -> pa.Array:
    """The inverse of `escape_formulas`."""
    if not pc.any(pc.starts_with(texts, "'")).as_py():
        return texts
    return pc.replace_substring_regex(texts, f"^'{_FORMULA}", r"\1")
