"""The base class of algorithms: fitting, storage, and hooks for evaluation and the service."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from ctxrec.config import ModelConfig, Repeats
from ctxrec.content.alignment import AlignedContent
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.data.profile import DataProfile
from ctxrec.data.users import UserAttributes
from ctxrec.kernels.arrays import CSRMatrix, Float64Array, Int32Array
from ctxrec.progress import Progress
from ctxrec.ranking.catalogue_index import Catalogue
from ctxrec.ranking.scorer import Scorer

State = dict[str, Any]
"""Nested dicts and lists of arrays and JSON values: the form in which a model is stored."""
NeighbourSearch = Callable[[CSRMatrix, Int32Array], CSRMatrix]
"""Maps query vectors and each query's own user index to their neighbours, nearest first."""
BASE = "base"
"""The name of the baseline that is the same config without context."""


class Similarity(NamedTuple):
    """The similarity `matrix` between the context values `labels`."""

    labels: list[str]
    matrix: Float64Array


class SearchCache:
    """Memoizes neighbour searches, so that the configs of a grid can share them."""

    def __init__(self) -> None:
        self.neighbours_per_query = 0
        self._results: dict[tuple[NeighbourSearch, bytes], CSRMatrix] = {}

    def wrap(self, search: NeighbourSearch, k: int) -> NeighbourSearch:
        """Returns the memoized `search`, which finds `k` neighbours per query."""
        self.neighbours_per_query += k

        def search_cached(vectors: CSRMatrix, users: Int32Array) -> CSRMatrix:
            digest = hashlib.sha256()
            for array in (*vectors, users):
                digest.update(array.tobytes())
            if (key := (search, digest.digest())) not in self._results:
                self._results[key] = search(vectors, users)
            return self._results[key]

        return search_cached

    def clear(self) -> None:
        self._results.clear()


class Algorithm(Scorer):
    """An immutable fitted scorer. Each `config` is of the class that the registry maps to it."""

    supports_warm_start: ClassVar[bool] = False
    """Whether `fit` reuses trained weights of `previous`."""
    uses_attributes: ClassVar[bool] = False
    """Whether it learns from items' content and users' attributes."""
    supports_partitions: ClassVar[bool] = True
    """Whether `fit` reads a log one partition at a time, rather than loading all of it."""
    fit_cost: ClassVar[int] = 2
    """For progress bars: the time of a fit, in units of scoring one evaluation run."""

    @classmethod
    @abstractmethod
    def fit(cls, config: Any, log: Log, previous: Self | None, progress: Progress) -> Self:
        """Fits on all events, negative ones included. `previous` has the same config."""

    @classmethod
    def fit_preliminary(
        cls, config: Any, log: Log, previous: Self | None, progress: Progress
    ) -> Self:
        """Like `fit`, but may trade accuracy for speed."""
        return cls.fit(config, log, previous, progress)

    @abstractmethod
    def get_state(self) -> State:
        """Returns what `from_state` needs besides the config."""

    @classmethod
    @abstractmethod
    def from_state(cls, config: Any, state: State) -> Self: ...

    def partial_fit(self, recent: Interactions) -> Self:
        """Returns the scorer updated with events after its fit; by default, unchanged."""
        return self

    def fit_content(self, log: Log, content: AlignedContent, previous: Self | None) -> Self:
        """Returns the scorer with what it learns from items' content, unless it has that."""
        return self

    def fit_users(self, log: Log, users: Mapping[str, UserAttributes]) -> Self:
        """Returns the scorer with what it learns from users' attributes."""
        return self

    def with_content(self, content: AlignedContent) -> Scorer:
        """Returns the scorer that serves with a catalogue's `content`."""
        return self

    @property
    def uses_user_attributes(self) -> bool:
        """Whether a request's `user_attributes` can change its scores."""
        return False

    def get_summary(self) -> dict[str, Any]:
        """Returns the statistics of the fit, as JSON."""
        return {}

    def get_context_similarity(self) -> Similarity | None:
        """Returns the matrix between contexts, for a segmented model."""
        return None

    @classmethod
    def get_popularity_half_life(cls, config: Any) -> float | None:
        """Returns the half-life in days of the popularity that the model keeps, if it decays."""
        return None

    @classmethod
    def resolve_repeats(cls, config: Any, log: Log) -> Repeats:
        """Returns the rule for seen items that a fit on `log` would have."""
        repeats: Repeats = config.repeats
        return repeats

    @classmethod
    def validate_data(cls, config: Any, profile: DataProfile) -> None:
        """Raises InputError if the data lacks an input of `config`."""

    @classmethod
    def validate_catalogue(cls, config: Any, catalogue: Catalogue | None) -> None:
        """Raises InputError if the catalogue lacks an input of `config`."""

    @classmethod
    def get_baseline_configs(cls, config: Any, profile: DataProfile) -> Mapping[str, ModelConfig]:
        """Returns the configs that an evaluation compares `config` with: BASE and any controls."""
        return {}

    @classmethod
    def get_fit_key(cls, config: Any) -> Hashable:
        """Configs with equal keys are served by one fit, of the one with the largest `k`."""
        key: str = config.model_dump_json(exclude={"fill"})
        return key

    @classmethod
    def get_search_key(cls, config: Any) -> Hashable:
        """Configs with equal fit keys and search keys are scored together."""
        key: str = config.model_dump_json()
        return key

    def with_configs(
        self, configs: Sequence[Any], training: Interactions, cache: SearchCache
    ) -> list[Self]:
        """Returns a scorer for each of `configs`, which have this one's fit key."""
        return [self] * len(configs)


def select_largest_k[Config](configs: Sequence[Config]) -> Config:
    """Returns the config whose neighbours include those of the others."""
    return max(configs, key=lambda config: getattr(config, "k", 0))
