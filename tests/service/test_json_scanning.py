"""The JSON scanner agrees with a JSON parser, for any scan window size."""

import json
from unittest.mock import patch

from hypothesis import given
from hypothesis import strategies as st

from ctxrec.errors import InputError
from ctxrec_service.http import json_scanning
from ctxrec_service.http.json_scanning import MAX_NESTING, check_json_limits, split_json_array

texts = st.text('[]{},:"\\aé', max_size=12)
values = st.recursive(texts, lambda v: st.lists(v) | st.dictionaries(texts, v), max_leaves=20)
window_sizes = st.integers(5, 200)


def get_children(value):
    return [] if isinstance(value, str) else [*value.values()] if isinstance(value, dict) else value


def get_depth(value):
    return 0 if isinstance(value, str) else 1 + max(map(get_depth, get_children(value)), default=0)


def get_max_key_count(value):
    key_count = len(value) if isinstance(value, dict) else 0
    return max([key_count, *map(get_max_key_count, get_children(value))])


def count_values(value):
    """An empty array or object counts as two values."""
    if isinstance(value, str):
        return 1
    key_count = len(value) if isinstance(value, dict) else 0
    return 1 + key_count + (sum(map(count_values, get_children(value))) or 1)


def is_rejected(value, **limits):
    try:
        with patch.multiple(json_scanning, **limits):
            check_json_limits(json.dumps(value).encode().ljust(10_001))
    except InputError:
        return True
    return False


@given(values, st.integers(MAX_NESTING - 4, MAX_NESTING + 1) | st.integers(0, 200), texts)
def test_nesting_matches_the_parsed_value(value, wrapper_count, key):
    for level in range(wrapper_count):
        value = [key, value] if level % 2 else {key: value}
    assert is_rejected(value, SCAN_WINDOW_BYTES=501) == (get_depth(value) > MAX_NESTING)


@given(values, st.integers(0, 1))
def test_value_and_key_counts_match_the_parsed_value(value, excess):
    assert is_rejected(value, MAX_JSON_VALUES=count_values(value) - excess) == bool(excess)
    if key_count := get_max_key_count(value):
        assert is_rejected(value, MAX_OBJECT_KEYS=key_count - excess) == bool(excess)


@given(st.lists(values, max_size=5), window_sizes, st.sampled_from([None, 1]))
def test_split_elements_parse_to_the_array(elements, window_size, indent):
    document = json.dumps(elements, indent=indent, ensure_ascii=False).encode()
    with patch.object(json_scanning, "SCAN_WINDOW_BYTES", window_size):
        spans = split_json_array(document, 5)
    assert [json.loads(document[span]) for span in spans] == elements
