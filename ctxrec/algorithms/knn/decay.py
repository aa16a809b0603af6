"""Time decay by age x and half-life h: 0.5^(x/h), 0.5^((x/h)^2) or max(0, 1 - x/2h)."""

import numpy as np

from ctxrec.config import Decay
from ctxrec.data.clock import find_end_timestamp
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.times import DAY
from ctxrec.kernels.arrays import Float64Array, Int64Array
from ctxrec.kernels.jit import kernel
from ctxrec.ranking.histories import Histories

_FUNCTIONS = ("exponential", "gaussian", "linear")
_EXPONENTIAL, _GAUSSIAN, _LINEAR = range(3)
_PER_USER_END = np.empty(0)


def get_end_of_time(decay: Decay | None, positives: Log) -> float:
    """The latest time that ages count from. Later events have age 0."""
    is_global = decay is not None and decay.end_of_time == "global"
    return find_end_timestamp(positives) if is_global else positives.newest_timestamp


def compute_matrix_decay(decay: Decay, positives: Interactions, end_of_time: float) -> Float64Array:
    """Returns the decayed event weights. An event at the end of time keeps its weight."""
    end = (
        _PER_USER_END
        if decay.end_of_time == "user"
        else np.full(len(positives.indptr), end_of_time)
    )
    time = np.minimum(positives.time, end_of_time)
    return _apply_decay(decay, positives.indptr, time, positives.get_weights(), end, rescale=False)


def compute_history_decay(decay: Decay, histories: Histories, training_end: float) -> Float64Array:
    """Returns the decayed event weights, rescaled per history to avoid underflow."""
    is_per_user = decay.end_of_time == "user"
    end = _PER_USER_END if is_per_user else np.maximum(histories.queries.at, training_end)
    weights = histories.weight.copy()
    return _apply_decay(decay, histories.indptr, histories.time, weights, end, rescale=True)


def _apply_decay(
    decay: Decay,
    indptr: Int64Array,
    time: Float64Array,
    weights: Float64Array,
    end: Float64Array,
    rescale: bool,
) -> Float64Array:
    function = _FUNCTIONS.index(decay.function)
    _decay_rows(function, float(decay.half_life_days * DAY), indptr, time, end, rescale, weights)
    return weights


@kernel
def _decay_rows(
    function: int,
    half_life: float,
    indptr: Int64Array,
    time: Float64Array,
    end: Float64Array,
    rescale: bool,
    weights: Float64Array,
) -> None:
    """Multiplies `weights` (events,) in place. `end` is (rows,), or empty for each row's newest."""
    for row in range(len(indptr) - 1):
        if indptr[row] == indptr[row + 1]:
            continue
        newest = time[indptr[row + 1] - 1]
        end_of_time = max(end[row], newest) if len(end) else newest
        min_age = (end_of_time - newest) / half_life if rescale else 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            age = (end_of_time - time[entry]) / half_life
            if function == _EXPONENTIAL:
                weights[entry] *= np.exp2(min_age - age)
            elif function == _GAUSSIAN:
                weights[entry] *= np.exp2((min_age - age) * (min_age + age))
            else:
                weights[entry] *= max(0.0, 1 - age / 2)
