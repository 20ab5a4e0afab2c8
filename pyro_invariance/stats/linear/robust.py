"""Anderson-Rubin and conditional likelihood-ratio tests for noise that is unequal or dependent."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.special import betaincc, chdtrc

from pyro_invariance.stats.linear.anderson_rubin import AndersonRubin, ChiSquareTest, Intervals
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.null_law import InvarianceTest

MAX_ROBUST_MOMENTS = 2000
_NEWTON_STEPS = 100
_AMPLE_TERMS = 100
"""For each instrument. With more, the law hardly depends on their number."""


def self_normalised_p_value(statistic: Any, df: int, terms: float) -> Any:
    """Of ``g' S^-1 g``, with g a sum of so many independent terms and S the sum of their squares.

    It cannot exceed their number, and for normal terms its share of that is Beta. Many terms give the chi-square law.
    """
    if terms == math.inf:
        return chdtrc(df, statistic)
    if terms <= df:
        return np.ones_like(statistic)
    return betaincc(df / 2, (terms - df) / 2, np.clip(statistic / terms, 0, 1))


class RobustAndersonRubin(AndersonRubin):
    """``g' S^-1 g`` with ``g = sum z_i r_i`` and S the scatter of those terms, minimised over any free coefficients.

    S is quadratic in the coefficients, so one pass over the rows serves every residual.

    Parameters
    ----------
    scatter_of : a function of the weights of the instruments and of some residuals, as ``joint_scatter``
    inflation, terms : as from ``under_null``
    conservative : whether free coefficients leave the degrees of freedom at k
    """

    def __init__(
        self,
        data: Factorisation,
        scatter_of: Callable[[np.ndarray, np.ndarray], np.ndarray],
        inflation: float = 1.0,
        terms: float = math.inf,
        conservative: bool = False,
    ) -> None:
        super().__init__(data)
        self.scatter = inflation * scatter_of(data.instruments, self.basis)
        self.terms, self.conservative, self._inflation = terms, conservative, inflation

    def p_value(self, statistic: Any, df: int) -> Any:
        return self_normalised_p_value(statistic, df, self.terms)

    def allow_for_uneven_terms(self, concentration: Callable[[np.ndarray, np.ndarray], float]) -> None:
        """A few large terms narrow the statistic's law, to the variance ``2 (k - sum of squared leverages)``.

        So count as many terms as give the Beta law that variance (Boot and Ligtenberg, 2023), at the best residual.
        """
        data, k = self.data, self.data.k
        if k < self.terms < _AMPLE_TERMS * k and data.path.rank == data.d:
            residual = self.least(np.eye(data.d + 1)[None])[1][0]
            whiten = np.linalg.inv(np.linalg.cholesky(_invertible(self.scatter_at(residual))))
            if squares := self._inflation**3 * concentration(data.instruments @ whiten.T, self.basis @ residual):
                self.terms = min(self.terms, max(k + 1, k * (k + 2) / squares - 2))

    def scatter_at(self, residual: np.ndarray) -> np.ndarray:
        return np.einsum("iaj,a->ij", self.scatter @ residual, residual)

    def _parts(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a batch of residuals: their moments' covariance with those of the basis, and with themselves."""
        k, width = self.moments.shape
        half = (residuals @ self.scatter.reshape(-1, width).T).reshape(-1, k, width, k)
        return half, _invertible(np.einsum("biaj,ba->bij", half, residuals))

    def _expand(self, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Values, gradients and Hessians at a batch of residuals."""
        (k, width), (half, scatter) = self.moments.shape, self._parts(residuals)
        moments = residuals @ self.moments.T
        solved = np.linalg.solve(scatter, moments[..., None])[..., 0]
        slopes = self.moments - np.einsum("biaj,bj->bia", half, solved)
        values, gradients = (moments * solved).sum(1), 2 * np.einsum("bi,bia->ba", solved, slopes)
        slopes -= np.einsum("biaj,bi->bja", half, solved)
        bends = np.einsum("bajc,bj->bac", (solved @ self.scatter.reshape(k, -1)).reshape(-1, width, k, width), solved)
        return values, gradients, 2 * (slopes.mT @ np.linalg.solve(scatter, slopes) - bends)

    def least(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By Newton's method from the classical minimiser."""
        size = spans.shape[2]
        if size == 1:
            moments = spans[..., 0] @ self.moments.T
            solved = np.linalg.solve(self._parts(spans[..., 0])[1], moments[..., None])[..., 0]
            return (moments * solved).sum(1), spans[..., 0]
        points = np.linalg.svd(self.moments @ spans, full_matrices=False)[2][:, -1]
        least, reach, active = np.full(len(spans), np.inf), np.full(len(spans), 0.5), np.arange(len(spans))
        steps = np.zeros_like(points)
        for _ in range(_NEWTON_STEPS):
            trials, bases = points[active] + steps[active], spans[active]
            trials /= np.linalg.norm(trials, axis=1, keepdims=True)
            values, gradients, hessians = self._expand(np.einsum("baw,bw->ba", bases, trials))
            # The statistic ignores a residual's length, so steps are taken at right angles to it.
            along = trials[:, :, None] * trials[:, None, :]
            tangents = bases @ (np.eye(size) - along)
            bends, axes = np.linalg.eigh(tangents.mT @ hessians @ tangents + along)
            pulls = np.einsum("ba,baw->bw", gradients, tangents @ axes)
            newton = -pulls / abs(bends).clip(min=1e-12)  # downhill at a saddle too
            better = values < least[active]
            moved, failed = active[better], active[~better]
            least[moved], points[moved] = values[better], trials[better]
            steps[moved] = np.einsum("bvw,bw->bv", axes, newton)[better]
            lengths = np.linalg.norm(steps, axis=1).clip(min=1e-300)
            reach[moved], reach[failed] = (2 * reach[moved]).clip(max=0.5), lengths[failed] / 4
            steps *= (reach / lengths).clip(max=1)[:, None]
            settled = np.where(better, -(pulls * newton).sum(1) < 1e-10 * (1 + values), reach[active] < 1e-12)
            if not len(active := active[~settled]):
                break
        return least, np.einsum("baw,bw->ba", spans, points)

    def df(self, size: int) -> int:
        return self.data.k if self.conservative and size <= self.data.k else super().df(size)

    def test(self, span: np.ndarray, critical: str) -> InvarianceTest:
        return super().test(span, "chi2")

    def conf_sets(self, positions: Sequence[int], alpha: float, critical: str) -> list[Intervals]:
        return [self.invert(self.p_values, position, alpha) for position in positions]

    def likelihood_ratios(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Kleibergen's (2005) form, from the score statistic and the strength of the weakest direction."""
        statistics, residuals = self.least(spans)
        half, scatter = self._parts(residuals)
        whiten = np.linalg.inv(np.linalg.cholesky(scatter))
        moments = whiten @ (residuals @ self.moments.T)[..., None]
        # The moments of X, made independent of the residual's.
        slopes = self.moments - np.einsum("biaj,bj->bia", half, (whiten.mT @ moments)[..., 0])
        axes, _, directions = np.linalg.svd(whiten @ slopes, full_matrices=False)
        scores, weakest = np.square(axes[..., : self.data.d].mT @ moments).sum((1, 2)), directions[:, self.data.d - 1]
        shared = np.einsum("biaj,ba->bij", half, weakest) @ whiten.mT
        own = np.einsum("bia,ba->bi", slopes, weakest)[..., None]
        variances = _invertible(self._parts(weakest)[1] - shared @ shared.mT)
        strengths = (own * np.linalg.solve(variances, own)).sum((1, 2)).clip(0, 1e12)
        gaps = statistics - strengths
        return (gaps + np.sqrt(gaps**2 + 4 * scores * strengths)) / 2, strengths

    def rank_at_most(self, rank: int) -> ChiSquareTest:
        """The score form of Kleibergen and Paap's test."""
        data = self.data
        axes, rest, df = data.path.instrument_axes[:, rank:], slice(rank, data.d), (data.k - rank) * (data.d - rank)
        moments = (axes.T @ self.moments[:, rest]).ravel()
        scatter = axes.T @ np.tensordot(axes.T, self.scatter[:, rest, :, rest], 1)
        statistic = float(moments @ np.linalg.lstsq(scatter.reshape(df, df), moments, rcond=1e-12)[0])
        return ChiSquareTest(statistic, df, float(self.p_value(statistic, df)))

    def two_step_j(self) -> ChiSquareTest:
        """Hansen's statistic, with the moments weighted by their scatter at two-stage least squares."""
        data, residual = self.data, self.residual(self.data.path.coef(0.0))
        if self.terms <= data.k:
            return ChiSquareTest(0.0, data.k - data.d, 1.0)
        whitened = np.linalg.solve(np.linalg.cholesky(_invertible(self.scatter_at(residual))), self.moments)
        misfit = np.linalg.qr(whitened).R[-1, -1] * residual[-1]
        return ChiSquareTest.of(misfit**2, data.k - data.d)


def _invertible(scatters: np.ndarray) -> np.ndarray:
    """With fewer clusters than instruments a scatter is singular, and the moments lie in its range."""
    sizes = abs(np.trace(scatters, axis1=-2, axis2=-1))[..., None, None]
    return scatters + (1e-13 * sizes + 1e-300) * np.eye(scatters.shape[-1])
