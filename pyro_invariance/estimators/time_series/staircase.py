"""From the coefficients of a VAR: do lags of the instruments identify the equation of y?"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import null_space

from pyro_invariance.estimators.time_series.lags import lag_name
from pyro_invariance.report.summary import Report, Summary, summarise
from pyro_invariance.stats.linear.diagnosis import directions_table, orthonormal_rows

_TOLERANCE = 1e-9  # of a singular value: above the rounding that the steps gather
# Rescaling by more than this would lift rounding errors above the tolerance.
_LEAST_SCALE = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class VARIdentification(Report):
    """The result of :func:`identify_var`. It prints in words.

    Attributes
    ----------
    names : the regressors of nuisance IV: the lags of X, then those of y
    rank : int
        Of their covariance with the past of the instruments.
    unidentified_directions : shape (regressors - rank, regressors)
        Orthonormal changes of the coefficients that no lag of the instruments can detect.
    """

    names: tuple[str, ...]
    rank: int
    unidentified_directions: np.ndarray

    @property
    def identified(self) -> bool:
        return self.rank == len(self.names)

    def summary(self) -> Summary:
        verdict = (
            "Enough lags of the instruments identify every coefficient."
            if self.identified
            else "No number of lags identifies the coefficients along the open directions. Nuisance IV then gives "
            "the most predictive invariant model, which is not the causal one."
        )
        facts = {"regressors": len(self.names), "rank": self.rank}
        tables = directions_table(self.names, self.unidentified_directions.round(12) + 0.0)
        return summarise("Identification of a VAR", facts, tables, [verdict])


def identify_var(dynamics: Any, loadings: Any) -> VARIdentification:
    """Whether nuisance IV identifies the equation of y in ``s(t) = F s(t-1) + G I(t-1) + noise``, with s = (X, y).

    It does exactly if ``[G, F G, F^2 G, ...]`` has full rank. For one instrument, that is the criterion of Thams et
    al. (2024): no two Jordan blocks of F share an eigenvalue, and the instrument enters each block at its source.
    Neither form is stable in floating point, so the span is built one orthogonal step at a time (the staircase).
    The instruments' own dynamics and the confounders play no part.

    Parameters
    ----------
    dynamics : shape (d + 1, d + 1), or (order, d + 1, d + 1)
        F. A row holds the equation of one variable, and y comes last.
    loadings : shape (d + 1, k), or (order, d + 1, k)
        G.

    Examples
    --------
    Two predictors with the same dynamics move in step, so one instrument cannot tell them apart:

    >>> report = identify_var([[0.5, 0, 0], [0, 0.5, 0], [0.7, 0.4, 0.3]], [1, 1, 0])
    >>> report.identified, abs(report.unidentified_directions).round(2)
    (False, array([[0.71, 0.71, 0.  ]]))
    >>> identify_var([[0.5, 0, 0], [0, -0.5, 0], [0.7, 0.4, 0.3]], [1, 1, 0]).identified
    True
    """
    F, G = np.array(dynamics, float, ndmin=3), np.asarray(loadings, float)
    G = np.array(G[:, None] if G.ndim == 1 else G, ndmin=3)
    if F.ndim > 3 or G.ndim > 3 or F.shape[1] != F.shape[2] or G.shape[:2] != F.shape[:2] or not G.size:
        raise ValueError(
            f"dynamics has shape {np.shape(dynamics)} and loadings {np.shape(loadings)}. Pass shapes (d + 1, d + 1) "
            "and (d + 1, k), or one such matrix of each for every lag."
        )
    if not (np.isfinite(F).all() and np.isfinite(G).all()):
        raise ValueError("dynamics or loadings has missing or infinite values. Pass finite coefficients.")
    order, size, k = G.shape
    scale = _reach(F, G)
    G = G / scale[:, None]
    lags = np.zeros((order, size + k, size + k))
    lags[:, :size, :size] = F * scale / scale[:, None]
    lags[:, :size, size:] = G / np.linalg.norm(G, axis=(0, 1)).clip(min=1e-300)
    # The state holds every lag of X, y and the instruments; a shock enters at the newest instruments.
    reached = _staircase(companion(lags), np.eye(order * (size + k))[:, size : size + k])
    terms = [(lag, i) for lag in range(order) for i in range(size - 1)] + [(lag, size - 1) for lag in range(order)]
    moved = _significant(reached[[lag * (size + k) + i for lag, i in terms]])
    directions = null_space(moved.T) / scale[[i for _, i in terms], None]
    names = tuple(lag_name("y" if i == size - 1 else f"x{i}", lag + 1) for lag, i in terms)
    return VARIdentification(names, moved.shape[1], orthonormal_rows(directions))


def companion(lags: np.ndarray) -> np.ndarray:
    """The matrix of the VAR(1) whose state stacks the lags of a VAR(p), newest first."""
    order, size, _ = lags.shape
    return np.vstack([np.hstack(list(lags)), np.eye((order - 1) * size, order * size)])


def _reach(F: np.ndarray, G: np.ndarray) -> np.ndarray:
    """How far the instruments could move each variable if no paths cancelled: a unit that is not the user's."""
    paths, entries = abs(F).sum(0), abs(G).sum(0)
    entries = (entries / entries.max(0).clip(min=1e-300)).sum(1)
    damped = paths / max(2 * abs(np.linalg.eigvals(paths)).max(), 1.0)
    reach = np.linalg.solve(np.eye(len(paths)) - damped, entries)
    return (reach / max(reach.max(), 1e-300)).clip(min=_LEAST_SCALE)


def _staircase(matrix: np.ndarray, start: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the least subspace that holds ``start`` and that the matrix maps into itself."""
    matrix = matrix / max(np.linalg.norm(matrix, 2), 1e-300)
    basis = newest = start
    while newest.size:
        newest = matrix @ newest
        for _ in range(2):  # once leaves rounding errors that could pass for a direction
            newest = newest - basis @ (basis.T @ newest)
        newest = _significant(newest)
        basis = np.hstack([basis, newest])
    return basis


def _significant(columns: np.ndarray) -> np.ndarray:
    left, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return left[:, singular_values > _TOLERANCE]
