"""The four protocols that split a log into training events and test cases."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ctxrec.data.event_types import normalize_event_type, normalize_event_types
from ctxrec.data.interactions import Interactions
from ctxrec.data.profile import DataProfile, create_no_match_error
from ctxrec.data.times import format_time, parse_time
from ctxrec.errors import InputError
from ctxrec.evaluation.cases import Cases, find_last_positive_rows
from ctxrec.evaluation.plan import (
    MAX_FOLDS,
    LastOfEachUser,
    LeaveLastOut,
    Protocol,
    TimeSplit,
    Window,
)
from ctxrec.kernels.arrays import (
    Array,
    BoolArray,
    CSRMatrix,
    Float64Array,
    Int64Array,
    expand_row_indices,
    lengths_to_indptr,
)

# At a recall of 0.1, this many cases give a 95% interval of about 0.087 to 0.114.
_MIN_CASES = 2_000
_NO_HISTORY = "users with no positive interaction after another event"
_NOT_POSITIVE = "test events that are negative, of weight 0, or cancelled in a window"
_NO_TARGET = "users with no event of target_event_types after another event"
_OTHER_TYPE = "test events that are not of target_event_types"


class NoCasesError(InputError):
    """The protocol leaves nothing to train on, or nothing to test."""


@dataclass(frozen=True, eq=False)
class Fold:
    training: BoolArray
    cases: Cases
    left_out: dict[str, int]
    cut: float | None = None
    update_times: tuple[float, ...] = ()
    """When the model receives the events since the cut or the previous update, ascending."""


def get_fold_count(protocol: Protocol) -> int:
    return (protocol.folds or 1) if isinstance(protocol, LeaveLastOut | TimeSplit) else 1


def resolve_folds(interactions: Interactions, protocol: Protocol) -> Protocol:
    """Returns `protocol` with an omitted `folds` set from the number of testable users."""
    if not isinstance(protocol, LeaveLastOut) or protocol.folds is not None:
        return protocol
    fold_count = 1
    if protocol.test_users is None and len(interactions):
        type_mask = _get_target_type_mask(interactions, protocol)
        last_rows = find_last_positive_rows(interactions, type_mask)
        user_count = _count_true(last_rows > interactions.indptr[:-1])
        fold_size = _get_fold_size(protocol, user_count)
        fold_count = min(
            math.ceil(_MIN_CASES / fold_size),
            round(user_count / fold_size),  # the last fold is at least half full
            protocol.max_cases // fold_size if protocol.max_cases else MAX_FOLDS,
            MAX_FOLDS,
        )
    return protocol.model_copy(update={"folds": max(fold_count, 1), "disjoint": fold_count > 1})


def create_fold(interactions: Interactions, protocol: Protocol, fold_index: int = 0) -> Fold:
    """Returns one fold, deterministically. Items affect only the deduplication in a window.

    Raises NoCasesError if the fold has no training events or no cases.
    """
    if not len(interactions):
        raise NoCasesError("there is nothing to evaluate: the log has no events")
    type_mask = _get_target_type_mask(interactions, protocol)
    match protocol:
        case LeaveLastOut():
            fold = _split_leave_last_out(interactions, protocol, fold_index, type_mask)
        case LastOfEachUser():
            fold = _split_last_of_each_user(interactions, protocol, type_mask)
        case TimeSplit():
            fold = _split_by_time(interactions, protocol, fold_index, type_mask)
        case Window():
            fold = _split_by_window(interactions, protocol, type_mask)
    if not len(fold.cases) or not fold.training.any():
        raise NoCasesError(_format_empty_fold_error(interactions, protocol, fold_index, fold))
    if protocol.max_cases is not None and len(fold.cases) > protocol.max_cases:
        unsampled = {"cases beyond max_cases": len(fold.cases) - protocol.max_cases}
        cases = fold.cases.sample(protocol.max_cases, protocol.seed + fold_index)
        fold = replace(fold, cases=cases, left_out=fold.left_out | unsampled)
    if fold.update_times:
        # Sorted after sampling, so that `updates` does not change which cases are sampled.
        targets = fold.cases.target_rows.indices[np.argsort(fold.cases.at, kind="stable")]
        fold = replace(fold, cases=Cases.from_events(interactions, targets))
    return fold


def _get_target_type_mask(interactions: Interactions, protocol: Protocol) -> BoolArray:
    """Returns whether each event has one of `target_event_types`. Raises InputError if none has."""
    if (event_types := protocol.target_event_types) is None:
        return np.ones(len(interactions), np.bool_)
    normalized = normalize_event_types(event_types)
    mask = interactions.map_event_types(
        np.array([normalize_event_type(name) in normalized for name in interactions.event_types])
    )
    if not mask.any():
        actual_types = DataProfile(interactions).event_types
        raise create_no_match_error("protocol.target_event_types", event_types, actual_types)
    return mask


def _get_no_target_reason(protocol: Protocol) -> str:
    return _NO_TARGET if protocol.target_event_types else _NO_HISTORY


def _split_leave_last_out(
    interactions: Interactions, protocol: LeaveLastOut, fold_index: int, type_mask: BoolArray
) -> Fold:
    last_rows = find_last_positive_rows(interactions, type_mask)
    lengths = np.diff(interactions.indptr)
    is_testable = last_rows > interactions.indptr[:-1]
    is_training_user = lengths > 1
    left_out = {
        "users with one event": _count_true(lengths == 1),
        _get_no_target_reason(protocol): _count_true(is_training_user & ~is_testable),
    }
    if protocol.test_users is None:
        held_out = _draw_test_users(np.flatnonzero(is_testable), protocol, fold_index)
    else:
        test_user_ids = set(protocol.test_users)
        user_index = interactions.users.index
        present_ids = test_user_ids & user_index.keys()
        held_out = np.array(sorted(user_index[id_] for id_ in present_ids), int)
        left_out["test_users that the log lacks"] = len(test_user_ids) - len(held_out)
    is_training_user[held_out] = False
    targets = last_rows[held_out[is_testable[held_out]]]
    return Fold(
        np.repeat(is_training_user, lengths),
        Cases.from_events(interactions, targets, targets),
        left_out,
    )


def _draw_test_users(users: Array, protocol: LeaveLastOut, fold_index: int) -> Array:
    """Disjoint folds are consecutive parts of one permutation; other folds each have their own."""
    size = _get_fold_size(protocol, len(users))
    seed_offset, start = (0, fold_index * size) if protocol.disjoint else (fold_index, 0)
    shuffled_users = np.random.default_rng(protocol.seed + seed_offset).permutation(users)
    return np.sort(shuffled_users[start : start + size])


def _get_fold_size(protocol: LeaveLastOut, user_count: int) -> int:
    return max(1, round(protocol.test_ratio * user_count))


def _split_last_of_each_user(
    interactions: Interactions, protocol: LastOfEachUser, type_mask: BoolArray
) -> Fold:
    last_rows = find_last_positive_rows(interactions, type_mask)
    is_testable = last_rows > interactions.indptr[:-1]
    targets = last_rows[is_testable]
    # Events after a target, such as its return, would leak it.
    held_out = _expand_ranges(targets, interactions.indptr[1:][is_testable])
    training = np.ones(len(interactions), np.bool_)
    training[held_out] = False
    left_out = {
        _get_no_target_reason(protocol): _count_true(
            ~is_testable & (np.diff(interactions.indptr) > 0)
        ),
        _NOT_POSITIVE: _count_true(type_mask[held_out]) - len(targets),
        _OTHER_TYPE: _count_true(~type_mask[held_out]),
    }
    return Fold(training, Cases.from_events(interactions, targets, targets), left_out)


def _split_by_time(
    interactions: Interactions, protocol: TimeSplit, fold_index: int, type_mask: BoolArray
) -> Fold:
    if protocol.cut is None:
        first_test_rank = len(interactions) - max(1, round(protocol.test_ratio * len(interactions)))
    else:
        requested_cut = _parse_protocol_time(interactions, "cut", protocol.cut)
        first_test_rank = _count_true(interactions.time < requested_cut)
    test_count = len(interactions) - first_test_rank
    ranks = first_test_rank + test_count * np.array([fold_index, fold_index + 1]) // protocol.folds
    cut, end = np.partition(np.append(interactions.time, np.inf), ranks)[ranks]
    if protocol.cut is not None and fold_index == 0:
        cut = requested_cut
    training = interactions.time < cut
    test_rows = np.flatnonzero(~training & (interactions.time < end))
    typed_rows = test_rows[type_mask[test_rows]]
    targets = typed_rows[interactions.get_weights(typed_rows) > 0]
    left_out = {
        _NOT_POSITIVE: len(typed_rows) - len(targets),
        _OTHER_TYPE: len(test_rows) - len(typed_rows),
    }
    update_times = _compute_update_times(interactions.time[test_rows], protocol.updates)
    cases = Cases.from_events(interactions, targets)
    return Fold(training, cases, left_out, float(cut), update_times)


def _compute_update_times(test_times: Float64Array, update_count: int) -> tuple[float, ...]:
    """Returns the distinct times that divide `test_times` into `update_count` + 1 equal parts."""
    if not update_count or not len(test_times):
        return ()
    ranks = np.arange(update_count + 1) * len(test_times) // (update_count + 1)
    return tuple(np.unique(np.sort(test_times)[ranks])[1:].tolist())


def _split_by_window(interactions: Interactions, protocol: Window, type_mask: BoolArray) -> Fold:
    start = _parse_protocol_time(interactions, "start", protocol.start)
    end = _parse_protocol_time(interactions, "end", protocol.end)
    if end <= start:
        raise InputError("protocol: the window's end must come after its start")
    training = interactions.time < start
    window_start, window_stop = (
        _get_user_stops(interactions, before) for before in (training, interactions.time < end)
    )
    indptr, rows = interactions.find_positive_rows(window_start, window_stop)
    positive_count, is_target_type = len(rows), type_mask[rows]
    user, rows = expand_row_indices(indptr)[is_target_type], rows[is_target_type]
    rating = (
        np.full(len(rows), np.nan) if interactions.rating is None else interactions.rating[rows]
    )
    # The last row of each user and item is its latest rating, if it has any.
    pair = user.astype(np.int64) * interactions.item_count + interactions.item[rows]
    order = np.lexsort((~np.isnan(rating), pair))
    latest = order[np.diff(pair[order], append=-1) != 0]
    grades: Float64Array = np.nan_to_num(rating, nan=1).astype(np.float64)
    target_entries = latest[grades[latest] > 0]
    users, lengths = np.unique(user[target_entries], return_counts=True)
    target_rows = CSRMatrix(
        lengths_to_indptr(lengths), rows[target_entries], grades[target_entries]
    )
    at = np.full(len(users), start)
    user_count = _count_true(np.diff(interactions.indptr) > 0)
    left_out = {
        "users with nothing relevant in the window": user_count - len(users),
        _NOT_POSITIVE: int((window_stop - window_start).sum()) - positive_count,
        _OTHER_TYPE: positive_count - len(rows),
        "items rated 0 or less": len(latest) - len(target_entries),
    }
    cases = Cases(
        interactions,
        interactions.indptr[users],
        window_start[users],
        at,
        target_rows,
        has_context=False,
    )
    return Fold(training, cases, left_out, start)


def _get_user_stops(interactions: Interactions, before: BoolArray) -> Int64Array:
    """Returns the end of each user's rows in `before`, a mask of the events before a time."""
    counts = np.diff(np.searchsorted(np.flatnonzero(before), interactions.indptr))
    return interactions.indptr[:-1] + counts


