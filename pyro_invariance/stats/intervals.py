"""An estimate with its interval."""

from __future__ import annotations

from typing import Any, NamedTuple

from scipy.special import ndtri
from torch import Tensor


class Effect(NamedTuple):
    """An estimate and its pointwise interval; each has one entry per row."""

    estimate: Any
    lower: Any
    upper: Any


def with_interval(estimate: Tensor, variance: Tensor, alpha: float) -> Effect:
    reach = -ndtri(alpha / 2) * variance.clamp(min=0).sqrt()
    return Effect(estimate, estimate - reach, estimate + reach)
