"""Nuisance IV and conditional IV."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.time_series.gmm import (
    GMM,
    invariance_p_value,
    most_predictive_invariant,
)
from pyro_invariance.estimators.time_series.lags import Lags, Order, default_instrument_lags, merged, run
from pyro_invariance.estimators.time_series.prediction import Equation, Forecast
from pyro_invariance.estimators.time_series.results import TimeSeriesResults
from pyro_invariance.estimators.time_series.rows import LaggedRows
from pyro_invariance.estimators.time_series.trend import Trend
from pyro_invariance.inputs.dataset import Dataset, answer_like
from pyro_invariance.inputs.settings import Device, require_choice, require_count, require_number
from pyro_invariance.inputs.timeline import Timeline, read_series
from pyro_invariance.stats.linear.diagnosis import orthonormal_rows
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.robust import RobustAndersonRubin
from pyro_invariance.stats.newey_west import usual_hac_lags
from pyro_invariance.stats.outcomes import MEANINGS, NotIdentifiedWarning, NotInvariantWarning


class TimeSeriesIV(TimeSeriesResults):
    """The effect of X(t - effect_lag) on y(t), from autocorrelated instruments I (Thams et al., 2024).

    Ordinary IV is inconsistent here, since the past of I drives both I and the past of y. With the default lags:

    - nuisance IV solves ``E[I(t-j) (y(t) - b X(t-1) - a y(t-1))] = 0`` for j = 2, 3, ..., so one instrument can
      identify several effects;
    - conditional IV solves ``E[I(t-2) (y(t) - b X(t-1)) | I(t-3), X(t-2), y(t-1)] = 0``, and needs as many
      instruments as predictors.

    The series must be a stationary linear VAR around a trend. Nothing but I and the controls may drive I, and I
    reaches y only through X. Hidden confounders and feedback from y to X are allowed.

    Parameters
    ----------
    method : "auto", "nuisance" or "conditional"
        "auto" is nuisance IV, unless only conditional IV identifies the effect, as when that is zero or small.
    order : int or list of lags
        Of the VAR: how many lags of X and y enter the equation, or how many of I are conditioned on. A list such as
        ``[1, 24, 168]`` names them.
    instrument_lags : int or list of lags, optional
        How many lags of I nuisance IV uses, and as many again behind each seasonal lag. By default one more than it
        has regressors, or fewer in short series and with many instruments.
    effect_lag : int
        The steps that X takes to reach y; 0 for an effect at the same time.
    instrument_delay : int, optional
        The steps that I takes to reach X. By default 1, or 0 if ``effect_lag`` is.
    conditioning_lags : int or list of lags
        How many lags of X and y conditional IV conditions on. 0 is valid too, but usually less precise.
    trend : "auto" or int
        The degree of a polynomial in time among the controls. "auto" takes the highest, up to 3, that I, X or y
        clearly has.
    weighting : "efficient" or "2sls"
        Two-step GMM, or its first step. Both have HAC errors.
    hac_lags : int, optional
        Of Bartlett's kernel. By default ``floor(4 (n / 100)^(2/9))``, or more if the moments are persistent.
    series_intercepts : bool
        Whether each of several series has its own level.
    alpha, rank_alpha : float
        The levels of the test of invariance and the intervals, and of the test that sets ``identified_``.
    missing : "raise" or "drop"
    device : optional

    Attributes
    ----------
    coef_, coef_names_, std_errors_ : shape (d,)
        For X at the effect's lag. The errors are infinite unless ``identified_``.
    lag_coef_, lag_names_, lag_std_errors_
        For all regressors: the lags of X, then any of y.
    identified_, rank_, unidentified_directions_
        If the rank is not demonstrably full, nuisance IV warns and gives the most predictive invariant model,
        which is not causal. Conditional IV raises.
    status_ : "fixed" if identified; else "invariant", "unconstrained" or "rejected"
    method_, trend_degree_, control_coef_, intercept_, j_test_, p_value_, instrument_lags_, hac_lags_, n_rows_

    Examples
    --------
    >>> from pyro_invariance.zoo import VARModel
    >>> lag = [[0.7, 0, 0, 0], [0, 0.6, 0, 0], [0.8, 0.7, 0.3, 0], [0, 0.8, 0.5, 0.6]]  # I, H, X and Y
    >>> data = VARModel(lag, n_instruments=1).scm().sample(20_000, seed=0)
    >>> model = TimeSeriesIV().fit(data["X1"], data["Y"], data["I1"])
    >>> model.coef_.round(1), model.identified_, model.instrument_lags_
    (array([0.5]), True, 3)
    """

    def __init__(
        self,
        method: str = "auto",
        order: int | Sequence[int] = 1,
        instrument_lags: int | Sequence[int] | None = None,
        effect_lag: int = 1,
        *,
        instrument_delay: int | None = None,
        conditioning_lags: int | Sequence[int] = 1,
        trend: int | str = "auto",
        weighting: str = "efficient",
        hac_lags: int | None = None,
        series_intercepts: bool = True,
        alpha: float = 0.05,
        rank_alpha: float = 0.01,
        missing: str = "raise",
        device: Device = None,
    ) -> None:
        self.method = method
        self.order = order
        self.instrument_lags = instrument_lags
        self.effect_lag = effect_lag
        self.instrument_delay = instrument_delay
        self.conditioning_lags = conditioning_lags
        self.trend = trend
        self.weighting = weighting
        self.hac_lags = hac_lags
        self.series_intercepts = series_intercepts
        self.alpha = alpha
        self.rank_alpha = rank_alpha
        self.missing = missing
        self.device = device

    def fit(self, X: Any, y: Any, instruments: Any, controls: Any = None, time: Any = None, series: Any = None) -> Self:
        """Fit to unlagged X (n, d), y (n,), instruments (n, k) and controls (n, c), which act at the time of y.

        ``time`` holds each row's number or date; by default a pandas index does, or else the order of the rows.
        ``series`` labels independent series. No lag reaches across a gap, a dropped row or two series.
        """
        self._forget()
        require_choice("method", self.method, ("auto", "nuisance", "conditional"))
        require_choice("weighting", self.weighting, ("efficient", "2sls"))
        self._alpha = require_number("alpha", self.alpha, below=1)
        rank_alpha = require_number("rank_alpha", self.rank_alpha, below=1)
        arguments = {"X": X, "y": y, "instruments": instruments, "controls": controls}
        tables, timeline, dropped = read_series(arguments, time, series, missing=self.missing, device=self.device)
        X, y, instruments, controls = map(tables.get, arguments)
        data = replace(Dataset.read(X, y, instruments, controls, missing="raise", device=None), dropped=dropped)

        degree = None if self.trend == "auto" else require_count('trend, unless "auto",', self.trend, least=0)
        trend = Trend.of(data, timeline, degree)
        detrended = trend.among_controls(data, timeline)
        self._equation: Equation | None = None
        if self.method == "conditional":
            self._estimate(*self._conditional_moments(detrended, timeline, rank_alpha), data, trend)
        else:
            self._estimate(*self._moments("nuisance", detrended, timeline, rank_alpha), data, trend)
            if self.method == "auto" and self.instrument_lags is None and not self.identified_:
                with suppress(ValueError):  # then conditional IV cannot identify the effect either
                    self._estimate(*self._conditional_moments(detrended, timeline, rank_alpha), data, trend)
        self._keep(data, timeline, trend)
        if not self.identified_:
            warnings.warn(self._verdict(), NotIdentifiedWarning, stacklevel=2)
        if self.status_ == "rejected":
            warnings.warn(MEANINGS["rejected"], NotInvariantWarning, stacklevel=2)
        return self

    def _moments(
        self, method: str, data: Dataset, timeline: Timeline, rank_alpha: float
    ) -> tuple[LaggedRows, RobustAndersonRubin, int]:
        """With the number of directions in which they identify the coefficients."""
        lags = self._choose_lags(method, data, timeline, self.instrument_lags)
        rows, robust = self._sum_moments(data, timeline, lags)
        factors = robust.data
        rank = robust.demonstrable_rank(rank_alpha)
        if rank < factors.d == factors.path.rank:
            # Identification belongs to the process. Lags that are too few to show it are weak instruments.
            ample = self._choose_lags(method, data, timeline, None)
            if ample.depth > lags.depth:
                wider = self._sum_moments(data, timeline, ample)[1]
                rank = factors.d if wider.demonstrable_rank(rank_alpha) == factors.d else rank
        return rows, robust, rank

    def _conditional_moments(
        self, data: Dataset, timeline: Timeline, rank_alpha: float
    ) -> tuple[LaggedRows, RobustAndersonRubin, int]:
        rows, robust, rank = self._moments("conditional", data, timeline, rank_alpha)
        if rank < robust.data.d:
            raise ValueError(
                f"The model is under-identified: given the past, {robust.data.k} instrument(s) demonstrably move the "
                f"{robust.data.d} predictor(s) in only {rank} direction(s). {rows.lost_to_gaps()}Add instruments, "
                'check effect_lag and instrument_delay, or use method="nuisance", which needs fewer and copes with '
                "weak ones."
            )
        return rows, robust, rank

    def _choose_lags(self, method: str, data: Dataset, timeline: Timeline, given: Any) -> Lags:
        order, effect = Order.read("order", self.order), require_count("effect_lag", self.effect_lag, least=0)
        delay = min(effect, 1) if self.instrument_delay is None else self.instrument_delay
        first = effect + require_count("instrument_delay", delay, least=0)
        for name in ("order", "instrument_lags", "conditioning_lags"):
            if isinstance(count := getattr(self, name), int) and count >= data.n:
                raise ValueError(f"Too few rows: there are {data.n:,}, but {name} is {count:,}. Use fewer lags.")
        if method == "conditional":
            if given not in (None, 1):
                raise ValueError(
                    f"instrument_lags={given!r}: older lags are invalid instruments in conditional IV. Leave it out; "
                    "order sets how many are conditioned on."
                )
            return Lags.conditional(order, effect, first, Order.read("conditioning_lags", self.conditioning_lags, 0))
        if np.iterable(given):
            listed = [require_count("Each lag in instrument_lags", lag, least=first) for lag in given]
            require_count("The length of instrument_lags", len(listed))
            return Lags.nuisance(order, effect, listed)
        if given is None:
            d, k = (len(table.schema.design_names) for table in (data.predictors, data.instruments))
            given = default_instrument_lags(max(1, order.recent) * (d + 1), k, first, timeline)
        starts = first, *(max(first, lag + delay) for lag in order.seasonal)
        return Lags.nuisance(order, effect, merged(*(run(s, require_count("instrument_lags", given)) for s in starts)))

    def _sum_moments(self, data: Dataset, timeline: Timeline, lags: Lags) -> tuple[LaggedRows, RobustAndersonRubin]:
        rows = LaggedRows(data, timeline, lags, bool(self.series_intercepts))
        factors, given = Factorisation(rows.factor, rows.layout, rows.n), self.hac_lags
        rows.hac_lags = rows.default_hac_lags(factors) if given is None else require_count("hac_lags", given, least=0)
        if rows.hac_lags >= rows.n:
            raise ValueError(f"hac_lags={given} is not below the {rows.n} usable rows. Pass fewer, or None.")
        return rows, RobustAndersonRubin(factors, rows.scatter, conservative=True)

    def _estimate(self, rows: LaggedRows, robust: RobustAndersonRubin, rank: int, data: Dataset, trend: Trend) -> None:
        self._robust, self._lags, factors, hac_lags = robust, rows.lags, robust.data, rows.hac_lags
        self.rank_, self.identified_ = rank, rank == factors.d
        self.unidentified_directions_ = orthonormal_rows(factors.path.directions[:, rank:])
        if self.identified_:
            lengthened = self.hac_lags is None and hac_lags > usual_hac_lags(factors.n)
            gmm = GMM.solve(robust, self.weighting == "efficient", long_window=(hac_lags + 1) * lengthened)
            self.lag_coef_, self.status_, self.j_test_ = gmm.coef, "fixed", gmm.j_test
            self.lag_std_errors_ = np.sqrt(gmm.covariance.diagonal())
            self.p_value_ = gmm.j_test.p_value if gmm.j_test else 1.0
        else:
            self.lag_coef_, self.status_ = most_predictive_invariant(robust, rank, self._alpha)
            self.lag_std_errors_, self.j_test_ = np.full(factors.d, np.inf), None
            self.p_value_ = invariance_p_value(robust, self.lag_coef_)
        self.lag_names_ = np.array(rows.layout.names[rows.layout.predictors], dtype=object)
        self.hac_lags_, self.n_rows_, self._lost_to_gaps = hac_lags, rows.n, rows.lost_to_gaps()
        residual, n_controls = (
            factors.residual(self.lag_coef_),
            len(data.design_names) - len(data.predictors.schema.design_names),
        )
        others = factors.control_coef(residual)
        self.control_coef_ = others[1 : 1 + n_controls]
        intercepts = rows.intercepts(others[0], residual)
        self.intercept_ = float(np.mean(list(intercepts.values())))
        if not rows.lags.conditioning:
            slopes = self.lag_coef_, others[1 : 1 + n_controls + len(trend.degrees)]
            self._equation = Equation(
                rows.lags.regressors, *slopes, intercepts, data.schemas, rows.timeline.clock, trend
            )

    def _keep(self, data: Dataset, timeline: Timeline, trend: Trend) -> None:
        names, order = data.predictors.schema.design_names, Order.read("order", self.order)
        self.coef_names_ = np.array(names, dtype=object)
        self.coef_, self.std_errors_ = self.lag_coef_[: len(names)], self.lag_std_errors_[: len(names)]
        self.method_ = "conditional" if self._lags.conditioning else "nuisance"
        self.instrument_lags_ = len(self._lags.instruments["instruments"])
        self.trend_degree_ = max(trend.degrees, default=0)
        self._clock, self._n_series = timeline.clock, len(timeline.labels)
        # No deeper than the fit, so that every row of the fit has this history.
        past = replace(order, recent=max(1, min(order.recent + 1, self._lags.depth - self.effect_lag)))
        self._forecast = Forecast.fit(data, timeline, Lags.history(self.effect_lag, past), self.coef_)
        self._remember_columns(data)

    def predict(self, X: Any, y: Any, controls: Any = None, time: Any = None, series: Any = None) -> Any:
        """Each row's y(t) by the equation of nuisance IV, from unlagged series; NaN where a lag is lacking.

        The risk of this prediction stays the same when the process of the instruments changes.
        """
        check_is_fitted(self)
        if self._equation is None:
            raise ValueError('Conditional IV fits no equation for y. Use predict_do, or method="nuisance".')
        return answer_like(self._equation.predict(X, y, controls, time, series, self.missing), X, y, controls)

    def predict_do(self, x: Any, X_history: Any, y_history: Any, controls: Any = None, time: Any = None) -> Any:
        """The response at the step after the history, had X been set to x ``effect_lag`` steps before it.

        Parameters
        ----------
        x : shape (d,) for one number, or (m, d) for m of them
        X_history, y_history : shapes (n, d) and (n,)
            The same steps of one series, oldest first unless ``time`` or an index says otherwise. The last
            ``effect_lag`` rows of X are not used: they may be missing, or left out.
        controls : shape (c,) or (m, c)
            At the time of the response.
        """
        check_is_fitted(self)
        if not self.identified_:
            warnings.warn(f"{self._verdict()} It promises nothing under do(X).", NotIdentifiedWarning, stacklevel=2)
        result = self._forecast.predict(x, X_history, y_history, controls, time)
        return answer_like(result, x, X_history, y_history)[()]
