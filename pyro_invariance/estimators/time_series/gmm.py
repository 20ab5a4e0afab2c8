"""Estimates from the moments ``sum z(t) r(t)``, whose terms are autocorrelated."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyro_invariance.estimators.time_series.rows import LaggedRows
from pyro_invariance.stats.linear.anderson_rubin import RobustAndersonRubin
from pyro_invariance.stats.linear.diagnosis import ChiSquareTest
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.outcomes import Status
from pyro_invariance.stats.weight_search import edge_of_acceptance

# Shares of the variance. A 95% interval that sees them covers 92.9% and 93.7%.
_TOLERATED, _WANTED = 0.85, 0.9
_WINDOWS_PER_MOMENT = 5
_LONGEST_WINDOW = 500


def usual_hac_lags(n: int) -> int:
    """Newey and West's rule."""
    return int(4 * (n / 100) ** (2 / 9))


def default_hac_lags(rows: LaggedRows, data: Factorisation) -> int:
    """The usual number, or more where the moments are so persistent that it would miss part of their variance.

    Valid instruments are independent of the residual, so a moment's autocorrelation is the product of theirs.
    """
    rule = usual_hac_lags(data.n)
    most = min(data.n // (_WINDOWS_PER_MOMENT * data.k), _LONGEST_WINDOW)
    if most <= rule:
        return rule
    path = data.path
    weights = np.column_stack([data.instruments @ path.instrument_axes[:, : data.d], data.residual(path.coef(0.0))])
    correlations = rows.autocorrelations(weights, most)
    terms = correlations[:-1] * correlations[-1]
    # Column L is the long-run variance as Bartlett's weights with L lags see it.
    truncated = 2 * terms.cumsum(1) - 1
    seen = truncated.cumsum(1) / np.arange(1, most + 2)
    if (seen[:, rule] >= _TOLERATED * truncated[:, -1]).all():
        return rule
    enough = (seen[:, rule:] >= _WANTED * truncated[:, -1:]).all(0)
    return rule + int(enough.argmax()) if enough.any() else most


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

        def scatter(coef: np.ndarray) -> np.ndarray:
            residual = robust.residual(coef)
            return np.einsum("iaj,a->ij", robust.scatter @ residual, residual)

        first_step = path.coef(0.0)
        variances, axes = np.linalg.eigh(scatter(first_step))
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
        return cls(coef, inflation * response @ scatter(coef) @ response.T, j_test)


def invariance_p_value(robust: RobustAndersonRubin, coef: np.ndarray) -> float:
    return ChiSquareTest.of(robust.statistic(robust.residual(coef))[0], robust.data.k).p_value


def most_predictive_invariant(robust: RobustAndersonRubin, rank: int, alpha: float) -> tuple[np.ndarray, Status]:
    """Meet the moments of the ``rank`` directions that the instruments demonstrably move, with least squared error.

    The other directions' moments may be mere noise, and meeting those makes an estimate erratic. They get the least
    weight at which the test accepts, which is usually none.
    """
    path = robust.data.path

    def p_value(slack: float) -> float:
        return invariance_p_value(robust, path.coef(slack, rank))

    last = None
    for slack in np.geomspace(1, 1 / robust.data.n, 30).tolist():
        point = slack, p_value(slack)
        if point[1] < alpha:
            last = point
        elif last is None:
            return path.coef(1.0, rank), "invariant" if rank else "unconstrained"
        else:
            slack = edge_of_acceptance(p_value, last, point, alpha=alpha, tolerance=1e-11, steps=200)
            return path.coef(slack, rank), "invariant"
    return path.coef(1.0, rank), "rejected"
