"""What the linear estimators share: fitted coefficients, prediction, diagnostics and Anderson-Rubin inference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import chdtrc
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.base import Estimator
from pyro_invariance.inputs.dataset import Dataset, answer_like, read_new_rows
from pyro_invariance.inputs.settings import Device, require_choice, require_known, require_number
from pyro_invariance.report.figures import plot_trade_off
from pyro_invariance.report.summary import Cells, Summary, as_frame, describe_rows, summarise
from pyro_invariance.stats.linear.anderson_rubin import Intervals
from pyro_invariance.stats.linear.design import LabelledRows, factorise, tidy_labels
from pyro_invariance.stats.linear.diagnosis import Diagnosis
from pyro_invariance.stats.linear.first_stage import FirstStageRegression
from pyro_invariance.stats.linear.inference import Inference
from pyro_invariance.stats.linear.noise import Noise, covariance_kind, may_fold, noise_of
from pyro_invariance.stats.null_law import InvarianceTest
from pyro_invariance.stats.outcomes import Status
from pyro_invariance.stats.price import Price

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ROBUST_SETS = 3
"""In a summary. Each is a numerical search over the other coefficients."""


class LinearEstimator(RegressorMixin, Estimator):
    """A fit keeps a triangle of the size of the columns, never the rows."""

    fit_intercept: bool
    missing: str
    device: Device
    _tests_robustly = False
    _is_two_stage = False

    def _read(self, X: Any, y: Any, instruments: Any, controls: Any, **extras: Any) -> tuple[Dataset, LabelledRows]:
        self._forget()
        data = Dataset.read(X, y, instruments, controls, missing=self.missing, device=self.device, **extras)
        data = tidy_labels(data, bool(self.fit_intercept))
        rows, self._factors = factorise(data, bool(self.fit_intercept), self._may_fold(data))
        self._inference = Inference(self._factors)
        # The classical test refers _scale |P r|^2 / |r|^2 to a chi-square law with _df degrees of freedom.
        self._scale, self._df = float(self._factors.residual_df), self._factors.k
        return data, rows

    def _may_fold(self, data: Dataset) -> bool:
        """Whether a large label among the instruments can do without its dummies."""
        return True

    def _keep(self, data: Dataset, coef: np.ndarray, status: Status) -> None:
        factors, layout = self._factors, self._factors.layout
        others = factors.control_coef(factors.residual(coef))
        self.coef_, self.coef_names_ = coef, np.array(factors.names, dtype=object)
        self.control_coef_ = others[layout.intercept :]
        self.intercept_ = float(others[0]) if layout.intercept else 0.0
        self.status_, self.p_value_ = status, self._p_value(coef)
        self._schemas, self._has_intercept = data.schemas, bool(self.fit_intercept)
        self._remember_columns(data)

    def _p_value(self, coef: np.ndarray) -> float:
        """Of the hypothesis that this residual is uncorrelated with the instruments."""
        if self._tests_robustly:
            return self._inference.p_value(coef)
        explained, total = self._factors.sums_of_squares(coef)
        return float(chdtrc(self._df, self._scale * explained / total))

    @property
    def _level(self) -> float:
        return 0.05

    def predict(self, X: Any, controls: Any = None) -> Any:
        """Predictions of shape (n,): a tensor for tensors, else a NumPy array. Named columns go by name."""
        check_is_fitted(self)
        tables = zip(read_new_rows(X, controls, self._schemas), (self.coef_, self.control_coef_), strict=False)
        first, *rest = (table.times(table.values.new_tensor(slopes)) for table, slopes in tables)
        return answer_like(sum(rest, first + self.intercept_), X, controls)

    @property
    def diagnostics_(self) -> Diagnosis:
        """The instruments' strength, and tests of rank, agreement and endogeneity."""
        check_is_fitted(self)
        return Diagnosis.of(self._inference, self._level, self._is_two_stage)

    @property
    def first_stage_(self) -> FirstStageRegression | None:
        """The regressions of the predictors on the instruments; None if every predictor is itself one."""
        check_is_fitted(self)
        if self._inference.refusal:
            raise ValueError(self._inference.refusal)
        return self._inference.first_stage

    @property
    def price_(self) -> Price:
        """The training loss beside that of least squares and of a constant, and the shift from which this fit wins."""
        check_is_fitted(self)
        factors, ordinary = self._factors, self._along_path(np.ones(2))[0]
        own, plain = (np.divide(factors.sums_of_squares(coef), factors.n).tolist() for coef in (self.coef_, ordinary))
        return Price.of((own[1], plain[1], factors.constant_loss), own[0], plain[0])

    def plot(self, ax: Axes | None = None) -> Axes:
        """The trade-off between prediction and invariance along the K-class path, with this fit marked."""
        check_is_fitted(self)
        factors = self._factors
        ols_shares = np.append(np.geomspace(1, 0.01 / factors.n, 60), 0)
        coefs = [*self._along_path(ols_shares), self.coef_]
        losses = [factors.sums_of_squares(coef)[1] / factors.n for coef in coefs]
        p_values = list(map(self._p_value, coefs))
        return plot_trade_off(losses[:-1], p_values[:-1], (losses[-1], p_values[-1]), self._level, ax)

    def _along_path(self, ols_shares: np.ndarray) -> np.ndarray:
        return np.array([self._factors.path.coef(ols_share) for ols_share in ols_shares])

    def _terms(self) -> tuple[list[str], np.ndarray]:
        """The names and coefficients of the predictors, the controls that were not absorbed, and any intercept."""
        layout = self._factors.layout
        controls = self.control_coef_[layout.absorbed.is_column()] if layout.absorbed else self.control_coef_
        intercept = self._has_intercept and not layout.absorbed
        names = [*self.coef_names_, *layout.names[layout.intercept : layout.controls.stop], *["intercept"] * intercept]
        return names, np.concatenate([self.coef_, controls, [self.intercept_] * intercept])

    def _table(self) -> Cells:
        return [("term", "coefficient"), *zip(*self._terms(), strict=True)]

    def to_frame(self) -> Any:
        """The table of coefficients in pandas, which can write it as LaTeX, HTML or CSV."""
        check_is_fitted(self)
        return as_frame(self._table())

    def _summarise(self, title: str, facts: Mapping[str, Any], tables: Sequence[Any], notes: Sequence[str]) -> Summary:
        factors = self._factors
        facts = {**facts, "rows": describe_rows(factors.n, self.n_dropped_)}
        if absorbed := factors.layout.absorbed:
            sizes = zip(absorbed.names, map(len, absorbed.effects.values()), strict=True)
            facts["absorbed"] = ", ".join(f"{name} ({size:,} categories)" for name, size in sizes)
            facts |= {"rows alone in a category": absorbed.singletons} if absorbed.singletons else {}
        facts["instruments"] = factors.k
        return summarise(title, facts, [self._table(), *tables], notes)


