"""Converts a column of JSON context objects to one column per context key."""

from array import array
from collections import defaultdict

import numpy as np
from pydantic_core import from_json

from ctxrec.data.categorical import MISSING, Categorical


def split_context_json(
    documents: Categorical, max_keys: int | None = None
) -> dict[str, Categorical]:
    """Returns a column for each key that some row has. Each distinct document is parsed once.

    Args:
        documents: Each row's context, as a JSON object with string values.
        max_keys: If set, only this many keys are returned: those with the most rows.
    """
    row_counts = documents.count_labels()
    value_codes: dict[str, dict[str, int]] = defaultdict(dict)
    # For each key, the flattened (document code, value code) pairs.
    pairs: dict[str, array[int]] = defaultdict(lambda: array("i"))
    for document_code in np.flatnonzero(row_counts).tolist():
        for key, value in from_json(documents.labels[document_code]).items():
            labels = value_codes[key]
            pairs[key].extend((document_code, labels.setdefault(value, len(labels))))
    keys = sorted(pairs, key=lambda key: (-row_counts[pairs[key][::2]].sum(), key))
    columns = {}
    for key in keys[:max_keys]:
        # The extra last entry maps MISSING (-1), a row without context, to MISSING.
        codes = np.full(len(documents.labels) + 1, MISSING, np.int32)
        codes[pairs[key][::2]] = pairs[key][1::2]
        columns[key] = Categorical(codes[documents.codes], list(value_codes[key]))
    return columns
