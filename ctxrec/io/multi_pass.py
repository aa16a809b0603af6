"""Views of a table for reading it several times, while parsing it as rarely as possible."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain

from ctxrec.io.formats.table import Chunk, Table, TableView


class PeekedTable(TableView):
    """Reads `first_chunk` ahead, for schema inference. The next pass continues from there."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._remaining_chunks = table.iter_chunks()
        self.first_chunk = next(self._remaining_chunks, None)

    def iter_chunks(self) -> Iterator[Chunk]:
        if self.first_chunk is None:
            return self._table.iter_chunks()
        chunks = chain(iter([self.first_chunk]), self._remaining_chunks)
        self.first_chunk, self._remaining_chunks = None, iter(())
        return chunks


class MultiPassTable(TableView):
    """Serves any number of preliminary passes (`iter_chunks`), then a final one (`consume_chunks`).

    Args:
        table: The table to read.
        normalize_ids: Transforms the chunks of one pass.
        max_cache_bytes: If the chunks of a preliminary pass fit in this size, later passes reuse
            them instead of parsing the source again.
    """

    def __init__(
        self,
        table: Table,
        normalize_ids: Callable[[Iterator[Chunk]], Iterator[Chunk]],
        max_cache_bytes: int,
    ) -> None:
        super().__init__(table)
        self._normalize_ids = normalize_ids
        self._max_cache_bytes = max_cache_bytes
        self._cache: deque[Chunk] | None = None

    def iter_chunks(self) -> Iterator[Chunk]:
        if self._cache is not None:
            yield from list(self._cache)
            return
        cache: deque[Chunk] | None = deque()
        byte_count = 0
        for chunk in self._normalize_ids(self._table.iter_chunks()):
            byte_count += sum(column.nbytes for column in chunk.columns.values())
            # The size is extrapolated, so that a large source is not buffered in vain. JSON values
            # are Python objects, many times larger than their columns.
            if chunk.json_values or byte_count > self._max_cache_bytes * chunk.progress:
                cache = None
            elif cache is not None:
                cache.append(chunk)
            yield chunk
        self._cache = cache

    def consume_chunks(self) -> Iterator[Chunk]:
        """Yields every chunk, and releases each cached one as it goes."""
        cache, self._cache, self._max_cache_bytes = self._cache, None, 0
        if cache is None:
            yield from self._normalize_ids(self._table.iter_chunks())
        while cache:
            yield cache.popleft()
