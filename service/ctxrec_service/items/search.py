"""SQL conditions that find catalogue items by text and by category.

They are regular expressions that list each letter's case variants, since ILIKE and lower() fold
only ASCII in a database with the C locale, and not every PostgreSQL build has ICU.
"""

import re
import unicodedata

from sqlalchemy import ColumnElement, exists, func, or_

from ctxrec.data.catalogue import split_path
from ctxrec_service.db.tables.items import items

# Case variants that `str.upper` and `str.lower` do not produce, keyed by case-folded text.
_IRREGULAR_FORMS = {
    "ss": ["sS", "\N{LATIN SMALL LETTER SHARP S}", "\N{LATIN CAPITAL LETTER SHARP S}"],
    "i": ["\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "\N{LATIN SMALL LETTER DOTLESS I}"],
    "i\N{COMBINING DOT ABOVE}": ["i", "I"],
    "\N{GREEK SMALL LETTER SIGMA}": ["\N{GREEK SMALL LETTER FINAL SIGMA}"],
}


def build_search_condition(search: str) -> ColumnElement[bool]:
    """Matches a title or id that contains `search`, ignoring case and Unicode normalization."""
    pattern = _build_case_insensitive_pattern(search)
    title, item_id = items.c.document["title"].astext, items.c.item_id
    return or_(title.regexp_match(pattern), item_id.regexp_match(pattern))


def build_category_condition(category: str) -> ColumnElement[bool]:
    """Matches the items in `category` or in one of its subcategories."""
    path = r"\s*>\s*".join(map(re.escape, split_path(category)))
    name = func.jsonb_array_elements_text(items.c.document["categories"]).column_valued("name")
    return exists().where(name.regexp_match(rf"^{path}$|^\s*{path}\s*(>\s*[^>\s][^>]*)+$"))


def _build_case_insensitive_pattern(text: str) -> str:
    tokens = re.findall("[sS]{2}|.", unicodedata.normalize("NFC", text), re.DOTALL)
    return "".join(map(_build_alternatives, tokens))


def _build_alternatives(token: str) -> str:
    folded = token.casefold()
    literals = {token, token.lower(), token.upper()}
    forms = {*literals, folded, folded.title(), *_IRREGULAR_FORMS.get(folded, ())}
    forms |= {unicodedata.normalize("NFD", form) for form in forms}
    # Other variants are escaped, because the database's encoding may lack their characters.
    escapes = ["".join(f"\\U{ord(letter):08x}" for letter in form) for form in forms - literals]
    return f"(?:{'|'.join(sorted([*map(re.escape, literals), *escapes]))})"
