"""The fit of a flexible function under the loss that forgives smooth confounding."""

from __future__ import annotations

from pyro_invariance.training.confounding import Confounding, least_strength
from pyro_invariance.training.path import Candidate, Path
from pyro_invariance.training.problem import Objective
from pyro_invariance.training.solvers import FullBatch


def guided_fit(path: Path, ordinary: Candidate, alpha: float, plain_strength: float) -> Candidate | None:
    """None where that loss does not apply, or the fit only adds noise.

    The plain loss decides what the instruments leave open, with half the say that it has at ``plain_strength``.
    """
    problem = path.problem
    applies = problem.bound.is_omnibus and problem.is_flexible and problem.loss is None
    if not (applies and isinstance(path.solver, FullBatch) and ordinary.p_value < 1):
        return None
    if (confounding := Confounding.of(problem, ordinary.parameters)) is None:
        return None
    start, say = ordinary.parameters, 0.5 / (plain_strength * path.reference)
    if problem.pilot and confounding.on_pilot:
        # A rehearsal on the sample leaves few passes over all rows.
        n, strength = len(problem.pilot), least_strength(len(problem.pilot))
        rehearsal = Objective(problem.pilot, 1.0, strength, path.decay / n, strength, confounding.on_pilot.loss)
        start = problem.shards.first(path.solver.minimise(rehearsal, start, path.report)[0])
    path.surrogate = lambda residual, strength: (
        confounding.loss(residual) + say * strength * problem.mean_loss(residual)
    )
    fit = path.fit(least_strength(len(problem)), start)
    if fit.p_value < alpha:
        fit = path.fit(4 * fit.strength, fit.parameters)
    path.surrogate = None
    return None if path.is_inflated(fit) else fit
