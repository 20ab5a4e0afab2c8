"""The one objective of every fit."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_invariance.penalties.base import Penalty
from pyro_invariance.training.allowance import Allowance
from pyro_invariance.training.constants import FAR_OFF, TRUSTED_ROWS
from pyro_invariance.training.prior import Prior
from pyro_invariance.training.problem import Problem


class Shares(NamedTuple):
    """The factor of each term."""

    loss: float
    penalty: float
    allowance: float
    prior: float


def allowance_share(n: int) -> float:
    return min(1.0, TRUSTED_ROWS / n) ** 0.5


@dataclass(frozen=True)
class Objective:
    """``(loss + weight * (penalty + allowance)) / (1 + weight) + prior``.

    Each term is on the scale of a chi-square statistic divided by the rows, so a weight means the same for every
    penalty and noise level: against the penalty, the loss counts for ``n / weight`` rows.
    """

    problem: Problem
    reference: float
    """About the least loss that the function can reach."""
    prior: Prior
    penalty: Penalty | None = None
    unit: float = 1.0
    """n times the change in the penalty that is one unit of a chi-square statistic."""
    weight: float = 0.0
    allowance: Allowance | None = None
    held_allowance: Allowance | None = None
    """If the allowance is on more rows than are held: that on those which are."""

    @property
    def shares(self) -> Shares:
        n, plain = len(self.problem), 1 / (1 + self.weight)
        if self.allowance is None:
            return Shares(plain, 1 - plain, 0.0, 1 / n)
        allowed = (1 - plain) * allowance_share(n)
        return Shares(plain, 1 - plain, allowed, (plain + allowed) / n)  # the prior was set beside the allowance

    def without_prior(self, rows: Tensor | None = None) -> Tensor:
        problem, (plain, penalised, allowed, _) = self.problem, self.shares
        predicted = problem.predict(rows)
        value = plain / self.reference * problem.mean_loss(*predicted)
        if self.penalty is None or not self.weight:
            return value
        residual, bound = problem.loss.residual(*predicted), problem.bind_residual(self.penalty)
        penalty = (bound if rows is None else bound.for_minibatches()).value(residual, rows)
        value = value + penalised * (penalty / self.unit + problem.loss.miscalibration(*predicted))
        return value if self.allowance is None else value + allowed * self.allowance.loss(residual / problem.spread)

    def value(self, rows: Tensor | None = None) -> Tensor:
        point = torch.cat([tensor.flatten() for tensor in self.problem.parameters.tensors])
        return self.without_prior(rows) + self.shares.prior * (point.square() * self.prior.precisions).sum()

    def value_at(self, point: Tensor) -> float:
        self.problem.parameters.write(point)
        with torch.no_grad():
            return float(self.value().nan_to_num(torch.inf, torch.inf, torch.inf))

    def on_held_rows(self) -> Objective:
        """The loss keeps at least one row's worth of weight."""
        held = self.problem.held
        weight = min(self.weight, len(held))
        return replace(self, problem=held, weight=weight, allowance=self.held_allowance, held_allowance=None)

    def is_far_better(self, point: Tensor, other: Tensor) -> bool:
        """Whether even the held rows show that the first point is better. Only where there are more rows than those."""
        own = self.on_held_rows()
        gain = len(own.problem) * (own.value_at(other) - own.value_at(point))
        return self.problem.shards.first(gain > FAR_OFF * len(point))

    def better(self, point: Tensor, other: Tensor) -> Tensor:
        if self.problem.pilot and self.is_far_better(point, other):
            return point
        return min(point, other, key=self.value_at)

    def value_and_gradient(self, point: Tensor) -> tuple[float, Tensor]:
        self.problem.parameters.write(point)
        value, pull = self.without_prior(), self.shares.prior * self.prior.precisions * point
        gradient = self.problem.shards.gradient(self.problem.parameters.gradient(value))
        return float(value.detach() + point @ pull), gradient.add_(pull, alpha=2)
