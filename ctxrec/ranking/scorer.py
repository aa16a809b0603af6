"""The interface through which the ranking path calls an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ctxrec.config import BaseConfig, Repeats
from ctxrec.kernels.arrays import BoolArray, CSRMatrix, Int32Array
from ctxrec.kernels.selection import CompiledRules
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.request import Reason

ItemIds = Sequence[str] | Mapping[int, str]


class Scorer(ABC):
    """Scores histories. The ranker applies filters, selects the top n and adds the fill."""

    min_score: ClassVar[float] = 0.0
    """Only scores above this are recommended."""
    scores_by_popularity: ClassVar[bool] = False
    """Whether the order of the popular fill is the model's own ranking."""

    @abstractmethod
    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        """Returns (queries, items) scores. A scorer may prune by `rules` and `depth`."""

    @abstractmethod
    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        """Returns the reasons that sum to the score of each of `items`, for a batch of one."""

    @property
    def required_columns(self) -> frozenset[str]:
        """The optional history columns that scoring needs: `rating` and `context.KEY`."""
        return frozenset()

    @property
    def tie_order(self) -> Int32Array | None:
        """All scorable items in tie-breaking order, or None to break ties by popularity."""
        return None

    def get_repeats(self, config: BaseConfig) -> Repeats:
        """Returns the rule for seen items; by default, that of `config`."""
        return config.repeats

    def get_cold_start_mask(self, histories: Histories) -> BoolArray | None:
        """Returns which queries' scores ignore their history, and so count as popular fill."""
        return None


@dataclass(frozen=True, eq=False)
class ScorerWrapper(Scorer):
    """Adjusts the scores of `scorer`, whose input columns and rules it keeps."""

    scorer: Scorer

    @property
    def required_columns(self) -> frozenset[str]:
        return self.scorer.required_columns

    def get_repeats(self, config: BaseConfig) -> Repeats:
        return self.scorer.get_repeats(config)

    def get_cold_start_mask(self, histories: Histories) -> BoolArray | None:
        return self.scorer.get_cold_start_mask(histories)
