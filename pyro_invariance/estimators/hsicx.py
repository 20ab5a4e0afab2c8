"""HSIC-X: regression whose residual is independent of the instruments."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pyro_invariance.estimators import phi as classes
from pyro_invariance.estimators.base import Estimator
from pyro_invariance.inputs.containers import read_table
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.seeding import resolve_seed, seeded
from pyro_invariance.inputs.settings import Device, require_choice
from pyro_invariance.penalties.independence import HSICPenalty
from pyro_invariance.report.summary import Summary
from pyro_invariance.stats.projection import require_full_rank
from pyro_invariance.training.fit import Fit
from pyro_invariance.training.trainer import Trainer

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class HSICX(Estimator):
    """Fit ``y = beta' phi(X) + residual`` such that the residual is independent of the instruments.

    This is :class:`Trainer` with :class:`HSICPenalty`. It assumes that hidden causes enter y additively,
    and that the instruments are independent of them and act on y only through X (given the controls).
    After Saengkyongam, Henckel, Pfister and Peters, "Exploiting Independent Instruments", ICML 2022.

    Parameters
    ----------
    phi : "mlp", "linear", function or nn.Module
        "mlp" is a small network of X and the controls. A function gives fixed features of an (n, d) float64
        tensor in raw units. A module is copied and learnt, on standardised X. Except under "mlp", the
        controls enter linearly.
    goal : "prediction" or "causal"
        The most predictive invariant function, or the structural function.
    alpha, weight, missing, device, progress
        As in :class:`Trainer`.
    random_state : int or None
        Seeds the network and the search.

    Attributes
    ----------
    status_, p_value_, weight_, path_, model_
        As in :class:`Fit`, which is kept whole as ``fit_``.
    coef_, coef_names_, control_coef_, intercept_
        For a linear or fixed phi, in raw units.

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
        alpha: float = 0.05,
        weight: float | str = "auto",
        missing: str = "raise",
        device: Device = None,
        random_state: int | None = 0,
        progress: bool = True,
    ) -> None:
        self.phi = phi
        self.goal = goal
        self.alpha = alpha
        self.weight = weight
        self.missing = missing
        self.device = device
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any, instruments: Any, controls: Any = None) -> Self:
        """Fit to X (n, d), y (n,), instruments (n, k) and controls (n, c): tensors, arrays or tables."""
        if not callable(self.phi):
            require_choice("phi, unless a function or module,", self.phi, ("mlp", "linear"))
        require_choice("goal", self.goal, ("prediction", "causal"))
        seed = resolve_seed(self.random_state, "random_state")
        trainer = Trainer(HSICPenalty(), self.goal, self.alpha, self.weight, seed=seed, progress=self.progress)
        data = Dataset.read(X, y, instruments, controls, missing=self.missing, device=self.device).flattened()
        self._forget()
        with seeded(seed):
            self.fit_ = self._train(trainer, data)
        self.status_, self.p_value_, self.weight_ = self.fit_.status, self.fit_.p_value, self.fit_.weight
        self.path_, self.model_ = self.fit_.path, self.fit_.model
        self._remember_columns(data)
        return self

    def _train(self, trainer: Trainer, data: Dataset) -> Fit:
        design, names = data.design(), data.predictors.schema.design_names
        if self.phi == "mlp":
            return trainer.fit_dataset(classes.mlp(design), data)
        if self.phi == "linear":
            require_full_rank(design, data.design_names)
            fit = trainer.fit_dataset(classes.linear(design), data)
            self._read_coefficients(fit.model, 1.0, names)
            return fit
        phi = copy.deepcopy(self.phi).to(design.device).eval() if isinstance(self.phi, nn.Module) else self.phi
        if isinstance(phi, nn.Module) and any(parameter.requires_grad for parameter in phi.parameters()):
            return trainer.fit_dataset(classes.LearntFeatures(phi, design, len(names)), data)
        return self._train_on_basis(trainer, data, classes.FixedFeatures(phi, len(names)))

    def _train_on_basis(self, trainer: Trainer, data: Dataset, basis: classes.FixedFeatures) -> Fit:
        """The features are computed once, and stand in for X."""
        design = data.design()
        with torch.no_grad():
            features = basis(design)
        if not features.isfinite().all():
            raise ValueError("phi returns NaN or infinite features for some rows of X. It must be finite on all.")
        width = features.shape[1] - (design.shape[1] - basis.n_predictors)
        head = classes.BasisHead(features)
        expanded = replace(data, predictors=read_table(features[:, :width], "X"))
        fit = replace(trainer, weight_decay=head.weight_decay(features, data.response)).fit_dataset(head, expanded)
        self._read_coefficients(fit.model, head.shrinkage, [f"phi{position}" for position in range(width)])
        return replace(fit, model=nn.Sequential(basis, fit.model).eval(), schemas=data.schemas)

    def _read_coefficients(self, model: Any, shrinkage: Tensor | float, names: list[str]) -> None:
        (weights,) = model.network.parameters()
        slopes = weights.detach()[0] * shrinkage * model.head.spread / model.scale
        self.coef_, self.control_coef_ = np.split(slopes.cpu().numpy(), [len(names)])
        self.coef_names_ = np.array(names, dtype=object)
        self.intercept_ = float(model.intercept - slopes @ model.centre)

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

    def plot(self, ax: Axes | None = None) -> Axes:
        """The trade-off between prediction and invariance along the path, with the returned model marked."""
        check_is_fitted(self)
        return self.fit_.plot(ax)
