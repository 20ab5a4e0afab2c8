"""The factorisation from which every linear estimate follows, and the whole K-class path in closed form."""

from __future__ import annotations

import copy
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dtrtri

from pyro_invariance.stats.linear.rows import ColumnLayout, is_well_conditioned
from pyro_invariance.stats.projection import (
    RANK_TOLERANCE,
    require_free_instruments,
    require_independent,
    require_spare_rows,
)

# Relative to a column's spread: what the factorisation can resolve, and what the effects of several labels can.
_RESOLUTION, _ABSORBED_RESOLUTION = 1e-9, 1e-7


class Factorisation:
    """The data, reduced to a triangle. A variable is a combination of its columns, kept as the weights of that.

    Attributes
    ----------
    controls, instruments : weights of orthonormal bases of the controls, and of Z
    predictors, response : weights of X and y
    Z : the values of ``instruments``
    c, k, d : the ranks of the controls and of Z, and the number of predictors
    names : of the predictors
    """

    exogenous_names: tuple[str, ...] = ()
    """The predictors that :meth:`without_exogenous` has moved among the controls."""

    def __init__(self, triangle: np.ndarray, layout: ColumnLayout, n: int) -> None:
        self.triangle, self.layout, self.n, self.names = triangle, layout, n, layout.names[layout.predictors]
        columns, absorbed = np.eye(layout.width), layout.absorbed
        # Each column is judged as it was before the controls were removed.
        spread = np.sqrt(np.square(triangle[layout.intercept :]).sum(0) + (absorbed.explained if absorbed else 0))
        spread[0] = spread[0] or (abs(triangle[0, 0]) if layout.intercept else 0.0)
        offsets = np.sqrt(n) * abs(layout.origin)
        varies = spread > 1e-14 * offsets
        self.spread = np.where(varies, spread, np.inf)
        rounding = np.minimum(4 * layout.rounding * (spread + offsets), spread / 50)
        noise = np.maximum(rounding, (_ABSORBED_RESOLUTION if absorbed else _RESOLUTION) * self.spread)
        self._scale = noise / RANK_TOLERANCE
        if layout.intercept:
            columns[0, 1:] = -triangle[0, 1:] / triangle[0, 0]
        self._units = columns / self._scale

        self.c = layout.controls.stop + (absorbed.count if absorbed else 0)
        self.d = layout.predictors.stop - layout.predictors.start
        require_spare_rows(n, self.c, "the controls")
        # With no redundant column, the triangle's inverse already holds both bases.
        inverse = dtrtri(triangle)[0] if varies.all() and is_well_conditioned(triangle) else None
        if inverse is not None and np.linalg.norm(noise[:, None] * inverse) >= 1:
            inverse = None
        self._independent = inverse is not None
        self.controls = self._basis(self._units[:, layout.controls]) if inverse is None else inverse[:, layout.controls]
        if self.controls.shape[1] < layout.controls.stop:
            self.require_independent_regressors()
        free = columns - self.controls @ (self.values(self.controls).T @ self.values(columns))
        place = layout.instruments
        self.instruments = self._basis(free[:, place] / self._scale[place]) if inverse is None else inverse[:, place]
        self.predictors, self.response = free[:, layout.predictors], free[:, -1]
        self.Z = self.values(self.instruments)
        self.k = self.instruments.shape[1]
        if fold := layout.fold:
            self.k += fold.rank - self._basis(self._units[:, fold.place]).shape[1]
        require_free_instruments(layout.names[layout.instruments], self.k)
        require_spare_rows(n, self.k + self.c, "the instruments and controls")
        self.residual_df = n - self.k - self.c

    @property
    def constant_loss(self) -> float:
        """The mean squared error of a constant, or of zero without an intercept."""
        return float(self.spread[-1] ** 2 / self.n)

    @cached_property
    def exogenous(self) -> np.ndarray:
        """Which predictors the instruments and controls determine, as when one is listed among both."""
        X = self.values(self.predictors)
        unexplained = np.linalg.norm(X - self.Z @ (self.Z.T @ X), axis=0)
        return unexplained <= np.maximum(1e-7 * np.linalg.norm(X, axis=0), self._scale[self.layout.predictors] * 1e-6)

    def without_exogenous(self) -> Factorisation | None:
        """The same model with those predictors as controls, for its tests; None if it has no others."""
        exogenous, count = self.exogenous, int(self.exogenous.sum())
        if count in (0, self.d):
            return None if count else self
        other = copy.copy(self)
        vars(other).pop("path", None)
        axes = np.linalg.qr(self.Z.T @ self.values(self.predictors[:, exogenous]), mode="complete").Q
        moved, other.instruments = self.instruments @ axes[:, :count], self.instruments @ axes[:, count:]
        kept = np.column_stack([self.predictors[:, ~exogenous], self.response])
        kept -= moved @ (self.values(moved).T @ self.values(kept))
        other.predictors, other.response, other.Z = kept[:, :-1], kept[:, -1], self.values(other.instruments)
        other.c, other.k, other.d = self.c + count, self.k - count, self.d - count
        names = np.array(self.names, dtype=object)
        other.names, other.exogenous_names = tuple(names[~exogenous]), tuple(names[exogenous])
        other.path = KClassPath(*other.with_ridge(0.0))
        return other if other.k else self

    def values(self, weights: np.ndarray) -> np.ndarray:
        return self.triangle @ weights

    def _basis(self, weights: np.ndarray) -> np.ndarray:
        _, singular_values, directions = np.linalg.svd(self.values(weights), full_matrices=False)
        kept = singular_values > RANK_TOLERANCE
        return weights @ (directions[kept].T / singular_values[kept])

    def require_independent_regressors(self) -> None:
        layout = self.layout
        require_spare_rows(self.n, self.c + self.d, "X and the controls")
        regressors = np.r_[layout.controls, layout.predictors]
        names = [layout.names[position] for position in regressors]
        require_independent(
            self.values(self._units[:, regressors]), names, layout.absorbed.names if layout.absorbed else ()
        )

    @cached_property
    def path(self) -> KClassPath:
        require_spare_rows(self.n, self.c + self.d, "X and the controls")
        return self.ridge_path(0.0)

    def ridge_path(self, ridge: float) -> KClassPath:
        """The path with ``ridge * sum (b_j * length of centred x_j)^2`` added to the loss."""
        X, y, Z = self.with_ridge(ridge)
        scale = self._scale[self.layout.predictors]
        if not (ridge or self._independent) and np.linalg.svd(X / scale, compute_uv=False)[-1] <= RANK_TOLERANCE:
            self.require_independent_regressors()
        path = KClassPath(X, y, Z)
        if path.ordinary_loss <= (1e-7 * self.spread[-1]) ** 2:
            raise ValueError(
                "y is an exact linear function of X and the controls, so no residual is left to test. "
                "Check that y, or something computed from it, is not among them."
            )
        return path

    def with_ridge(self, ridge: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """X, y and Z. A ridge is one more row per predictor, which the instruments do not reach."""
        X, y, Z = self.values(self.predictors), self.values(self.response), self.Z
        if not ridge:
            return X, y, Z
        scale = np.nan_to_num(self.spread[self.layout.predictors], posinf=1.0)
        return np.vstack([X, np.diag(ridge**0.5 * scale)]), np.pad(y, (0, self.d)), np.pad(Z, ((0, self.d), (0, 0)))

    def residual(self, coef: np.ndarray) -> np.ndarray:
        """The weights of r; a matrix of coefficients gives one column for each of its rows."""
        return (self.response - coef @ self.predictors.T).T

    def column_coef(self, residual: np.ndarray) -> np.ndarray:
        """The coefficients of the unshifted columns of the controls that a residual's weights imply."""
        coef = -residual[self.layout.controls]
        if self.layout.intercept:
            coef[0] += self.layout.origin @ residual
        return coef

    def control_coef(self, residual: np.ndarray) -> np.ndarray:
        """Those of the raw controls, intercept first."""
        coef = self.column_coef(residual)
        return self.layout.absorbed.with_dummies(coef, residual) if self.layout.absorbed else coef

    def strongest_instruments_and_residual(self) -> np.ndarray:
        """The weights of the instruments that move X, and last those of the residual of two-stage least squares."""
        path = self.path
        return np.column_stack([self.instruments @ path.instrument_axes[:, : self.d], self.residual(path.coef(0.0))])

    def sums_of_squares(self, coef: np.ndarray) -> tuple[float, float]:
        """``|P r|^2`` and ``|r|^2``."""
        residual = self.values(self.residual(coef))
        explained = residual @ self.Z
        return float(explained @ explained), float(residual @ residual)


class KClassPath:
    """The minimisers of ``s |r|^2 + (1 - s) |P r|^2``, where the OLS share s is 1 - kappa, or 1 / gamma.

    The share keeps its precision near two-stage least squares, where kappa and gamma lose theirs. In the
    canonical coordinates of X and Z each direction is shrunk on its own.
    """

    def __init__(self, X: np.ndarray, y: np.ndarray, Z: np.ndarray) -> None:
        basis, triangle = np.linalg.qr(X)
        ordinary_residual = y - basis @ (basis.T @ y)
        self.instrument_axes, self.correlations, axes = np.linalg.svd(Z.T @ basis)
        self.directions = np.linalg.solve(triangle, axes.T)
        """Columns b with orthonormal X b, from the most correlated with Z to the least."""
        self.ordinary = self.directions @ (axes @ (basis.T @ y))
        self.ordinary_loss = float(ordinary_residual @ ordinary_residual)
        self.moments = self.instrument_axes.T @ (Z.T @ ordinary_residual)
        self.rank = int((self.correlations > 1e-8).sum())

    def coef(self, ols_share: float, exact: int = 0) -> np.ndarray:
        """At a share of 0 with too few instruments, this is the most predictive invariant solution.

        The first ``exact`` directions get a share of 0.
        """
        s = self.correlations[: self.rank]
        gains = -s / (1 - s**2) if ols_share == np.inf else (1 - ols_share) * s / (ols_share + (1 - ols_share) * s**2)
        gains[:exact] = 1 / s[:exact]
        return self.ordinary + self.directions[:, : self.rank] @ (gains * self.moments[: self.rank])

    def curvature(self, ols_share: float) -> np.ndarray:
        """The eigenvalues of ``X' (I - kappa M) X`` along ``directions``."""
        squares = np.zeros(len(self.ordinary))
        squares[: len(self.correlations)] = self.correlations**2
        return ols_share + (1 - ols_share) * squares

    @cached_property
    def liml_ols_share(self) -> float:
        """From the least canonical correlation of [X y] with Z; ``[X y]' M [X y]`` may well be singular."""
        k, d = len(self.moments), len(self.ordinary)
        if k <= d:
            return 0.0
        joint = np.column_stack([np.eye(k, d) * self.correlations, self.moments / self.ordinary_loss**0.5])
        share = np.linalg.svd(joint, compute_uv=False)[-1] ** 2
        return float(-share / (1 - share))
