"""Finds the rows of one file that are the same event, for `ctxrec.read` and for imports."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxrec.io.report import ReadPlan
from ctxrec.kernels.arrays import Array, BoolArray

_IDENTITY_FIELDS = (
    "user_id",
    "item_id",
    "timestamp",
    "event_type",
    "rating",
    "event_id",
    "recommendation_id",
    "order_id",
)


def get_identity_fields(plan: ReadPlan) -> list[str]:
    """Returns the fields that identify an event: `context` only if no extra column feeds it."""
    return [*_IDENTITY_FIELDS, *(() if plan.context else ["context"])]


def mask_first_occurrences(table: pa.Table) -> BoolArray:
    """True for each row that equals no earlier row in every column."""
    indexed = table.append_column("row", pa.array(np.arange(len(table))))
    groups = indexed.group_by(table.column_names, use_threads=False).aggregate([("row", "min")])
    mask = np.zeros(len(table), np.bool_)
    mask[groups["row_min"].to_numpy()] = True
    return mask


def find_duplicate_candidates(user_codes: Array, item_codes: Array, times: Array) -> Array:
    """Returns the rows whose hash of user, item and time is not unique, in ascending order."""
    hashes = times.view(np.uint64).copy()
    for codes in (user_codes, item_codes):
        hashes ^= hashes >> np.uint64(32)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes += codes.view(np.uint32)
    ordered = np.sort(hashes)
    repeated = pa.array(ordered[1:][ordered[1:] == ordered[:-1]])
    rows: Array = pc.indices_nonzero(pc.is_in(pa.array(hashes), repeated)).to_numpy()
    return rows.astype(np.int64)
