"""The fit of a flexible function under the loss that forgives smooth confounding."""

from __future__ import annotations

from torch import Tensor

from pyro_invariance.penalties.features import BoundFeatures
from pyro_invariance.training.confounding import Confounding, least_strength
from pyro_invariance.training.path import Candidate, Path
from pyro_invariance.training.problem import Objective
from pyro_invariance.training.solvers import FullBatch

NEAR_MISS = 0.02
"""A p-value below this share of the level is a clear rejection."""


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
    strength = least_strength(len(problem))
    fit = path.fit(strength, start)
    if fit.p_value < alpha:
        second = path.fit(strength, _mean_independent(path, confounding, ordinary))
        fit = min(fit, second, key=lambda other: other.penalty)
    if NEAR_MISS * alpha <= fit.p_value < alpha:
        fit = path.fit(4 * strength, fit.parameters)
    path.surrogate = None
    if path.is_inflated(fit):
        return None
    if say and confounding.n_moved > 1 and fit.p_value >= alpha:
        # Several moved predictors can have invariant combinations, and only the plain loss finds the best of those.
        plain = path.fit(plain_strength, fit.parameters)
        return plain if plain.p_value >= alpha and plain.loss < fit.loss else fit
    return fit


def _mean_independent(path: Path, confounding: Confounding, ordinary: Candidate) -> Tensor:
    """A start from a convex problem. Under strong confounding, the ordinary fit is a local minimum of HSIC."""
    problem, n = path.problem, len(path.problem)
    bound = problem.bound
    assert isinstance(bound, BoundFeatures)

    def loss(residual: Tensor) -> Tensor:
        moments = bound.features_times(residual[:, None]) / n
        return confounding.loss(residual) + moments.square().sum() / path.reference

    objective = Objective(problem, 1.0, 0.0, path.decay / n, 1.0, loss)
    return path.solver.minimise(objective, ordinary.parameters, path.report)[0]
