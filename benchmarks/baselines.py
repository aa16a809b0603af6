"""Recall@10 of `auto`, `implicit`'s k-NN and ALS, and EASE, under the replay protocol.

Each baseline is reported at its best setting on the test cases, which favours the baselines.
"""

import argparse
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

import numpy as np
import pyarrow as pa
from implicit.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender, TFIDFRecommender
from implicit.utils import ParameterWarning
from scipy import linalg, sparse
from threadpoolctl import threadpool_limits

from benchmarks.replay import add_logs_argument, create_replay_split, get_cut_timestamp, read_logs
from ctxrec.config import AutoConfig
from ctxrec.data.interactions import Interactions
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.evaluation.external import Query, score_recommender
from ctxrec.evaluation.fold_runner import FoldRunner, RunSpec
from ctxrec.evaluation.splitting import Fold
from ctxrec.evaluation.statistics import ClusteredSample, Interval
from ctxrec.text import format_table

N = 10
EASE_MAX_ITEMS = 10_000
"""EASE inverts a dense item-item matrix, so it keeps only the most popular items."""


@dataclass
class MatrixRecommender(ABC):
    """Trains on the binary user-item matrix, whose columns are in descending popularity."""

    repeats: bool

    @abstractmethod
    def fit_matrix(self, matrix: sparse.csr_matrix) -> None: ...

    @abstractmethod
    def score_histories(self, histories: sparse.csr_matrix) -> np.ndarray:
        """Returns (queries, items) scores for the binary rows of `histories`."""

    def fit(self, events: pa.Table) -> None:
        counts = events.group_by("item_id").aggregate([([], "count_all")])
        counts = counts.sort_by([("count_all", "descending"), ("item_id", "ascending")])
        self.items = Vocabulary(counts["item_id"].to_pylist())
        users = events["user_id"].combine_chunks().dictionary_encode()
        self.fit_matrix(self._to_matrix(events, users.indices.to_numpy(), len(users.dictionary)))

    def rank(self, queries: Sequence[Query], n: int) -> Iterator[list[str]]:
        events = pa.concat_tables(query.history for query in queries)
        rows = np.repeat(np.arange(len(queries)), [len(query.history) for query in queries])
        histories = self._to_matrix(events, rows, len(queries))
        scores = self.score_histories(histories)
        if not self.repeats:
            scores[histories.nonzero()] = -np.inf
        for row in scores:
            # The stable sort breaks ties, and so fills short lists, by popularity.
            top_items = np.argsort(-row, kind="stable")[:n]
            yield [self.items[item] for item in top_items if row[item] > -np.inf]

    def _to_matrix(self, events: pa.Table, rows: np.ndarray, row_count: int) -> sparse.csr_matrix:
        columns = self.items.get_indices(events["item_id"].to_pylist())
        is_known = columns >= 0
        entries = np.ones(is_known.sum()), (rows[is_known], columns[is_known])
        return sparse.csr_matrix(entries, (row_count, len(self.items))).sign()


@dataclass
class ImplicitKnn(MatrixRecommender):
    model_class: type
    k: int

    def __str__(self) -> str:
        return f"{self.model_class.__name__}, k={self.k}"

    def fit_matrix(self, matrix: sparse.csr_matrix) -> None:
        self.model = self.model_class(K=self.k + 1)  # K includes the item itself
        self.model.fit(matrix, show_progress=False)

    def score_histories(self, histories: sparse.csr_matrix) -> np.ndarray:
        return (histories @ self.model.similarity).toarray()


@dataclass
class ImplicitAls(MatrixRecommender):
    factor_count: int

    def __str__(self) -> str:
        return f"factors={self.factor_count}"

    def fit_matrix(self, matrix: sparse.csr_matrix) -> None:
        with threadpool_limits(1, "blas"):  # implicit has its own threads
            self.model = AlternatingLeastSquares(
                self.factor_count, regularization=0.05, alpha=4, iterations=10, random_state=0
            )
            self.model.fit(matrix, show_progress=False)

    def score_histories(self, histories: sparse.csr_matrix) -> np.ndarray:
        user_factors = self.model.recalculate_user(np.arange(histories.shape[0]), histories)
        return user_factors @ self.model.item_factors.T


