"""Item k-NN scores: score(i) = sum over history items j of weighting[j] * similarity[j, i]."""

from collections.abc import Callable, Sequence

import numpy as np

from ctxrec.algorithms.auto.cooccurrences import SIMILARITIES
from ctxrec.algorithms.auto.features.base import (
    Attribution,
    ExplainedQuery,
    FeatureOutput,
    QueryBatch,
    compress,
    count_candidates,
    normalize_columns,
    set_positions,
)
from ctxrec.algorithms.auto.history_weights import (
    SHORT_TERM_ITEMS,
    UNIFORM,
    WEIGHTINGS,
    HistoryWeights,
    get_neighbour_range,
)
from ctxrec.algorithms.auto.neighbour_table import MAX_NEIGHBOURS, NeighbourTable
from ctxrec.kernels.arrays import Float64Array, Int32Array, expand_row_indices, lengths_to_indptr
from ctxrec.kernels.jit import kernel, u32, u64
from ctxrec.kernels.parallel import get_scratch_buffer

_TEN = np.float32(10)


class KnnScores:
    """One feature per (weighting, similarity) pair, then `support` and `is_linked`.

    `support` is the fraction of history items that have the candidate as a neighbour. `is_linked`
    is 1 if that is positive, or if the candidate is in the history. The `short_term` scores use
    only the newest SHORT_TERM_ITEMS of a history.
    """

    def __init__(
        self,
        prefix: str,
        short_term: Sequence[tuple[int, int]],
        long_term: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.pairs = [*short_term, *long_term]
        names = [
            f"{WEIGHTINGS[weighting]}.{SIMILARITIES[column]}" for weighting, column in self.pairs
        ]
        self.names = [f"{prefix}.{name}" for name in (*names, "support", "is_linked")]
        self._kernel = _create_kernel(prefix, self.pairs, len(short_term))

    def compute(
        self,
        table: NeighbourTable,
        batch: QueryBatch,
        candidates: Int32Array,
        output: FeatureOutput,
    ) -> None:
        positions = get_scratch_buffer("positions", batch.item_count, np.int32)
        self._kernel(table, batch.history, candidates, positions, output)

    def attribute(
        self, table: NeighbourTable, query: ExplainedQuery, attributions: Float64Array
    ) -> Attribution:
        """Splits each score's attribution in proportion to the terms of its sum."""
        items, last_row, score_count = query.items, len(table.indptr) - 1, len(self.pairs)
        weightings, similarities = np.array(self.pairs).T
        rows = np.minimum(query.history_items, last_row)
        start, stop = table.indptr[rows], table.indptr[np.minimum(rows + 1, last_row)]
        indptr = lengths_to_indptr(stop - start)
        source = expand_row_indices(indptr)
        entry = np.arange(indptr[-1]) + (start - indptr[:-1])[source]
        positions = np.full(query.batch.item_count, -1)
        positions[items] = np.arange(len(items))
        is_linked = positions[table.item[entry]] >= 0
        source, entry = source[is_linked], entry[is_linked]
        position = positions[table.item[entry]]
        terms = query.batch.history.values[source][:, weightings].astype(np.float64)
        terms *= table.codebook[similarities, table.level[entry][:, similarities]]
        totals = np.zeros((len(items), score_count))
        np.add.at(totals, position, terms)
        fractions = terms / np.maximum(totals[position], 1e-300)
        result = np.zeros((len(rows), len(items)))
        result[source, position] = (fractions * attributions[:score_count].T[position]).sum(axis=1)
        return Attribution(
            result + normalize_columns(result) * attributions[score_count:].sum(axis=0)
        )


def _create_kernel(
    prefix: str, pairs: list[tuple[int, int]], short_term_count: int
) -> Callable[..., None]:
    """Compiles `pairs` in as constants, so that the loops over them are unrolled."""
    weightings, similarities = (np.array(column) for column in zip(*pairs, strict=True))
    score_count, has_long_term = len(pairs), len(pairs) > short_term_count
    support_row, is_linked_row = score_count, score_count + 1

    def compute_knn_scores(
        table: NeighbourTable,
        history: HistoryWeights,
        candidates: Int32Array,
        positions: Int32Array,
        output: FeatureOutput,
    ) -> None:
        """`candidates` is (queries, candidates), and `positions` (items,) a scratch buffer."""
        width, level, codebook = candidates.shape[1], table.level, table.codebook
        hits = np.empty(MAX_NEIGHBOURS + 1, np.int64)
        # A short-term item's similarities to the candidates. It adds to every score, and has many
        # of them as neighbours, so vectorized loops over these rows are faster than scattered sums.
        dense = np.zeros((len(SIMILARITIES), width), np.float32)
        for query in range(len(candidates)):
            items = candidates[query, : count_candidates(candidates, query)]
            features = output.features[query, output.offset :]
            set_positions(positions, items, True)
            for entry in range(history.indptr[query], history.indptr[query + 1]):
                is_short_term = entry - history.indptr[query] < SHORT_TERM_ITEMS
                if not (is_short_term or has_long_term):
                    break
                start, stop = get_neighbour_range(table.indptr, history, query, entry)
                hit_count, weights = 0, history.values[entry]
                for link in range(u64(start), u64(stop)):
                    hits[u64(hit_count)] = link
                    hit_count += positions[u32(table.item[link])] != 0
                for hit in range(hit_count):
                    link = u64(hits[hit])
                    index = u32(positions[u32(table.item[link])] - 1)
                    features[support_row, index] += weights[UNIFORM]
                    if is_short_term:
                        for column in range(len(SIMILARITIES)):
                            dense[column, index] = codebook[column, level[link, column]]
                    else:
                        for score in range(short_term_count, score_count):
                            column, weight = similarities[score], weights[weightings[score]]
                            features[score, index] += weight * codebook[column, level[link, column]]
                if is_short_term and hit_count:
                    for score in range(score_count):
                        feature, weight = features[score], weights[weightings[score]]
                        row = dense[similarities[score]]
                        for candidate in range(width):
                            feature[candidate] += weight * row[candidate]
                    dense.fill(0)
                if positions[history.item[entry]]:
                    features[is_linked_row, positions[history.item[entry]] - 1] = 1
            linked_width = 0
            for candidate in range(width):
                if features[support_row, candidate] > 0:
                    features[is_linked_row, candidate], linked_width = 1, candidate + 1
            # Rounded up, so that the vectorized loop leaves no scalar remainder.
            linked_width = min(-(-linked_width // 32) * 32, width)
            for score in range(score_count + 1):
                feature = features[score]
                for candidate in range(linked_width):
                    feature[candidate] = compress(_TEN * feature[candidate])
            set_positions(positions, items, False)

    compute_knn_scores.__qualname__ += f"_{prefix}"  # a cache file of its own
    return kernel(compute_knn_scores)
