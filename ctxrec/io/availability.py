"""Reads an item's availability from its stock flag and its publication status."""

import re
from contextlib import suppress

from ctxrec.io.column_aliases import normalize_name
from ctxrec.io.formats.table import Chunk
from ctxrec.io.parsers.numbers import parse_number

_BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "instock", "backorder", "preorder"], True)
_BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "outofstock", "soldout"], False)

_FLAG_COLUMN = re.compile(r"(is)?(published|visible)|publishedononlinestore")
_FLAGS = dict.fromkeys(["true", "t", "yes", "y", "1"], True)
_FLAGS |= dict.fromkeys(["false", "f", "no", "n", "0", "-1"], False)
_STATUS_COLUMN = re.compile(r"(post|product|item)?status|(catalog)?visibility(incatalog)?")
_PUBLISHED = "active publish published public visible enabled live catalog"
# WooCommerce's `search` keeps a product out of the shop's listings, as Shopify's `unlisted` does.
_UNPUBLISHED = """draft archived private hidden unlisted search pending future trash deleted
    inactive disabled unpublished discontinued"""
_STATUSES = dict.fromkeys(_PUBLISHED.split(), True) | dict.fromkeys(_UNPUBLISHED.split(), False)


def parse_boolean(field: str, text: str) -> bool:
    """Parses a yes/no word, a stock status or a count. Raises ValueError, naming `field`."""
    if re.fullmatch(r"-?\d{1,9}(\.0)?", text):  # 1 or 0, or a stock count
        return float(text) > 0
    if (word := re.sub("[ _]", "", text.lower())) not in _BOOLEANS:
        raise ValueError(f"{field} {text!r:.64} is not true or false")
    return _BOOLEANS[word]


class PublicationReader:
    """Reads columns such as `Published`, `Status` and `Visibility in catalog`."""

    def __init__(self, sample: Chunk) -> None:
        self.columns: dict[str, dict[str, bool]] = {}
        """For each publication column, a map from cell value to whether the item is published."""
        for column in sample.columns:
            if _STATUS_COLUMN.fullmatch(normalize_name(column)):
                self.columns[column] = _STATUSES
            elif _FLAG_COLUMN.fullmatch(normalize_name(column)):
                # In a list of books, `Published` has years, and 0 for an unknown one.
                cells = [cell for cell in _get_words(sample, column) if cell]
                if sum(cell in _FLAGS for cell in cells) > len(cells) / 2 or not cells:
                    self.columns[column] = _FLAGS

    def read(self, chunks: list[Chunk]) -> list[bool | None]:
        """Returns whether each row is published, or None if unknown.

        `chunks` are row-aligned. False in any column of any chunk takes precedence.
        """
        columns = [
            map(is_published_by_value.get, _get_words(chunk, column))
            for chunk in chunks
            for column, is_published_by_value in self.columns.items()
        ]
        rows = zip([None] * len(chunks[0]), *columns, strict=True)
        return [False if False in row else True if True in row else None for row in rows]


def _get_words(chunk: Chunk, column: str) -> list[str]:
    cells = chunk.get_cells(column, is_verbatim=False)
    words = {cell: _normalize_word(cell) if cell else "" for cell in set(cells)}
    return [words[cell] for cell in cells]


def _normalize_word(cell: str) -> str:
    """Lowercases text and canonicalizes numbers, including the formula-escaped `'-1`."""
    with suppress(ValueError):
        return f"{parse_number(cell.lstrip("'")):g}"
    return cell.lower()
