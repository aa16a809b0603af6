"""What `auto` ranks for: each event type's weight as a target, and which types exclude an item."""

from itertools import compress

import numpy as np

from ctxrec.algorithms.auto.item_values import compute_item_values
from ctxrec.config import AutoConfig, Repeats
from ctxrec.data.aggregates import count_event_types
from ctxrec.data.event_types import normalize_event_type, normalize_event_types
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.profile import DataProfile
from ctxrec.data.times import HOUR
from ctxrec.errors import InputError
from ctxrec.kernels.arrays import Array, BoolArray, Float64Array, Int32Array, Int64Array
from ctxrec.kernels.jit import kernel
from ctxrec.ranking.catalogue_index import Catalogue

# With `repeats: "auto"`, seen items are allowed if this fraction of the targets are repeats.
_MIN_REPEAT_FRACTION = 0.2
# A shorter interval is part of the same session, such as a reload or a second order line.
_MIN_REPEAT_INTERVAL = 6 * HOUR


def get_target_weights(config: AutoConfig, positives: Log) -> dict[str, float]:
    """Returns the weight as a target, at most 1, of each normalized event type that occurs."""
    names = compress(positives.schema.event_types, count_event_types(positives))
    weights = {normalize_event_type(name): positives.settings.get_weight(name) for name in names}
    targets = normalize_event_types(_list_objective_types(config, positives))
    if not targets.isdisjoint(weights):
        weights = {name: weight * (name in targets) for name, weight in weights.items()}
    return {name: weight / max(weights.values()) for name, weight in weights.items()}


def _list_objective_types(config: AutoConfig, positives: Log) -> list[str]:
    """With `value: true`, the default is the types that have values: the others add no value."""
    if config.objective is None:
        return []
    if config.objective.event_types or config.objective.value is not True:
        return config.objective.event_types or []
    counts = positives.partitions.sum(_count_valued_events)
    return list(compress(positives.schema.event_types, counts))


def _count_valued_events(part: Interactions) -> Array:
    """Returns the number of events with a positive value, for each of `event_types`."""
    codes = part.map_event_types(np.arange(len(part.event_types), dtype=np.int32))
    codes = codes[:0] if part.value is None else codes[part.value > 0]
    return np.bincount(codes, minlength=len(part.event_types))


def _take_event_types(part: Interactions, type_mask: BoolArray) -> Interactions:
    return part if type_mask.all() else part.take(part.map_event_types(type_mask))


def fit_item_values(config: AutoConfig, positives: Log) -> Float64Array | None:
    """Returns each item's mean value as a target, or None unless `objective.value` is true."""
    if config.objective is None or config.objective.value is not True:
        return None
    weights = get_target_weights(config, positives)
    names = map(normalize_event_type, positives.schema.event_types)
    is_target = np.array([weights.get(name, 0) > 0 for name in names])
    return compute_item_values(positives.transform(_take_event_types, is_target))


def validate_objective(config: AutoConfig, profile: DataProfile) -> None:
    """Raises InputError if the log has no target, or no target with a value that is needed."""
    if config.objective is None:
        return
    if event_types := config.objective.event_types:
        profile.require_event_type("objective.event_types", event_types)
    if config.objective.value is True:
        values = fit_item_values(config, profile.log.filter_positive())
        if values is None or not (values > 0).any():
            events = f"event of the types {event_types!r:.200}" if event_types else "event"
            raise InputError(
                f"objective.value: no {events} has a positive value; post events with `value`, "
                "or import them with the option `value_column`"
            )


def get_value_attribute(config: AutoConfig) -> str | None:
    value = config.objective and config.objective.value
    return value if isinstance(value, str) else None


def validate_value_attribute(config: AutoConfig, catalogue: Catalogue | None) -> None:
    """Raises InputError unless some item has a positive number for the objective's attribute."""
    if (name := get_value_attribute(config)) is None:
        return
    if catalogue is None or not catalogue.ids:
        raise InputError(f"objective.value: {name!r} is an attribute, but no catalogue was given")
    if not (catalogue.get_numbers(name) > 0).any():
        raise InputError(
            f"objective.value: no item has a positive number for the attribute {name!r}; "
            f"the items have {sorted(catalogue.list_attribute_names())!r:.200}"
        )


def resolve_repeats(config: AutoConfig, positives: Log) -> Repeats:
    """Returns `config.repeats` with "auto" decided from the log.

    Event types that count for less than the main target, such as views before a purchase, do not
    exclude an item. With `false`, that applies only to types outside an `objective`.
    """
    if config.repeats != "auto" and not (config.repeats is False and config.objective):
        return config.repeats
    weights = get_target_weights(config, positives)
    if config.repeats is False:
        minor_types = [name for name, weight in weights.items() if not weight]
    else:
        minor_types = [name for name, weight in weights.items() if weight < 1]
        names = map(normalize_event_type, positives.schema.event_types)
        is_target = np.array([name not in minor_types for name in names])
        repeat_count, target_count = positives.partitions.sum(_count_target_repeats, is_target)
        if repeat_count > _MIN_REPEAT_FRACTION * target_count:
            return True
    return {**dict.fromkeys(minor_types, True), "*": False} if minor_types else False


def _count_target_repeats(part: Interactions, is_target: BoolArray) -> tuple[int, int]:
    """Returns the number of repeats among the targets, and the number of targets."""
    targets = _take_event_types(part, is_target)
    last_times, last_users = np.empty(part.item_count), np.full(part.item_count, -1, np.int32)
    count = _count_repeats(targets.indptr, targets.item, targets.time, last_times, last_users)
    return count, len(targets)


@kernel
def _count_repeats(
    indptr: Int64Array,
    item: Int32Array,
    time: Float64Array,
    last_times: Float64Array,
    last_users: Int32Array,
) -> int:
    """Counts events long after their user's previous one on the item. The last two are (items,)."""
    count = 0
    for user in range(len(indptr) - 1):
        for row in range(indptr[user], indptr[user + 1]):
            is_repeat = last_users[item[row]] == user
            count += is_repeat and time[row] - last_times[item[row]] >= _MIN_REPEAT_INTERVAL
            last_users[item[row]], last_times[item[row]] = user, time[row]
    return count