@dataclass
class Ease(MatrixRecommender):
    """The closed-form linear autoencoder of Steck 2019."""

    regularization: float

    def __str__(self) -> str:
        return f"regularization={self.regularization}"

    def fit_matrix(self, matrix: sparse.csr_matrix) -> None:
        matrix = matrix[:, :EASE_MAX_ITEMS].astype(np.float32)
        gram = (matrix.T @ matrix).toarray()
        gram[np.diag_indices_from(gram)] += self.regularization
        self.weights = linalg.inv(gram, overwrite_a=True)
        self.weights /= -self.weights.diagonal()
        np.fill_diagonal(self.weights, 0)

    def score_histories(self, histories: sparse.csr_matrix) -> np.ndarray:
        scores = histories[:, :EASE_MAX_ITEMS].astype(np.float32).toarray() @ self.weights
        return np.pad(scores, [(0, 0), (0, len(self.items) - len(self.weights))])


def list_baselines(repeats: bool) -> dict[str, list[MatrixRecommender]]:
    knn_classes = CosineRecommender, TFIDFRecommender, BM25Recommender
    return {
        "implicit k-NN": [
            ImplicitKnn(repeats, cls, k) for cls in knn_classes for k in (10, 50, 200)
        ],
        "implicit ALS": [ImplicitAls(repeats, factor_count) for factor_count in (16, 64)],
        "EASE": [Ease(repeats, regularization) for regularization in (50, 500)],
    }


def measure_log(log_name: str, log: Interactions, repeats: bool) -> float:
    """Prints a table for the log, and returns `auto`'s recall over the best baseline's."""
    cases = create_replay_split(log, repeats).cases
    runner = FoldRunner.from_fold(Fold(log.time < get_cut_timestamp(log), cases, left_out={}))
    specs = [RunSpec(AutoConfig(repeats=repeats))]
    [auto_result] = runner.score_batch(runner.fit_group(specs), specs, [N])
    auto_hits = (auto_result.rank > 0).astype(float)
    best_runs = []
    for name, recommenders in list_baselines(repeats).items():
        hits = [score_recommender(runner, name, each, [N]).rank > 0 for each in recommenders]
        best_index = np.argmax(np.mean(hits, axis=1))
        best_runs.append((f"{name} ({recommenders[best_index]})", hits[best_index].astype(float)))

    sample = ClusteredSample(cases.user)
    leads = sample.estimate_differences(auto_hits - hits for _, hits in best_runs)
    rows = [
        {
            "Model": label,
            f"Recall@{N}": format_interval(sample.estimate_mean(hits)),
            "Lead of auto": lead and format_interval(lead),
        }
        for (label, hits), lead in zip(
            [("auto", auto_hits), *best_runs], [None, *leads], strict=True
        )
    ]
    ratio = auto_hits.mean() / max(hits.mean() for _, hits in best_runs)
    print(
        f"{log_name}: {len(cases):,} cases; auto has {ratio:.2f} times the best baseline's recall"
    )
    print(format_table(rows, ""), end="\n\n", flush=True)
    return ratio


def format_interval(interval: Interval) -> str:
    return f"{interval.value:.4f} ({interval.low:.4f} to {interval.high:.4f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_logs_argument(parser)
    parser.add_argument("--repeats", action="store_true", help="allow seen items as targets")
    options = parser.parse_args()
    # implicit's k-NN models warn about the format of their own intermediate matrix.
    warnings.simplefilter("ignore", ParameterWarning)
    ratios = [measure_log(name, log, options.repeats) for name, log in read_logs(options.logs)]
    print(f"Geometric mean of the ratios: {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
