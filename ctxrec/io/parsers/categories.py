"""Parses cells that list an item's categories."""

import re

from ctxrec.data.catalogue import split_path

_UNESCAPED_COMMA = re.compile(r"(?<!\\),")


def is_comma_separated(cells: list[str]) -> bool:
    """Whether commas separate categories, unlike the one in `Food, Drink & Tobacco`.

    They do if no cell has another separator, and a name beside a comma also stands alone in
    another cell, or is first in one cell and not in another.
    """
    if any(re.search(r"[|;]|^\[", cell) for cell in cells):
        return False
    lists = [[split_path(name)[0] for name in split_at_commas(cell)] for cell in set(cells)]
    single = {names[0] for names in lists if len(names) == 1}
    leading = {names[0] for names in lists if len(names) > 1}
    trailing = {name for names in lists for name in names[1:]}
    return bool(single & (leading | trailing) or leading & trailing)


def split_at_commas(text: str) -> list[str]:
    """Splits at unescaped commas. WooCommerce writes a comma inside a name as backslash-comma."""
    return [name.replace("\\,", ",").strip() for name in _UNESCAPED_COMMA.split(text)]
