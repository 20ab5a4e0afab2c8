"""Tests of the causal effect, and their confidence sets, which stay valid however weak the instruments are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtrc, chdtri, fdtrc, fdtri

from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.null_law import InvarianceTest

Intervals = list[tuple[float, float]]

_BATCH_CELLS = 2**20
_WHOLE_LINE = [(-math.inf, math.inf)]
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(96)


class ChiSquareTest(NamedTuple):
    statistic: float
    df: int
    p_value: float

    @classmethod
    def of(cls, statistic: float, df: int) -> ChiSquareTest:
        return cls(float(statistic), df, float(chdtrc(df, statistic)))


class AndersonRubin:
    """For noise of constant variance. Residuals are written in an orthonormal basis of [X y]."""

    def __init__(self, data: Factorisation) -> None:
        self.data, path = data, data.path
        self.length = path.ordinary_loss**0.5
        self.basis = np.column_stack([data.predictors @ path.directions, data.residual(path.ordinary) / self.length])
        self.moments = data.Z.T @ data.values(self.basis)
        self.predictors = np.vstack([np.linalg.inv(path.directions), np.zeros(data.d)])

    def residual(self, coef: np.ndarray) -> np.ndarray:
        residual = self.predictors @ (self.data.path.ordinary - coef)
        residual[-1] = self.length
        return residual

    def span(self, position: int, value: float | np.ndarray) -> np.ndarray:
        """An orthonormal basis of the residuals in which one coefficient has this value; or one for each value."""
        ordinary = self.data.path.ordinary
        others = np.delete(self.predictors, position, 1)
        last = np.multiply.outer(ordinary[position] - value, self.predictors[:, position]) + self.residual(ordinary)
        return np.linalg.qr(np.block([np.broadcast_to(others, (*last.shape, others.shape[1])), last[..., None]]))[0]

    def least(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In each of a batch of spans: the least statistic, on the chi-square scale, and the residual that has it."""
        _, correlations, axes = np.linalg.svd(self.moments @ spans, full_matrices=False)
        return self._chi_square(correlations[:, -1]), np.einsum("baw,bw->ba", spans, axes[:, -1])

    def _chi_square(self, correlations: np.ndarray) -> np.ndarray:
        return self.data.residual_df * correlations**2 / (1 - correlations**2).clip(min=1e-16)

    def df(self, size: int) -> int:
        """For a span of this many dimensions."""
        return self.data.k - size + 1

    def p_value(self, statistic: Any, df: int) -> Any:
        return chdtrc(df, statistic)

    def p_values(self, spans: np.ndarray) -> np.ndarray:
        df = self.df(spans.shape[2])
        return self.p_value(self.least(spans)[0], df) if df > 0 else np.ones(len(spans))

    def test(self, span: np.ndarray, critical: str) -> InvarianceTest:
        """Test that some residual in an orthonormal ``span`` is uncorrelated with the instruments."""
        if (df := self.df(span.shape[1])) < 1:
            return InvarianceTest(0.0, 1.0)
        statistic = float(self.least(span[None])[0][0])
        p_value = fdtrc(df, self.data.residual_df, statistic / df) if critical == "f" else self.p_value(statistic, df)
        return InvarianceTest(statistic / df, float(p_value))

    def agreement(self) -> ChiSquareTest:
        """The least statistic of any coefficients: LIML's test or, if robust, the continuously updated J."""
        statistic, df = float(self.least(np.eye(self.data.d + 1)[None])[0][0]), self.data.k - self.data.d
        return ChiSquareTest(statistic, df, float(self.p_value(statistic, df)))

    def two_step_j(self) -> ChiSquareTest:
        """Sargan's test, to which Hansen's reduces for noise of constant variance."""
        data = self.data
        explained, total = data.sums_of_squares(data.path.coef(0.0))
        effects = data.layout.absorbed.count if data.layout.absorbed else 0
        return ChiSquareTest.of((data.n - effects) * explained / total, data.k - data.d)

    def rank_at_most(self, rank: int) -> ChiSquareTest:
        """Cragg and Donald's test that the canonical correlations of X and Z after the first ``rank`` are zero."""
        data = self.data
        return ChiSquareTest.of(
            self._chi_square(data.path.correlations[rank:]).sum(), (data.k - rank) * (data.d - rank)
        )

    def demonstrable_rank(self, alpha: float) -> int:
        """The greatest rank of the instruments' covariance with X for which a lower one is rejected."""
        ranks = range(min(self.data.k, self.data.d), 0, -1)
        return next((rank for rank in ranks if self.rank_at_most(rank - 1).p_value <= alpha), 0)

    def likelihood_ratios(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Moreira's statistics, and the strengths on which their law depends; with Kleibergen's (2021) subvectors."""
        correlations = np.zeros(self.data.d + 1)
        correlations[: len(self.moments)] = np.linalg.svd(self.moments, compute_uv=False)
        second, first = self._chi_square(correlations[-2:])
        statistics = self.least(spans)[0]
        return (statistics - first).clip(min=0), (first + second - statistics).clip(min=0)

    def likelihood_ratio_p_values(self, spans: np.ndarray) -> np.ndarray:
        """For one coefficient.

        A ratio exceeds t where ``Q / t + R / (t + strength) > 1``, for chi-square Q and R of 1 and k - d degrees.
        """
        if (spare := self.data.k - self.data.d) < 1:
            return self.p_values(spans)
        ratios, strengths = (part[:, None] for part in self.likelihood_ratios(spans))
        angles = (_NODES + 1) * math.pi / 4  # Q is t times the squared sine
        densities = np.sqrt(2 * ratios / math.pi) * np.exp(-ratios * np.sin(angles) ** 2 / 2) * np.cos(angles)
        tails = chdtrc(spare, (ratios + strengths) * np.cos(angles) ** 2)
        return chdtrc(1, ratios[:, 0]) + densities * tails @ _NODE_WEIGHTS * math.pi / 4

    def invert(self, p_values: Callable[[np.ndarray], np.ndarray], position: int, alpha: float) -> Intervals:
        """The accepted values, found on a grid of angles that covers the line and is finest around the estimate."""
        data, path = self.data, self.data.path
        if path.rank < data.d:
            return _WHOLE_LINE
        ols_share = path.liml_ols_share + 1 / data.residual_df
        coef = path.coef(ols_share)
        noise = data.sums_of_squares(coef)[1] / data.residual_df
        variance = noise * np.sum(path.directions[position] ** 2 / path.curvature(ols_share))

        def value(angle: Any) -> Any:
            return coef[position] + 3 * variance**0.5 * np.tan(angle)

        def margins(angles: np.ndarray) -> np.ndarray:
            step = max(1, _BATCH_CELLS // (len(self.moments) * self.moments.size))
            batches = np.split(self.span(position, value(angles)), range(step, len(angles), step))
            return np.concatenate([p_values(spans) for spans in batches]) - alpha

        return [
            (float(value(low)) if low > -math.inf else low, float(value(high)) if high < math.inf else high)
            for low, high in _non_negative(margins, np.linspace(-1, 1, 201) * (math.pi / 2 - 1e-9))
        ]

    def conf_set(self, position: int, alpha: float, critical: str) -> Intervals:
        """The values of one coefficient that are not rejected for some values of the others."""
        return self.conf_sets([position], alpha, critical)[0]

    def conf_sets(self, positions: Sequence[int], alpha: float, critical: str) -> list[Intervals]:
        """A residual passes where a quadratic form is negative.

        Minimising that over the other coefficients leaves the inverse of a 2 x 2 block of its inverse, so one
        factorisation serves all positions.
        """
        df, residual_df, path = self.data.k - self.data.d + 1, self.data.residual_df, self.data.path
        if df < 1:
            return [_WHOLE_LINE for _ in positions]
        bound = (df * fdtri(df, residual_df, 1 - alpha) if critical == "f" else chdtri(df, alpha)) / residual_df
        shares, axes = np.linalg.eigh(self.moments.T @ self.moments)
        sizes, sets = (1 + bound) * shares - bound, []
        for position in positions:
            pair = np.array([path.directions[position] @ axes[:-1], axes[-1] / self.length])
            (p, q), (_, r) = (pair / sizes) @ pair.T
            determinant = p * r - q * q
            # Negative directions that the pair does not account for lie among the others, which then pass anything.
            if np.sum(sizes < 0) > (1 if determinant < 0 else 2 * (p < 0)):
                sets.append(_WHOLE_LINE)
                continue
            parts, centre = _below_zero(r / determinant, -q / determinant, p / determinant), path.ordinary[position]
            sets.append([(float(centre + low), float(centre + high)) for low, high in parts])
        return sets


def _below_zero(a: float, b: float, c: float) -> Intervals:
    """Where ``a t^2 - 2 b t + c <= 0``."""
    discriminant = b * b - a * c
    if discriminant < 0 or a == b == 0:
        return _WHOLE_LINE if c <= 0 else []
    far = b + math.copysign(math.sqrt(discriminant), b)  # the form that does not cancel
    low, high = sorted([far / a if a else math.copysign(math.inf, b), c / far if far else 0.0])
    return [(low, high)] if a >= 0 else [(-math.inf, low), (high, math.inf)]


def _non_negative(function: Callable[[np.ndarray], np.ndarray], grid: np.ndarray) -> Intervals:
    inside = (function(grid) >= 0).tolist()
    ends = [
        brentq(lambda point: function(np.array([point]))[0], *points)
        for points, (a, b) in zip(pairwise(grid), pairwise(inside), strict=True)
        if a != b
    ]
    ends = [-math.inf] * inside[0] + ends + [math.inf] * inside[-1]
    return list(zip(ends[::2], ends[1::2], strict=True))
