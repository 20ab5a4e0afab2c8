"""Estimates from the moments ``sum z(t) r(t)``, whose terms are autocorrelated."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyro_invariance.stats.linear.anderson_rubin import ChiSquareTest
from pyro_invariance.stats.linear.robust import RobustAndersonRubin
from pyro_invariance.stats.outcomes import Status
from pyro_invariance.stats.weight_search import edge_of_acceptance


@dataclass(frozen=True)
class GMM:
    coef: np.ndarray
    covariance: np.ndarray
    j_test: ChiSquareTest | None
    """Hansen's test that the moments agree; None if there are no more of them than coefficients."""

    @classmethod
    def solve(cls, robust: RobustAndersonRubin, efficient: bool, long_window: int = 0) -> GMM:
        """Two-stage least squares, then the moments weighted by their inverse scatter at that estimate.

        A scatter from a ``long_window`` of steps is noisy, like a Wishart matrix of ``1.5 n / long_window`` degrees
        of freedom. Its inverse overfits the spare moments, for which the covariance and J are then corrected.
        """
        data, path = robust.data, robust.data.path

        first_step = path.coef(0.0)
        variances, axes = np.linalg.eigh(robust.scatter_at(robust.residual(first_step)))
        kept = variances > 1e-12 * variances[-1]
        whiten = (axes[:, kept] / np.sqrt(variances[kept])).T
        # The moments fall by these slopes along the path's directions.
        slopes, moments = robust.moments[:, :-1], robust.moments @ robust.residual(first_step)
        gain = np.linalg.pinv(whiten @ slopes) @ whiten
        misfit = whiten @ (moments - slopes @ (gain @ moments))
        response = path.directions @ (gain if efficient else np.linalg.pinv(slopes))
        coef = first_step + response @ moments
        spare, noise = data.k - data.d, long_window / (1.5 * data.n)
        j_test = ChiSquareTest.of(misfit @ misfit * (1 - (spare + 1) * noise), spare) if spare else None
        # Overfitting both adds variance and hides some. The last factor is the variance of Student's t.
        inflation = 1 / ((1 - efficient * spare * noise) ** 2 * (1 - 2 * noise))
        return cls(coef, inflation * response @ robust.scatter_at(robust.residual(coef)) @ response.T, j_test)


def invariance_p_value(robust: RobustAndersonRubin, coef: np.ndarray) -> float:
    return float(robust.p_values(robust.residual(coef)[None, :, None])[0])


def most_predictive_invariant(robust: RobustAndersonRubin, rank: int, alpha: float) -> tuple[np.ndarray, Status]:
    """Meet the moments of the ``rank`` directions that the instruments demonstrably move, with least squared error.

    The other directions' moments may be mere noise, and meeting those makes an estimate erratic. They get the least
    weight at which the test accepts, which is usually none.
    """
    path = robust.data.path

    def p_value(ols_share: float) -> float:
        return invariance_p_value(robust, path.coef(ols_share, rank))

    last = None
    for ols_share in np.geomspace(1, 1 / robust.data.n, 30).tolist():
        point = ols_share, p_value(ols_share)
        if point[1] < alpha:
            last = point
        elif last is None:
            return path.coef(1.0, rank), "invariant" if rank else "unconstrained"
        else:
            ols_share = edge_of_acceptance(p_value, last, point, alpha=alpha, tolerance=1e-11, steps=200)
            return path.coef(ols_share, rank), "invariant"
    return path.coef(1.0, rank), "rejected"
