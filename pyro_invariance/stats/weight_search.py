"""The search for the least weight of a penalty at which its test accepts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from scipy.optimize import brentq
from scipy.special import ndtri


def least_accepted_weight(
    p_value: Callable[[float], float],
    rejected: tuple[float, float],
    accepted: tuple[float, float],
    *,
    alpha: float,
    tolerance: float,
    steps: int,
) -> float:
    """Narrow a bracket of (weight, p-value) pairs until a p-value lies in ``[alpha, alpha (1 + tolerance)]``.

    Returns the least accepted weight that was tried. ``p_value`` may be noisy: only its side of ``alpha``
    moves the bracket.
    """
    ceiling = min(alpha * (1 + tolerance), (1 + alpha) / 2)
    # In 1 / (1 + weight), the root of a linear model's statistic is close to a straight line.
    known = {1 / (1 + weight): p for weight, p in (rejected, accepted)}
    weights = [accepted[0]]

    @cache
    def distance(point: float) -> float:
        p = known[point] if point in known else p_value(1 / point - 1)
        if p >= alpha and point not in known:
            weights.append(1 / point - 1)
        return 0.0 if alpha <= p <= ceiling else _deviate(p) - _deviate((alpha + ceiling) / 2)

    if len(known) == 2:
        brentq(distance, *known, xtol=math.ulp(0.0), rtol=max(tolerance / 100, 1e-15), maxiter=steps, disp=False)
    return min(weights)


def _deviate(p: float) -> float:
    return -float(ndtri(max(p, 1e-300) / 2))
