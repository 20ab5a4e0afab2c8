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
from pyro_invariance.report.summary import Summary
from pyro_invariance.rows.shards import collective

_NAMED = {"ols": 0.0, "2sls": 1.0, "tsls": 1.0}
_FULLER = re.compile(r"fuller(?:\((\d+\.?\d*)\))?")


class KClass(InstrumentalEstimator):
    """Minimise ``(1 - kappa) |r|^2 + kappa |P r|^2``, where P projects the residual r on the instruments.

    Controls and the intercept are regressed out first, so they are never penalised.

    Parameters
    ----------
    kappa : float, "ols", "2sls", "liml" or "fuller(a)"
        The last three estimate the causal effect, and need as many instruments as predictors.
    covariance : "classical", "robust" or "cluster"
        For standard errors and :meth:`conf_set`. "robust" is HC1. Passing ``clusters`` to :meth:`fit` selects the last.
    fit_intercept : bool
    missing : "raise" or "drop"
    device : optional
        Where the rows are summed.

    Attributes
    ----------
    coef_, coef_names_, control_coef_, intercept_, kappa_
    std_errors_, control_std_errors_, intercept_std_error_
        None for a number kappa other than 0 and 1, whose target is not the causal effect.
    diagnostics_ : Diagnosis

    Examples
    --------
    >>> a, h, e = np.random.default_rng(0).normal(size=(3, 5000))
    >>> x = a + h
    >>> model = KClass("2sls").fit(x, 2 * x + h + e, a)
    >>> ((low, high),) = model.conf_set()
    >>> model.coef_.round(1), low < 2 < high
    (array([2.]), True)
    """

    def __init__(
        self,
        kappa: float | str = "2sls",
        *,
        covariance: str = "classical",
        fit_intercept: bool = True,
        missing: str = "raise",
        device: Device = None,
    ) -> None:
        self.kappa = kappa
        self.covariance = covariance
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
        slack, self._causal = self._slack()
        kind, groups = self._prepare_inference(data, rows)
        factors = self._factors
        self._keep(data, factors.path.coef(slack), "fixed")
        self.kappa_, self._fitted_slack = 1 - slack, slack
        # Classical errors need no rows, so they wait until they are asked for.
        self._sandwich = None
        if kind != "classical" and self._has_errors:
            self._sandwich = coefficient_covariance(factors, slack, rows, groups)
        return self

    @property
    def _has_errors(self) -> bool:
        check_is_fitted(self)
        return self._causal or self._fitted_slack == 1

    def _errors(self) -> tuple[np.ndarray, int]:
        """In the order of the predictors, the controls and any intercept; and their degrees of freedom."""
        factors = self._factors
        variances, df = self._sandwich or coefficient_covariance(factors, self._fitted_slack, None, None)
        parts = np.split(np.sqrt(variances.clip(min=0)), [factors.layout.intercept, factors.c])
        return np.concatenate(parts[::-1]), df

    @property
    def std_errors_(self) -> np.ndarray | None:
        return self._errors()[0][: len(self.coef_)] if self._has_errors else None

    @property
    def control_std_errors_(self) -> np.ndarray | None:
        return self._errors()[0][len(self.coef_) :][: len(self.control_coef_)] if self._has_errors else None

    @property
    def intercept_std_error_(self) -> float | None:
        return float(self._errors()[0][-1]) if self._has_errors and self._factors.layout.intercept else None

    def _slack(self) -> tuple[float, bool]:
        """1 - kappa, and whether it estimates the causal effect."""
        kappa = self.kappa.lower().replace(" ", "") if isinstance(self.kappa, str) else self.kappa
        kappa = _NAMED.get(kappa, kappa) if isinstance(kappa, str) else kappa
        factors = self._factors
        if isinstance(kappa, numbers.Real) and math.isfinite(kappa):
            slack, causal = 1 - float(kappa), kappa == 1
        elif kappa == "liml":
            slack, causal = self._fuller_slack(0), True
        elif fuller := _FULLER.fullmatch(str(kappa)):
            slack, causal = self._fuller_slack(float(fuller[1] or 1)), True
        else:
            raise ValueError(f'kappa must be a number, "ols", "2sls", "liml" or "fuller(a)", but got {self.kappa!r}.')
        if (causal or slack < 0) and factors.path.rank < factors.d:
            raise ValueError(
                f"The model is under-identified: {factors.k} instrument(s) move the {factors.d} predictors in only "
                f"{factors.path.rank} direction(s), so kappa={self.kappa!r} has no solution. Add instruments, or use "
                "PULSE or AnchorRegression(gamma=inf) for the most predictive invariant model."
            )
        if factors.path.curvature(slack).min() <= 0:
            raise ValueError(f"kappa={self.kappa!r} is so large that the loss has no minimum. Use 'liml' or less.")
        return slack, causal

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

    def summary(self) -> Summary:
        """A regression table, Anderson-Rubin sets, diagnostics, and what may be concluded."""
        terms = None
        if self._has_errors:
            (names, coef), (errors, df) = self._terms(), self._errors()
            t = coef / errors
            columns = names, coef, errors, t, 2 * stdtr(df, -abs(t)), *self._intervals(0.05).T
            header = "term", "coefficient", "std. error", "t", "p-value", "2.5%", "97.5%"
            terms = [header, *zip(*columns, strict=True)]
        diagnosis = self.diagnostics_
        if not self._causal:
            meaning = "These coefficients describe a prediction. They are not causal unless nothing confounds X and y."
        elif diagnosis.identified:
            meaning = (
                "The predictors' coefficients are causal effects if the instruments are valid and the effects linear."
            )
        else:
            meaning = "Do not read these coefficients as causal effects."
        facts = {
            "kappa": f"{self.kappa_:.8g}" + (f" ({self.kappa})" if isinstance(self.kappa, str) else ""),
            **self._inference_facts(),
        }
        return self._summarise(
            "K-class", facts, self._inference_tables(diagnosis), [meaning, *diagnosis.findings()], terms
        )
