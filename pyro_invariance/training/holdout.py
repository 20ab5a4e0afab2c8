"""Where the evidence cannot set a network's prior, held-out rows choose its weight decay and expose memorising."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyro_invariance.inputs.seeding import permutations
from pyro_invariance.penalties.base import Penalty
from pyro_invariance.penalties.kernels import KernelRows
from pyro_invariance.training import checks
from pyro_invariance.training.constants import EXACT_FIT, INFLATION
from pyro_invariance.training.objective import Objective
from pyro_invariance.training.path import Path
from pyro_invariance.training.prior import Prior
from pyro_invariance.training.problem import Problem
from pyro_invariance.training.solvers import Report, Solution, Solver


class Holdout:
    """Fits to three quarters of the rows, judged on the rest.

    ``ordinary`` is the best one without a penalty. Its reference is its held-out loss.
    """

    def __init__(
        self, problem: Problem, solver: Solver, report: Report, start: Tensor, decays: Sequence[float], seed: int
    ) -> None:
        (order,) = permutations(len(problem), 1, seed, start.device)
        self.training, self.held_out = problem.take(order[len(order) // 4 :]), problem.take(order[: len(order) // 4])
        self.solver, self.report = solver, report
        noise, trials = self.training.loss_of_constant, []
        for decay in (decays[0], *decays):  # a decay is weighed against the noise, which the first fit only measures
            objective = Objective(self.training, problem.loss.reference(noise), Prior.of(self.training, decay))
            start, converged, _ = solver.minimise(objective, start, report)
            loss = max(self.held_out.at(start)[0], EXACT_FIT**2 * self.training.loss_of_constant)
            if not math.isfinite(loss):
                raise ValueError("The model returns NaN or infinity for some rows. It must be defined on all of X.")
            overfits = INFLATION * self.training.at(start)[0] < loss
            trials.append(
                (
                    loss,
                    decay,
                    overfits,
                    Solution(start, converged, replace(objective, reference=problem.loss.reference(loss))),
                )
            )
            if loss > noise and decay > decays[0] and not overfits:
                break  # more decay would only do harm
            noise = min(noise, loss)
        _, self.decay, self.overfits, self.ordinary = min(trials[1:], key=lambda trial: trial[0])

    def repeat(self, penalty: Penalty, weight: float) -> Path | None:
        """The path on the training rows. None if a rare instrument does not vary on both sides of the split."""
        try:
            self.held_out.bind(penalty)
            path = Path(self.ordinary, penalty, self.solver, self.report)
        except ValueError:
            return None
        path.climb(path.ordinary, weight)
        return path

    def check(self, path: Path, alpha: float) -> checks.Check:
        """Whether any honest fit of that path passes on the held-out rows."""
        # At the edge of the instruments' range, a few rows would expose extrapolation, not memorising.
        distances = KernelRows.of(self.held_out.rows.instruments.sample).coordinates.square().sum(1)
        judge = self.held_out.take(distances <= distances.sort().values[int(0.97 * len(distances))])
        honest = [fit for fit in path.candidates if checks.inflation(path, fit, alpha).passed]
        with torch.no_grad():
            p_values = [judge.bind_residual(path.penalty).test_vector(judge.at(fit.point)[1]).p_value for fit in honest]
        # New rows also show the error of estimation, so some dependence remains in an honest fit. It fails
        # only if that is clear, and either a quarter of the ordinary fit's (in log p) or overwhelming.
        level, best = max(1e-8, min(alpha / 10, p_values[0] ** 0.25)), max(p_values)
        explanation = f"The network passes on the rows it trains on, but not on others (p = {best:.2g})."
        return checks.Check.of(
            checks.HELD_OUT, best > level, best, explanation
        )  # 199 permutations just reach the level
