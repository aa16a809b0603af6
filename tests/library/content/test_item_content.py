"""Tokenizing, and the incremental content index."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxrec.content import item_content
from ctxrec.data.catalogue import Item
from ctxrec.ranking.catalogue_index import Catalogue


def compute_cosines(catalogue, item_ids):
    rows = np.array([catalogue.ids.index(item_id) for item_id in item_ids], np.int32)
    return catalogue.content.compute_term_similarities(rows, rows)


def compute_title_cosines(*titles):
    catalogue = Catalogue(Item(item_id=str(n), title=title) for n, title in enumerate(titles))
    return compute_cosines(catalogue, catalogue.ids)[0, 1:]


@pytest.mark.parametrize(
    "titles",
    [
        ("无线蓝牙耳机", "运动蓝牙耳机黑色", "不锈钢保温杯"),
        ("ワイヤレスイヤホン黒", "防水イヤホン", "緑茶の葉"),
        ("무선이어폰", "방수 이어폰을", "녹차"),
        ("หูฟังไร้สายสีดำ", "หูฟังกันน้ำ", "ขวดแก้ว"),
        ("الكِتَاب الجديد", "كتاب الطبخ", "قميص أزرق"),
        ("красная книга", "Книги для детей", "синий стул"),
        ("हिंदी किताब", "नई किताब", "लाल कुर्सी"),
        ("Gartenbank", "Bank aus Holz", "Roter Stuhl"),
    ],
)
def test_related_titles_are_similar_in_any_script(titles):
    related, unrelated = compute_title_cosines(*titles)
    assert related > 0.03 and unrelated == 0


def test_case_accents_width_and_punctuation_are_ignored():
    variants = "CAFE CREME MENS", "Cafe\u0301, crème: men's", "ｃａｆｅ creme men’s"  # noqa: RUF001
    assert compute_title_cosines("café crème mens", *variants) == pytest.approx(1)


def test_html_tags_are_not_terms():
    descriptions = "<p>wool &amp; silk</p>", "silk wool", "<p>steel &amp; oak</p>"
    catalogue = Catalogue(Item(item_id=text, description=text) for text in descriptions)
    assert compute_cosines(catalogue, descriptions)[0] == pytest.approx([1, 1, 0])


def test_cosines_equal_dense_tf_idf():
    counts = np.random.default_rng(0).random((30, 12)) < 0.2
    counts[:, 0] = True
    items = [
        Item(item_id=str(row), categories=[f"c{column}" for column in np.flatnonzero(mask)])
        for row, mask in enumerate(counts)
    ]
    vectors = counts * (np.log(31 / (1 + counts.sum(axis=0))) + 1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    catalogue = Catalogue(items)
    assert compute_cosines(catalogue, catalogue.ids) == pytest.approx(vectors @ vectors.T, 1e-5)


ITEM_IDS = st.sampled_from("abcdef")
ITEMS = st.builds(
    Item,
    item_id=ITEM_IDS,
    title=st.none()
    | st.text("ab 茶ก\x01\u0301'", max_size=12)
    | st.text(max_size=9).filter(str.isprintable),
    embedding=st.none() | st.lists(st.integers(-3, 3).map(float), min_size=2, max_size=2),
    categories=st.lists(st.sampled_from(["x", "x > y", "z"]), max_size=2),
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.lists(ITEMS, max_size=4), st.lists(ITEM_IDS, max_size=2)), max_size=4))
def test_incremental_changes_equal_a_full_load(changes):
    catalogue, current = Catalogue([]), {}
    for items, removed in changes:
        catalogue = catalogue.with_changes(items, removed)
        current = {key: item for key, item in current.items() if key not in removed}
        current |= {item.item_id: item for item in items}
    expected = Catalogue(current.values())
    actual = compute_cosines(catalogue, current)
    assert actual == pytest.approx(compute_cosines(expected, current), abs=1e-5)
    actual_vectors, expected_vectors = (
        each.content.get_embeddings(np.array([each.ids.index(key) for key in current], np.int32))
        for each in (catalogue, expected)
    )
    expected = expected_vectors @ expected_vectors.T
    assert actual_vectors @ actual_vectors.T == pytest.approx(expected, abs=1e-5)


def test_large_catalogue_finds_changed_rows_without_reindexing(monkeypatch):
    catalogue = Catalogue(Item(item_id=str(n), title=f"w{n} v{n % 7}") for n in range(50))
    monkeypatch.setattr(item_content, "_MAX_REINDEXED_ENTRIES", 0)
    changed = catalogue.with_changes([Item(item_id=key, title="w3 rare") for key in ("9", "new")])
    assert changed.content.postings is catalogue.content.postings
    query, weights = np.array([50], np.int32), np.ones(51, np.float32)
    assert set(changed.content.find_similar_rows(query, weights[:1], weights, 10)) == {3, 9, 50}
