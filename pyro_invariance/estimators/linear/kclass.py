"""K-class estimators: least squares, two-stage least squares, LIML and Fuller's."""

from __future__ import annotations

import math
import numbers
import re
from typing import Any, Self

import numpy as np
from scipy.special import stdtr, stdtrit
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.linear.base import InstrumentalEstimator
from pyro_invariance.estimators.linear.covariance import coefficient_covariance
from pyro_invariance.inputs.settings import Device, require_number
from pyro_invariance.report.summary import Cells, Summary
from pyro_invariance.rows.shards import collective
from pyro_invariance.stats.linear.noise import Noise

_NAMED = {"ols": 0.0, "2sls": 1.0, "tsls": 1.0}
_FULLER = re.compile(r"fuller(?:\((\d+\.?\d*)\))?")


class KClass(InstrumentalEstimator):
    """Minimise ``(1 - kappa) |r|^2 + kappa |P r|^2``, where P projects the residual r on the instruments.

    Controls and the intercept are regressed out first, so they are never penalised.

    Parameters
    ----------
    kappa : float, "ols", "2sls", "liml" or "fuller(a)"
        The last three estimate the causal effect, and need as many instruments as predictors. With exactly as many,
        LIML is two-stage least squares; with many more, it is free of that estimator's bias.
    covariance : "auto", "robust", "cluster", "hac" or "classical"
        For standard errors, tests and verdicts. "robust" is HC1, and ``clusters`` in :meth:`fit` select "cluster".
        "auto" is one of these two, with the errors of LIML and Fuller's estimator allowing for many instruments.
    hac_lags : int, optional
        How many rows apart "hac" lets the noise be dependent. By default it is chosen from the data.
    fit_intercept : bool
    missing : "raise" or "drop"
    device : optional
        Where the rows are summed.

    Attributes
    ----------
    coef_, coef_names_, control_coef_, intercept_, kappa_
    covariance_ : shape (d, d)
    std_errors_, control_std_errors_, intercept_std_error_
        Like the covariance, None for a number kappa other than 0 and 1, whose target is not the causal effect.
        NaN for the categories of an absorbed label, and then for the intercept.
    diagnostics_ : Diagnosis
    first_stage_ : FirstStageRegression

    Examples
    --------
    >>> a, h, e = np.random.default_rng(0).normal(size=(3, 5000))
    >>> x = a + h
    >>> model = KClass().fit(x, 2 * x + h + e, a)
    >>> ((low, high),) = model.conf_set()
    >>> model.coef_.round(1), low < 2 < high
    (array([2.]), True)
    """

    def __init__(
        self,
        kappa: float | str = "liml",
        *,
        covariance: str = "auto",
        hac_lags: int | None = None,
        fit_intercept: bool = True,
        missing: str = "raise",
        device: Device = None,
    ) -> None:
        self.kappa = kappa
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
        data, rows = self._read(
            X, y, instruments, controls, sample_weight=sample_weight, clusters=clusters, group=process_group
        )
        ols_share, self._causal = self._ols_share()
        noise, factors = self._prepare_inference(data, rows), self._factors
        is_robust = type(noise) is not Noise
        self._tests_robustly = is_robust and not self._inference.refusal
        self._is_two_stage = ols_share == 0
        self._keep(data, factors.path.coef(ols_share), "fixed")
        self.kappa_, self._fitted_ols_share = 1 - ols_share, ols_share
        # Classical errors need no rows, so they wait until they are asked for.
        self._sandwich = None
        if is_robust and self._has_errors:
            many = self.covariance == "auto" and ols_share not in (0, 1)
            self._sandwich = coefficient_covariance(factors, ols_share, noise, many)
        return self

    @property
    def _has_errors(self) -> bool:
        check_is_fitted(self)
        return self._causal or self._fitted_ols_share == 1

    def _covariance(self) -> tuple[np.ndarray, float]:
        return self._sandwich or coefficient_covariance(
            self._factors, self._fitted_ols_share, Noise(self._factors), False
        )

    def _errors(self) -> tuple[np.ndarray, float]:
        """In the order of :meth:`_terms`; and their degrees of freedom."""
        (covariance, df), layout = self._covariance(), self._factors.layout
        errors = np.sqrt(covariance.diagonal().clip(min=0))
        intercept, controls, predictors = np.split(errors, [layout.intercept, layout.controls.stop])
        return np.concatenate([predictors, controls, [] if layout.absorbed else intercept]), df

    @property
    def covariance_(self) -> np.ndarray | None:
        return self._covariance()[0][-len(self.coef_) :, -len(self.coef_) :].copy() if self._has_errors else None

    @property
    def std_errors_(self) -> np.ndarray | None:
        return self._errors()[0][: len(self.coef_)] if self._has_errors else None

    @property
    def control_std_errors_(self) -> np.ndarray | None:
        if not self._has_errors:
            return None
        errors, absorbed = np.full(len(self.control_coef_), np.nan), self._factors.layout.absorbed
        errors[absorbed.is_column() if absorbed else ...] = self._errors()[0][len(self.coef_) :][: len(errors)]
        return errors

    @property
    def intercept_std_error_(self) -> float | None:
        if not (self._has_errors and self._has_intercept):
            return None
        return math.nan if self._factors.layout.absorbed else float(self._errors()[0][-1])

    def _ols_share(self) -> tuple[float, bool]:
        """1 - kappa, and whether it estimates the causal effect."""
        kappa = self.kappa.lower().replace(" ", "") if isinstance(self.kappa, str) else self.kappa
        kappa = _NAMED.get(kappa, kappa) if isinstance(kappa, str) else kappa
        factors = self._factors
        if isinstance(kappa, numbers.Real) and math.isfinite(kappa):
            ols_share, causal = 1 - float(kappa), kappa == 1
        elif kappa == "liml":
            ols_share, causal = self._fuller_ols_share(0), True
        elif fuller := _FULLER.fullmatch(str(kappa)):
            ols_share, causal = self._fuller_ols_share(float(fuller[1] or 1)), True
        else:
            raise ValueError(f'kappa must be a number, "ols", "2sls", "liml" or "fuller(a)", but got {self.kappa!r}.')
        if (causal or ols_share < 0) and factors.path.rank < factors.d:
            raise ValueError(
                f"The model is under-identified: {factors.k} instrument(s) move the {factors.d} predictors in only "
                f"{factors.path.rank} direction(s), so kappa={self.kappa!r} has no solution. Add instruments, or use "
                "PULSE or AnchorRegression(gamma=inf) for the most predictive invariant model."
            )
        if factors.path.curvature(ols_share).min() <= 0:
            raise ValueError(f"kappa={self.kappa!r} is so large that the loss has no minimum. Use 'liml' or less.")
        return ols_share, causal

    def conf_int(self, alpha: float = 0.05) -> np.ndarray:
        """Wald intervals of shape (d, 2). With weak instruments they cover too rarely: use :meth:`conf_set`."""
        if not self._has_errors:
            raise ValueError(
                f"kappa={self.kappa!r} does not estimate the causal effect, so it has no standard errors. "
                "Use conf_set() for the causal effect."
            )
        return self._intervals(require_number("alpha", alpha, below=1))[: len(self.coef_)]

    def _intervals(self, alpha: float) -> np.ndarray:
        errors, df = self._errors()
        return self._terms()[1][:, None] + np.outer(errors, [1, -1]) * stdtrit(df, alpha / 2)

    def _table(self) -> Cells:
        if not self._has_errors:
            return super()._table()
        (names, coef), (errors, df) = self._terms(), self._errors()
        with np.errstate(divide="ignore", invalid="ignore"):  # a cluster's own dummy may have no error
            t = coef / errors
        columns = names, coef, errors, t, 2 * stdtr(df, -abs(t)), *self._intervals(0.05).T
        return [("term", "coefficient", "std. error", "t", "p-value", "2.5%", "97.5%"), *zip(*columns, strict=True)]

    def to_frame(self) -> Any:
        """The regression table in pandas, which can write it as LaTeX. ``lower`` and ``upper`` bound a 95% interval."""
        return super().to_frame().rename(columns={"2.5%": "lower", "97.5%": "upper"})  # LaTeX reads % as a comment

    def summary(self) -> Summary:
        """A regression table, Anderson-Rubin sets, diagnostics, and what may be concluded."""
        diagnosis = self.diagnostics_
        if not self._causal or diagnosis.exogenous.all():
            meaning = "These coefficients describe a prediction. They are not causal unless nothing confounds X and y."
        elif diagnosis.identified:
            meaning = (
                "The predictors' coefficients are causal effects if the instruments are valid and the effects linear."
            )
        else:
            meaning = "Do not read these coefficients as causal effects."
        facts = {
            "kappa": f"{self.kappa_:.8g}" + (f" ({self.kappa})" if isinstance(self.kappa, str) else ""),
            "covariance": self._inference.description,
            "mean squared error": self.price_.loss,
        }
        return self._summarise("K-class", facts, self._inference_tables(diagnosis), [meaning, *diagnosis.findings()])
