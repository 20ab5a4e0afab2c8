"""The control function as an estimator."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, Self

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyro_invariance.estimators.control_function.learners import boosted, with_regressor
from pyro_invariance.estimators.control_function.smooth import SmoothFit
from pyro_invariance.estimators.control_function.variables import ControlVariables
from pyro_invariance.estimators.effects import EffectEstimator
from pyro_invariance.inputs.dataset import Dataset, answer_like, read_design
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import Device, require_choice, require_number
from pyro_invariance.inputs.streams import Stream
from pyro_invariance.inputs.table import listed
from pyro_invariance.report.figures import plot_curve
from pyro_invariance.report.summary import Summary, describe_rows, summarise
from pyro_invariance.stats.controls import exposure
from pyro_invariance.stats.intervals import Effect, with_interval
from pyro_invariance.stats.outcomes import NotIdentifiedWarning, NotInvariantWarning, Status
from pyro_invariance.stats.price import Price
from pyro_invariance.stats.projection import Standardiser, require_full_rank

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_COLUMNS, MOST_ROWS = 200, 50_000
_PREDICTED_ROWS = 2**14
_MEANINGS = {
    "invariant": "What the instruments leave unexplained of X is independent of them, as the method assumes. That the "
    "instruments are valid cannot be tested.",
    "unconstrained": "The instruments visibly move no predictor, so this is the ordinary fit, however confounded.",
    "rejected": "What the instruments leave unexplained of X still depends on them, so it may not carry all the "
    "confounding. A predictor may be discrete, or the instruments may change its shape. HSICX does not assume this.",
}


class ControlFunction(EffectEstimator):
    """Fit ``E[y | X, V] = f(X) + g(X, V)``, where V is what the instruments leave unexplained of X, and return f.

    It assumes that ``X = m(A) + s(A) V``, with V and the hidden causes independent of the instruments A. Then V
    carries all the confounding, which may interact with X. If the instruments move X in every direction, f is the mean
    of y under ``do(X)``. Otherwise it is the most predictive invariant function (Gnecco, Peters, Engelke and Pfister).

    Parameters
    ----------
    learner : "auto", "smooth", "boosted" or a scikit-learn regressor
        For f. "auto" takes the smooth fit or boosted trees, whichever predicts held-out rows better.
    goal : "prediction" or "causal"
        The fit is the same. "causal" warns if f is not identified; "prediction" reports its price.
    alpha : float
        The level of the test that V is independent of the instruments.
    missing, device, random_state
        As in :class:`HSICX`. Trees and regressors run on the CPU.

    Attributes
    ----------
    status_ : "invariant", "unconstrained" (the instruments move nothing) or "rejected"
    p_value_, learner_, price_
    rank_ : in how many directions the instruments move X

    Examples
    --------
    >>> import numpy as np
    >>> a, h, e = np.random.default_rng(0).normal(size=(3, 3000))
    >>> x = a + h
    >>> model = ControlFunction(goal="causal").fit(x, 2 * x + x * h + e, a)  # the hidden cause changes the slope
    >>> model.status_, model.effect(0.0, 1.0).estimate.round()
    ('invariant', array([2.]))
    """

    def __init__(
        self,
        learner: Any = "auto",
        goal: str = "prediction",
        *,
        alpha: float = 0.01,
        missing: str = "raise",
        device: Device = None,
        random_state: int | None = 0,
    ) -> None:
        self.learner = learner
        self.goal = goal
        self.alpha = alpha
        self.missing = missing
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any, instruments: Any, controls: Any = None) -> Self:
        """Fit to X (n, d), y (n,), instruments (n, k) and controls (n, c). Past 50,000 rows, a sample is used."""
        self._forget()
        if not hasattr(self.learner, "fit"):
            require_choice("learner, unless a scikit-learn regressor,", self.learner, ("auto", "smooth", "boosted"))
        require_choice("goal", self.goal, ("prediction", "causal"))
        require_number("alpha", self.alpha, below=1)
        given = Dataset.read(X, y, instruments, controls, missing=self.missing, device=self.device).flattened()
        if len(given.design_names) > MAX_COLUMNS:
            raise ValueError(
                f"X and controls have {len(given.design_names):,} columns once labels are dummies; the limit is "
                f"{MAX_COLUMNS}. Merge categories or drop columns."
            )
        data = given.sample(MOST_ROWS)
        require_full_rank(design := data.design(), data.design_names)
        self._standardise, self._centre, self._spread = Standardiser(design), data.response.mean(), data.response.std()
        columns, response = self._standardise(design), (data.response - self._centre) / self._spread
        variables = ControlVariables.of(data)
        smooth = SmoothFit(columns, response, variables)
        self._smooth = smooth.function
        self.learner_, self._function = self._learn(columns, response, variables.unmoved, smooth)

        self.rank_, self.p_value_, self._n_moved = variables.values.shape[1], variables.p_value, variables.n_moved
        self.status_: Status = "rejected" if self.p_value_ < self.alpha else "invariant"
        self.status_ = self.status_ if self.rank_ else "unconstrained"
        residuals = self._spread * torch.column_stack([response - self._function(columns), smooth.ordinary])
        loss, ordinary_loss = residuals.square().mean(0).tolist()
        exposures = exposure(residuals, Stream.whole(data.instruments))
        self.price_ = Price.of((loss, ordinary_loss, float(data.response.var(correction=0))), *exposures)
        self.n_rows_, self._rows_given = data.n, given.n
        self._remember_columns(data)
        if self.status_ == "rejected":
            warnings.warn(_MEANINGS["rejected"], NotInvariantWarning, stacklevel=2)
        if self.goal == "prediction":
            self.price_.warn(stacklevel=2)
        elif self._unidentified():
            warnings.warn(self._unidentified(), NotIdentifiedWarning, stacklevel=2)
        return self

    def _learn(self, X: Tensor, y: Tensor, unmoved: Tensor, smooth: SmoothFit) -> tuple[str, Any]:
        seed = resolve_seed(self.random_state, "random_state") % 2**32
        if not isinstance(self.learner, str):
            return type(self.learner).__name__, with_regressor(self.learner, X, y, smooth, seed)
        trees = None if self.learner == "smooth" else boosted(X, y, unmoved, smooth, seed, self.learner == "auto")
        return ("smooth", smooth.function) if trees is None else ("boosted", trees)

    def _unidentified(self) -> str:
        if self.rank_ == self._n_moved > 0:
            return ""
        if not self.rank_:
            return _MEANINGS["unconstrained"]
        return (
            f"The instruments move {self._n_moved} predictors in only {self.rank_} direction(s), so the causal "
            "function is not identified. This fit is the most predictive invariant one. Add instruments."
        )

    def predict(self, X: Any, controls: Any = None) -> Any:
        """Predictions of shape (n,): a tensor for tensors, else a NumPy array. Named columns go by name."""
        check_is_fitted(self)
        return answer_like(self._predict(read_design(X, controls, self._schemas)), X, controls)

    def _predict(self, design: Tensor) -> Tensor:
        chunks = self._standardise(design.detach().to(self._centre.device)).split(_PREDICTED_ROWS)
        return self._centre + self._spread * torch.cat([self._function(rows) for rows in chunks])

    def _differences(self, before: Tensor, after: Tensor, alpha: float, average: bool) -> Effect:
        """From the smooth fit, since the other learners give no intervals."""
        if refusal := _MEANINGS["rejected"] if self.status_ == "rejected" else self._unidentified():
            raise ValueError(f"This fit has no effects to give. {refusal}")
        start, end = (self._smooth.design(self._standardise(rows.to(self._centre.device))) for rows in (before, after))
        changes = self._spread * ((end - start).mean(0) if average else end - start)
        return with_interval(
            changes @ self._smooth.slopes, (changes @ self._smooth.covariance * changes).sum(-1), alpha
        )

    def summary(self) -> Summary:
        """The outcome, as text and (in a notebook) as tables."""
        check_is_fitted(self)
        sampled = f", sampled from {self._rows_given}" * (self._rows_given > self.n_rows_)
        facts = {
            "status": self.status_,
            "predictors": listed(self._schemas["X"].names),
            "learner": self.learner_,
            "directions moved": self.rank_,
            "p-value": f"{self.p_value_:.3g} (level {self.alpha:g})",
            **(self.price_.facts() if self.goal == "prediction" else {}),
            "rows": describe_rows(self.n_rows_, self.n_dropped_) + sampled,
        }
        notes = [_MEANINGS[self.status_], self._unidentified(), *self.price_.notes() * (self.goal == "prediction")]
        return summarise("Control function", facts, [], list(filter(None, dict.fromkeys(notes))))

    def plot(self, ax: Axes | None = None, *, predictor: str | None = None) -> Axes:
        """The fitted curve along one predictor, with the other columns at their medians."""
        check_is_fitted(self)
        name, grid, support, X = self._line_through_centre(predictor)
        design = read_design(X, self._typical_controls(len(X)), self._schemas)
        return plot_curve(name, grid, {"fit": self._predict(design).cpu().numpy()}, support, None, ax)
