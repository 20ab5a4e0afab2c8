"""Values and differences of the causal function, with their uncertainty."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from pyro_invariance.estimators.effects import Effect, with_interval
from pyro_invariance.estimators.hsicx.directions import Directions
from pyro_invariance.estimators.hsicx.posterior import by_cluster, posterior_root
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.training.fit import Fit
from pyro_invariance.training.losses import Loss
from pyro_invariance.training.moved import Moved
from pyro_invariance.training.problem import Parameters, Problem


class CausalFunction:
    """A fit for the causal goal, with the normal law of its error. It keeps none of the rows."""

    def __init__(self, fit: Fit, data: Dataset) -> None:
        self.model = model = copy.deepcopy(fit.model)
        parameters = Parameters([tensor for tensor in model.parameters() if tensor.requires_grad])
        problem = Problem.of(
            data,
            data,
            nn.Identity(),
            function=model,
            parameters=parameters,
            modules=list(model.modules()),
            loss=Loss(),
            free_intercept=True,
        )
        with torch.enable_grad():
            moved = Moved.of(problem.rows, problem.rows)
            self.directions = Directions(problem, fit.prior, moved)
            self.root = posterior_root(problem, fit, self.directions)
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
        return self.directions(design.to(self.root.device)) @ self.root
