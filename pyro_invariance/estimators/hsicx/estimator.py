"""HSIC-X: regression whose residual is independent of the instruments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pyro_invariance.estimators.effects import EffectEstimator
from pyro_invariance.estimators.hsicx import inversion
from pyro_invariance.estimators.hsicx.fitting import train
from pyro_invariance.estimators.linear.base import position_of
from pyro_invariance.inputs.dataset import Dataset, read_design
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import Device, require_choice, require_number
from pyro_invariance.inputs.streams import Streams
from pyro_invariance.report.figures import plot_curve
from pyro_invariance.report.summary import Summary
from pyro_invariance.rows.private import Private
from pyro_invariance.rows.shards import collective
from pyro_invariance.stats.intervals import Effect
from pyro_invariance.stats.linear.anderson_rubin import Intervals
from pyro_invariance.training.constants import EXACT_FIT
from pyro_invariance.training.effects.causal import CausalFunction
from pyro_invariance.training.effects.posterior import holds_independence
from pyro_invariance.training.effects.queries import KEPT_ROWS
from pyro_invariance.training.problem import CONDITIONAL_MEAN, INDEPENDENCE, bind_once
from pyro_invariance.training.trainer import Trainer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PENALTIES = {"auto": None, "independence": INDEPENDENCE, "mean": CONDITIONAL_MEAN}


class _Refit(Trainer):
    """For the causal fit behind an effect. A half-done one would answer wrongly from then on."""

    survives_interrupt = False


def _fingerprint(data: Dataset) -> np.ndarray:
    """A sum for each column, which changes if that column does, or if its rows are paired with other responses."""
    sums = [data.response.square() @ table.values.square() for table in (*data.tables, *data.extras.values())]
    return torch.cat(sums).cpu().numpy()


class HSICX(EffectEstimator):
    """Fit ``y = beta' phi(X) + residual`` such that the residual is independent of the instruments.

    This is :class:`Trainer` as an estimator. It assumes that hidden causes enter y additively, and that the
    instruments are independent of them and act on y only through X (given the controls). Where the noise is not
    independent of the instruments, as for a 0/1 response, it asks only that the residual's mean be.
    After Saengkyongam, Henckel, Pfister and Peters, "Exploiting Independent Instruments", ICML 2022.

    Parameters
    ----------
    phi : "mlp", "linear", "spline", function or nn.Module
        "mlp" is a small network of X and the controls. "spline" adds up a smooth curve in each column of X, straight
        beyond its range. A function gives fixed features of an (n, d) float64 tensor in raw units. A module is
        copied and learnt, on standardised X; it gets images, sequences and token ids as they are.
        Except under "mlp", the controls enter linearly.
    goal : "prediction" or "causal"
        The most predictive invariant function, or the structural function.
    invariance : "auto", "independence" or "mean"
        "auto" takes independence where it holds, and the conditional mean where it does not.
    alpha, weight, missing, device, progress
        As in :class:`Trainer`.
    random_state : int or None
        Seeds the network and the search.

    Attributes
    ----------
    status_, p_value_, weight_, path_, plan_, model_, price_
        As in :class:`Fit`, which is kept whole as ``fit_``.
    coef_, coef_names_, control_coef_, intercept_
        Unless phi is a network, in raw units.

    Examples
    --------
    The instrument changes only the spread of x, so two-stage least squares has nothing to work with.

    >>> rng = np.random.default_rng(0)
    >>> a, (h, e) = rng.integers(2, size=20_000), rng.normal(size=(2, 20_000))
    >>> x = h + 2 * a * e
    >>> model = HSICX("linear", goal="causal").fit(x, x + 2 * h + rng.normal(size=20_000), a)
    >>> model.status_, bool(abs(model.coef_[0] - 1) < 0.15)  # least squares gives 1.67
    ('invariant', True)
    """

    def __init__(
        self,
        phi: Any = "mlp",
        goal: str = "prediction",
        *,
        invariance: str = "auto",
        alpha: float = 0.05,
        weight: float | str = "auto",
        missing: str = "raise",
        device: Device = None,
        random_state: int | None = 0,
        progress: bool = True,
    ) -> None:
        self.phi = phi
        self.goal = goal
        self.invariance = invariance
        self.alpha = alpha
        self.weight = weight
        self.missing = missing
        self.device = device
        self.random_state = random_state
        self.progress = progress

    @collective
    def fit(
        self,
        X: Any,
        y: Any,
        instruments: Any,
        controls: Any = None,
        *,
        clusters: Any = None,
        process_group: Any = None,
    ) -> Self:
        """Fit to X (n, d), y (n,), instruments (n, k) and controls (n, c): tensors, arrays or tables.

        Rows with the same label in ``clusters`` (n,), such as repeated measurements, may depend on each other.
        """
        self._forget()
        if not callable(self.phi):
            require_choice("phi, unless a function or module,", self.phi, ("mlp", "linear", "spline"))
        require_choice("goal", self.goal, ("prediction", "causal"))
        require_choice("invariance", self.invariance, list(_PENALTIES))
        return self._fit_dataset(self._read(X, y, instruments, controls, clusters, process_group))

    def _read(self, X: Any, y: Any, instruments: Any, controls: Any, clusters: Any, group: Any = None) -> Dataset:
        """Only a module takes rows in their own shape."""
        data = Trainer(missing=self.missing, process_group=group).read(
            X, y, instruments, controls, clusters, self.device
        )
        if data.response.ndim > 1:
            raise ValueError("y must be one numeric column. For several, use Trainer.")
        return data if isinstance(self.phi, nn.Module) else data.flattened()

    def _fit_dataset(self, data: Dataset, kind: type[Trainer] = Trainer) -> Self:
        seed = data.shards.first(resolve_seed(self.random_state, "random_state"))
        penalty = _PENALTIES[self.invariance]
        trainer = kind(penalty, self.goal, self.alpha, self.weight, seed=seed, progress=self.progress)
        self.fit_, coefficients = train(self.phi, trainer, data)
        if coefficients is not None:
            self.coef_names_, self.coef_, self.control_coef_, self.intercept_ = coefficients
        self.status_, self.p_value_, self.weight_ = self.fit_.status, self.fit_.p_value, self.fit_.weight
        self.path_, self.plan_, self.model_ = self.fit_.path, self.fit_.plan, self.fit_.model
        self.price_ = self.fit_.price
        kept = data.sample(KEPT_ROWS)
        self._data_: Private[Dataset] = Private(kept)
        self._fingerprint_ = _fingerprint(kept)
        self._remember_columns(data)
        return self

    def predict(self, X: Any, controls: Any = None) -> Any:
        """Predictions of shape (n,): a tensor for tensors, else a NumPy array. Named columns go by name."""
        check_is_fitted(self)
        return self.fit_.predict(X, controls)

    def summary(self) -> Summary:
        """The outcome and any coefficients, as text and (in a notebook) as tables."""
        check_is_fitted(self)
        tables = []
        if hasattr(self, "coef_"):
            controls = self.fit_.schemas.get("controls")
            names = [*self.coef_names_, *(controls.design_names if controls else ()), "intercept"]
            values = [*self.coef_, *self.control_coef_, self.intercept_]
            tables.append([("term", "coefficient"), *zip(names, values, strict=True)])
        return self.fit_.summary("HSIC-X", tables)

    def plot(self, ax: Axes | None = None, *, predictor: str | None = None) -> Axes:
        """The fitted curve along one predictor, and the causal one with its pointwise band (see :meth:`effect`).

        Other columns are held at their medians. ``fit_.plot()`` shows the search, as this does if X holds only labels.
        """
        check_is_fitted(self)
        if predictor is None and all(self.supports_[0].schema.levels):
            return self.fit_.plot(ax)
        name, grid, support, X = self._line_through_centre(predictor)
        design = read_design(X, self._typical_controls(len(X)), self.fit_.schemas)
        curves, band = {}, None
        causal = self._causal() if self._data_.rows or hasattr(self, "_causal_") else None
        if causal is None or self.goal == "prediction":
            curves["fit"] = self.model_(design).detach().cpu().numpy()
        if causal is not None:
            curves["causal function"], low, high = (part.cpu().numpy() for part in causal.values(design, self.alpha))
            band = (f"{1 - self.alpha:.0%} band", low, high)
        return plot_curve(name, grid, curves, support, band, ax)

    def _differences(self, before: Tensor, after: Tensor, alpha: float, average: bool) -> Effect:
        """Only a causal fit has effects, so under another goal or a given weight the first call makes one."""
        if (causal := self._causal()) is None:
            raise ValueError(
                "The causal fit was rejected, so it has no effects to give. The instruments may act on the response "
                "directly, or phi may be too small. Check the instruments, add controls, or try a richer phi."
            )
        return causal.differences(before, after, alpha, average)

    def conf_set(self, name: str | int | None = None, alpha: float = 0.05) -> Intervals:
        """The values of a causal coefficient whose residual passes the test, for some values of the others.

        A list of intervals, which may be empty or unbounded. It stays valid however weak the instruments are.
        ``name`` is one of ``coef_names_``, and may be left out if there is only one.
        """
        check_is_fitted(self)
        require_number("alpha", alpha, below=1)
        if not hasattr(self, "coef_"):
            raise ValueError("A network has no coefficients to give a set for. Use effect(X0, X1).")
        names, data = list(self.coef_names_), self._rows()
        position, design = position_of(name, names), data.design()
        uses_mean = self.invariance == "mean" or (self.invariance == "auto" and not holds_independence(self.plan_))
        bound: Any = bind_once(CONDITIONAL_MEAN if uses_mean else INDEPENDENCE, Streams.of(data, data))
        with torch.no_grad():
            features = design if self.phi == "linear" else self.model_[0](design)  # type: ignore[index]
            residual = data.response - self.model_(design)
            if residual.std() < EXACT_FIT * data.response.std():
                return [(float(self.coef_[position]),) * 2]
            return inversion.conf_set(bound, features[:, : len(names)], residual, position, self.coef_[position], alpha)

    def restore_rows(self, X: Any, y: Any, instruments: Any, controls: Any = None, *, clusters: Any = None) -> Self:
        """Give an unpickled model the arguments of its :meth:`fit` again, which :meth:`conf_set` and effects need."""
        check_is_fitted(self)
        data = self._read(X, y, instruments, controls, clusters)
        kept = data.sample(KEPT_ROWS)
        found = _fingerprint(kept)
        if found.shape != self._fingerprint_.shape or not np.allclose(found, self._fingerprint_, atol=0):
            raise ValueError("These are not the arguments that were fitted. Pass all of those, or call fit.")
        self._data_ = Private(kept)
        return self

    def _rows(self) -> Dataset:
        if self._data_.rows is None:
            raise ValueError(
                "This needs the training rows, which a pickle leaves out. Call restore_rows(X, y, instruments, ...) "
                "first. Effects need no rows if one was asked for before pickling."
            )
        return self._data_.rows

    def _causal(self) -> CausalFunction | None:
        """None if the causal fit is rejected."""
        if not hasattr(self, "_causal_"):
            fit = self.fit_
            if (self.goal, self.weight) != ("causal", "auto") or fit.status == "interrupted":
                fit = clone(self).set_params(goal="causal", weight="auto")._fit_dataset(self._rows(), _Refit).fit_
            is_rejected = fit.status == "rejected" or fit.p_value < fit.alpha
            self._causal_ = None if is_rejected else CausalFunction(fit.model, fit.plan, fit.prior, self._rows())
        return self._causal_
