"""The sparse item vectors by which `diversity` compares items."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array, hstack

from ctxrec.content.alignment import AlignedContent
from ctxrec.kernels.arrays import BoolArray, CSRMatrix, lengths_to_indptr, pad_array
from ctxrec.kernels.sparse import truncate_rows
from ctxrec.kinds.tables import LazyKindTables
from ctxrec.ranking.catalogue_index import CATEGORY_COLUMN, Catalogue

# An embedding is hashed into one feature per band, by the signs of random projections.
_BANDS, _BITS_PER_BAND, _CHUNK_ROWS = 32, 4, 10_000
_MAX_COMPLEMENTS = 16


def build_item_vectors(
    catalogue: Catalogue, aligned: AlignedContent, lazy_tables: LazyKindTables
) -> CSRMatrix:
    """Returns unit vectors, in which an item's categories, terms and embedding weigh the same.

    An item with none of them is represented by itself and the items that it is bought with.
    """
    rows = aligned.row_by_item[:-1]
    indptr, indices, _ = catalogue.get_value_matrix(CATEGORY_COLUMN, aligned.item_by_row, len(rows))
    shape = len(rows), int(indices.max(initial=0)) + 1
    parts = [
        csr_array((np.ones(len(indices), np.float32), indices, indptr), shape),
        aligned.content.get_term_vectors(rows),
    ]
    if aligned.content.embedding_length:
        parts.append(_hash_embeddings(aligned))
    if (rows < 0).any() and (tables := lazy_tables.tables):
        parts.append(_get_behaviour_vectors(tables.complements, rows < 0))
    vectors = _normalize_rows(hstack([_normalize_rows(part) for part in parts], format="csr"))
    return CSRMatrix(
        vectors.indptr.astype(np.int64),
        vectors.indices.astype(np.int32, copy=False),
        vectors.data.astype(np.float32, copy=False),
    )


def _hash_embeddings(aligned: AlignedContent) -> csr_array[Any]:
    content, rows = aligned.content, aligned.row_by_item[:-1]
    has_embedding = (rows >= 0) & (content.inverse_norms[rows] > 0)
    shape = content.embedding_length, _BANDS * _BITS_PER_BAND
    planes, rows = np.random.default_rng(0).standard_normal(shape, np.float32), rows[has_embedding]
    codes = np.empty((len(rows), _BANDS), np.int32)
    for start in range(0, len(rows), _CHUNK_ROWS):
        signs = content.get_embeddings(rows[start : start + _CHUNK_ROWS]) @ planes > 0
        bits = signs.reshape(-1, _BANDS, _BITS_PER_BAND)
        codes[start : start + _CHUNK_ROWS] = np.packbits(bits, -1, bitorder="little")[..., 0]
    indices = (codes + (np.arange(_BANDS) << _BITS_PER_BAND)).ravel()
    entries = np.ones(len(indices), np.float32), indices, lengths_to_indptr(has_embedding * _BANDS)
    return csr_array(entries, (len(has_embedding), _BANDS << _BITS_PER_BAND))


def _get_behaviour_vectors(complements: CSRMatrix, mask: BoolArray) -> csr_array[Any]:
    """The rows outside `mask` are empty."""
    indptr, indices, data = truncate_rows(complements, _MAX_COMPLEMENTS)
    indptr = pad_array(indptr, len(mask) + 1, len(indices))
    neighbours = _normalize_rows(csr_array((data, indices, indptr), (len(mask), len(mask))))
    with_self = neighbours + 0.5 * eye_array(len(mask), dtype=np.float32)
    vectors: csr_array[Any] = diags_array(mask.astype(np.float32)) @ with_self
    return vectors


def _normalize_rows(matrix: csr_array[Any]) -> csr_array[Any]:
    norms = np.sqrt(matrix.power(2).sum(axis=1)).clip(1e-30)
    data = matrix.data / np.repeat(norms, np.diff(matrix.indptr))
    return csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
