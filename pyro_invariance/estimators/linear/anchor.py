"""Anchor regression: protection against shifts of a chosen size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.linear.base import LinearEstimator
from pyro_invariance.estimators.linear.gamma import automatic_gamma, environments_of, held_out_errors
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.settings import Device, as_list, require_number
from pyro_invariance.report.summary import Summary
from pyro_invariance.rows.shards import collective
from pyro_invariance.stats.linear.design import LabelledRows
from pyro_invariance.stats.linear.factorisation import Factorisation

GAMMAS = (*(2.0**power for power in range(-2, 13)), math.inf)


class AnchorPath(NamedTuple):
    """One row for each gamma."""

    gammas: np.ndarray
    coef: np.ndarray
    control_coef: np.ndarray
    intercept: np.ndarray
    mse: np.ndarray


class AnchorRegression(LinearEstimator):
    """Minimise ``|M r|^2 + gamma |P r|^2``, where P projects on the instruments (anchors) and M = I - P.

    In a linear structural model this minimises the worst mean squared error over shifts that enter as the anchors
    do, with up to gamma times their second moment. Anchors may act on y directly. After Rothenhäusler,
    Meinshausen, Bühlmann and Peters (2021).

    Parameters
    ----------
    gamma : "auto", "cv" or float
        0 adjusts for the anchors, 1 is least squares, and infinity is the most predictive invariant solution, which
        is two-stage least squares where that exists. "auto" goes to invariance if that removes the bias in held-out
        environments, and otherwise leaves least squares only as far as their errors clearly call for. "cv" takes the
        gamma whose worst held-out error is least.
    ridge, lasso : float
        Add ``ridge |b|^2 + 2 lasso |b|_1`` to the loss per row, with X and y standardised. Either one allows more
        predictors than rows. A lasso needs a finite gamma.
    gammas : sequence of float, optional
        The candidates for these two, and the default of :meth:`path`: powers of two from 1/4 to 4096, and infinity.
    fit_intercept, missing, device
        As in :class:`KClass`.

    Attributes
    ----------
    coef_, coef_names_, control_coef_, intercept_, gamma_, diagnostics_, price_
    cv_gammas_, cv_errors_ : shapes (gammas,) and (environments, gammas), after "cv"

    Examples
    --------
    >>> a, h, e = np.random.default_rng(0).normal(size=(3, 50_000))
    >>> x = a + h
    >>> AnchorRegression().fit(x, 2 * x + 2 * h + e, a).path([1, 4, math.inf]).coef.round(1).ravel()
    array([3. , 2.4, 2. ])
    """

    def __init__(
        self,
        gamma: float | str = "auto",
        *,
        ridge: float = 0.0,
        lasso: float = 0.0,
        gammas: Sequence[float] | None = None,
        fit_intercept: bool = True,
        missing: str = "raise",
        device: Device = None,
    ) -> None:
        self.gamma = gamma
        self.ridge = ridge
        self.lasso = lasso
        self.gammas = gammas
        self.fit_intercept = fit_intercept
        self.missing = missing
        self.device = device

    @collective
    def fit(
        self,
        X: Any,
        y: Any,
        instruments: Any,
        controls: Any = None,
        *,
        sample_weight: Any = None,
        environments: Any = None,
        process_group: Any = None,
    ) -> Self:
        """Fit to X (n, d), y (n,), anchors (n, k) and controls (n, c).

        ``environments`` labels the rows for choosing gamma. By default they are the anchors' values, or ranges of them.
        """
        self._penalties = require_number("ridge", self.ridge, zero=True), require_number("lasso", self.lasso, zero=True)
        data, rows = self._read(
            X, y, instruments, controls, sample_weight=sample_weight, environments=environments, group=process_group
        )
        gamma, self._reason = self._choose(data, rows) if self.gamma in ("auto", "cv") else (self.gamma, "")
        self._keep(data, self._solve(self._factors, [gamma])[0], "validated" if self._reason else "fixed")
        self.gamma_ = float(gamma)
        self.price_.warn(stacklevel=3)
        return self

    def path(self, gammas: Sequence[float] | None = None) -> AnchorPath:
        """The fits for many gammas, without another pass over the rows."""
        check_is_fitted(self)
        factors, gammas = self._factors, as_list(self._candidates() if gammas is None else gammas)
        coef = self._solve(factors, gammas)
        residuals = factors.residual(coef)
        others, intercept = factors.control_coef(residuals).T, factors.layout.intercept
        mse = np.square(factors.values(residuals)).sum(0) / factors.n
        return AnchorPath(np.array(gammas, float), coef, others[:, intercept:], others[:, :intercept].sum(1), mse)

    def _along_path(self, ols_shares: np.ndarray) -> np.ndarray:
        """With this fit's penalties. A lasso needs a finite gamma."""
        return self._solve(
            self._factors, list(1 / ols_shares.clip(min=ols_shares[-2] if self._penalties[1] else 1e-300))
        )

    def _candidates(self) -> Sequence[float]:
        return self.gammas if self.gammas is not None else GAMMAS[:-1] if self._penalties[1] else GAMMAS

    def _solve(self, factors: Factorisation, gammas: Sequence[Any]) -> np.ndarray:
        ridge, lasso = self._penalties
        gammas = [
            g if g == math.inf else require_number('gamma, unless inf, "auto" or "cv",', g, zero=True) for g in gammas
        ]
        if lasso:
            return np.array([_lasso(factors, gamma, ridge, lasso) for gamma in gammas])
        path = factors.ridge_path(ridge) if ridge else factors.path
        if 0 in gammas and path.correlations[0] > 1 - 1e-12:
            raise ValueError("gamma=0 removes the anchors from X, but they determine a predictor. Use a larger gamma.")
        return np.array([path.coef(1 / gamma if gamma else math.inf) for gamma in gammas])

    def _choose(self, data: Dataset, rows: LabelledRows) -> tuple[float, str]:
        factors, gammas = self._factors, self._candidates()
        if self.gamma == "auto":
            gammas = sorted({1.0, *(gamma for gamma in gammas if gamma > 1)})
            return automatic_gamma(data, rows, factors, self._solve, gammas, self._penalties[0] or self._penalties[1])
        environments = environments_of(data, rows, factors, factors.residual(self._solve(factors, [1.0])[0]))
        if len(environments) < 3:
            raise ValueError(
                f'gamma="cv" needs at least 3 environments, but found {len(environments)}. Label them with '
                "fit(..., environments=labels), or give a number gamma."
            )
        try:
            errors = held_out_errors(rows, environments, self._solve, gammas)
        except ValueError as error:
            raise ValueError(f'gamma="cv" failed with an environment left out. {error}') from error
        self.cv_gammas_, self.cv_errors_ = np.array(gammas, float), errors.squares
        return gammas[int(errors.squares.max(0).argmin())], "the least worst error in held-out environments"

    def summary(self) -> Summary:
        """The coefficients, and what they protect against."""
        check_is_fitted(self)
        facts: dict[str, Any] = {"gamma": f"{self.gamma_:g}" + (f" ({self._reason})" if self._reason else "")}
        facts |= {name: value for name, value in zip(("ridge", "lasso"), self._penalties, strict=True) if value}
        facts |= self.price_.facts()
        reach = (
            "of any size" if self.gamma_ == math.inf else f"up to {self.gamma_**0.5:.3g} times as large as in the data"
        )
        notes = [
            f"In a linear model, these coefficients guard predictions against shifts of the anchors {reach}. "
            "They are not causal effects in general, so they have no standard errors.",
            *self.price_.notes(),
        ]
        if any(self._penalties):
            return self._summarise("Anchor regression", facts, [], notes)
        diagnosis = self.diagnostics_
        if self.gamma_ == math.inf and diagnosis.rank < min(self._factors.k, self._factors.d):
            notes.append(
                "The anchors barely move X in some direction, where an infinite gamma fits noise. Prefer PULSE."
            )
        return self._summarise("Anchor regression", facts, diagnosis.tables(), notes)


def _lasso(factors: Factorisation, gamma: float, ridge: float, lasso: float) -> np.ndarray:
    """Anchor regression is least squares once the part that the anchors explain is stretched by sqrt(gamma)."""
    from sklearn.linear_model import lars_path  # slow to import, and needed only here

    if gamma == math.inf:
        raise ValueError("A lasso needs a finite gamma. Pass a large one, or use ridge.")
    X, y, Z = factors.with_ridge(ridge)
    scale, unit = factors.spread[factors.layout.predictors], factors.spread[-1]
    X, y = (part + (gamma**0.5 - 1) * Z @ (Z.T @ part) for part in (X / scale, y / unit))
    # LARS divides by the number of rows, and stops within an absolute tolerance; large values make that negligible.
    size = 1e6 * len(X)
    _, _, coef = lars_path(X, size * y, alpha_min=1e6 * lasso, method="lasso", max_iter=50 * len(X), return_path=False)
    return coef / size * unit / scale
