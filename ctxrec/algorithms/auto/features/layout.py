"""The list of feature groups, and the row of each feature that follows from it."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

from ctxrec.algorithms.auto.features.base import FeatureGroup
from ctxrec.algorithms.auto.features.context_lift import ContextLift
from ctxrec.algorithms.auto.features.dislikes import Dislikes
from ctxrec.algorithms.auto.features.embeddings import ItemEmbeddings
from ctxrec.algorithms.auto.features.event_types import EventTypeFeatures
from ctxrec.algorithms.auto.features.history import HistoryFeatures
from ctxrec.algorithms.auto.features.item_statistics import ItemStatistics
from ctxrec.algorithms.auto.features.recent_lift import RecentLift
from ctxrec.algorithms.auto.features.recent_pairs import RecentPairs
from ctxrec.algorithms.auto.features.season_shift import SeasonShift
from ctxrec.algorithms.auto.features.session_position import SessionPosition
from ctxrec.algorithms.auto.features.similarity import ItemSimilarity
from ctxrec.algorithms.auto.normalization import NormalizationStats
from ctxrec.kernels.arrays import BoolArray

# In the order of fitting. A group may read those before it.
FEATURE_GROUPS: list[type[FeatureGroup]] = [
    ItemSimilarity,
    ItemEmbeddings,
    HistoryFeatures,
    ItemStatistics,
    ContextLift,
    RecentPairs,
    EventTypeFeatures,
    Dislikes,
    SeasonShift,
    SessionPosition,
    RecentLift,
]


class FeatureLayout:
    """The features of `groups`, concatenated in order."""

    def __init__(self, groups: Iterable[type[FeatureGroup]], stats: NormalizationStats) -> None:
        groups = list(groups)
        declared = [group.declare_features(stats) for group in groups]
        self.features = [feature for features in declared for feature in features]
        self.feature_names = [feature.name for feature in self.features]
        self.query_feature_names = [name for group in groups for name in group.query_feature_names]
        self.slices = [slice(*ends) for ends in pairwise(accumulate(map(len, declared), initial=0))]
        query_widths = [len(group.query_feature_names) for group in groups]
        self.query_offsets = list(accumulate(query_widths[:-1], initial=0))
        # Rounded up, because the initial weights of a seeded training depend on it.
        self.row_count = -(-len(self.features) // 4) * 4

    def get_fixed_weights(self, is_rare: BoolArray) -> dict[int, float]:
        """Returns the weights, by row, of the features that training leaves out."""
        return {
            row: feature.default_weight
            for row, feature in enumerate(self.features)
            if feature.is_fixed or (feature.is_fixed_if_rare and is_rare[row])
        }

    def get_signal_rows(self, signal: str) -> list[int]:
        return [row for row, feature in enumerate(self.features) if feature.signal == signal]

    def get_factor_rows(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, feature in enumerate(self.features):
            if feature.factor is not None:
                rows.setdefault(feature.factor, []).append(row)
        return rows
