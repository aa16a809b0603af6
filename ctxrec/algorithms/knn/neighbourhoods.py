"""The two base k-NN models.

Each is fitted on a user-item matrix R, and scores history vectors h.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctxrec.algorithms.base import NeighbourSearch, State
from ctxrec.config import ItemKnnConfig, UserKnnConfig
from ctxrec.kernels.arrays import CSRMatrix, Float64Array, Int32Array, expand_row_indices
from ctxrec.kernels.cosine import compute_top_k_cosines
from ctxrec.kernels.sparse import (
    compute_inverse_norms,
    extract_dense_block,
    filter_entries,
    multiply,
    normalize_rows,
    scale_columns,
    transpose,
    truncate_rows,
)
from ctxrec.kernels.top_k_product import multiply_top_k
from ctxrec.partitions.base import Partitions

MAX_ITEMS_PER_USER = 10_000
"""A user's item pairs grow quadratically, so only their newest items form pairs."""


@dataclass(frozen=True, eq=False)
class ItemNeighbourhood:
    """score(i) = sum over j of h[j] * S[j, i], where row j of S holds j's k highest cosines."""

    config: ItemKnnConfig
    cosines: CSRMatrix

    @classmethod
    def fit(
        cls, config: ItemKnnConfig, matrices: Partitions[CSRMatrix], item_count: int
    ) -> ItemNeighbourhood:
        matrices = matrices.map(_prepare_matrix, config.binary)
        return cls(config, compute_top_k_cosines(matrices, item_count, config.k))

    @cached_property
    def table(self) -> CSRMatrix:
        table = truncate_rows(self.cosines, self.config.k)
        values = table.data.astype(np.float64)
        if self.config.normalize:
            values *= compute_inverse_norms(table)[expand_row_indices(table.indptr)]
        return table._replace(data=values)

    def score(self, histories: CSRMatrix, users: Int32Array) -> CSRMatrix:
        return multiply(histories, self.table, self.cosines.row_count)

    def attribute(self, history: CSRMatrix, user: Int32Array, items: Int32Array) -> Float64Array:
        """Returns (history entries, items): each entry's contribution to each score."""
        similarities = extract_dense_block(self.table, history.indices, items)
        contributions: Float64Array = history.data[:, None] * similarities
        return contributions

    def get_state(self) -> State:
        return {"cosines": list(self.cosines)}

    @classmethod
    def from_state(cls, config: ItemKnnConfig, state: State) -> ItemNeighbourhood:
        return cls(config, CSRMatrix(*state["cosines"]))


@dataclass(frozen=True, eq=False)
class UserNeighbourhood:
    """score(i) = the cosine-weighted mean of R[v, i] over the k other users v nearest to h."""

    config: UserKnnConfig
    user_indices: Int32Array
    """The users that have a row here, ascending."""
    by_user: CSRMatrix
    by_item: CSRMatrix
    """The transpose, with each user scaled to length 1."""
    inverse_norms: Float64Array
    shared_search: NeighbourSearch | None = None
    """In a grid, the cached search of the config with the largest `k`."""

    @classmethod
    def fit(
        cls, config: UserKnnConfig, matrices: Partitions[CSRMatrix], item_count: int
    ) -> UserNeighbourhood:
        """`matrices` has one partition, because the model stores the whole matrix."""
        matrix = matrices.get(0)
        user_indices = np.flatnonzero(np.diff(matrix.indptr)).astype(np.int32)
        matrix = matrix._replace(indptr=np.append(matrix.indptr[user_indices], matrix.indptr[-1]))
        by_item, scale = transpose(matrix, item_count), compute_inverse_norms(matrix)
        scale_columns(by_item, scale)
        return cls(config, user_indices, matrix, by_item, scale)

    def find_neighbours(self, histories: CSRMatrix, users: Int32Array) -> CSRMatrix:
        """Returns (queries, rows of R), nearest first, with values proportional to the cosine."""
        if self.shared_search:
            return truncate_rows(self.shared_search(histories, users), self.config.k)
        user_rows = np.searchsorted(self.user_indices, users).astype(np.int32)
        if len(self.user_indices):
            user_rows[self.user_indices.take(user_rows, mode="clip") != users] = -1
        return multiply_top_k(
            histories, self.by_item, len(self.user_indices), user_rows, self.config.k
        )

    def score(self, histories: CSRMatrix, users: Int32Array) -> CSRMatrix:
        weights = normalize_rows(self.find_neighbours(histories, users))
        return multiply(weights, self.by_user, self.by_item.row_count)

    def attribute(self, history: CSRMatrix, user: Int32Array, items: Int32Array) -> Float64Array:
        """Returns (history entries, items), splitting each neighbour's part over common items."""
        _, rows, similarity = self.find_neighbours(history, user)
        overlap = extract_dense_block(self.by_user, rows, history.indices)
        overlap *= self.inverse_norms[rows, None]
        ratings = extract_dense_block(self.by_user, rows, items) / (similarity.sum() or 1)
        contributions: Float64Array = (overlap * history.data).T @ ratings
        return contributions

    def get_state(self) -> State:
        return {
            "members": self.user_indices,
            "by_user": list(self.by_user),
            "by_item": list(self.by_item),
            "inverse_length": self.inverse_norms,
        }

    @classmethod
    def from_state(cls, config: UserKnnConfig, state: State) -> UserNeighbourhood:
        by_user, by_item = CSRMatrix(*state["by_user"]), CSRMatrix(*state["by_item"])
        return cls(config, state["members"], by_user, by_item, state["inverse_length"])


def _prepare_matrix(matrix: CSRMatrix, is_binary: bool) -> CSRMatrix:
    """Keeps each user's newest MAX_ITEMS_PER_USER items."""
    if is_binary:
        matrix = matrix._replace(data=np.ones_like(matrix.data))
    lengths = np.diff(matrix.indptr)
    if lengths.max(initial=0) <= MAX_ITEMS_PER_USER:
        return matrix
    mask = np.ones(len(matrix.indices), np.bool_)
    for user in np.flatnonzero(lengths > MAX_ITEMS_PER_USER):
        mask[matrix.indptr[user] : matrix.indptr[user + 1] - MAX_ITEMS_PER_USER] = False
    return filter_entries(matrix, mask)
