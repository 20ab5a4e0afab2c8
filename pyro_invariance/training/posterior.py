"""The quasi-posterior ``exp(-statistic / 2)`` of the causal function, as a normal law around a fit."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_invariance.penalties.features import BoundFeatures
from pyro_invariance.training.confounding import Confounding, least_strength
from pyro_invariance.training.problem import Problem

_MOST_DIRECTIONS = 256
_MOST_INTEGRATED = 3
_LEAST_TRUST = 0.5
_STEP = 0.01


@dataclass(frozen=True)
class Posterior:
    """The parameters are ``mean + directions @ root @ z``, for standard normal z."""

    mean: Tensor
    directions: Tensor
    root: Tensor

    @classmethod
    def around(cls, problem: Problem, point: Tensor, decay: float) -> Posterior:
        """Its prior is the weight decay, and that the ordinary fit is off by about the size of the noise."""
        assert isinstance(problem.bound, BoundFeatures)
        assert isinstance(problem.inputs, Tensor)
        n, residual, directions = len(problem), problem.residual_at(point), _directions(problem)
        slopes = tangents(problem, point, directions, problem.inputs)
        slopes = slopes - slopes.mean(0) if problem.free_intercept else slopes
        variance = float(residual.var())
        prior = slopes.T @ slopes / (n * variance)
        if problem.rows.controls is not None:
            explained = slopes - problem.bound.adjusted(slopes)
            prior += explained.T @ explained / variance  # the residual has no trend in the controls
        if problem.is_flexible and (confounding := Confounding.of(problem, point, cautious=True)):
            prior = n / least_strength(n) * confounding.loss(slopes)
        sizes = problem.step_sizes.square() * problem.prior_precisions
        prior.diagonal().add_(
            1e-9 * prior.diagonal().max()
            + decay / (least_strength(n) if problem.is_flexible else 1) * (1 if problem.is_network else sizes)
        )
        whitening = torch.linalg.inv(torch.linalg.cholesky(prior)).T
        _, jacobian, noise = problem.bound.linearise(residual, slopes @ whitening)
        # Chance alone gives the Jacobian some size, which is no information; and chance adds to the error as well.
        information, axes = torch.linalg.eigh(jacobian.T @ jacobian - 2 * noise)
        posterior = cls(point, directions, whitening @ axes * (1 + information.clamp(min=0)).rsqrt())
        if not problem.is_flexible:
            weak = int((information < n / 10).sum())
            for axis in range(min(_MOST_INTEGRATED, weak)):
                signal, chance = max(0.0, float(information[axis])), float(axes[:, axis] @ noise @ axes[:, axis])
                posterior = posterior._integrated(problem, axis, decay, signal, chance)
            # Along a direction that the instruments do not move, the statistic's ups and downs are only noise.
            prior_root = whitening @ axes[:, :weak]
            moved = problem.bound.moves(slopes @ prior_root)
            posterior.root[:, :weak] = posterior.root[:, :weak].where(moved, prior_root)
        problem.parameters.write(point)
        return posterior

    def _integrated(self, problem: Problem, axis: int, decay: float, information: float, chance: float) -> Posterior:
        """With the exact mean and variance along one axis.

        A weakly identified direction is far from normal: an instrument that only scales X leaves two mirror minima.
        """
        reach = min(12.0, 2.5 * (1 + information) ** 0.5)
        trust = max(_LEAST_TRUST, information / (information + 2 * chance + 1e-9))  # as in the normal approximation
        steps = torch.linspace(-reach, reach, 25, dtype=torch.float64, device=self.mean.device)
        direction = self.directions @ self.root[:, axis]
        statistics, losses = [], []
        for step in steps:
            point = self.mean + step * direction
            residual = problem.residual_at(point)
            statistics.append(trust * len(problem) * problem.bound.value(residual, None) + decay * point @ point)
            losses.append(problem.mean_loss(residual))
        loss = torch.stack(losses).nan_to_num(torch.inf)
        mass = (-(torch.stack(statistics).nan_to_num(torch.inf) + loss / loss.min()) / 2).softmax(0)
        centre = mass @ steps
        root = self.root.clone()
        root[:, axis] *= (mass @ (steps - centre).square() + (steps[1] - steps[0]) ** 2 / 12).sqrt()
        return Posterior(self.mean + centre * direction, self.directions, root)


def tangents(problem: Problem, point: Tensor, directions: Tensor, inputs: Tensor) -> Tensor:
    """How the function's values on these inputs change along each direction: shape (n, directions)."""

    def values(parameters: Tensor) -> Tensor:
        problem.parameters.write(parameters)
        return problem.function(inputs)

    with torch.no_grad():
        changes = [values(point + step) - values(point - step) for step in _STEP * directions.T]
    problem.parameters.write(point)
    return torch.stack(changes, 1) / (2 * _STEP)


def _directions(problem: Problem) -> Tensor:
    """One per parameter; for a large network, random ones whose combinations have the same prior."""
    sizes = problem.step_sizes
    if len(sizes) <= _MOST_DIRECTIONS or not problem.is_network:
        return sizes.diag()
    noise = torch.randn(len(sizes), _MOST_DIRECTIONS, dtype=sizes.dtype, device="cpu").to(sizes.device)
    return sizes[:, None] * noise / _MOST_DIRECTIONS**0.5
