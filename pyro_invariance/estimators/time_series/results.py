"""What a time-series fit reports: intervals, a summary and a figure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtr, ndtri
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.base import Estimator
from pyro_invariance.estimators.linear.base import describe_set, position_of
from pyro_invariance.estimators.time_series.lags import Lags, Terms, lag_name
from pyro_invariance.inputs.clock import Clock
from pyro_invariance.inputs.settings import require_number
from pyro_invariance.report.coefficients import plot_coefficients
from pyro_invariance.report.summary import Summary, describe_rows, summarise
from pyro_invariance.stats.linear.anderson_rubin import ChiSquareTest, Intervals
from pyro_invariance.stats.linear.diagnosis import WEAK_F, directions_table
from pyro_invariance.stats.linear.robust import RobustAndersonRubin
from pyro_invariance.stats.outcomes import MEANINGS, Status

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class TimeSeriesResults(Estimator):
    """The fitted state of :class:`TimeSeriesIV`, which holds sums of the size of the columns and never the rows."""

    coef_: np.ndarray
    coef_names_: np.ndarray
    std_errors_: np.ndarray
    lag_coef_: np.ndarray
    lag_names_: np.ndarray
    lag_std_errors_: np.ndarray
    identified_: bool
    rank_: int
    unidentified_directions_: np.ndarray
    j_test_: ChiSquareTest | None
    p_value_: float
    status_: Status
    instrument_lags_: int
    hac_lags_: int
    trend_degree_: int
    _lost_to_gaps: str
    _robust: RobustAndersonRubin
    _lags: Lags
    _clock: Clock | None
    _n_series: int
    _alpha: float

    def _level(self, alpha: float | None) -> float:
        check_is_fitted(self)
        return require_number("alpha", self._alpha if alpha is None else alpha, below=1)

    def conf_int(self, alpha: float | None = None) -> np.ndarray:
        """Wald intervals of shape (d, 2), which weak instruments make too short.

        Unless ``identified_``, they are instead the outer ends of :meth:`conf_set`, or NaN where that is empty.
        """
        level = self._level(alpha)
        if self.identified_:
            return self.coef_[:, None] + np.outer(self.std_errors_, [1, -1]) * ndtri(level / 2)
        sets = [self.conf_set(position, level) for position in range(len(self.coef_))]
        return np.array([(parts[0][0], parts[-1][1]) if parts else (np.nan, np.nan) for parts in sets])

    def conf_set(self, name: str | int | None = None, alpha: float | None = None) -> Intervals:
        """The effects of one predictor that the HAC Anderson-Rubin test accepts for some values of the other terms.

        This list of intervals is valid however weak the instruments are, and conservative if there are other
        terms. It may be unbounded, or empty if the moments contradict each other.
        """
        level = self._level(alpha)
        return list(self._robust.conf_set(position_of(name, list(self.coef_names_)), level, "chi2"))

    @property
    def rank_test_(self) -> ChiSquareTest | None:
        """The HAC test that the rank is below full; None with fewer moments than regressors."""
        check_is_fitted(self)
        factors = self._robust.data
        return self._robust.rank_at_most(factors.d - 1) if factors.k >= factors.d else None

    @property
    def _title(self) -> str:
        return "Conditional IV" if self._lags.conditioning else "Nuisance IV"

    def _verdict(self) -> str:
        if self.identified_:
            return "The coefficients are causal effects if the instruments are valid and the order is high enough."
        factors = self._robust.data
        verdict = (
            f"Under-identified: the instruments demonstrably move the regressors in {self.rank_} of {factors.d} "
            f"directions. {self._lost_to_gaps}The fit is the most predictive invariant model, not the causal one."
        )
        if factors.k < factors.d:
            verdict += " It is invariant to the lags in use only: raise instrument_lags, which may also identify it."
        return verdict

    def summary(self) -> Summary:
        """The lags in use, a regression table, Anderson-Rubin sets, tests, and what may be concluded."""
        check_is_fitted(self)
        factors, rank_test, names = self._robust.data, self.rank_test_, tuple(self.lag_names_)
        facts: dict[str, Any] = {
            "estimate": "causal effect" if self.identified_ else "most predictive invariant model",
            "status": self.status_,
            "rows": describe_rows(factors.n, self.n_dropped_),
            "series": self._n_series,
            "time step": self._clock or "1 row",
            "instrument lags": f"{self.instrument_lags_}: {_describe(self._lags.instruments)}",
            **({"given": _describe(self._lags.conditioning)} if self._lags.conditioning else {}),
            "trend": f"of degree {self.trend_degree_}" if self.trend_degree_ else "none",
            "HAC lags": self.hac_lags_,
            "rank": f"{self.rank_} of {factors.d}",
        }
        columns: dict[str, Any] = {"term": names, "coefficient": self.lag_coef_}
        notes = [self._verdict()]
        if self.identified_:
            z = self.lag_coef_ / self.lag_std_errors_
            columns |= {"std. error": self.lag_std_errors_, "z": z, "p-value": 2 * ndtr(-abs(z))}
            for share in (self._alpha / 2, 1 - self._alpha / 2):
                columns[f"{100 * share:g}%"] = self.lag_coef_ + ndtri(share) * self.lag_std_errors_
            if rank_test and rank_test.statistic / factors.k < WEAK_F:
                notes.append("The instruments are weak in some direction, so prefer the Anderson-Rubin sets.")
            if self.p_value_ < self._alpha:
                notes.append("The moments contradict each other: an instrument is invalid, or the order is too low.")
        else:
            facts["p-value of invariance"] = self.p_value_
            notes += [MEANINGS[self.status_]] * (self.status_ != "invariant")
        tests = {"rank below full": rank_test, "moments agree (Hansen's J)": self.j_test_}
        made = [(name, *test) for name, test in tests.items() if test]
        tables: list[Any] = [
            [tuple(columns), *zip(*columns.values(), strict=True)],
            [
                ("causal effect of", f"{100 * (1 - self._alpha):g}% Anderson-Rubin set"),
                *((names[position], describe_set(self.conf_set(position))) for position in range(len(self.coef_))),
            ],
            *[[("null hypothesis", "chi-square", "df", "p-value"), *made]] * bool(made),
            *directions_table(names, self.unidentified_directions_),
        ]
        return summarise(self._title, facts, tables, notes)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Each regressor's coefficient beside that of least squares, with its Wald interval if it is identified."""
        level = self._level(None)
        margins, label = None, "most predictive invariant (not causal)"
        if self.identified_:
            margins, label = -ndtri(level / 2) * self.lag_std_errors_, f"{self._title}, {100 * (1 - level):g}% interval"
        ordinary = self._robust.data.path.ordinary
        return plot_coefficients(list(self.lag_names_), self.lag_coef_, margins, ordinary, label, ax)


def _describe(terms: Terms) -> str:
    parts = []
    for name, lags in terms.items():
        for run in np.split(lags, np.flatnonzero(np.diff(lags) > 1) + 1) if lags else ():
            parts.append(lag_name(name, run[0]) + (f" to (t-{run[-1]})" if len(run) > 1 else ""))
    return ", ".join(parts)
