"""Rating matrices, which hold each user's latest rating of each item."""

import numpy as np

from ctxrec.data.interactions import Interactions
from ctxrec.kernels.arrays import (
    CSRMatrix,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    expand_row_indices,
)
from ctxrec.kernels.sparse import find_last_entries
from ctxrec.ranking.histories import Histories


def build_rating_matrix(positives: Interactions) -> tuple[CSRMatrix, Float64Array]:
    """Returns the (users, items) matrix, and the time of each of its entries."""
    ratings, rows = _select_latest(
        positives.indptr, positives.item, positives.rating, positives.item_count
    )
    return ratings, np.minimum(positives.time[rows], positives.newest_timestamp)


def build_query_ratings(histories: Histories) -> CSRMatrix:
    """Returns the (queries, items) matrix."""
    rating = histories.queries.events.rating
    ratings = None if rating is None else rating[histories.row]
    return _select_latest(histories.indptr, histories.item, ratings, histories.item_count)[0]


def centre_rows(ratings: CSRMatrix) -> tuple[CSRMatrix, Float64Array]:
    """Returns the matrix minus its row means, and the means: NaN for an empty row."""
    row, lengths = expand_row_indices(ratings.indptr), np.diff(ratings.indptr)
    means = np.bincount(row, ratings.data, ratings.row_count) / np.where(lengths, lengths, np.nan)
    return ratings._replace(data=ratings.data - means[row]), means


def _select_latest(
    indptr: Int64Array, item: Int32Array, rating: Float32Array | None, item_count: int
) -> tuple[CSRMatrix, Int64Array]:
    if rating is None:
        indptr, rating = np.zeros_like(indptr), np.empty(0, np.float32)
    rated_rows = np.flatnonzero(~np.isnan(rating))
    indptr, entries = find_last_entries(
        np.searchsorted(rated_rows, indptr), item[rated_rows], item_count
    )
    rows = rated_rows[entries]
    return CSRMatrix(indptr, item[rows], rating[rows]), rows