class InstrumentalEstimator(LinearEstimator):
    """A linear estimator that takes the instruments to be valid, and so can test values of the causal effect."""

    covariance: str
    hac_lags: int | None

    def _may_fold(self, data: Dataset) -> bool:
        return may_fold(covariance_kind(self.covariance, data))

    def _prepare_inference(self, data: Dataset, rows: LabelledRows) -> Noise:
        """Only the robust kinds of covariance cost further passes over the rows."""
        noise = noise_of(covariance_kind(self.covariance, data), data, rows, self._factors, self.hac_lags)
        self._inference = Inference(self._factors, noise)
        return noise

    def _fuller_ols_share(self, constant: float) -> float:
        return self._factors.path.liml_ols_share + constant / self._factors.residual_df

    def anderson_rubin(self, value: Any = 0.0, name: str | int | None = None, *, critical: str = "f") -> InvarianceTest:
        """Test that the causal coefficients equal ``value``, or that the one called ``name`` does.

        The classical statistic is ``(n - k - c) / k * |P r|^2 / |M r|^2``, minimised over any other coefficients; the
        others weigh each moment by the fit's covariance. The level holds however weak the instruments are.
        ``critical`` is the classical statistic's law: "f" (exact for Gaussian noise) or "chi2".
        """
        check_is_fitted(self)
        require_choice("critical", critical, ("f", "chi2"))
        test, position = self._inference.test_of(None if name is None else position_of(name, list(self.coef_names_)))
        if name is not None:
            return test.test(test.span(position, float(value)), critical)
        if np.size(value) not in (1, len(self.coef_)):
            raise ValueError(f"value has {np.size(value)} entries for {len(self.coef_)} predictors. Pass one for each.")
        residual = test.residual(np.ravel(value))
        return test.test(residual[:, None] / np.linalg.norm(residual), critical)

    def conf_set(
        self, name: str | int | None = None, alpha: float | None = None, *, method: str = "ar", critical: str = "f"
    ) -> Intervals:
        """The values of one causal coefficient that a test does not reject, as a list of intervals.

        It is unbounded if the instruments are too weak or too few. ``method="ar"`` inverts :meth:`anderson_rubin`,
        and is empty if the instruments contradict each other. ``"clr"`` inverts the conditional likelihood-ratio
        test, which takes them to agree, and is shorter where they outnumber the predictors.
        """
        check_is_fitted(self)
        require_choice("method", method, ("ar", "clr"))
        require_choice("critical", critical, ("f", "chi2"))
        level = require_number("alpha", self._level if alpha is None else alpha, below=1)
        test, position = self._inference.test_of(position_of(name, list(self.coef_names_)))
        if method == "clr":
            return list(test.invert(test.likelihood_ratio_p_values, position, level))
        return list(test.conf_set(position, level, critical))

    def _inference_tables(self, diagnosis: Diagnosis) -> list[Any]:
        inference = self._inference
        if inference.refusal or not (data := inference.endogenous):
            return diagnosis.tables()
        if inference.description != "classical" and data.d > _MOST_ROBUST_SETS:
            return diagnosis.tables()
        sets = zip(
            data.names, map(describe_set, inference.test.conf_sets(range(data.d), self._level, "f")), strict=True
        )
        return [[("causal effect of", f"{100 * (1 - self._level):g}% Anderson-Rubin set"), *sets], *diagnosis.tables()]


def position_of(name: str | int | None, names: list[str]) -> int:
    """Of a predictor that is given by name or number, or left out because it is the only one."""
    if name is None and len(names) == 1:
        return 0
    if isinstance(name, int | np.integer) and 0 <= name < len(names):
        return int(name)
    require_known("name", [str(name)], names, "predictor")
    return names.index(str(name))


def describe_set(intervals: Intervals) -> str:
    return " or ".join(f"[{low:.4g}, {high:.4g}]" for low, high in intervals) or "empty"
