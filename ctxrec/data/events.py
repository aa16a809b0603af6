"""Columns of events: the base of a whole log and of a batch of request histories."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctxrec.data.categorical import Categorical
from ctxrec.data.context import get_factor_values
from ctxrec.data.settings import DEFAULT_EVENT_TYPE, LogSettings
from ctxrec.kernels.arrays import Array, Float32Array, Float64Array, Int32Array, Int64Array
from ctxrec.kernels.jit import kernel
from ctxrec.kernels.parallel import get_scratch_buffer

_NO_CODES = np.empty(0, np.int32)


@dataclass(frozen=True, eq=False, repr=False)
class Events:
    item: Int32Array
    item_count: int
    time: Float64Array
    event_type: Categorical | None
    """None where every event is a view."""
    rating: Float32Array | None
    """NaN where an event has none."""
    context: dict[str, Categorical]
    settings: LogSettings

    def __len__(self) -> int:
        return len(self.item)

    @property
    def event_type_codes(self) -> Int32Array:
        """Each event's index in `event_types`; empty if all have the default type."""
        return _NO_CODES if self.event_type is None else self.event_type.codes

    @property
    def event_types(self) -> list[str]:
        """The distinct event types, then the default, which the missing code -1 selects."""
        return [*(() if self.event_type is None else self.event_type.labels), DEFAULT_EVENT_TYPE]

    @cached_property
    def event_type_weights(self) -> Float64Array:
        return np.array([self.settings.get_weight(name) for name in self.event_types])

    def get_weights(self, rows: Array | slice = slice(None), dtype: type = np.float64) -> Array:
        """Returns the weights of `rows`; negative event types are below zero."""
        return self.map_event_types(self.event_type_weights.astype(dtype), rows)

    def map_event_types(self, table: Array, rows: Array | slice = slice(None)) -> Array:
        """Returns each row's entry of `table`, which has one entry for each of `event_types`."""
        if self.event_type is None:
            return np.full(len(self.item[rows] if isinstance(rows, slice) else rows), table[-1])
        values: Array = table[self.event_type.codes[rows]]
        return values

    def get_factor(self, name: str, rows: Array | slice = slice(None)) -> Categorical:
        """Returns the values that `rows` have for the time factor or context key `name`."""
        context = {name: self.context[name][rows]} if name in self.context else {}
        return get_factor_values(name, self.time[rows], context, self.settings.zone)

    def find_positive_rows(
        self, start: Int64Array, stop: Int64Array
    ) -> tuple[Int64Array, Int32Array]:
        """Returns (indptr, rows): the positive interactions of each range `start:stop`."""
        cancelled_until = get_scratch_buffer("cancelled", self.item_count)
        return _find_positive_rows(
            start,
            stop,
            self.item,
            self.time,
            self.event_type_codes,
            self.event_type_weights,
            cancelled_until,
        )


@kernel
def _find_positive_rows(
    start: Int64Array,
    stop: Int64Array,
    item: Int32Array,
    time: Float64Array,
    event_type_codes: Int32Array,
    event_type_weights: Array,
    cancelled_until: Float64Array,
) -> tuple[Int64Array, Int32Array]:
    """Returns (indptr, rows): each span's positive events that no later negative cancels.

    `start` and `stop` are (spans,); `item`, `time` and `event_type_codes` are (events,). Empty
    codes mean the last of `event_type_weights`. `cancelled_until` (items,) is a scratch buffer.
    """
    indptr, total = np.zeros(len(start) + 1, np.int64), 0
    for span in range(len(start)):
        total += stop[span] - start[span]
    rows, row_count = np.empty(total, np.int32), 0
    for span in range(len(start)):
        has_negative = False
        for row in range(start[span], stop[span]):
            if event_type_weights[event_type_codes[row] if len(event_type_codes) else -1] < 0:
                # Offset by one second, because 0 means not cancelled.
                cancelled_until[item[row]], has_negative = time[row] + 1, True
        for row in range(start[span], stop[span]):
            is_positive = (
                event_type_weights[event_type_codes[row] if len(event_type_codes) else -1] > 0
            )
            if is_positive and not (has_negative and time[row] + 1 <= cancelled_until[item[row]]):
                rows[row_count] = row
                row_count += 1
        if has_negative:
            for row in range(start[span], stop[span]):
                cancelled_until[item[row]] = 0
        indptr[span + 1] = row_count
    return indptr, rows[:row_count]
