"""What a model stores for the kinds, whatever its algorithm."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ctxrec.data.aggregates import SAMPLE_EVENTS
from ctxrec.data.clock import Clock
from ctxrec.data.interactions import Interactions
from ctxrec.data.outliers import get_max_user_events
from ctxrec.data.partitioned import Log
from ctxrec.kernels.arrays import CSRMatrix
from ctxrec.kinds.bought_together import fit_complements
from ctxrec.kinds.buy_again import RepurchaseModel
from ctxrec.kinds.purchases import Baskets, find_purchase_types
from ctxrec.kinds.trends import Trends


class KindTables(NamedTuple):
    """Stored by position."""

    trends: Trends
    purchase_types: list[str]
    complements: CSRMatrix
    repurchases: RepurchaseModel

    @classmethod
    def fit(cls, log: Log) -> KindTables:
        positives = log.filter_positive()
        timeline, purchase_types = Clock.fit(positives), find_purchase_types(positives)
        trends = Trends.fit(positives, timeline)
        arguments = purchase_types, get_max_user_events(positives), timeline
        baskets = positives.partitions.map(Baskets.from_positives, *arguments)
        sample = (
            baskets.get(0)
            if len(baskets) == 1
            else Baskets.from_positives(positives.gather(SAMPLE_EVENTS), *arguments)
        )
        complements = fit_complements(baskets, timeline.clock.time, trends.half_lives)
        repurchases = RepurchaseModel.fit(baskets, sample, trends.half_lives)
        return cls(trends, purchase_types, complements, repurchases)

    def partial_fit(self, interactions: Interactions) -> KindTables:
        """Returns the tables with later events added to the trends."""
        return self._replace(trends=self.trends.partial_fit(interactions.filter_positive()))

    @classmethod
    def from_state(cls, state: list[Any]) -> KindTables:
        (clock, *trends), purchase_types, complements, repurchases = state
        return cls(
            Trends(Clock(*clock), *trends),
            purchase_types,
            CSRMatrix(*complements),
            RepurchaseModel(*repurchases),
        )


@dataclass(frozen=True, eq=False)
class LazyKindTables:
    """Fits on first use, so that an evaluation or a script that serves no kind skips the fit."""

    stored: KindTables | None
    log: Log | None

    @cached_property
    def tables(self) -> KindTables | None:
        """None for a model of format 1 that has no log."""
        return self.stored or (None if self.log is None else KindTables.fit(self.log))
