"""Formulas that training, offline evaluation and online experiments share."""

import math

import numpy as np

from ctxrec.kernels.arrays import Array, Float64Array


def compute_discounted_gains(grades: Array, ranks: Array) -> Float64Array:
    """Returns the terms of DCG, grade / log2(rank + 1), for `ranks` that start at 1."""
    gains: Float64Array = grades / np.log2(ranks + 1)
    return gains


def compute_wilson_interval(
    rate: float, sample_size: float, critical_value: float
) -> tuple[float, float]:
    """Returns the Wilson score interval of a proportion `rate`, as (low, high)."""
    correction = critical_value**2 / sample_size
    centre = (rate + correction / 2) / (1 + correction)
    variance = max(0, correction * rate * (1 - rate)) + correction**2 / 4
    half_width = math.sqrt(variance) / (1 + correction)
    return min(rate, max(0, centre - half_width)), max(rate, min(1, centre + half_width))
