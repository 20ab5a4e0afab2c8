"""Values and differences of the causal function, with their uncertainty."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from scipy.special import ndtri
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.seeding import seeded
from pyro_invariance.penalties.hsic import HSICPenalty
from pyro_invariance.training.fit import Fit
from pyro_invariance.training.posterior import Posterior, tangents
from pyro_invariance.training.problem import Parameters, Problem


class Effect(NamedTuple):
    """An estimate and its pointwise interval; each has one entry per row."""

    estimate: Any
    lower: Any
    upper: Any


class CausalFunction:
    """A fit for the causal goal, with the quasi-posterior around it."""

    def __init__(self, fit: Fit, data: Dataset) -> None:
        model = copy.deepcopy(fit.model)
        parameters = Parameters([tensor for tensor in model.parameters() if tensor.requires_grad])
        self.point = parameters.read()
        self.problem = problem = Problem.of(model, parameters, nn.Identity(), data, data, HSICPenalty())
        with seeded(0), torch.enable_grad():
            self.posterior = Posterior.around(problem, self.point, fit.weight_decay)
        # The intercept keeps the residual's mean at zero, whatever the other parameters do.
        self.centre = self._slopes(data.design()).mean(0)
        self.intercept_variance = float(problem.residual_at(self.point).var()) / len(problem)

    def values(self, design: Tensor, alpha: float) -> Effect:
        variance = (self._slopes(design) - self.centre).square().sum(1) + self.intercept_variance
        return _with_interval(self._predict(design), variance, alpha)

    def differences(self, before: Tensor, after: Tensor, alpha: float) -> Effect:
        variance = (self._slopes(after) - self._slopes(before)).square().sum(1)
        return _with_interval(self._predict(after) - self._predict(before), variance, alpha)

    def _predict(self, design: Tensor) -> Tensor:
        with torch.no_grad():
            return self.problem.function(design.to(self.point.device))

    def _slopes(self, design: Tensor) -> Tensor:
        posterior = self.posterior
        return tangents(self.problem, self.point, posterior.directions, design.to(self.point.device)) @ posterior.root


def _with_interval(estimate: Tensor, variance: Tensor, alpha: float) -> Effect:
    reach = -ndtri(alpha / 2) * variance.sqrt()
    return Effect(estimate, estimate - reach, estimate + reach)
