"""PULSE: least squares among the linear models whose residual passes a test of no correlation."""

from __future__ import annotations

import warnings
from typing import Any, Self

import numpy as np
from scipy.special import chdtri
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.linear.base import InstrumentalEstimator
from pyro_invariance.inputs.settings import Device, require_choice, require_number
from pyro_invariance.report.summary import Summary
from pyro_invariance.rows.shards import collective
from pyro_invariance.stats.linear.noise import ClusteredNoise
from pyro_invariance.stats.outcomes import MEANINGS, PREDICTION_ONLY, NotInvariantWarning, Status
from pyro_invariance.stats.price import could_not_fail
from pyro_invariance.stats.weight_search import edge_of_acceptance

_CONVENTIONS = ("pulse_excluded_df", "pulse_paper", "pulse_r_package")
_FALLBACK = "The coefficients are those of Fuller(4)."


class PULSE(InstrumentalEstimator):
    """Minimise ``|r|^2`` subject to ``m |P r|^2 / |r|^2 <= Q``, a chi-square quantile (Jakobsen and Peters, 2022).

    It works with fewer instruments than predictors, and then tends to the most predictive invariant solution. It
    leans towards least squares by design, so it has no standard errors; :meth:`conf_set` covers the causal effect.

    Parameters
    ----------
    alpha : float
        The level of the test.
    convention : str
        With k instruments and c controls (the intercept included), m and the degrees of freedom are

        - "pulse_excluded_df": n - k - c and k;
        - "pulse_paper": n - k - c + Q and k + c, as in the authors' tables;
        - "pulse_r_package": n and k + c, as in their R package.

        The last two are conservative: each control pulls them towards least squares.
    beyond_2sls : bool
        If two-stage least squares is rejected but LIML is not, return the constrained minimiser between them.
        False gives up there, as the authors do.
    covariance : "auto", "robust", "cluster", "hac" or "classical"
        "auto" fits by the paper's test, and gives robust sets and diagnostics. The next three, and ``clusters`` in
        :meth:`fit`, take the first point of the K-class path that the robust Anderson-Rubin test accepts.
    hac_lags, fit_intercept, missing, device
        As in :class:`KClass`.

    Attributes
    ----------
    coef_, coef_names_, control_coef_, intercept_, kappa_, p_value_, diagnostics_, price_
    status_ : "invariant", "unconstrained" (least squares passes), or "rejected" (the fit is Fuller(4))

    Examples
    --------
    >>> a, h, e = np.random.default_rng(0).normal(size=(3, 5000))
    >>> x = a + h
    >>> model = PULSE().fit(x, 2 * x + h + e, a)
    >>> model.status_, round(model.p_value_, 6)
    ('invariant', 0.05)
    """

    def __init__(
        self,
        alpha: float = 0.05,
        *,
        convention: str = "pulse_excluded_df",
        beyond_2sls: bool = True,
        covariance: str = "auto",
        hac_lags: int | None = None,
        fit_intercept: bool = True,
        missing: str = "raise",
        device: Device = None,
    ) -> None:
        self.alpha = alpha
        self.convention = convention
        self.beyond_2sls = beyond_2sls
        self.covariance = covariance
        self.hac_lags = hac_lags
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
        clusters: Any = None,
        process_group: Any = None,
    ) -> Self:
        """Fit to X (n, d), y (n,), instruments (n, k) and controls (n, c). Weights are inverse variances."""
        self._alpha = require_number("alpha", self.alpha, below=1)
        require_choice("convention", self.convention, _CONVENTIONS)
        data, rows = self._read(
            X, y, instruments, controls, sample_weight=sample_weight, clusters=clusters, group=process_group
        )
        noise, factors = self._prepare_inference(data, rows), self._factors
        self._tests_robustly = self.covariance not in ("auto", "classical") or clusters is not None
        if self._tests_robustly and self._inference.refusal:
            raise ValueError(self._inference.refusal)
        if self.convention != "pulse_excluded_df":
            if self._tests_robustly:
                raise ValueError(f"convention={self.convention!r} has no robust form. Use the default convention.")
            self._df += factors.c
            self._scale = self._scale + chdtri(self._df, self.alpha) if self.convention == "pulse_paper" else factors.n
        if isinstance(noise, ClusteredNoise) and noise.count <= chdtri(factors.k, self.alpha):
            raise ValueError(
                f"With {noise.count} clusters, the test of {factors.k} instrument(s) could hardly ever reject. "
                "Use more clusters or fewer instruments."
            )
        ols_share, status = self._search()
        self._keep(data, factors.path.coef(ols_share), status)
        self.kappa_ = 1 - ols_share
        if status == "rejected":
            warnings.warn(f"{MEANINGS[status]} {_FALLBACK}", NotInvariantWarning, stacklevel=3)
        self.price_.warn(stacklevel=3)
        return self

    @property
    def _level(self) -> float:
        return self._alpha

    def _search(self) -> tuple[float, Status]:
        path = self._factors.path

        def p_value(ols_share: float) -> float:
            return self._p_value(path.coef(ols_share))

        # The classical statistic falls all the way to LIML; the robust one need not, so it is checked on a grid.
        ols_shares = [*np.geomspace(1, 0.01 / self._factors.n, 80), 0.0] if self._tests_robustly else [1.0, 0.0]
        if self.beyond_2sls and path.liml_ols_share < 0 < path.curvature(path.liml_ols_share).min():
            ols_shares += list(np.linspace(0, path.liml_ols_share, 21 if self._tests_robustly else 2)[1:])
        last = None
        for ols_share in ols_shares:
            point = float(ols_share), p_value(ols_share)
            if point[1] < self.alpha:
                last = point
            elif last is None:
                return 1.0, "unconstrained"
            else:
                return edge_of_acceptance(
                    p_value, last, point, alpha=self.alpha, tolerance=1e-11, steps=200
                ), "invariant"
        return self._fuller_ols_share(4), "rejected"

    def summary(self) -> Summary:
        """The coefficients, Anderson-Rubin sets, diagnostics, and what may be concluded."""
        check_is_fitted(self)
        facts = {
            "status": self.status_,
            "kappa": f"{self.kappa_:.8g}",
            "p-value": f"{self.p_value_:.3g} (level {self._alpha:g}, {self._df} df)",
            "covariance": self._inference.description,
            **self.price_.facts(),
        }
        meaning = f"{MEANINGS[self.status_]} {_FALLBACK if self.status_ == 'rejected' else PREDICTION_ONLY}"
        diagnosis = self.diagnostics_
        notes = [
            meaning,
            *could_not_fail(self._factors.k, self._factors.d),
            *self.price_.notes(),
            *diagnosis.findings(),
        ]
        return self._summarise("PULSE", facts, self._inference_tables(diagnosis), notes)
