"""What a Trainer returns."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import Dataset, answer_like, given_tensors, read_design
from pyro_invariance.inputs.labels import label_array
from pyro_invariance.inputs.table import Schema, Table, listed
from pyro_invariance.report.figures import plot_trade_off
from pyro_invariance.report.summary import Cells, Summary, describe_rows, summarise
from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.rows.private import Private
from pyro_invariance.stats.intervals import Effect
from pyro_invariance.stats.outcomes import (
    MEANINGS,
    PREDICTION_ONLY,
    NotConvergedWarning,
    NotIdentifiedWarning,
    NotInvariantWarning,
    Status,
)
from pyro_invariance.stats.price import Price, could_not_fail
from pyro_invariance.storage.host import on_host
from pyro_invariance.training.checks import ENVIRONMENTS, HELD_OUT, IDENTIFICATION, Check
from pyro_invariance.training.constants import CLEAR_LEVEL
from pyro_invariance.training.effects.causal import CausalFunction
from pyro_invariance.training.effects.queries import EffectQueries, typical_controls
from pyro_invariance.training.frozen import Encoded
from pyro_invariance.training.plan import PlanTable
from pyro_invariance.training.prior import Prior
from pyro_invariance.training.responses import Link
from pyro_invariance.training.search import Outcome

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GOALS = {
    "prediction": PREDICTION_ONLY,
    "causal": "It estimates the structural function provided that the instruments are valid and identify it.",
}
WARNINGS = {"rejected": NotInvariantWarning, "not_converged": NotConvergedWarning, "interrupted": NotConvergedWarning}


def _notes(outcome: Outcome) -> list[str]:
    if outcome.price is None:
        return []
    problem, moments = outcome.path.problem, outcome.path.bound.n_moments
    table = problem.rows.instruments.sample
    if moments is None and outcome.path.penalty.invariance == "mean" and all(table.schema.levels):
        moments = int(table.groups().max())
    is_checked = any(check.name == ENVIRONMENTS for check in outcome.checks) or "invariant" not in outcome.status
    free = len(problem.parameters) if problem.is_flexible else len(problem.rows.predictors.sample.schema.design_names)
    return outcome.price.notes() + ([] if moments is None or is_checked else could_not_fail(moments, free))


class PathPoint(NamedTuple):
    """One fit that the search made."""

    weight: float
    loss: float
    penalty: float
    p_value: float


@dataclass(frozen=True, eq=False, repr=False)
class Fit(EffectQueries):
    """A trained model and how the search for it ended.

    Attributes
    ----------
    model : nn.Module
        Maps an (n, d) tensor in raw units (X's columns, then the controls, labels as dummies) to the prediction:
        for a classifier its logits, and for counts their log mean. Without controls, rows may keep their shape.
    status : str
        "invariant", "mean_invariant", "unconstrained", "rejected", "validated", "fixed", "not_converged" or
        "interrupted".
    p_value, loss, penalty : float
        Of ``model``, on the training rows.
    weight : float
        ``model`` minimises ``loss / loss of a constant + weight * penalty``, plus the allowance and the prior that
        ``plan`` names. A Trainer that is given this weight returns the same fit.
    plan : mapping
        For each part of the objective, its ``choice`` and the ``reason``. It prints as a table.
    checks : tuple
        What was asked of the fit: each has a ``name``, whether it ``passed``, a ``p_value`` and an ``explanation``.
    price : Price or None
        For a prediction: its loss beside the ordinary fit's and a constant's, and the shift from which it wins.
    path : tuple of PathPoint
        The fits made with the returned penalty, by weight.
    params : dict
        The trained parameters by name. After :meth:`Trainer.fit` it is a state dict that makes your network predict in
        raw units. Where no weights can do that, it has further entries, "scaling.centre" and so on.
    """

    model: nn.Module
    status: Status
    p_value: float
    weight: float
    loss: float
    penalty: float
    path: tuple[PathPoint, ...]
    params: Mapping[str, Tensor]
    goal: str
    alpha: float
    plan: PlanTable
    checks: tuple[Check, ...]
    price: Price | None
    _notes: tuple[str, ...]
    prior: Prior
    n_rows: int
    n_dropped: int
    schemas: Mapping[str, Schema]
    _link: Link
    _typical: Table | None
    _rows: Private[Dataset]
    """For effects, if the loss has them."""

    @classmethod
    def of(
        cls, model: nn.Module, params: Mapping[str, Tensor], outcome: Outcome, data: Dataset, sample: Dataset
    ) -> Fit:
        """The end of a search as users get it, with its warnings."""
        path, plan = outcome.path, outcome.plan
        points = {c: PathPoint(path.user_weight(c.weight), c.loss, c.penalty, c.p_value) for c in path.candidates}
        chosen, loss = points[outcome.chosen], path.problem.loss
        fit = cls(
            model=model,
            status=outcome.status,
            p_value=chosen.p_value,
            weight=chosen.weight if plan.weight is None or outcome.status == "interrupted" else plan.weight,
            loss=chosen.loss,
            penalty=chosen.penalty,
            path=tuple(sorted(points.values())),
            params=params,
            goal=plan.goal,
            alpha=plan.alpha,
            plan=plan.table,
            checks=outcome.checks,
            price=outcome.price,
            _notes=tuple(_notes(outcome)),
            prior=path.objective.prior,
            n_rows=data.n,
            n_dropped=data.dropped,
            schemas=data.schemas,
            _link=Link(loss.name, label_array(data.classes) if data.classes else None),
            _typical=typical_controls(sample),
            _rows=Private(sample if plan.goal == "causal" and loss.is_additive and loss.is_plain else None),
        )
        for check in fit.checks:
            if check.name == IDENTIFICATION and not check.passed:
                warnings.warn(check.explanation, NotIdentifiedWarning, stacklevel=4)
        if fit.status in WARNINGS:
            warnings.warn(fit.conclusion, WARNINGS[fit.status], stacklevel=4)
        if fit.price:
            fit.price.warn(stacklevel=4)
        return fit

    @property
    def holdout_p_value(self) -> float | None:
        """For a network that might memorise: the test, on held-out rows, of a fit to the other rows."""
        return next((check.p_value for check in self.checks if check.name == HELD_OUT), None)

    @property
    def feature_names_in_(self) -> tuple[str, ...]:
        return self.schemas["X"].given_names

    @property
    def control_names_in_(self) -> tuple[str, ...]:
        return self.schemas["controls"].given_names if "controls" in self.schemas else ()

    @property
    def classes_(self) -> np.ndarray | None:
        """A classifier's labels, in the order of the columns of :meth:`predict_proba`."""
        return self._link.classes

    def predict(self, X: Any, controls: Any = None) -> Any:
        """The mean response, or the likeliest label: a tensor for tensors, else a NumPy array.

        Named columns go by name.
        """
        output = self._output(X, controls)
        return (
            answer_like(self._link.mean(output), X, controls) if self.classes_ is None else self._link.labels(output, X)
        )

    def predict_proba(self, X: Any, controls: Any = None) -> Any:
        """A classifier's probabilities, of shape (n, classes)."""
        return answer_like(self._link.probabilities(self._output(X, controls)), X, controls)

    def _output(self, X: Any, controls: Any) -> Tensor:
        tracked = any(tensor.requires_grad for tensor in given_tensors(X, controls))
        with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
            design = read_design(X, controls, self.schemas)
            step = chunk_rows(max(16, design.shape[1] // 8), design.device)
            output = torch.cat([self.model(rows) for rows in design.split(step)])
        if not output.isfinite().all():
            row = int((~output.isfinite()).nonzero()[0, 0])
            raise ValueError(f"The model returns NaN or infinity for row {row} of X; it is not defined there.")
        return output

    def _settings(self) -> tuple[Mapping[str, Schema], Table | None]:
        return self.schemas, self._typical

    def _differences(self, before: Tensor, after: Tensor, alpha: float, average: bool) -> Effect:
        if isinstance(self.model, Encoded):
            with torch.no_grad():
                before, after = self.model.encode(before), self.model.encode(after)
        return self._causal.differences(before, after, alpha, average)

    @cached_property
    def _causal(self) -> CausalFunction:
        if self.goal != "causal":
            raise ValueError('This fit is for prediction, so it has no effects. Use Trainer(goal="causal").')
        if self.status in ("rejected", "interrupted") or self.p_value < min(self.alpha, CLEAR_LEVEL):
            raise ValueError(f"This fit has no effects to give. {self.conclusion}")
        if self._rows.rows is None:
            raise ValueError(
                "Effects need a residual of y minus the prediction, and the training rows, which a stored fit "
                "lacks. Ask for one effect before storing it, or subtract two predictions for the estimate alone."
            )
        model = self.model.model if isinstance(self.model, Encoded) else self.model
        return CausalFunction(model, self.plan, self.prior, self._rows.rows)

    def __getstate__(self) -> dict[str, Any]:
        return on_host(vars(self))

    @property
    def conclusion(self) -> str:
        """The status in words."""
        usable = self.status.endswith("invariant") or (self.status == "unconstrained" and self.goal == "causal")
        failures = [check.explanation for check in self.checks if not check.passed]
        return " ".join([MEANINGS[self.status], *([_GOALS[self.goal]] if usable else []), *failures, *self._notes])

    def summary(self, title: str = "Invariant fit", tables: Sequence[Cells] = ()) -> Summary:
        """The outcome, as text and (in a notebook) as tables."""
        facts = {
            "status": self.status,
            "goal": self.goal,
            "predictors": listed(self.schemas["X"].names),
            "penalty": f"{self.plan['penalty'].choice}, weight {self.weight:.4g}",
            "p-value": f"{self.p_value:.3g} (level {self.alpha:g})",
            "loss": f"{self.loss:.4g} (ordinary fit {self.path[0].loss:.4g})",
            "rows": describe_rows(self.n_rows, self.n_dropped),
        }
        facts |= self.price.facts() if self.price else {}
        if self.holdout_p_value is not None:
            facts["held-out p-value"] = f"{self.holdout_p_value:.3g}"
        return summarise(title, facts, tables, [self.conclusion])

    def plot(self, ax: Axes | None = None) -> Axes:
        """The trade-off between prediction and invariance along the path, with the returned model marked."""
        _, losses, _, p_values = zip(*self.path, strict=True)
        return plot_trade_off(losses, p_values, (self.loss, self.p_value), self.alpha, ax)

    def __repr__(self) -> str:
        return f"Fit(status={self.status!r}, p_value={self.p_value:.3g}, weight={self.weight:.4g})"
