"""Checks and splits JSON without parsing it: parsed JSON takes up to 50 times its size."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ctxrec.errors import InputError

MAX_NESTING = 32
# Object keys count as values.
MAX_JSON_VALUES = 2_000_000
# Validation reports one error per unknown key.
MAX_OBJECT_KEYS = 2_000
SCAN_WINDOW_BYTES = 2**18

_DEPTH_STEPS = bytes({"[": 1, "{": 1, "]": 255, "}": 255}.get(chr(code), 0) for code in range(256))
_IS_TOKEN = bytes(code in b'[]{},:"' for code in range(256))

type _Tokens = tuple[NDArray[np.intp], NDArray[np.uint8], NDArray[np.int32]]


def _is_trivially_within_limits(document: bytes) -> bool:
    """Returns True if `document` has too few bytes and brackets to exceed any limit."""
    is_short = len(document) <= len(b'"":0,') * MAX_OBJECT_KEYS
    return is_short and document.count(b"[") + document.count(b"{") < MAX_NESTING


def check_json_limits(document: bytes, name: str = "The body", outer_depth: int = 0) -> None:
    """Raises InputError if `document` exceeds MAX_NESTING, MAX_JSON_VALUES or MAX_OBJECT_KEYS.

    Args:
        name: What the error message calls the document.
        outer_depth: The nesting depth at which `document` occurs in a larger document.
    """
    if _is_trivially_within_limits(document):
        return
    value_count = 1
    key_depths, object_starts = [], []
    for _, tokens, depths in _scan_tokens(document):
        if depths.max(initial=0) + outer_depth > MAX_NESTING:
            raise InputError(f"{name} nests more than {MAX_NESTING} levels deep")
        value_count += int(np.count_nonzero((tokens != ord("]")) & (tokens != ord("}"))))
        if value_count > MAX_JSON_VALUES:
            raise InputError(
                f"{name} has more than {MAX_JSON_VALUES:,} JSON values and keys; "
                "split it into several requests"
            )
        selected = (tokens == ord("{")) | (tokens == ord(":"))
        key_depths.append(depths[selected].astype(np.int8))
        object_starts.append(tokens[selected] == ord("{"))
    # In a stable sort by depth, each object's colons directly follow its opening brace.
    is_start = np.concatenate(object_starts)[np.concatenate(key_depths).argsort(kind="stable")]
    if np.diff(np.flatnonzero(is_start), append=len(is_start)).max(initial=0) > MAX_OBJECT_KEYS + 1:
        raise InputError(f"{name} has an object with more than {MAX_OBJECT_KEYS:,} keys")


def split_json_array(document: bytes, max_elements: int) -> list[slice] | None:
    """Returns the byte range of each element, or None if `document` is not in square brackets.

    The scan stops early once it has found more than `max_elements` elements.
    """
    start, stop = document.find(b"["), document.rfind(b"]")
    if not 0 <= start < stop or (document[:start] + document[stop + 1 :]).strip(b" \t\r\n"):
        return None
    separators = [start]
    for offsets, tokens, depths in _scan_tokens(document):
        separators += offsets[(tokens == ord(",")) & (depths == 1)].tolist()
        if len(separators) > max_elements:
            break
    if len(separators) == 1 and not document[start + 1 : stop].strip(b" \t\r\n"):
        return []
    return [slice(left + 1, right) for left, right in pairwise([*separators, stop])]


def _scan_tokens(document: bytes) -> Iterator[_Tokens]:
    """Yields, per window, the offset, byte and resulting depth of each `[]{},:` outside strings."""
    starts_in_string, depth, pending_escape = False, 0, b""
    for start in range(0, len(document), SCAN_WINDOW_BYTES):
        window = pending_escape + document[start : start + SCAN_WINDOW_BYTES]
        first_offset = start - len(pending_escape)
        window = window.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        pending_escape = b"\\" if window.endswith(b"\\") else b""
        offsets = np.flatnonzero(np.frombuffer(window.translate(_IS_TOKEN), np.bool_))
        tokens = np.frombuffer(window, np.uint8)[offsets]
        is_quote = tokens == ord('"')
        in_string = np.logical_xor.accumulate(is_quote) ^ starts_in_string
        starts_in_string ^= bool(np.count_nonzero(is_quote) % 2)
        structural = np.flatnonzero(~(in_string | is_quote))
        tokens = tokens[structural]
        steps = np.frombuffer(tokens.tobytes().translate(_DEPTH_STEPS), np.int8)
        depths = steps.cumsum(dtype=np.int32) + depth
        depth += int(steps.sum())
        yield offsets[structural] + first_offset, tokens, depths
