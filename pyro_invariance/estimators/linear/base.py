"""What the linear estimators share: fitted coefficients, prediction, diagnostics and Anderson-Rubin inference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import chdtrc
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyro_invariance.estimators.base import Estimator
from pyro_invariance.estimators.linear.covariance import count_clusters
from pyro_invariance.inputs.agreement import shared_groups
from pyro_invariance.inputs.dataset import Dataset, answer_like, read_new_rows
from pyro_invariance.inputs.settings import Device, require_choice, require_known, require_number
from pyro_invariance.report.figures import plot_trade_off
from pyro_invariance.report.summary import Summary, describe_rows, summarise
from pyro_invariance.stats.linear.anderson_rubin import (
    MAX_ROBUST_MOMENTS,
    AndersonRubin,
    Intervals,
    RobustAndersonRubin,
)
from pyro_invariance.stats.linear.diagnosis import Diagnosis
from pyro_invariance.stats.linear.folding import FOLDABLE, factorise
from pyro_invariance.stats.linear.rows import Rows
from pyro_invariance.stats.null_law import InvarianceTest
from pyro_invariance.stats.outcomes import Status

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class LinearEstimator(Estimator):
    """A fit keeps a triangle of the size of the columns, never the rows."""

    fit_intercept: bool
    missing: str
    device: Device
    _robust: RobustAndersonRubin | None = None

    def _read(self, X: Any, y: Any, instruments: Any, controls: Any, **extras: Any) -> tuple[Dataset, Rows]:
        self._forget()
        data = Dataset.read(X, y, instruments, controls, missing=self.missing, device=self.device, **extras)
        robust_moments = 0 if self._is_classical(data) else MAX_ROBUST_MOMENTS
        rows, self._factors = factorise(data, bool(self.fit_intercept), robust_moments, self._foldable(data))
        # The classical test refers _scale |P r|^2 / |r|^2 to a chi-square law with _df degrees of freedom.
        self._scale, self._df = float(self._factors.residual_df), self._factors.k
        return data, rows

    def _is_classical(self, data: Dataset) -> bool:
        return True

    def _foldable(self, data: Dataset) -> Sequence[str]:
        """The arguments in which a label column need not become dummies."""
        return FOLDABLE

    def _keep(self, data: Dataset, coef: np.ndarray, status: Status) -> None:
        factors, layout = self._factors, self._factors.layout
        others = factors.control_coef(factors.residual(coef))
        self.coef_, self.coef_names_ = coef, np.array(layout.names[layout.predictors], dtype=object)
        self.control_coef_ = others[layout.intercept :]
        self.intercept_ = float(others[0]) if layout.intercept else 0.0
        self.status_, self.p_value_ = status, self._p_value(coef)
        self._schemas = data.schemas
        self._remember_columns(data)

    def _p_value(self, coef: np.ndarray) -> float:
        """Of the hypothesis that this residual is uncorrelated with the instruments."""
        factors = self._factors
        if self._robust:
            return float(chdtrc(factors.k, self._robust.statistic(self._robust.residual(coef))[0]))
        explained, total = factors.sums_of_squares(coef)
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
        """First-stage F, rank and over-identification tests, worked out on request."""
        check_is_fitted(self)
        return Diagnosis.of(self._factors, self._robust, self._level)

    def plot(self, ax: Axes | None = None) -> Axes:
        """The trade-off between prediction and invariance along the K-class path, with this fit marked."""
        check_is_fitted(self)
        factors = self._factors
        slacks = np.append(np.geomspace(1, 0.01 / factors.n, 60), 0)
        coefs = [*self._along_path(slacks), self.coef_]
        losses = [factors.sums_of_squares(coef)[1] / factors.n for coef in coefs]
        p_values = list(map(self._p_value, coefs))
        return plot_trade_off(losses[:-1], p_values[:-1], (losses[-1], p_values[-1]), self._level, ax)

    def _along_path(self, slacks: np.ndarray) -> np.ndarray:
        return np.array([self._factors.path.coef(slack) for slack in slacks])

    def _terms(self) -> tuple[list[str], np.ndarray]:
        """The names and coefficients of the predictors, the controls and any intercept."""
        layout = self._factors.layout
        names = [
            *self.coef_names_,
            *layout.control_names,
            *layout.names[: layout.intercept],
        ]
        return names, np.concatenate([self.coef_, self.control_coef_, [self.intercept_] * layout.intercept])

    def _summarise(
        self, title: str, facts: Mapping[str, Any], tables: Sequence[Any], notes: Sequence[str], terms: Any = None
    ) -> Summary:
        factors = self._factors
        facts = {
            **facts,
            "rows": describe_rows(factors.n, self.n_dropped_),
            "instruments": factors.k,
            "mean squared error": factors.sums_of_squares(self.coef_)[1] / factors.n,
        }
        terms = terms or [("term", "coefficient"), *zip(*self._terms(), strict=True)]
        return summarise(title, facts, [terms, *tables], notes)


class InstrumentalEstimator(LinearEstimator):
    """A linear estimator that takes the instruments to be valid, and so can test values of the causal effect."""

    covariance: str

    def _is_classical(self, data: Dataset) -> bool:
        return self.covariance == "classical" and "clusters" not in data.extras

    def _prepare_inference(self, data: Dataset, rows: Rows) -> tuple[str, Tensor | None]:
        """The kind of covariance in force, and any clusters. Only the robust kinds cost a pass over the rows."""
        require_choice("covariance", self.covariance, ("classical", "robust", "cluster"))
        clusters = shared_groups(data.shards, data.extras["clusters"]) if "clusters" in data.extras else None
        if clusters is None and self.covariance == "cluster":
            raise ValueError('covariance="cluster" needs labels: call fit(..., clusters=labels).')
        self._covariance = self.covariance if clusters is None else "cluster"
        self._n_clusters = None if clusters is None else count_clusters(rows, clusters)
        self._robust = None if self._covariance == "classical" else RobustAndersonRubin(self._factors, rows, clusters)
        return self._covariance, clusters

    def _fuller_slack(self, constant: float) -> float:
        return self._factors.path.liml_slack + constant / self._factors.residual_df

    def _inference(self, critical: str) -> AndersonRubin:
        check_is_fitted(self)
        require_choice("critical", critical, ("f", "chi2"))
        return self._robust or AndersonRubin(self._factors)

    def anderson_rubin(self, value: Any = 0.0, name: str | int | None = None, *, critical: str = "f") -> InvarianceTest:
        """Test that the causal coefficients equal ``value``, or that the one called ``name`` does.

        The statistic is ``(n - k - c) / k * |P r|^2 / |M r|^2``, minimised over any other coefficients. Its
        level holds however weak the instruments are. ``critical`` is "f" (exact for Gaussian noise) or "chi2".
        After a robust or clustered fit the robust statistic is used, always with the chi-square law.
        """
        test = self._inference(critical)
        if name is not None:
            return test.test(test.span(position_of(name, list(self.coef_names_)), float(value)), critical)
        if np.size(value) not in (1, len(self.coef_)):
            raise ValueError(f"value has {np.size(value)} entries for {len(self.coef_)} predictors. Pass one for each.")
        residual = test.residual(np.ravel(value))
        return test.test(residual[:, None] / np.linalg.norm(residual), critical)

    def conf_set(self, name: str | int | None = None, alpha: float | None = None, *, critical: str = "f") -> Intervals:
        """The values of one causal coefficient that :meth:`anderson_rubin` does not reject, as a list of intervals.

        It is unbounded if the instruments are too weak or too few, and empty if they contradict each other.
        """
        level = require_number("alpha", self._level if alpha is None else alpha, below=1)
        return list(self._inference(critical).conf_set(position_of(name, list(self.coef_names_)), level, critical))

    def _inference_facts(self) -> dict[str, str]:
        return {"covariance": self._covariance + (f" ({self._n_clusters} clusters)" if self._n_clusters else "")}

    def _inference_tables(self, diagnosis: Diagnosis) -> list[Any]:
        found = self._inference("f").conf_sets(range(len(self.coef_)), self._level, "f")
        sets = list(zip(self.coef_names_, map(describe_set, found), strict=True))
        heading = ("causal effect of", f"{100 * (1 - self._level):g}% Anderson-Rubin set")
        return [[heading, *sets], *diagnosis.tables()]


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
