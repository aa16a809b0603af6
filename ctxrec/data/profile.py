"""The factors, ratings and event types that a log has, against which configs are validated.

A model whose input is missing would still return lists, and look like a method that does not work.
"""

import numpy as np

from ctxrec.data.aggregates import count_values
from ctxrec.data.categorical import MISSING
from ctxrec.data.context import RANDOM, TIME_FACTORS
from ctxrec.data.event_types import normalize_event_types
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.settings import DEFAULT_EVENT_TYPE
from ctxrec.errors import InputError

_MAX_DISAGREEMENT_RATIO = 0.05


class DataProfile:
    def __init__(self, log: Log) -> None:
        self.log, schema = log, log.schema
        self._values: dict[str, list[str]] = {}
        self.factors = [f for f in dict.fromkeys([*TIME_FACTORS, *schema.context]) if f != RANDOM]
        self.event_types = (
            [DEFAULT_EVENT_TYPE] if schema.event_type is None else schema.event_type.labels
        )

    def get_values(self, factor: str) -> list[str]:
        """Returns the values of `factor` that at least one event has."""
        if factor not in self._values:
            self._values[factor] = count_values(self.log, factor, limit=None).used_labels
        return self._values[factor]

    def require_factor(self, field: str, factor: str) -> None:
        if factor not in self.factors:
            valid_names = ", ".join(self.factors)
            raise InputError(f"{field}: the log has no factor {factor!r}; it has {valid_names}")

    def require_event_type(self, field: str, event_types: list[str]) -> None:
        """Raises InputError unless some event has one of `event_types`."""
        if normalize_event_types(event_types).isdisjoint(normalize_event_types(self.event_types)):
            raise create_no_match_error(field, event_types, self.event_types)

    def require_ratings(self, algorithm: str) -> None:
        if self.log.schema.rating is None:
            raise InputError(f"{algorithm} needs ratings, and no event has one")


def create_no_match_error(field: str, requested: list[str], actual: list[str]) -> InputError:
    return InputError(f"{field}: no event has any of {requested!r:.200}; they have {actual!r:.200}")


def is_item_attribute(interactions: Interactions, key: str) -> bool:
    """Returns whether events on one item agree on `key` far more often than by chance."""
    values = interactions.context.get(key)
    if values is None:
        return False
    rows = np.flatnonzero(values.codes != MISSING)
    item, code = interactions.item[rows], values.codes[rows]
    code_by_item = np.zeros(interactions.item_count, np.int32)
    code_by_item[item] = code
    comparison_count = len(rows) - np.count_nonzero(np.bincount(item))
    frequencies = values.count_labels() / max(len(rows), 1)
    expected_disagreements = comparison_count * (1 - (frequencies**2).sum())
    disagreements = np.count_nonzero(code_by_item[item] != code)
    return bool(disagreements + 1 < _MAX_DISAGREEMENT_RATIO * expected_disagreements)
