"""The time windows in which the neighbours' ratings count."""

import numpy as np

from ctxrec.config import RatingKnnConfig
from ctxrec.data.times import DAY
from ctxrec.kernels.arrays import CSRMatrix, Float64Array, Int32Array, Int64Array
from ctxrec.kernels.jit import inline_kernel, kernel

# A longer window would overflow the calendar, and this one already covers every event.
_MAX_WINDOW_DAYS = 1e6


def compute_window_deviations(
    config: RatingKnnConfig,
    neighbours: CSRMatrix,
    at: Float64Array,
    ratings: CSRMatrix,
    times: Float64Array,
) -> CSRMatrix:
    """Returns (entries of `neighbours`, items): each one's centred ratings in the windows."""
    return CSRMatrix(*_compute_deviations(neighbours, _get_windows(config, at), ratings, times))


def _get_windows(config: RatingKnnConfig, at: Float64Array) -> Float64Array:
    """Returns (queries, years, 2): each window's exclusive start and inclusive end."""
    if config.window_days is None:
        return np.full((len(at), 1, 2), (-np.inf, np.inf))
    ends = at[:, None, None] - np.array([min(config.window_days, _MAX_WINDOW_DAYS) * DAY, 0])
    return _subtract_years(ends, config.previous_years) if config.previous_years else ends


def _subtract_years(timestamps: Float64Array, years: int) -> Float64Array:
    """The same date and time in UTC, 0 to `years` years back. 29 February becomes the 28th."""
    day = (timestamps // DAY).astype(np.int64).astype("datetime64[D]")
    month = day.astype("datetime64[M]")
    earlier_month = month - np.arange(years + 1)[:, None] * np.timedelta64(12, "M")
    last_day = earlier_month + np.timedelta64(1, "M") - np.timedelta64(1, "D")
    earlier_day = np.minimum(earlier_month + (day - month), last_day)
    result: Float64Array = timestamps + (earlier_day - day).astype(np.int64) * DAY
    return result


@inline_kernel
def _is_in_windows(windows: Float64Array, query: int, time: float) -> bool:
    is_inside = False
    for year in range(windows.shape[1]):
        is_inside |= (windows[query, year, 0] < time) & (time <= windows[query, year, 1])
    return is_inside


@kernel
def _compute_deviations(
    neighbours: CSRMatrix, windows: Float64Array, ratings: CSRMatrix, times: Float64Array
) -> tuple[Int64Array, Int32Array, Float64Array]:
    """`windows` is (queries, years, 2), and `times` has the time of each entry of `ratings`."""
    indptr, capacity, nnz = np.zeros(len(neighbours.indices) + 1, np.int64), 0, 0
    for user in neighbours.indices:
        capacity += ratings.indptr[user + 1] - ratings.indptr[user]
    indices, data = np.empty(capacity, np.int32), np.empty(capacity)
    for query in range(len(windows)):
        for neighbour in range(neighbours.indptr[query], neighbours.indptr[query + 1]):
            user, first_entry, total = neighbours.indices[neighbour], nnz, 0.0
            for entry in range(ratings.indptr[user], ratings.indptr[user + 1]):
                if _is_in_windows(windows, query, times[entry]):
                    indices[nnz], data[nnz] = ratings.indices[entry], ratings.data[entry]
                    total += data[nnz]
                    nnz += 1
            mean = total / (nnz - first_entry)
            for position in range(first_entry, nnz):
                data[position] -= mean
            indptr[neighbour + 1] = nnz
    return indptr, indices[:nnz], data[:nnz]
