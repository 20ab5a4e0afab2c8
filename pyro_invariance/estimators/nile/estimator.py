"""NILE: the most predictive invariant spline, linear beyond the data."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.curves import CurveEstimator
from pyro_invariance.estimators.nile.additive import AdditiveSplines
from pyro_invariance.estimators.nile.spline_path import SplinePath
from pyro_invariance.inputs.dataset import Dataset, answer_like, read_new_rows
from pyro_invariance.inputs.settings import Device, require_count, require_number
from pyro_invariance.inputs.streams import Stream, Streams, working_sample
from pyro_invariance.report.figures import plot_curve
from pyro_invariance.report.summary import Summary, describe_rows, summarise
from pyro_invariance.rows.lazy import collect
from pyro_invariance.rows.shards import collective
from pyro_invariance.stats.controls import ControlSpace
from pyro_invariance.stats.outcomes import MEANINGS, PREDICTION_ONLY, NotIdentifiedWarning, NotInvariantWarning, Status
from pyro_invariance.stats.projection import orthonormal_basis, require_free_instruments, require_full_rank
from pyro_invariance.stats.weight_search import edge_of_acceptance

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FALLBACK_ROWS = 30  # what the plain loss is worth once nothing passes
_USELESS = 0.001  # strict, since an instrument that only just shows is too weak to use
_EXTRAPOLATION = "Beyond the range of X the fit continues as a straight line, an assumption that no data can check."


class NILE(CurveEstimator):
    """Nonlinear intervention-robust linear extrapolator: PULSE for penalised splines.

    With r the residual and P a spline smoother on the instruments, it minimises
    ``|r|^2 + weight |P r|^2 + smoothing * integral of f''^2`` at the least weight for which ``E[r | A] = 0`` is not
    rejected. It assumes independent rows, noise of constant variance, and a causal function that is linear beyond the
    range of X. Several predictors, and several instruments, each enter additively. After Christiansen, Pfister,
    Jakobsen, Gnecco and Peters, "A causal framework for distribution generalization", IEEE TPAMI 2021.

    Parameters
    ----------
    weight : "auto" or float
        The paper's lambda. A number turns the search off; ``inf`` drops ``|r|^2`` and gives ``|P r|^2`` weight one.
    smoothing, instrument_smoothing : "auto" or float
        The paper's gamma and delta, in the data's units. "auto" is restricted maximum likelihood for the regression
        of y on X, times ``1 + weight``, and for that of y on the instruments.
    n_splines, n_instrument_splines : int, optional
        Cubic B-splines per numeric column. By default 50, but over ten columns share 500, with at least 5 each.
    alpha, missing, device
        As in :class:`Trainer`.

    Attributes
    ----------
    status_, statistic_, p_value_
        The outcome, and the test of the returned fit.
    weight_, smoothing_, instrument_smoothing_ : float
        Instruments with many categories can take the weight past infinity, to below -1.
    control_coef_ : (c,)
    price_ : Price
    instrument_p_values_ : (d,)
        For each predictor, of the hypothesis that the instruments do not move its mean.

    Examples
    --------
    >>> import numpy as np
    >>> a, h, e = np.random.default_rng(0).uniform(-1, 1, size=(3, 20_000))
    >>> x = a + h
    >>> model = NILE().fit(x, np.sin(x) + h + e / 4, a)
    >>> model.status_, model.predict([0.5]).round(1), model.outside_support([0.5, 3.0])
    ('invariant', array([0.5]), array([False,  True]))
    """

    def __init__(
        self,
        weight: float | str = "auto",
        *,
        smoothing: float | str = "auto",
        instrument_smoothing: float | str = "auto",
        n_splines: int | None = None,
        n_instrument_splines: int | None = None,
        alpha: float = 0.05,
        missing: str = "raise",
        device: Device = None,
    ) -> None:
        self.weight = weight
        self.smoothing = smoothing
        self.instrument_smoothing = instrument_smoothing
        self.n_splines = n_splines
        self.n_instrument_splines = n_instrument_splines
        self.alpha = alpha
        self.missing = missing
        self.device = device

    @collective
    def fit(self, X: Any, y: Any, instruments: Any, controls: Any = None, *, process_group: Any = None) -> Self:
        """Fit to X (n, d), y (n,), instruments (n, k) and controls (n, c), which enter linearly."""
        self._forget()
        require_number("alpha", self.alpha, below=1)
        for name in ("weight", "smoothing", "instrument_smoothing"):
            if getattr(self, name) != "auto" and (name, getattr(self, name)) != ("weight", math.inf):
                require_number(f'{name}, unless "auto",', getattr(self, name), zero=name == "weight")
        data = Dataset.read(
            X, y, instruments, controls, missing=self.missing, device=self.device, group=process_group
        ).flattened()
        given = {name: getattr(self, name) for name in ("n_splines", "n_instrument_splines")}
        sizes = (None if size is None else require_count(name, size, 4) for name, size in given.items())
        splines, of_instruments = map(AdditiveSplines.of, data.tables, sizes, [data.shards] * 2)
        rows = Streams.of(data, working_sample(data))
        require_full_rank(rows.predictors.design(), data.predictors.schema.design_names)
        space = None if rows.controls is None else _control_space(rows, rows.controls)
        path = SplinePath(rows, splines, of_instruments, self.smoothing, self.instrument_smoothing, space)
        status, ols_share = self._search(path)
        coefficients = path.solve(ols_share)
        test = path.test(coefficients)
        self.splines_, self.spline_coef_, self.ordinary_spline_coef_ = splines, coefficients, path.solve(1.0)
        self.status_, self.statistic_, self.p_value_ = status, test.statistic, test.p_value
        self.weight_ = 1 / ols_share - 1 if self.weight == "auto" else float(self.weight)
        self.smoothing_ = path.smoothing_at(ols_share) / (abs(ols_share) or 1.0)
        self.instrument_smoothing_, self.instrument_p_values_ = path.instrument_smoothing, path.relevance()
        self.intercept_, self.n_rows_ = path.mean, path.n
        self.control_coef_, self._schemas = np.zeros(0), data.schemas
        if space:
            curve = collect(lambda some: splines.evaluate(some, coefficients), rows.predictors.values)
            self.intercept_, slopes = space.regress(rows.response - curve)
            self.control_coef_ = slopes.cpu().numpy()
        self.price_ = path.price(coefficients)
        self._remember_columns(data)
        self.price_.warn(stacklevel=3)
        if status == "rejected":
            warnings.warn(f"{MEANINGS[status]} A nearly invariant fit was kept.", NotInvariantWarning, stacklevel=3)
        if self._unmoved() and self.weight != 0:
            warnings.warn(self._unmoved(), NotIdentifiedWarning, stacklevel=3)
        return self

    def _search(self, path: SplinePath) -> tuple[Status, float]:
        """The status and the OLS share, which is ``1 / (1 + weight)``."""
        if self.weight != "auto":
            return "fixed", 1 / (1 + float(self.weight))

        def p_value(ols_share: float) -> float:
            return path.test(path.solve(ols_share)).p_value

        if (ordinary := p_value(1.0)) >= self.alpha:
            return "unconstrained", 1.0
        least = path.least_ols_share()
        if (best := p_value(least)) < self.alpha:
            return "rejected", min(1.0, _FALLBACK_ROWS / path.n)
        bracket = (1.0, ordinary), (least, best)
        return "invariant", edge_of_acceptance(p_value, *bracket, alpha=self.alpha, tolerance=1e-6, steps=60)

    def _unmoved(self) -> str:
        if self.instrument_p_values_.min() <= _USELESS:
            return ""
        return (
            f"The instruments show no effect on the mean of X (p = {self.instrument_p_values_.min():.2g}), so the "
            "fit is about the ordinary regression, however confounded that is. HSICX can use an effect on its spread."
        )

    def predict(self, X: Any, controls: Any = None) -> Any:
        """Predictions of shape (n,): a tensor for tensors, else a NumPy array. Named columns go by name."""
        check_is_fitted(self)
        predictors, *given = read_new_rows(X, controls, self._schemas)
        linear = sum(table.times(table.values.new_tensor(self.control_coef_)) for table in given)
        curve = self.splines_.evaluate(predictors.values, self.spline_coef_)
        return answer_like(self.intercept_ + linear + curve, X, controls)

    def summary(self) -> Summary:
        """The outcome and the instruments' relevance, as text and (in a notebook) as tables."""
        check_is_fitted(self)
        facts = {
            "status": self.status_,
            "weight": self.weight_,
            "p-value": f"{self.p_value_:.3g} (level {self.alpha:g})",
            "smoothing": f"{self.smoothing_:.4g} (instruments {self.instrument_smoothing_:.4g})",
            **self.price_.facts(),
            "rows": describe_rows(self.n_rows_, self.n_dropped_),
        }
        names = self.supports_[0].schema.design_names
        table = [("predictor", "p-value of no instrument effect"), *zip(names, self.instrument_p_values_, strict=True)]
        meaning = " ".join([MEANINGS[self.status_], *[PREDICTION_ONLY] * (self.status_ == "invariant")])
        return summarise("NILE", facts, [table], [note for note in (meaning, self._unmoved(), _EXTRAPOLATION) if note])

    def plot(self, ax: Axes | None = None, *, predictor: str | None = None) -> Axes:
        """The fitted and the ordinary curve along one predictor, with the others at their medians."""
        check_is_fitted(self)
        name, grid, support, rows = self._line_through_centre(predictor)
        curves = {
            label: self.intercept_ + self.splines_.evaluate(rows.values, coefficients).numpy()
            for label, coefficients in (("NILE", self.spline_coef_), ("ordinary fit", self.ordinary_spline_coef_))
        }
        return plot_curve(name, grid, curves, support, None, ax)


def _control_space(rows: Streams, controls: Stream) -> ControlSpace:
    space, predictors = ControlSpace(controls), rows.predictors.design()
    if orthonormal_basis(predictors, space).shape[1] < predictors.shape[1]:
        raise ValueError("X and controls are collinear: the controls determine a predictor. Drop one or the other.")
    free = orthonormal_basis(rows.instruments.design(), space)
    require_free_instruments(rows.instruments.sample.schema.names, free.shape[1])
    return space
