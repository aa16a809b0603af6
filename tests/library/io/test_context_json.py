import json

from hypothesis import given
from hypothesis import strategies as st

from ctxrec.data.categorical import Categorical
from ctxrec.data.context_json import split_context_json

CONTEXTS = st.lists(
    st.none() | st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["", "x", 'é"'])),
    max_size=20,
)


@given(CONTEXTS, st.none() | st.integers(0, 3))
def test_split_context_json_matches_row_by_row_lookup(contexts, max_keys):
    # The first row is sliced off, so its document remains only as an unused label.
    texts = ['{"unused": "x"}', *(None if row is None else json.dumps(row) for row in contexts)]
    columns = split_context_json(Categorical.from_strings(texts)[1:], max_keys)

    rows = [context or {} for context in contexts]
    keys = sorted({key for row in rows for key in row})
    keys.sort(key=lambda key: sum(key not in row for row in rows))
    expected = {key: [row.get(key) for row in rows] for key in keys[:max_keys]}
    assert {key: column.to_strings() for key, column in columns.items()} == expected
