"""A stray quote rejects only its line; RFC 4180 quotes and backslash escapes are parsed."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

UNCLOSED = "a quote is not closed"


def build_log(titles, row_count, separator, title_index=3):
    rows = [["user_id", "item_id", "timestamp"]]
    rows += [[f"u{row}", f"i{row}", "2024-03-15"] for row in range(row_count)]
    for index, row in enumerate(rows, -1):
        row.insert(title_index, "title" if index < 0 else titles.get(index, titles.get(None, "x")))
    return "".join(separator.join(row) + "\n" for row in rows)


@settings(max_examples=50)
@given(
    st.sampled_from(",\t;"),
    st.integers(0, 3),
    st.integers(0, 11),
    st.none() | st.integers(0, 11),
    st.sampled_from(["\n", "\r\n"]),
)
def test_stray_quote_rejects_only_its_line(load, separator, column, opening, closing, line_end):
    text = build_log({closing: 'Monitor 24"', None: "x", opening: '"Best'}, 12, separator, column)
    loaded = load(text.replace("\n", line_end))
    assert loaded.rejected == {opening + 2: UNCLOSED}
    actual = [event["user_id"] for event in loaded.events]
    assert actual == [f"u{row}" for row in range(12) if row != opening]


def test_stray_quotes_pair_up_across_blocks(load):
    titles = {None: "x" * 400, 3: '"Far', 9_700: '"Best of', 10_300: '24"', 10_999: '"Last'}
    loaded = load(build_log(titles, 11_000, ","))
    assert len(loaded.progress) > 1
    assert loaded.rejected == dict.fromkeys([5, 9_702, 11_001], UNCLOSED)
    assert len(loaded.events) == 10_997


@pytest.mark.parametrize(
    "title",
    [
        "Features:\nwarm, dry, cheap",
        "Sizes\nS,M,L\nred,green,blue",
        "One, two\n\nthree",
        "C:\\tents\\",
        '{"name": "say \\"hi\\""}',
        'Say "hi"\nand "bye"',
    ],
)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_valid_quoted_cell_is_preserved(load, title, quoting):
    file = io.StringIO()
    rows = [["sku", "price", "title"], ["a", 5, title], ["b", 6, "Mat"]]
    csv.writer(file, quoting=quoting).writerows(rows)
    loaded = load(file.getvalue())
    assert ([item["title"] for item in loaded.items], loaded.rejected) == ([title, "Mat"], {})


def test_multi_line_cell_after_a_stray_quote_is_preserved(load):
    loaded = load('sku,title\na,"Best of\nb,Mat\nc,"Two\nlines"\n')
    assert [item["title"] for item in loaded.items] == ["Mat", "Two\nlines"]
    assert loaded.rejected == {2: UNCLOSED}


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    "title", ['The "Red" Sea; a, tale', 'Say "hi"', 'Pizza 12"', '"A", "B"', '"Two"\nlines']
)
def test_backslash_escaped_quotes_are_unescaped(load, title, separator):
    rows = [["ISBN", "Title", "Author"], ["01", title.replace('"', '\\"'), "Ann"]]
    text = "".join(separator.join(f'"{cell}"' for cell in row) + "\n" for row in rows)
    assert load(text).items == [{"item_id": "01", "title": title, "attributes": {"author": "Ann"}}]
