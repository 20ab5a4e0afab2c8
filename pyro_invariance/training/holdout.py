"""Held-out rows keep a network honest: they choose its weight decay and expose memorising."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_invariance.penalties.kernels import KernelRows
from pyro_invariance.training.path import Candidate, Path
from pyro_invariance.training.problem import Objective, Problem
from pyro_invariance.training.solvers import Report, Solver

_CORE = 0.97
_FOLDS = 20
_LEAST_GAIN = 0.005
_NEARLY = 1.015
_STRICTEST_LEVEL = 1e-8
_MIN_ROWS = 28
_DECAYS = (0.3, 1.2, 5.0, 20.0, 80.0)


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
        decays = _DECAYS if decay is None else (decay,)
        parameters, _, best = self._fit(problem.parameters.read(), decays[0], problem.loss_of_constant)
        self._tried: list[tuple[float, Tensor, float]] = []
        for trial in decays:
            parameters, training_loss, losses = self._fit(parameters, trial, self._noise_level(best))
            self._tried.append((trial, parameters, float(losses.mean())))
            # Too much decay can put invariance out of reach, so a small or doubtful gain does not count.
            gains = best - losses
            worthwhile = max(_LEAST_GAIN * float(best.mean()), 0.5 * float(gains.std()) / len(gains) ** 0.5)
            if trial == decays[0] or gains.mean() > worthwhile:
                self.decay, self.parameters, best = trial, parameters, losses
            elif gains.mean() < 0 and training_loss > 0.7 * losses.mean():
                break  # no longer overfitting, and more decay does harm
        self.loss = self._noise_level(best)

    def relax(self) -> bool:
        """Switch to the least decay that predicts nearly as well, if there is a smaller one."""
        for decay, parameters, loss in self._tried:
            if decay < self.decay and loss < _NEARLY * self.loss:
                self.decay, self.parameters = decay, parameters
                return True
        return False

    def _noise_level(self, losses: Tensor) -> float:
        ceiling = self.training.loss_of_constant
        return float(losses.mean().clamp(1e-10 * ceiling, ceiling))

    def _fit(self, start: Tensor, decay: float, reference: float) -> tuple[Tensor, float, Tensor]:
        """The ordinary fit, its training loss, and its loss on each fold of the held-out rows."""
        objective = Objective(self.training, reference, 0.0, decay / len(self.training), 1.0)
        parameters, _ = self.solver.minimise(objective, start, self.report)
        residual = self.held_out.residual_at(parameters)
        with torch.no_grad():
            folds = torch.arange(len(residual), device=residual.device).tensor_split(min(_FOLDS, len(residual)))
            losses = torch.stack([self.held_out.mean_loss(residual[rows], rows) for rows in folds])
            training_loss = float(self.training.mean_loss(self.training.residual()))
        if not losses.isfinite().all():
            raise ValueError("The model returns NaN or infinity for some rows. It must be defined on all of X.")
        return parameters, training_loss, losses

    def check(self, top: float, factor: float, alpha: float) -> tuple[float | None, bool]:
        """The held-out p-value of a fit that is as invariant as the search can make it, and whether it passes.

        The returned model lies at the edge of acceptance by design, so it is not itself the one to check.
        """
        # At the edge of the instruments' range, a few rows would expose extrapolation, not memorising.
        distances = KernelRows.of(self.held_out.instruments).coordinates.square().sum(1)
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
        path.climb(ordinary, top * len(self.training) / (len(self.training) + len(self.held_out)), factor)
        # New rows also show the error of estimation, so some dependence remains in an honest fit. It fails
        # only if that is clear, and either a quarter of the ordinary fit's (in log p) or overwhelming.
        level = max(_STRICTEST_LEVEL, min(alpha / 10, p_value(ordinary) ** 0.25))
        edge = min((fit.loss for fit in path.candidates if fit.p_value >= alpha), default=0.0)
        best = 0.0
        for candidate in reversed(path.candidates):
            if best <= level and (candidate.loss <= 1.5 * edge or not path.is_inflated(candidate)):
                best = max(best, p_value(candidate))
        return best, best > level  # strictly, since 199 permutations can only just reach the default level
