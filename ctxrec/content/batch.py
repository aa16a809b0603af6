"""Collects the content of changed items, without keeping the items in memory."""

import numpy as np

from ctxrec.content.tokenizer import format_document, tokenize_documents
from ctxrec.data.catalogue import Item
from ctxrec.errors import InputError
from ctxrec.kernels.arrays import Array, CSRMatrix, Int32Array

_CHUNK_CHARACTERS = 500_000


class ContentBatch:
    """Entries are numbered in the order in which they are added."""

    def __init__(self, empty_count: int) -> None:
        """The batch starts with `empty_count` entries that have no content."""
        self.embeddings: dict[int, Array] = {}
        """By entry: int8 vectors of equal length, each scaled to the type's range."""
        self.embedding_length = 0
        self._entry_count, self._character_count = empty_count, 0
        self._documents = [format_document(Item(item_id="-"))] * empty_count
        self._chunks: list[tuple[Int32Array, CSRMatrix]] = []

    def add(self, item: Item) -> None:
        """Raises InputError if the item's embedding differs in length from an earlier one."""
        if item.embedding:
            self._add_embedding(item.item_id, np.array(item.embedding))
        self._documents.append(format_document(item))
        self._entry_count += 1
        self._character_count += len(self._documents[-1])
        if self._character_count > _CHUNK_CHARACTERS:
            self._flush()

    def get_chunks(self) -> list[tuple[Int32Array, CSRMatrix]]:
        """Returns runs of entries: their sorted term hashes, and rows that index those."""
        self._flush()
        return self._chunks

    def _add_embedding(self, item_id: str, vector: Array) -> None:
        if self.embedding_length not in (0, len(vector)):
            raise InputError(
                f"the embedding of item {item_id!r} has length {len(vector)}, "
                f"but earlier items have length {self.embedding_length}"
            )
        self.embedding_length = len(vector)
        if magnitude := np.abs(vector).max():
            self.embeddings[self._entry_count] = np.rint(vector / magnitude * 127).astype(np.int8)

    def _flush(self) -> None:
        if self._documents:
            terms = tokenize_documents(self._documents)
            hashes, indices = np.unique(terms.indices, return_inverse=True)
            self._chunks.append((hashes, terms._replace(indices=indices.astype(np.int32))))
            self._documents, self._character_count = [], 0
