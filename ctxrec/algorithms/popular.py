"""`popular`: score(i) = sum of weight * 0.5^(age / half-life) over the events on i."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from ctxrec.algorithms.base import BASE, Algorithm, State
from ctxrec.config import ModelConfig, PopularConfig
from ctxrec.data.partitioned import Log
from ctxrec.data.profile import DataProfile
from ctxrec.kernels.arrays import CSRMatrix, Int32Array
from ctxrec.kernels.selection import CompiledRules
from ctxrec.progress import Progress
from ctxrec.ranking.histories import Histories
from ctxrec.ranking.request import Reason
from ctxrec.ranking.scorer import ItemIds


class Popular(Algorithm):
    """Scores nothing itself: it ranks by the popularity that every model keeps for its fill."""

    scores_by_popularity = True

    @classmethod
    def fit(
        cls,
        config: PopularConfig,
        log: Log,
        previous: Self | None,
        progress: Progress,
    ) -> Self:
        return cls()

    @classmethod
    def get_popularity_half_life(cls, config: PopularConfig) -> float | None:
        return config.half_life_days

    @classmethod
    def get_baseline_configs(
        cls, config: PopularConfig, profile: DataProfile
    ) -> Mapping[str, ModelConfig]:
        return {BASE: config.model_copy(update={"half_life_days": None})}

    def score(self, histories: Histories, rules: CompiledRules, depth: int) -> CSRMatrix:
        return CSRMatrix(np.zeros(len(histories) + 1, np.int64), np.empty(0, np.int32), np.empty(0))

    def explain(
        self, history: Histories, rules: CompiledRules, depth: int, items: Int32Array, ids: ItemIds
    ) -> list[list[Reason]]:
        return []

    def get_state(self) -> State:
        return {}

    @classmethod
    def from_state(cls, config: PopularConfig, state: State) -> Self:
        return cls()
