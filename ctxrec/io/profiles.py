"""Profiles: how a file was read, so that the next file of its layout is read the same way."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from ctxrec.io.column_aliases import get_column_key, normalize_path
from ctxrec.io.options import DateOrder, ReadOptions

# These describe one file's bytes, and not the meaning of its columns.
_FILE_OPTIONS = {"columns", "encoding", "separator", "sheet"}
_ORDER_COLUMN = re.compile(r"(order|invoice|transaction)(id|no|number|date)|lineitem.*")


class SharedValues(BaseModel):
    """The values of a context column, or of `key` in its JSON objects, that many users shared."""

    column: str
    key: str | None
    values: list[str]


class ReadProfile(BaseModel):
    options: dict[str, Any] = {}
    date_order: DateOrder | None = None
    """Applies to a later file only if its own dates are ambiguous."""
    context: list[SharedValues] = []

    def get_reusable_options(self, options: ReadOptions, columns: Iterable[str]) -> dict[str, Any]:
        """Returns the saved options that `options` does not set, for a file with `columns`."""
        if options.kind not in (None, self.options.get("kind")):
            return {}
        reusable = {k: value for k, value in self.options.items() if getattr(options, k) is None}
        # Files of views and of purchases often have the same header, so a type is reused only for
        # a layout of orders, or together with the columns that make the file readable.
        has_id_columns = reusable.get("user_column") or reusable.get("item_column")
        if not has_id_columns and not any(
            map(_ORDER_COLUMN.fullmatch, map(normalize_path, columns))
        ):
            reusable.pop("event_type", None)
        return reusable

    def remove_context_key(self, key: str) -> ReadProfile:
        options = dict(self.options)
        if "context" in options and options.get("kind") == "events":
            # A whole `context` object may have the key too.
            names = (name for name in options["context"] if get_column_key(name) != "context")
            options["context"] = [name for name in names if get_column_key(name) != key]
        context = [e for e in self.context if key != (e.key or get_column_key(e.column))]
        return ReadProfile(options=options, date_order=self.date_order, context=context)


def get_saved_options(options: ReadOptions) -> dict[str, Any]:
    return options.model_dump(exclude_none=True, exclude={*_FILE_OPTIONS, "date_order"})


def compute_layout_key(names: Iterable[str]) -> str:
    """Returns a digest of column names, whatever their order and spelling.

    Item numbers are ignored because `line_item_1` to `line_item_N` vary with the largest order.
    """
    keys = sorted({re.sub(r"(?<=item)\d+", "", normalize_path(name)) for name in names})
    return hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:32]
