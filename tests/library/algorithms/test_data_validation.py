"""`fit` and `evaluate` raise the same error for a config whose input the log lacks."""

import numpy as np
import pytest

import ctxrec

CONFIGS = [
    {"algorithm": "item_knn", "segmentation": {"factor": "weather"}},
    {"algorithm": "user_knn", "segmentation": {"factor": "Hour"}},
    {"algorithm": "rating_knn"},
    {"algorithm": "review_knn"},
]


@pytest.mark.parametrize("config", CONFIGS)
def test_fit_rejects_config_with_missing_input_unless_log_is_empty(config):
    users, items = np.random.default_rng(0).integers(12, size=(2, 60))
    log = ctxrec.Interactions.from_arrays(users, items, np.arange(60))
    with pytest.raises(ctxrec.InputError, match=r"has no factor|needs ratings") as fit_error:
        ctxrec.fit(config, log)
    with pytest.raises(ctxrec.InputError) as evaluation_error:
        ctxrec.evaluate(log, {"models": [config]})
    assert str(fit_error.value) == str(evaluation_error.value)
    assert ctxrec.fit(config, log.take(log.time < 0)).recommend() == []
