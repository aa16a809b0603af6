"""The content vectors of a catalogue's rows, with an inverted index. Updated incrementally."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ctxrec.content import search
from ctxrec.content.batch import ContentBatch
from ctxrec.kernels.arrays import (
    Array,
    BoolArray,
    CSRMatrix,
    Float32Array,
    Int32Array,
    lengths_to_indptr,
    pad_array,
)
from ctxrec.kernels.parallel import get_scratch_buffer
from ctxrec.kernels.sparse import stack_rows, transpose

# A larger catalogue keeps its index, and its IDF, until this many rows have changed.
_MAX_REINDEXED_ENTRIES, _MAX_UNINDEXED_ROWS = 500_000, 1_000
_MEAN_SAMPLE_ROWS, _MEAN_SHRINKAGE = 2_000, 10
_NO_ROWS = np.empty(0, np.int32)
_EMPTY_MATRIX = CSRMatrix(np.zeros(1, np.int64), _NO_ROWS, np.empty(0, np.uint8))


@dataclass(frozen=True, eq=False)
class ItemContent:
    """Immutable. Row -1 stands for an item that is not in the catalogue, and has no content."""

    hashes: Int32Array = field(default_factory=_NO_ROWS.copy)
    """The sorted hashes of all terms."""
    term_ids: Int32Array = field(default_factory=_NO_ROWS.copy)
    """The column of each of `hashes`."""
    terms: CSRMatrix = _EMPTY_MATRIX
    """(rows, terms) uint8 weights."""
    embeddings: Array = field(default_factory=lambda: np.empty((0, 0), np.int8))
    """(rows, length) int8; zero for a row that has none."""
    inverse_norms: Float32Array = field(default_factory=lambda: np.empty(0, np.float32))
    """Of `embeddings`; 0 for a row that has none."""
    postings: CSRMatrix = _EMPTY_MATRIX
    """The transpose of `terms` when it was last indexed."""
    idf: Float32Array = field(default_factory=lambda: np.empty(0, np.float32))
    unindexed_rows: Int32Array = field(default_factory=_NO_ROWS.copy)
    """The rows that have changed since `postings`."""

    @property
    def embedding_length(self) -> int:
        return int(self.embeddings.shape[1])

    @cached_property
    def has_content(self) -> BoolArray:
        mask: BoolArray = (np.diff(self.terms.indptr) > 0) | (self.inverse_norms > 0)
        return mask

    def get_state(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> ItemContent:
        matrices: dict[str, Any] = {name: CSRMatrix(*state[name]) for name in ("terms", "postings")}
        return cls(**state | matrices)

    def with_changes(
        self, batch: ContentBatch, entries: Int32Array, rows: Int32Array, row_count: int
    ) -> ItemContent:
        """Returns the content with each of `rows` replaced by its entry of `batch`.

        Embeddings of a new length discard the old ones, so they can be replaced in several steps.
        """
        if not len(rows):
            return self
        content = self._replace_embeddings(batch, entries, rows, row_count)
        return content._replace_terms(batch, entries, rows, row_count)

    def compute_term_similarities(self, rows: Int32Array, other_rows: Int32Array) -> Float32Array:
        """Returns the (rows, other_rows) cosines of TF-IDF vectors."""
        heads = get_scratch_buffer("term_heads", len(self.idf), np.int32)
        return search.compute_cosines(self.terms, self.idf, rows, other_rows, heads)

    def get_term_vectors(self, rows: Int32Array) -> csr_array[Any]:
        """Returns the (rows, terms) TF-IDF vectors, of unit length."""
        indptr, indices, data = search.gather_vectors(self.terms, self.idf, rows)
        return csr_array((data, indices, indptr), (len(rows), len(self.idf)))

    def get_embeddings(self, rows: Int32Array) -> Float32Array:
        """Returns the rows' embeddings, centred on the catalogue's mean and of unit length."""
        return search.gather_embeddings(self.embeddings, self.inverse_norms, self._mean, rows)

    def find_similar_rows(
        self, rows: Int32Array, weights: Float32Array, row_weights: Float32Array, count: int
    ) -> Int32Array:
        """Returns up to `count` rows by terms and as many by embedding, near the sum of `rows`.

        Each similarity is multiplied by its entry of `row_weights`, where 0 excludes a row.
        """
        term_matches = search.search_terms(
            self.terms,
            self.postings,
            self.idf,
            self.unindexed_rows,
            rows,
            weights,
            row_weights,
            count,
            get_scratch_buffer("term_weights", len(self.idf), np.float32),
            get_scratch_buffer("row_sums", len(row_weights), np.float32),
        )
        if self.embedding_length and (query := weights @ self.get_embeddings(rows)).any():
            arguments = self.embeddings, self.inverse_norms, self._mean, query, row_weights, count
            return np.concatenate([term_matches, search.search_embeddings(*arguments)])
        return term_matches

    @cached_property
    def _mean(self) -> Float32Array:
        """Text models give all items a common direction, which would hide their differences."""
        rows = np.flatnonzero(self.inverse_norms)
        rows = rows[:: len(rows) // _MEAN_SAMPLE_ROWS + 1]
        total: Float32Array = self.inverse_norms[rows] @ self.embeddings[rows].astype(np.float32)
        return total / np.float32(len(rows) + _MEAN_SHRINKAGE)

    def _replace_embeddings(
        self, batch: ContentBatch, entries: Int32Array, rows: Int32Array, row_count: int
    ) -> ItemContent:
        inverse_norms = pad_array(self.inverse_norms, row_count).copy()
        inverse_norms[rows] = 0
        length = batch.embedding_length or self.embedding_length * bool(inverse_norms.any())
        if length != self.embedding_length:
            inverse_norms[:] = 0
        vectors = np.zeros((len(rows), length), np.int8)
        for index, entry in enumerate(entries.tolist() if batch.embeddings else ()):
            vectors[index] = batch.embeddings.get(entry, 0)
        norms = np.sqrt(np.einsum("rd,rd->r", vectors, vectors, dtype=np.float32))
        inverse_norms[rows] = (norms > 0) / np.maximum(norms, 1)
        has_same_shape = self.embeddings.shape == (row_count, length)
        if has_same_shape and np.array_equal(self.embeddings[rows], vectors):
            return self
        embeddings = np.zeros((row_count, length), np.int8)
        if length == self.embedding_length:
            embeddings[: len(self.embeddings)] = self.embeddings
        embeddings[rows] = vectors
        return replace(self, embeddings=embeddings, inverse_norms=inverse_norms)

    def _replace_terms(
        self, batch: ContentBatch, entries: Int32Array, rows: Int32Array, row_count: int
    ) -> ItemContent:
        chunks = batch.get_chunks()
        content = self._add_hashes(np.concatenate([hashes for hashes, _ in chunks]))
        for hashes, chunk in chunks:
            chunk.indices[:] = content.find_terms(hashes)[chunk.indices]
        new_terms = stack_rows([chunk for _, chunk in chunks])
        chunks.clear()
        has_same_rows = row_count == self.terms.row_count
        if has_same_rows and search.are_rows_equal(self.terms, rows, new_terms, entries):
            return self
        sources = np.full(row_count, -1, np.int32)
        sources[rows] = entries
        lengths = pad_array(np.diff(self.terms.indptr), row_count)
        lengths[rows] = np.diff(new_terms.indptr)[entries]
        terms = search.merge_rows(self.terms, new_terms, sources, lengths_to_indptr(lengths))
        del new_terms
        unindexed_rows = np.union1d(self.unindexed_rows, rows)
        content = replace(content, terms=terms, unindexed_rows=unindexed_rows)
        is_large = len(terms.indices) > _MAX_REINDEXED_ENTRIES
        if is_large and len(unindexed_rows) <= _MAX_UNINDEXED_ROWS:
            rare_term_idf = float(self.idf.max())
            return replace(content, idf=pad_array(self.idf, len(content.hashes), rare_term_idf))
        postings = transpose(terms, len(content.hashes))
        idf = np.log((1 + np.count_nonzero(lengths)) / (1 + np.diff(postings.indptr))) + 1
        return replace(
            content, postings=postings, idf=idf.astype(np.float32), unindexed_rows=_NO_ROWS
        )

    def find_terms(self, hashes: Int32Array) -> Int32Array:
        """Returns the column of each of `hashes`, or -1 for an unknown one."""
        if not len(self.hashes):
            return np.full(len(hashes), -1, np.int32)
        positions = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[positions] == hashes, self.term_ids[positions], np.int32(-1))

    def _add_hashes(self, hashes: Int32Array) -> ItemContent:
        hashes = np.sort(hashes)
        hashes = hashes[(np.diff(hashes, prepend=-1) > 0) & (self.find_terms(hashes) < 0)]
        positions = np.searchsorted(self.hashes, hashes)
        new_ids = np.arange(len(self.hashes), len(self.hashes) + len(hashes))
        return replace(
            self,
            hashes=np.insert(self.hashes, positions, hashes),
            term_ids=np.insert(self.term_ids, positions, new_ids),
        )
