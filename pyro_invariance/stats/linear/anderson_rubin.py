"""The Anderson-Rubin test and its confidence sets, which stay valid however weak the instruments are."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtrc, chdtri, fdtrc, fdtri
from torch import Tensor

from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.rows import Rows
from pyro_invariance.stats.null_law import InvarianceTest

Intervals = list[tuple[float, float]]

MAX_ROBUST_MOMENTS = 2000
_NEWTON_STEPS = 100
_BATCH_CELLS = 2**20
_WHOLE_LINE = [(-math.inf, math.inf)]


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
        values, gradients, _ = self._expand(residual[None], False)
        return float(values[0]), gradients[0]

    def _expand(self, residuals: np.ndarray, curvature: bool) -> tuple[np.ndarray, np.ndarray, Any]:
        """Values, gradients and, if asked for, Hessians at a batch of residuals."""
        k, width = self.moments.shape
        half = (residuals @ self.scatter.reshape(-1, width).T).reshape(-1, k, width, k)
        scatter = np.einsum("biaj,ba->bij", half, residuals)
        # With fewer clusters than instruments S is singular, and g lies in its range.
        scatter += 1e-14 * np.trace(scatter, axis1=1, axis2=2)[:, None, None] * np.eye(k)
        moments = residuals @ self.moments.T
        solved = np.linalg.solve(scatter, moments[..., None])[..., 0]
        slopes = self.moments - np.einsum("biaj,bj->bia", half, solved)
        values, gradients = (moments * solved).sum(1), 2 * np.einsum("bi,bia->ba", solved, slopes)
        if not curvature:
            return values, gradients, None
        slopes -= np.einsum("biaj,bi->bja", half, solved)
        bends = np.einsum("bajc,bj->bac", (solved @ self.scatter.reshape(k, -1)).reshape(-1, width, k, width), solved)
        return values, gradients, 2 * (slopes.mT @ np.linalg.solve(scatter, slopes) - bends)

    def _least(self, spans: np.ndarray) -> np.ndarray:
        """The least statistic in each of a batch of spans, by Newton's method from the classical minimiser."""
        size = spans.shape[2]
        if size == 1:
            return self._expand(spans[..., 0], False)[0]
        points = np.linalg.svd(self.moments @ spans, full_matrices=False)[2][:, -1]
        least, reach, active = np.full(len(spans), np.inf), np.full(len(spans), 0.5), np.arange(len(spans))
        steps = np.zeros_like(points)
        for _ in range(_NEWTON_STEPS):
            trials, bases = points[active] + steps[active], spans[active]
            trials /= np.linalg.norm(trials, axis=1, keepdims=True)
            values, gradients, hessians = self._expand(np.einsum("baw,bw->ba", bases, trials), True)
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
        return least

    def test(self, span: np.ndarray, critical: str) -> InvarianceTest:
        if span.shape[1] > self.data.k:
            return InvarianceTest(0.0, 1.0)
        statistic = float(self._least(span[None])[0])
        return InvarianceTest(statistic / self.data.k, float(chdtrc(self.data.k, statistic)))

    def conf_sets(self, positions: Sequence[int], alpha: float, critical: str) -> list[Intervals]:
        return [self._on_grid(position, alpha) for position in positions]

    def _on_grid(self, position: int, alpha: float) -> Intervals:
        """Found on a grid of angles, which covers the whole line and is finest around the estimate."""
        data, path = self.data, self.data.path
        if path.rank < data.d:
            return _WHOLE_LINE
        slack = path.liml_slack + 1 / data.residual_df
        coef = path.coef(slack)
        variance = (
            data.sums_of_squares(coef)[1] / data.n * np.sum(path.directions[position] ** 2 / path.curvature(slack))
        )

        def value(angle: Any) -> Any:
            return coef[position] + 3 * variance**0.5 * np.tan(angle)

        def margins(angles: np.ndarray) -> np.ndarray:
            step = max(1, _BATCH_CELLS // (data.k * self.moments.size))
            batches = np.split(self.span(position, value(angles)), range(step, len(angles), step))
            return chdtri(data.k, alpha) - np.concatenate([self._least(spans) for spans in batches])

        return [
            (float(value(low)) if low > -math.inf else low, float(value(high)) if high < math.inf else high)
            for low, high in _non_negative(margins, np.linspace(-1, 1, 201) * (math.pi / 2 - 1e-9))
        ]


def _non_negative(function: Callable[[np.ndarray], np.ndarray], grid: np.ndarray) -> Intervals:
    inside = (function(grid) >= 0).tolist()
    ends = [
        brentq(lambda point: function(np.array([point]))[0], *points)
        for points, (a, b) in zip(pairwise(grid), pairwise(inside), strict=True)
        if a != b
    ]
    ends = [-math.inf] * inside[0] + ends + [math.inf] * inside[-1]
    return list(zip(ends[::2], ends[1::2], strict=True))
