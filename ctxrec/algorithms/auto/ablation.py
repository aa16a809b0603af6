"""Validates a reranker on held-out users, and measures each signal's gain by ablating it."""

from typing import Any

import numpy as np

from ctxrec.algorithms.auto.features.base import SIGNALS
from ctxrec.algorithms.auto.features.layout import FeatureLayout
from ctxrec.algorithms.auto.reranker import RerankerWeights, compute_logits
from ctxrec.algorithms.auto.training_data import Examples, TrainingSet
from ctxrec.formulas import compute_discounted_gains
from ctxrec.kernels.arrays import Float64Array

Summary = dict[str, Any]
"""A model's `summary`; docs/auto.md lists its fields."""
_CUTOFF, _METRIC = 10, "ndcg@10"
# Three standard errors, because many signals are tested.
_MIN_ZSCORE = 3


def summarize_untrained() -> Summary:
    sentence = "There are too few events to train the reranker, so fixed weights are serving."
    return {"plain": [sentence], "signals": [], "factors": [], "validation": None}


def validate_reranker(
    trained: RerankerWeights,
    default: RerankerWeights,
    training_set: TrainingSet,
    layout: FeatureLayout,
) -> Summary:
    """Compares the two on the validation examples, and ablates the better one."""
    examples, total_weight = training_set.validation, max(training_set.validation_weight, 1e-9)
    trained_ndcg, default_ndcg = _compute_ndcg(trained, examples), _compute_ndcg(default, examples)
    is_better = trained_ndcg.sum() > default_ndcg.sum()
    serving, serving_ndcg = (trained, trained_ndcg) if is_better else (default, default_ndcg)

    def ablate(name: str, description: str, rows: list[int]) -> Summary:
        ablated_ndcg = _compute_ndcg(serving, examples, rows)
        gains = serving_ndcg - ablated_ndcg
        return {
            "name": name,
            "description": description,
            "gain": round(float(gains.sum() / max(ablated_ndcg.sum(), 1)), 4),
            "certain": bool(gains.sum() > _MIN_ZSCORE * np.sqrt((gains**2).sum())),
        }

    signals = [ablate(name, text, layout.get_signal_rows(name)) for name, text in SIGNALS.items()]
    factors = [
        ablate(name, f"what is typical of the {name}", rows)
        for name, rows in layout.get_factor_rows().items()
    ]
    validation = {
        "cases": training_set.validation_case_count,
        "metric": _METRIC,
        "blend": round(float(trained_ndcg.sum() / total_weight), 4),
        "simple": round(float(default_ndcg.sum() / total_weight), 4),
        "candidate_recall": round(float(examples.weight.sum() / total_weight), 4),
        "serving": "blend" if is_better else "simple",
    }
    for ablations in signals, factors:
        ablations.sort(key=lambda ablation: -ablation["gain"])
    sentences = _format_sentences(validation, signals, factors)
    return {"plain": sentences, "signals": signals, "factors": factors, "validation": validation}


def _compute_ndcg(
    weights: RerankerWeights, examples: Examples, ablated_rows: list[int] | None = None
) -> Float64Array:
    """Returns each example's weighted NDCG, with `ablated_rows` set to their mean per example."""
    features, counts, rows = examples.features, examples.candidate_counts, ablated_rows or []
    mask = np.arange(features.shape[2]) < counts[:, None]
    original = features[:, rows]
    features[:, rows] = (original.sum(axis=2) / counts[:, None])[:, :, None]
    logits = compute_logits(weights, features, examples.query_features)
    features[:, rows] = original
    ranks = ((logits >= logits[:, :1]) & mask).sum(axis=1)
    return np.where(ranks <= _CUTOFF, compute_discounted_gains(examples.weight, ranks.clip(1)), 0)


def _format_sentences(
    validation: Summary, signals: list[Summary], factors: list[Summary]
) -> list[str]:
    comparison = (
        f"On {validation['cases']:,} held-out events, the trained weights score "
        f"{validation['blend']:.3f} ({_METRIC}) and fixed ones {validation['simple']:.3f}, so the "
        f"{'trained' if validation['serving'] == 'blend' else 'fixed'} ones are serving."
    )
    sentences = [
        f"It gains {ablation['gain']:.1%} from {ablation['description']}."
        for ablation in [*signals, *factors]
        if ablation["certain"]
    ]
    if not any(factor["certain"] for factor in factors):
        sentences.append("No context factor has a statistically significant gain.")
    return [comparison, *sentences]
