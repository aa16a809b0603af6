"""Reports the attributes and categories that a filter names and no catalogue item has."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import chain, islice

from ctxrec.data.catalogue import normalize_path
from ctxrec.ranking.catalogue_index import Catalogue
from ctxrec.ranking.filters import NO_FILTERS, Selector
from ctxrec.ranking.request import Request

_MAX_WARNINGS = 5
# Bounds on the search for a similar attribute name, which runs for each request with a warning.
_MAX_COMPARED_NAMES = 500
_MAX_COMPARED_LENGTH = 40


class FilterWarning(UserWarning):
    """A filter names an attribute or a category that no catalogue item has."""


def list_filter_warnings(request: Request, catalogue: Catalogue) -> list[str]:
    """Empty for filters whose names all exist, even if they match no item."""
    filters = request.filters or NO_FILTERS
    selectors: dict[str, Selector] = {"": filters}
    if request.scenario_selector:
        selectors["scenario."] = request.scenario_selector
    selectors |= {f"boosts.{index}.": boost for index, boost in enumerate(filters.boosts or ())}
    messages = (
        prefix + message
        for prefix, selector in selectors.items()
        for message in _check_selector(selector, catalogue)
    )
    cap_messages = _check_attributes("max_per_attribute", filters.max_per_attribute, catalogue)
    return list(islice(chain(messages, cap_messages), _MAX_WARNINGS))


def _check_attributes(
    field: str, names: Iterable[str] | None, catalogue: Catalogue
) -> Iterator[str]:
    for name in names or ():
        if not catalogue.has_attribute(name):
            suggestion = _format_suggestion(_find_similar_attribute(name, catalogue))
            yield f"{field}: no catalogue item has the attribute {name!r}{suggestion}"


def _check_selector(selector: Selector, catalogue: Catalogue) -> Iterator[str]:
    yield from _check_attributes("where", selector.where, catalogue)
    for name in selector.categories or ():
        if (path := normalize_path(name)) not in catalogue.category_names:
            suggestion = _format_suggestion(catalogue.folded_category_names.get(path.casefold()))
            yield f"categories: no catalogue item has the category {name!r}{suggestion}"


def _find_similar_attribute(name: str, catalogue: Catalogue) -> str | None:
    names = islice(catalogue.list_attribute_names(), _MAX_COMPARED_NAMES)
    folded_names = {known.casefold()[:_MAX_COMPARED_LENGTH]: known for known in names}
    matches = get_close_matches(name.casefold()[:_MAX_COMPARED_LENGTH], folded_names, n=1)
    return folded_names[matches[0]] if matches else None


def _format_suggestion(name: str | None) -> str:
    return "" if name is None else f"; did you mean {name!r}?"
