"""Values and differences of the causal function, with their uncertainty."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.scm.pyro_internals import independent_copy
from pyro_invariance.stats.intervals import Effect, with_interval
from pyro_invariance.training.constants import MOST_PARAMETERS
from pyro_invariance.training.effects.directions import Directions
from pyro_invariance.training.effects.posterior import by_cluster, posterior_root
from pyro_invariance.training.losses.base import Loss
from pyro_invariance.training.moved import Moved
from pyro_invariance.training.plan import PlanTable
from pyro_invariance.training.prior import Prior
from pyro_invariance.training.problem import Parameters, Problem
from pyro_invariance.training.recurrences import differentiable_recurrences


class CausalFunction:
    """A fit for the causal goal, with the normal law of its error. It keeps none of the rows."""

    def __init__(self, model: nn.Module, plan: PlanTable, prior: Prior, data: Dataset) -> None:
        if (width := len(data.design_names)) > MOST_PARAMETERS:
            raise ValueError(
                f"Intervals cover at most {MOST_PARAMETERS:,} columns, but X has {width:,}. Subtract two predictions "
                "for the estimate alone, or reduce X with a frozen encoder."
            )
        self.model = model = independent_copy(model)
        parameters = Parameters([tensor for tensor in model.parameters() if tensor.requires_grad])
        problem = Problem.of(
            data,
            data,
            nn.Identity(),
            function=model,
            parameters=parameters,
            modules=list(model.modules()),
            loss=Loss(data.response, "causal"),
            free_intercept=True,
        )
        with torch.enable_grad(), differentiable_recurrences(model.modules()):
            moved = Moved.of(problem.rows, problem.rows)
            self.directions = Directions(problem, prior, moved)
            self.root = posterior_root(problem, plan, self.directions)
        # The intercept keeps the residual's mean at zero, whatever the other parameters do.
        self.centre = self._slopes(data.design()).mean(0)
        sums = by_cluster(problem, problem.at(parameters.read())[1][:, None])
        self.intercept_variance = float(sums.square().sum()) / len(problem) ** 2

    def values(self, design: Tensor, alpha: float) -> Effect:
        variance = (self._slopes(design) - self.centre).square().sum(1) + self.intercept_variance
        return with_interval(self._predict(design), variance, alpha)

    def differences(self, before: Tensor, after: Tensor, alpha: float, average: bool = False) -> Effect:
        estimate, slopes = self._predict(after) - self._predict(before), self._slopes(after) - self._slopes(before)
        if average:
            estimate, slopes = estimate.mean(0), slopes.mean(0)
        return with_interval(estimate, slopes.square().sum(-1), alpha)

    def _predict(self, design: Tensor) -> Tensor:
        with torch.no_grad():
            return self.model(design.to(self.root.device))

    def _slopes(self, design: Tensor) -> Tensor:
        with differentiable_recurrences(self.model.modules()):
            return self.directions(design.to(self.root.device)) @ self.root


def parameter_root(problem: Problem, plan: PlanTable, prior: Prior) -> Tensor:
    """A root of the covariance of the parameters: the changes in them that come nearest to the function's errors."""
    directions = Directions(problem, prior, Moved.of(problem.rows, problem.rows))
    root, slopes = posterior_root(problem, plan, directions), directions(problem.inputs)
    # The residual's mean is zero, which ties the intercept to the other parameters.
    errors = (slopes - slopes.mean(0)) @ root
    level = problem.at(problem.parameters.read())[1].std() / len(problem) ** 0.5
    errors, count = torch.cat([errors, level.expand(len(errors), 1)], 1), len(directions.point)
    gram = slopes[:, :count].T @ slopes[:, :count]
    gram.diagonal().mul_(1 + 1e-9).add_(1e-3 * problem.spread**2 * directions.precisions[:count] + 1e-300)
    return directions.changes_of_parameters(torch.linalg.solve(gram, slopes[:, :count].T @ errors))
