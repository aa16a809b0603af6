"""A cache of values that are derived from compiled rules, with a pass over all items."""

from collections.abc import Callable

from ctxrec.kernels.selection import CompiledRules

_MAX_CACHED_ENTRIES, _MIN_ENTRIES_PER_VALUE = 8_000_000, 10_000


class RulesCache[Value]:
    """Keyed by the identity of the rules' arrays, which the cache keeps alive."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, int], tuple[CompiledRules, Value]] = {}

    def get_or_create(
        self, rules: CompiledRules, create: Callable[[CompiledRules], Value], item_count: int
    ) -> Value:
        """`item_count` is the length of a value's arrays, and bounds the number of values."""
        key = id(rules.allowed), id(rules.boost)
        if (entry := self._entries.get(key)) is None:
            if len(self._entries) * max(item_count, _MIN_ENTRIES_PER_VALUE) > _MAX_CACHED_ENTRIES:
                self._entries.clear()
            entry = self._entries[key] = rules, create(rules)
        return entry[1]
