"""The Anderson-Rubin test and its confidence sets, which stay valid however weak the instruments are."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import chdtrc, chdtri, fdtrc, fdtri
from torch import Tensor

from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.rows import Rows
from pyro_invariance.stats.null_law import InvarianceTest

Intervals = list[tuple[float, float]]

MAX_ROBUST_MOMENTS = 2000
_WHOLE_LINE = [(-math.inf, math.inf)]


class AndersonRubin:
    """For noise of constant variance. Residuals are written in an orthonormal basis of [X y]."""

    def __init__(self, data: Factorisation) -> None:
        self.data, path = data, data.path
        self.length = path.ordinary_loss**0.5
        self.basis = np.column_stack([data.predictors @ path.directions, data.residual(path.ordinary) / self.length])
        self.moments = data.values(data.instruments).T @ data.values(self.basis)
        self.predictors = np.vstack([np.linalg.inv(path.directions), np.zeros(data.d)])

    def residual(self, coef: np.ndarray) -> np.ndarray:
        residual = self.predictors @ (self.data.path.ordinary - coef)
        residual[-1] = self.length
        return residual

    def span(self, position: int, value: float) -> np.ndarray:
        """An orthonormal basis of the residuals in which one coefficient has this value."""
        coef = self.data.path.ordinary.copy()
        coef[position] = value
        return np.linalg.qr(np.column_stack([np.delete(self.predictors, position, 1), self.residual(coef)]))[0]

    def test(self, span: np.ndarray, critical: str) -> InvarianceTest:
        """Test that some residual in an orthonormal ``span`` is uncorrelated with the instruments."""
        df, residual_df = self.data.k - span.shape[1] + 1, self.data.residual_df
        if df < 1:
            return InvarianceTest(0.0, 1.0)
        share = np.linalg.svd(self.moments @ span, compute_uv=False)[-1] ** 2
        statistic = float(residual_df / df * share / max(1 - share, 1e-300))
        p_value = fdtrc(df, residual_df, statistic) if critical == "f" else chdtrc(df, df * statistic)
        return InvarianceTest(statistic, float(p_value))

    def conf_set(self, position: int, alpha: float, critical: str) -> Intervals:
        """The values of one coefficient that are not rejected for some values of the others."""
        df, residual_df = self.data.k - self.data.d + 1, self.data.residual_df
        if df < 1:
            return _WHOLE_LINE
        bound = (df * fdtri(df, residual_df, 1 - alpha) if critical == "f" else chdtri(df, alpha)) / residual_df
        form = (1 + bound) * self.moments.T @ self.moments - bound * np.eye(self.data.d + 1)
        centre = self.data.path.ordinary[position]
        span = self.span(position, centre)
        others, pair = (
            span[:, :-1],
            np.column_stack([self.predictors[:, position], self.residual(self.data.path.ordinary)]),
        )
        inner = others.T @ form @ others
        if len(inner) and np.linalg.eigvalsh(inner)[0] <= 0:
            return _WHOLE_LINE
        cross = others.T @ form @ pair
        (a, b), (_, c) = pair.T @ form @ pair - cross.T @ np.linalg.solve(inner, cross)
        return [(float(centre + low), float(centre + high)) for low, high in _below_zero(a, b, c)]


def _below_zero(a: float, b: float, c: float) -> Intervals:
    """Where ``a t^2 - 2 b t + c <= 0``."""
    discriminant = b * b - a * c
    if discriminant < 0 or a == b == 0:
        return _WHOLE_LINE if c <= 0 else []
    far = b + math.copysign(math.sqrt(discriminant), b)  # the form that does not cancel
    low, high = sorted([far / a if a else math.copysign(math.inf, b), c / far if far else 0.0])
    return [(low, high)] if a >= 0 else [(-math.inf, low), (high, math.inf)]


class RobustAndersonRubin(AndersonRubin):
    """``g' S^-1 g`` with ``g = sum z_i r_i`` and S the sum of squares of those terms, or of their cluster sums.

    S is quadratic in the coefficients, so one pass over the rows serves every residual. With other coefficients
    free, the statistic is minimised over them and keeps its k degrees of freedom, which is conservative.
    """

    def __init__(self, data: Factorisation, rows: Rows, clusters: Tensor | None) -> None:
        super().__init__(data)
        k, width = self.moments.shape
        if k * width > MAX_ROBUST_MOMENTS:
            raise ValueError(
                f"A robust test of {k} instruments and {data.d} predictors needs {k * width:,} moments, past the "
                f"limit of {MAX_ROBUST_MOMENTS:,}. Use fewer instruments, or the classical covariance."
            )
        self.scatter = rows.scores(data.instruments, self.basis, clusters).reshape(k, width, k, width)

    def statistic(self, residual: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and its gradient."""
        half = self.scatter @ residual
        moments = self.moments @ residual
        solved = np.linalg.lstsq(np.einsum("iaj,a->ij", half, residual), moments, rcond=1e-12)[0]
        return float(moments @ solved), 2 * (solved @ self.moments - solved @ (half @ solved))

    def test(self, span: np.ndarray, critical: str) -> InvarianceTest:
        def within(weights: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self.statistic(span @ weights)
            return value, gradient @ span

        if span.shape[1] > self.data.k:
            return InvarianceTest(0.0, 1.0)
        start = np.linalg.svd(self.moments @ span)[2][-1]
        statistic = within(start)[0] if len(start) == 1 else float(minimize(within, start, jac=True).fun)
        return InvarianceTest(statistic / self.data.k, float(chdtrc(self.data.k, statistic)))

    def conf_set(self, position: int, alpha: float, critical: str) -> Intervals:
        """Found on a grid of angles, which covers the whole line and is finest around the estimate."""
        data, path = self.data, self.data.path
        if path.rank < data.d:
            return _WHOLE_LINE
        slack = path.liml_slack + 1 / data.residual_df
        coef = path.coef(slack)
        variance = (
            data.sums_of_squares(coef)[1] / data.n * np.sum(path.directions[position] ** 2 / path.curvature(slack))
        )

        def value(angle: float) -> float:
            return float(coef[position] + 3 * variance**0.5 * math.tan(angle))

        def margin(angle: float) -> float:
            return self.test(self.span(position, value(angle)), critical).p_value - alpha

        return [
            (value(low) if low > -math.inf else low, value(high) if high < math.inf else high)
            for low, high in _non_negative(margin, np.linspace(-1, 1, 201) * (math.pi / 2 - 1e-9))
        ]


def _non_negative(function: Callable[[float], float], grid: np.ndarray) -> Intervals:
    inside = [function(point) >= 0 for point in grid]
    ends = [
        brentq(function, *points) for points, (a, b) in zip(pairwise(grid), pairwise(inside), strict=True) if a != b
    ]
    ends = [-math.inf] * inside[0] + ends + [math.inf] * inside[-1]
    return list(zip(ends[::2], ends[1::2], strict=True))
