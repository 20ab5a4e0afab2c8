"""Near a point, a function is linear in its parameters. That gives an objective's curvature, and its evidence."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pyro_invariance.stats.evidence import MOST_VARIANCE, Evidence
from pyro_invariance.training.allowance import Allowance
from pyro_invariance.training.objective import Objective
from pyro_invariance.training.problem import CONDITIONAL_MEAN, Problem


@dataclass(frozen=True)
class Linearisation:
    """On the held rows, and in units of the response's spread."""

    problem: Problem
    allowance: Allowance | None
    residual: Tensor
    slopes: Tensor
    """Shape (active parameters, n)."""
    active: Tensor
    point: Tensor
    """Of the active parameters."""

    @classmethod
    def of(cls, objective: Objective, point: Tensor, revive: bool = False) -> tuple[Objective, Linearisation]:
        """With ``revive``, the objective that is returned has switched on the inputs that the residual asks for."""
        problem, prior = objective.problem.held, objective.prior
        allowance = objective.held_allowance or objective.allowance
        assert problem.tangents is not None
        residual, slopes = problem.at(point)[1] / problem.spread, problem.tangents(problem.inputs).div_(problem.spread)
        if problem.free_intercept:
            slopes -= slopes.mean(1, keepdim=True)
        if revive and len(prior.active) < len(slopes):
            noise = residual if allowance is None else allowance.noise_in(residual[:, None])[:, 0]
            prior = prior.revived((slopes @ noise).square(), noise.var() * slopes.norm(dim=1).square())
        slopes = slopes if len(prior.active) == len(slopes) else slopes[prior.active]
        return replace(objective, prior=prior), cls(
            problem, allowance, residual, slopes, prior.active, point[prior.active]
        )

    @cached_property
    def gram(self) -> Tensor:
        return self.slopes @ self.slopes.T

    @cached_property
    def with_allowance(self) -> Tensor:
        assert self.allowance is not None
        return (self.slopes @ self.allowance.features).T

    @cached_property
    def moments(self) -> Tensor:
        """The slopes' moments with the instruments, in standard errors."""
        return self.moments_of(self.slopes.T)

    def moments_of(self, columns: Tensor) -> Tensor:
        return self.problem.bind(CONDITIONAL_MEAN).features_times(columns) / self.residual.norm().clamp(min=1e-5)

    def curvature(self, objective: Objective) -> Tensor:
        """About half the Hessian. It only shapes steps, so the penalty on the mean stands in for any kernel penalty."""
        n, shares = len(self.residual), objective.shares
        curvature = shares.loss * objective.problem.loss_of_constant / objective.reference / n * self.gram
        if objective.weight and objective.penalty is not None and objective.penalty.invariance:
            curvature += shares.penalty / n * (self.moments.T @ self.moments)
        if objective.weight and (allowance := objective.held_allowance or objective.allowance):
            curvature += shares.allowance * allowance.form(self.gram, self.with_allowance)
        curvature.diagonal().add_(shares.prior * objective.prior.precisions[self.active])
        return curvature


def by_evidence(objective: Objective, linear: Linearisation) -> Objective:
    """A step towards the variances, of the prior and the allowance, under which the response is most likely."""
    prior, allowance = objective.prior, objective.allowance
    if not prior.is_learnt.any():
        variances = prior.variances[prior.owner[linear.active]]
        return objective if allowance is None else replace(objective, allowance=settled(allowance, linear, variances))
    noise = allowance.noise if allowance else objective.reference / objective.problem.loss_of_constant
    evidence = _evidence(linear, allowance, prior.owner[linear.active], prior.variances, prior.is_learnt, noise, 2)
    count = len(prior.variances)
    objective = replace(objective, prior=prior.updated(evidence.variances[:count], evidence.determined[:count]))
    if allowance is None:
        return replace(objective, reference=evidence.noise * objective.problem.loss_of_constant)
    return replace(objective, allowance=replace(allowance, variances=evidence.variances[count:], noise=evidence.noise))


def settled(allowance: Allowance, linear: Linearisation, variances: Tensor) -> Allowance:
    """With the evidence's variances, given that of each slope's coefficient."""
    # A wide prior stands in for none, so that slopes which repeat each other can be solved for.
    widest = (MOST_VARIANCE * len(linear.residual) / linear.gram.diagonal()).clamp(max=1e30)
    owner = torch.arange(len(variances), device=variances.device)
    evidence = _evidence(linear, allowance, owner, variances.minimum(widest), owner < 0, allowance.noise, 10)
    return replace(allowance, variances=evidence.variances[len(owner) :], noise=evidence.noise)


def _evidence(
    linear: Linearisation,
    allowance: Allowance | None,
    owner: Tensor,
    variances: Tensor,
    is_free: Tensor,
    noise: float,
    rounds: int,
) -> Evidence:
    """Of the regression on the slopes and on the allowance's features, whose groups come last."""
    response = linear.residual + linear.point @ linear.slopes
    cross = linear.slopes @ response
    sums = _blocks(linear.gram, cross[:, None], (response @ response).reshape(1, 1))
    if allowance is not None:
        # The moments tell the function from the confounding, which the rows alone cannot.
        moments = torch.cat([linear.moments, linear.moments_of(response[:, None])], 1)
        both = torch.column_stack([linear.with_allowance, response @ allowance.features])
        sums = _blocks(allowance.gram, both, sums + noise * moments.T @ moments)
        owner = torch.cat([len(variances) + allowance.owner, owner])
        is_free = torch.cat([is_free, torch.arange(len(allowance.variances), device=owner.device) > 0])
        variances = torch.cat([variances, allowance.variances])
    return Evidence.from_sums(sums, len(response), owner, variances, is_free, noise, rounds)


def _blocks(first: Tensor, between: Tensor, second: Tensor) -> Tensor:
    return torch.cat([torch.cat([first, between], 1), torch.cat([between.T, second], 1)])
