"""Row validation: collects the invalid rows of a chunk, each with its first error."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import ValidationError

from ctxrec.io.formats.table import Chunk, MalformedRow
from ctxrec.io.parsers.strings import find_nul_characters, to_mask
from ctxrec.kernels.arrays import BoolArray
from ctxrec.limits import MAX_ID_LENGTH

REJECTED_SCHEMA = pa.schema({"line": pa.int64(), "reason": pa.string(), "row": pa.string()})
_MAX_ROW_TEXT_LENGTH = 2_000
_ID_FIELDS = ("user_id", "item_id", "event_type", "event_id", "recommendation_id", "order_id")
_SUMMARY_LABEL = r"^(\s+|```|(Grand [Tt]|T)otals?:?|TOTAL)$"


class RowErrors:
    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self.invalid_mask = np.zeros(len(chunk), np.bool_)
        self.skipped_mask = np.zeros(len(chunk), np.bool_)
        """The rows in `invalid_mask` that are omitted without being errors."""
        self._reasons: dict[int, str] = {}

    def skip_rows(self, mask: BoolArray) -> None:
        self.skipped_mask |= mask & ~self.invalid_mask
        self.invalid_mask |= mask

    def add_row(self, row: int, reason: str) -> None:
        self.invalid_mask[row] = True
        self._reasons.setdefault(row, reason)

    def add_validation_error(self, row: int, error: ValidationError) -> None:
        detail = error.errors()[0]
        self.add_row(row, f"{'.'.join(map(str, detail['loc'][:2]))}: {detail['msg']}")

    def add_rows(self, mask: BoolArray, reason: str) -> None:
        """Marks the rows in `mask` as invalid."""
        self._reasons |= dict.fromkeys(np.flatnonzero(mask & ~self.invalid_mask).tolist(), reason)
        self.invalid_mask |= mask

    def add_cells(self, mask: BoolArray, cells: pa.Array, get_reason: Callable[[Any], str]) -> None:
        """Marks the rows in `mask` as invalid, each with the message `get_reason(cell)`."""
        new_rows = np.flatnonzero(mask & ~self.invalid_mask)
        self._reasons |= zip(
            new_rows.tolist(), map(get_reason, cells.take(new_rows).to_pylist()), strict=True
        )
        self.invalid_mask |= mask

    def check_types(self, get_columns: Callable[[str], list[str]]) -> None:
        """Rejects JSON lists, objects and booleans in id fields.

        `get_columns` returns the columns of a field.
        """
        if not (masks := self._chunk.non_id_masks):
            return
        for field, column in ((f, c) for f in _ID_FIELDS for c in get_columns(f) if c in masks):
            self.add_rows(masks[column], f"{field} is not text or a number")

    def check_ids(self, field: str, ids: pa.Array, required: bool = False) -> None:
        """Rejects ids that are too long, contain a NUL, or are empty if `required`."""
        if ids.null_count == len(ids) and not required:
            return
        byte_lengths = pc.binary_length(ids).fill_null(0).to_numpy()
        if required:
            self.add_rows(byte_lengths == 0, f"{field} is empty")
        if byte_lengths.max(initial=0) > MAX_ID_LENGTH:
            is_too_long = to_mask(pc.greater(pc.utf8_length(ids), MAX_ID_LENGTH))
            self.add_rows(is_too_long, f"{field} is longer than {MAX_ID_LENGTH} characters")
        self.add_rows(find_nul_characters(ids), f"{field} contains a NUL or invalid Unicode")

    def check_summary_rows(self, ids: pa.Array, header: str, description: str) -> None:
        """Rejects rows whose id is `header` or a total's label. `description` names a valid row."""
        is_summary = pc.or_(pc.equal(ids, header), pc.match_substring_regex(ids, _SUMMARY_LABEL))
        self.add_rows(to_mask(is_summary), f"the row is a header or a total, not {description}")

    def to_record_batch(self, separator: str | None) -> pa.RecordBatch:
        """Returns the invalid and malformed rows, except blank rows and repeated headers."""
        chunk, rows = self._chunk, np.flatnonzero(self.invalid_mask & ~self.skipped_mask)
        rejected_rows: list[MalformedRow] = list(chunk.malformed_rows)
        if len(rows):
            separator = separator or ","
            invalid_chunk = chunk.take(rows)
            cells = [
                invalid_chunk.get_strings(name).fill_null("") for name in invalid_chunk.columns
            ] or [invalid_chunk.get_strings(None)]
            texts = pc.binary_join_element_wise(*cells, separator).to_pylist()
            header = separator.join(invalid_chunk.columns)
            blank_characters = f" \t\x1a{separator}"
            rejected_rows += [
                (line, self._reasons[row], text or "")
                for row, line, text in zip(
                    rows.tolist(), invalid_chunk.line_numbers.tolist(), texts, strict=True
                )
                if text is None
                or (text.strip(blank_characters) and text.lstrip("\ufeff") != header)
            ]
        rejected_rows.sort()
        return pa.record_batch(
            [
                [line for line, _, _ in rejected_rows],
                [_replace_nul(reason) for _, reason, _ in rejected_rows],
                [
                    _replace_nul(text.rstrip("\r\n")[:_MAX_ROW_TEXT_LENGTH])
                    for _, _, text in rejected_rows
                ],
            ],
            schema=REJECTED_SCHEMA,
        )


def _replace_nul(text: str) -> str:
    return text.replace("\0", "\N{SYMBOL FOR NULL}")