def _expand_ranges(start: Int64Array, stop: Int64Array) -> Array:
    indptr = lengths_to_indptr(stop - start)
    rows: Array = np.arange(indptr[-1]) + np.repeat(start - indptr[:-1], stop - start)
    return rows


def _parse_protocol_time(interactions: Interactions, field: str, time: str | float) -> float:
    try:
        return parse_time(time, interactions.settings.zone)
    except InputError as error:
        raise InputError(f"protocol.{field}: {error}") from None


def _count_true(mask: BoolArray) -> int:
    return int(np.count_nonzero(mask))


def _format_empty_fold_error(
    interactions: Interactions, protocol: Protocol, fold_index: int, fold: Fold
) -> str:
    causes = [f"{reason}: {count:,}" for reason, count in fold.left_out.items() if count]
    if fold.cut is not None:
        start, end = format_time(interactions.time.min()), format_time(interactions.time.max())
        cut = f", and training ends at {format_time(fold.cut)}" if fold.cut < np.inf else ""
        causes.insert(0, f"the log runs from {start} to {end}{cut}")
    elif len(fold.cases):
        causes.insert(0, "every user with two or more events is held out")
    elif isinstance(protocol, LeaveLastOut) and protocol.disjoint and fold_index:
        causes.insert(0, "the earlier disjoint folds hold every testable user")
    location = f" in fold {fold_index + 1}" if get_fold_count(protocol) > 1 else ""
    missing_part = "training events" if len(fold.cases) else "cases"
    return f"protocol: {protocol.kind} leaves no {missing_part}{location} ({'; '.join(causes)})"
