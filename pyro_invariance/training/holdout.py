"""Held-out rows keep a network honest: they choose its weight decay and expose memorising."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pyro_invariance.training.path import Path
from pyro_invariance.training.problem import Objective, Problem
from pyro_invariance.training.solvers import Report, Solver

_MIN_ROWS = 24
_DECAYS = (0.3, 1.2, 5.0, 20.0, 80.0)


class Holdout:
    """A copy of the search on three quarters of the rows, judged on the rest."""

    def __init__(self, problem: Problem, solver: Solver, report: Report, decay: float | None) -> None:
        n = len(problem)
        if n < _MIN_ROWS:
            raise ValueError(
                f"Too few rows: a network needs at least {_MIN_ROWS}, but got {n}. Use a linear model."
            )
        order = torch.randperm(n, device="cpu").to(problem.response.device)
        self.training, self.held_out = problem.take(order[n // 4 :]), problem.take(order[: n // 4])
        self.solver, self.report = solver, report
        self.loss = math.inf
        parameters = problem.parameters.read()
        # The noise level is needed to weigh the decay; the function's first, rough fit gives it.
        parameters, reference = self._fit(
            parameters, _DECAYS[0] if decay is None else decay, problem.loss_of_constant
        )
        for trial in _DECAYS if decay is None else (decay,):
            parameters, loss = self._fit(parameters, trial, min(reference, problem.loss_of_constant))
            if loss > self.loss * (1 - 2 / n):
                break
            self.decay, self.parameters, self.loss = trial, parameters, loss
            reference = min(reference, loss)

    def _fit(self, start: Tensor, decay: float, reference: float) -> tuple[Tensor, float]:
        objective = Objective(self.training, reference, 0.0, decay / len(self.training), 1.0)
        parameters, _ = self.solver.minimise(objective, start, self.report)
        residual = self._held_out_residual(parameters)
        with torch.no_grad():
            loss = float(self.held_out.mean_loss(residual))
        return parameters, max(loss, 1e-10 * self.training.loss_of_constant)

    def _held_out_residual(self, parameters: Tensor) -> Tensor:
        self.held_out.parameters.write(parameters)
        with torch.no_grad():
            return self.held_out.residual()

    def p_value(self, top: float, factor: float, enough: float) -> float | None:
        """The held-out p-value of a fit that is as invariant as the search can make it, or None if none exists.

        The returned model lies at the edge of acceptance by design, so it is not itself the one to check.
        """
        try:
            bound, _ = self.held_out.bound, self.training.bound
        except ValueError:
            return None  # a rare instrument does not vary on both sides of the split
        path = Path(self.training, self.solver, self.report, self.decay, self.loss)
        last, best = path.start(self.parameters), 0.0
        top *= len(self.training) / (len(self.training) + len(self.held_out))
        while True:
            if not path.is_inflated(last):
                with torch.no_grad():
                    best = max(best, bound.test_vector(self._held_out_residual(last.parameters)).p_value)
            if best >= enough or last.strength >= top:
                return best
            last = path.climb(last, min(top, max(1.0, factor * last.strength)), factor)
