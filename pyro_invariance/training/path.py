"""Fits of one problem at growing weights of the penalty."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_invariance.training.problem import Objective, Problem
from pyro_invariance.training.solvers import Report, Solver

# Pairs of a growth in the loss and the p-value above which the change that caused it counts as unrelated.
_INFLATION_LIMITS = ((1.25, 0.2), (1.5, 0.005))
_HOPELESS = 1e-100
EXACT_FIT = 1e-5
"""A residual below this share of the response's spread is rounding error, which says nothing about invariance."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """One fit. Its ``strength`` is the weight on a scale that is the same for every penalty and noise level.

    At strength s the objective is, in chi-square units, ``statistic + (n / s) * loss / least loss``.
    """

    strength: float
    parameters: Tensor
    loss: float
    penalty: float
    p_value: float
    converged: bool


class Path:
    """Makes and keeps the candidates. ``reference`` is about the least loss that the function can reach."""

    def __init__(self, problem: Problem, solver: Solver, report: Report, decay: float, reference: float) -> None:
        self.problem, self.solver, self.report = problem, solver, report
        self.decay, self.reference = decay, reference
        self.candidates: list[Candidate] = []
        self.weight_per_strength = 0.0
        self.surrogate: Callable[[Tensor, float], Tensor] | None = None
        """Another loss, of the residual and the strength."""

    def objective(self, strength: float) -> Objective:
        stiffness = 1 + strength
        weight, ridge = strength * self.weight_per_strength, self.decay / len(self.problem)
        if (loss := self.surrogate) is None:
            return Objective(self.problem, self.reference, weight, ridge * stiffness, stiffness)
        return Objective(self.problem, self.reference, weight, ridge, strength, lambda r: loss(r, strength))

    def user_weight(self, strength: float) -> float:
        """The w of ``loss / loss of a constant + w * penalty``."""
        return strength * self.weight_per_strength * self.reference / self.problem.loss_of_constant

    def start(self, parameters: Tensor, may_be_rough: bool = False) -> Candidate:
        """Begin the path anew with the ordinary fit, which also sets the scale of the weights.

        One that ``may_be_rough`` is not refined if it is hopelessly far from passing.
        """
        ordinary = self.add(0.0, parameters, converged=True) if may_be_rough else None
        if ordinary is None or ordinary.p_value > _HOPELESS:
            ordinary = self.fit(0.0, parameters)
        self.candidates = [ordinary]
        with torch.no_grad():
            self.weight_per_strength = 1 / (len(self.problem) * self.problem.bound.unit(self.residual(ordinary)))
        return ordinary

    def fit(self, strength: float, start: Tensor) -> Candidate:
        return self.add(strength, *self.solver.minimise(self.objective(strength), start, self.report))

    def add(self, strength: float, parameters: Tensor, converged: bool) -> Candidate:
        problem = self.problem
        residual = problem.residual_at(parameters)
        with torch.no_grad():
            loss, penalty = float(problem.mean_loss(residual)), float(problem.bound.value(residual, None))
            exact = problem.shards.std(residual) < EXACT_FIT * problem.spread
            p_value = 1.0 if exact else float(problem.bound.test_vector(residual).p_value)
        self.candidates.append(Candidate(strength, parameters, loss, penalty, p_value, converged))
        return self.candidates[-1]

    def climb(self, last: Candidate, top: float, factor: float, until: float = math.inf) -> Candidate:
        """Raise the strength to ``top``, or until a p-value reaches ``until``. Each fit starts from the last."""
        while last.strength < top and last.p_value < until:
            strength = max(1.0, factor * last.strength)
            last = self.fit(top if 2 * strength > top else strength, last.parameters)
        return last

    def residual(self, candidate: Candidate) -> Tensor:
        return self.problem.residual_at(candidate.parameters)

    def is_inflated(self, candidate: Candidate) -> bool:
        """Whether the candidate gave up accuracy only for variation that is unrelated to the instruments.

        Such noise drowns a dependence without removing it. A real correction has to cancel what the
        instruments explain, so a large one depends on them itself.
        """
        for growth, level in _INFLATION_LIMITS:
            if tighter := [other for other in self.candidates if other.loss * growth <= candidate.loss]:
                change = self.residual(candidate) - self.residual(max(tighter, key=lambda other: other.loss))
                with torch.no_grad():
                    if self.problem.bound.test_vector(change).p_value > level:
                        return True
        return False
