"""Fits of one objective at growing weights of its penalty."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_invariance.penalties.base import BoundPenalty, Penalty
from pyro_invariance.stats.weight_search import edge_of_acceptance
from pyro_invariance.training.constants import DECISIVE_LEVEL, EXACT_FIT, WEIGHT_FACTOR
from pyro_invariance.training.objective import Objective
from pyro_invariance.training.problem import Problem
from pyro_invariance.training.solvers import Report, Solution, Solver

ResidualOf = Callable[[Problem], Tensor]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One fit, with its weight on the scale of :class:`Objective`."""

    weight: float
    point: Tensor
    loss: float
    penalty: float
    p_value: float
    converged: bool


class Path:
    """Makes and keeps the candidates, of which the first is the ordinary fit."""

    def __init__(self, ordinary: Solution, penalty: Penalty, solver: Solver, report: Report) -> None:
        self.problem, self.penalty, self.solver, self.report = ordinary.objective.problem, penalty, solver, report
        self.bound = self.problem.bind_residual(penalty)
        with torch.no_grad():
            unit = len(self.problem) * self.bound.unit(self.problem.at(ordinary.point)[1])
        self.objective: Objective = replace(ordinary.objective, penalty=penalty, unit=unit)
        self.candidates: list[Candidate] = []
        self.ordinary = self.add(0.0, ordinary.point, ordinary.converged)

    def user_weight(self, weight: float) -> float:
        """The w of ``loss / loss of a constant + w * penalty``."""
        return weight / self.objective.unit * self.objective.reference / self.problem.loss_of_constant

    def candidate(self, weight: float, point: Tensor, converged: bool) -> Candidate:
        loss, whole = self.problem.at(point)
        bound, residual, p_value = self._judged(lambda rows: whole if rows is self.problem else rows.at(point)[1])
        with torch.no_grad():
            return Candidate(weight, point, loss, float(bound.value(residual, None)), p_value, converged)

    def add(self, weight: float, point: Tensor, converged: bool) -> Candidate:
        self.candidates.append(self.candidate(weight, point, converged))
        return self.candidates[-1]

    def p_value(self, residual_of: ResidualOf) -> float:
        return self._judged(residual_of)[2]

    def _judged(self, residual_of: ResidualOf) -> tuple[BoundPenalty, Tensor, float]:
        """The penalty, residual and p-value of the rows that settle the test. The held rows are asked first."""
        for rows in filter(None, (self.problem.pilot, self.problem)):
            bound, residual, p_value = rows.bind_residual(self.penalty), residual_of(rows), 1.0
            if rows.shards.std(residual) >= EXACT_FIT * rows.spread:
                with torch.no_grad():
                    p_value = float(bound.test_vector(residual).p_value)
            if rows is self.problem.pilot and self.problem.shards.first(p_value) < DECISIVE_LEVEL:
                break
        return bound, residual, p_value

    def fit(self, weight: float, start: Tensor) -> Candidate:
        return self.add(weight, *self.solver.minimise(replace(self.objective, weight=weight), start, self.report)[:2])

    def climb(self, last: Candidate, top: float, until: float = math.inf) -> Candidate:
        """Raise the weight to ``top``, or until a p-value reaches ``until``. Each fit starts from the last."""
        while last.weight < top and last.p_value < until:
            weight = max(1.0, WEIGHT_FACTOR * last.weight)
            last = self.fit(top if 2 * weight > top else weight, last.point)
        return last

    def narrow(self, rejected: Candidate, accepted: Candidate, alpha: float) -> Candidate:
        """The fit at the edge of acceptance, which lies between these two."""
        best = accepted

        def p_value(ols_share: float) -> float:
            nonlocal best
            fit = self.fit(1 / ols_share - 1, best.point)
            best = fit if fit.p_value >= alpha else best
            return fit.p_value

        is_precise = self.solver.is_exact and not self.problem.is_network
        tolerance, steps = (1e-4, 20) if is_precise else (1.0, 4)
        bracket = [(1 / (1 + fit.weight), fit.p_value) for fit in (rejected, accepted)]
        edge_of_acceptance(p_value, *bracket, alpha=alpha, tolerance=tolerance, steps=steps)
        return best
