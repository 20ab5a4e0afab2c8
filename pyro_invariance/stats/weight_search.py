"""The search for the least weight of a penalty at which its test accepts."""

from __future__ import annotations

import math
from collections.abc import Callable

from scipy.optimize import brentq
from scipy.special import ndtri


def edge_of_acceptance(
    p_value: Callable[[float], float],
    rejected: tuple[float, float],
    accepted: tuple[float, float],
    *,
    alpha: float,
    tolerance: float,
    steps: int,
) -> float:
    """Narrow a bracket of (OLS share, p-value) pairs until a p-value lies in ``[alpha, alpha (1 + tolerance)]``.

    The OLS share is the part of the objective that is the ordinary loss: ``1 / (1 + weight)``, or 1 - kappa. In it,
    the root of a linear model's statistic is close to a straight line. Returns the greatest accepted share that was
    tried. ``p_value`` may be noisy, since only its side of ``alpha`` moves the bracket.
    """
    ceiling = min(alpha * (1 + tolerance), (1 + alpha) / 2)
    tried = dict([rejected, accepted])

    def distance(ols_share: float) -> float:
        if ols_share not in tried:
            tried[ols_share] = p_value(ols_share)
        return (
            0.0
            if alpha <= tried[ols_share] <= ceiling
            else _deviate(tried[ols_share]) - _deviate((alpha + ceiling) / 2)
        )

    brentq(
        distance,
        rejected[0],
        accepted[0],
        xtol=math.ulp(0.0),
        rtol=max(tolerance / 100, 1e-15),
        maxiter=steps,
        disp=False,
    )
    return max(ols_share for ols_share, p in tried.items() if p >= alpha)


def _deviate(p: float) -> float:
    return -float(ndtri(max(p, 1e-300) / 2))
