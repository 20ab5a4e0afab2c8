"""Held-out rows keep a network honest: they choose its weight decay and expose memorising."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_invariance.penalties.kernels import KernelRows
from pyro_invariance.rows.shards import Shards
from pyro_invariance.training.path import Candidate, Path
from pyro_invariance.training.problem import Objective, Problem
from pyro_invariance.training.solvers import Report, Solver

_CORE = 0.97
_STRICTEST_LEVEL = 1e-8
_MIN_ROWS = 28
_USUAL_DECAY = 5.0
_ROUGH_DECAY = 0.3


class _Trial(NamedTuple):
    decay: float
    parameters: Tensor
    training_loss: float
    loss: float


class Holdout:
    """A copy of the search on three quarters of the rows, judged on the rest."""

    def __init__(self, problem: Problem, solver: Solver, report: Report, decay: float | None) -> None:
        n = len(problem)
        if n < _MIN_ROWS:
            raise ValueError(f"Too few rows: a network needs at least {_MIN_ROWS}, but got {n}. Use a linear model.")
        order = torch.randperm(n, device="cpu").to(problem.response.device)
        self.training, self.held_out = problem.take(order[n // 4 :]), problem.take(order[: n // 4])
        self.solver, self.report = solver, report
        # The decay is weighed against the noise level, which a first rough fit gives.
        rough = self._fit(problem.parameters.read(), _ROUGH_DECAY if decay is None else decay, problem.loss_of_constant)
        best = self._fit(rough.parameters, _USUAL_DECAY / 4 if decay is None else decay, rough.loss)
        self.can_relax = decay is None
        if decay is None:
            best = self._choose_decay(best, rough.parameters)
        self.decay, self.parameters, self.loss = best.decay, best.parameters, best.loss
        self.overfits = best.training_loss < 0.7 * best.loss

    def _choose_decay(self, first: _Trial, fresh: Tensor) -> _Trial:
        best = last = first
        for _ in range(3):
            last = self._fit(last.parameters, 4 * last.decay, best.loss)
            best = min(best, last, key=self._cost)
            if best is not last and last.training_loss > 0.7 * last.loss:
                break  # no longer overfitting, and more decay does harm
        if best is first:
            # Decay kills units for good, so less of it needs an earlier start.
            best = min(best, self._fit(fresh, first.decay / 4, first.loss), key=self._cost)
        return best

    def _cost(self, trial: _Trial) -> float:
        """Held-out rows are few and say little about the tails, so an unusual decay must earn its place."""
        return len(self.held_out) * math.log(trial.loss) + 2 * math.log(trial.decay / _USUAL_DECAY, 4) ** 2

    def agree(self, shards: Shards) -> None:
        """Take the first process's results, since training amplifies differences in rounding."""
        self.parameters = shards.first(self.parameters)
        self.decay, self.loss, self.overfits = shards.first((self.decay, self.loss, self.overfits))

    def relax(self) -> bool:
        """Lower a decay that was chosen for the ordinary fit, once."""
        if relaxed := self.can_relax:
            self.decay, self.can_relax = self.decay / 4, False
        return relaxed

    def _fit(self, start: Tensor, decay: float, noise: float) -> _Trial:
        ceiling = self.training.loss_of_constant
        objective = Objective(self.training, min(noise, ceiling), 0.0, decay / len(self.training), 1.0)
        parameters, _ = self.solver.minimise(objective, start, self.report)
        with torch.no_grad():
            training_loss, loss = (
                float(rows.mean_loss(rows.residual_at(parameters))) for rows in (self.training, self.held_out)
            )
        if not math.isfinite(loss):
            raise ValueError("The model returns NaN or infinity for some rows. It must be defined on all of X.")
        return _Trial(decay, parameters, training_loss, max(loss, 1e-10 * ceiling))

    def check(self, say: float, factor: float, alpha: float) -> tuple[float | None, bool]:
        """The held-out p-value of a fit that is as invariant as the search can make it, and whether it passes.

        The returned model lies at the edge of acceptance by design, so it is not itself the one to check.
        """
        # At the edge of the instruments' range, a few rows would expose extrapolation, not memorising.
        distances = KernelRows.of(self.held_out.rows.instruments.sample).coordinates.square().sum(1)
        judge = self.held_out.take(distances <= distances.sort().values[int(_CORE * len(distances))])
        try:
            bound, _ = judge.bound, self.training.bound
        except ValueError:
            return None, True  # a rare instrument does not vary on both sides of the split

        def p_value(candidate: Candidate) -> float:
            with torch.no_grad():
                return bound.test_vector(judge.residual_at(candidate.parameters)).p_value

        path = Path(self.training, self.solver, self.report, self.decay, self.loss)
        ordinary = path.start(self.parameters)
        path.climb(ordinary, max(1.0, len(self.training) / say), factor)
        # New rows also show the error of estimation, so some dependence remains in an honest fit. It fails
        # only if that is clear, and either a quarter of the ordinary fit's (in log p) or overwhelming.
        level = max(_STRICTEST_LEVEL, min(alpha / 10, p_value(ordinary) ** 0.25))
        edge = min((fit.loss for fit in path.candidates if fit.p_value >= alpha), default=0.0)
        best = 0.0
        for candidate in reversed(path.candidates):
            if best <= level and (candidate.loss <= 1.5 * edge or not path.is_inflated(candidate)):
                best = max(best, p_value(candidate))
        return best, best > level  # strictly, since 199 permutations can only just reach the default level
