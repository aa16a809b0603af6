"""Item k-NN fitting and batch scoring, compared with the fastest equivalent libraries."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import similaripy
from implicit.nearest_neighbours import CosineRecommender
from scipy.sparse import csr_matrix, identity
from sparse_dot_topn import sp_matmul_topn

import ctxrec
from benchmarks.harness import (
    PeakMemory,
    create_argument_parser,
    create_timer,
    load_selected_logs,
    measure_interleaved,
    print_header,
    print_measurement,
    print_ratio,
)
from ctxrec.data.interactions import Interactions
from ctxrec.kernels.parallel import THREAD_COUNT

N = 10
USER_NEIGHBOURS = 25
# OpenMP's threads spin after a call, and would take a core from whichever library runs next.
PAUSE_SECONDS = 0.05
LARGE_LOG_EVENTS = 10_000_000
# These cap the user samples, so that the slowest library runs for seconds.
ITEM_KNN_USERS = 50_000
USER_KNN_OPERATIONS = 300_000_000


def build_matrix(log: Interactions) -> csr_matrix:
    """Returns the user-item matrix. Baselines are timed without this step, and ctxrec with it."""
    shape = len(log.users), log.item_count
    return csr_matrix((np.ones(len(log), np.float32), (log.user, log.item)), shape)


def normalize_rows(matrix: csr_matrix) -> csr_matrix:
    lengths = np.diff(matrix.indptr)
    norms = np.sqrt(np.add.reduceat(matrix.data**2, matrix.indptr[:-1]))
    return csr_matrix((matrix.data / norms.repeat(lengths), matrix.indices, matrix.indptr))


def fit_implicit(matrix: csr_matrix, k: int) -> CosineRecommender:
    model = CosineRecommender(K=k + 1, num_threads=THREAD_COUNT)  # K includes the item itself
    with warnings.catch_warnings(action="ignore"):  # implicit's matrix conversion
        model.fit(matrix, show_progress=False)
    return model


def fit_similaripy(matrix: csr_matrix, k: int) -> csr_matrix:
    options = {"verbose": False, "format_output": "csr", "num_threads": THREAD_COUNT}
    return similaripy.cosine(matrix.T, k=k + 1, **options)


def fit_sparse_dot_topn(matrix: csr_matrix, k: int) -> csr_matrix:
    items = normalize_rows(matrix.T.tocsr())
    return sp_matmul_topn(items, items.T.tocsr(), top_n=k + 1, n_threads=THREAD_COUNT)


def compare_with_fastest(
    label: str,
    log_name: str,
    run_ctxrec: Callable[[], object],
    baselines: dict[str, Callable],
    repeats: int,
) -> None:
    def measure_after_pause(run: Callable[[], object]) -> float:
        time.sleep(PAUSE_SECONDS)
        return create_timer(run)()

    runs = {"ctxrec": run_ctxrec, **baselines}
    measurements = {library: partial(measure_after_pause, run) for library, run in runs.items()}
    seconds = measure_interleaved(measurements, repeats)
    fastest = min(baselines, key=seconds.__getitem__)
    print_ratio(label, log_name, seconds["ctxrec"], seconds[fastest], fastest, 2)


def benchmark_build(
    log_name: str, log: Interactions, matrix: csr_matrix, k: int, repeats: int
) -> None:
    run_ctxrec = partial(ctxrec.fit, {"algorithm": "item_knn", "k": k}, log)
    baselines = {
        "implicit": partial(fit_implicit, matrix, k),
        "similaripy": partial(fit_similaripy, matrix, k),
        "sparse_dot_topn": partial(fit_sparse_dot_topn, matrix, k),
    }
    compare_with_fastest(f"item_knn build, k = {k}", log_name, run_ctxrec, baselines, repeats)


def benchmark_build_memory(log_name: str, log: Interactions) -> None:
    """Prints the peak memory of the whole process, including the log."""
    for algorithm in ("item_knn", "user_knn"):
        with PeakMemory() as peak:
            ctxrec.fit({"algorithm": algorithm}, log)
        print_measurement(f"{algorithm} build, peak memory", log_name, peak.bytes / 2**30, "GB", 3)


def sample_users(log: Interactions, count: int) -> tuple[np.ndarray, list[str]]:
    users = np.sort(np.random.default_rng(0).permutation(len(log.users))[:count])
    return users, [log.users[user] for user in users]


def benchmark_item_knn_scoring(
    log_name: str, log: Interactions, matrix: csr_matrix, k: int, repeats: int
) -> None:
    users, user_ids = sample_users(log, ITEM_KNN_USERS)
    model, baseline = ctxrec.fit({"algorithm": "item_knn", "k": k}, log), fit_implicit(matrix, k)
    baselines = {
        "implicit": partial(baseline.recommend, users, matrix[users].astype(np.float64), N)
    }
    label = f"item_knn, {len(users):,} users, k = {k}"
    compare_with_fastest(
        label, log_name, partial(model.recommend_many, user_ids, N), baselines, repeats
    )


def score_user_knn_with_scipy(
    matrix: csr_matrix, normalized_transpose: csr_matrix, users: np.ndarray
) -> csr_matrix:
    """Vectorized user k-NN, with multithreaded sparse_dot_topn for both top-k products."""
    histories = matrix[users]
    neighbours = sp_matmul_topn(
        histories, normalized_transpose, top_n=USER_NEIGHBOURS + 1, n_threads=THREAD_COUNT
    )
    neighbours.data[neighbours.indices == users.repeat(np.diff(neighbours.indptr))] = 0
    scores = neighbours @ matrix
    unseen = scores - scores.multiply(histories > 0)
    identity_matrix = identity(matrix.shape[1], np.float32, "csr")
    return sp_matmul_topn(unseen, identity_matrix, top_n=N, sort=True, n_threads=THREAD_COUNT)


def benchmark_user_knn_scoring(
    log_name: str, log: Interactions, matrix: csr_matrix, repeats: int
) -> None:
    operations_per_user = (np.bincount(matrix.indices).astype(float) ** 2).sum() / len(log.users)
    users, user_ids = sample_users(
        log, max(200, min(int(USER_KNN_OPERATIONS / operations_per_user), 20_000))
    )
    model = ctxrec.fit({"algorithm": "user_knn", "k": USER_NEIGHBOURS}, log)
    baseline = partial(score_user_knn_with_scipy, matrix, normalize_rows(matrix).T.tocsr(), users)
    label = f"user_knn, {len(users):,} users"
    compare_with_fastest(
        label,
        log_name,
        partial(model.recommend_many, user_ids, N),
        {"SciPy, top-n": baseline},
        repeats,
    )


def main() -> None:
    benchmarks = ["memory", "build", "item_knn", "user_knn"]
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    parser.add_argument("--k", nargs="+", type=int, default=[10], help="item k-NN neighbours")
    options = parser.parse_args()
    print_header()
    for log_name, log in load_selected_logs(options):
        if "memory" in options.only and len(log) >= LARGE_LOG_EVENTS:
            benchmark_build_memory(log_name, log)
        matrix = build_matrix(log)
        for k in options.k:
            if "build" in options.only:
                benchmark_build(log_name, log, matrix, k, options.repeats)
            if "item_knn" in options.only:
                benchmark_item_knn_scoring(log_name, log, matrix, k, options.repeats)
        if "user_knn" in options.only:
            benchmark_user_knn_scoring(log_name, log, matrix, options.repeats)


if __name__ == "__main__":
    main()
