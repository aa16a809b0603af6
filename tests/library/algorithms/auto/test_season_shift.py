"""The season shift feature, against its formula."""

from types import SimpleNamespace

import numpy as np

from ctxrec.algorithms.auto.features.base import NO_ITEM, FeatureOutput
from ctxrec.algorithms.auto.features.context_lift import LEVELS_PER_UNIT, ContextLift
from ctxrec.algorithms.auto.features.season_shift import SeasonShift
from tests.library.helpers import DAY


def test_shift_is_ramped_and_soft_thresholded_log_lift_ratio():
    levels = np.array([[0, 0, 0], [0, -127, 127], [0, 100, -100], [0, 5, 10]], np.int8)
    lifts = ContextLift(np.array([1, 2, 3], np.int32), levels, np.empty((3, 0), np.int32), [])
    batch = SimpleNamespace(
        at=np.array([90, 34, 10, 90]) * float(DAY),
        now=0.0,
        context_columns=np.array([[2], [2], [2], [0]], np.int32),
        stats=SimpleNamespace(factors=["month"]),
        groups={ContextLift.key: lifts},
    )
    candidates = np.tile(np.array([0, 1, 2, 3, NO_ITEM], np.int32), (4, 1))
    output = FeatureOutput(np.zeros((4, 1, 5), np.float32), 0, np.zeros((4, 0), np.float32), 0)
    SeasonShift(last_column=1).compute(batch, candidates, output)
    shifts = [254 / LEVELS_PER_UNIT - 0.7, -200 / LEVELS_PER_UNIT + 0.7, 0, 0, 0]
    np.testing.assert_allclose(output.features[:, 0], np.outer([1, 1 / 3, 0, 0], shifts), 1e-6)
