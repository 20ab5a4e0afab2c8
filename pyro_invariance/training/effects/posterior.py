"""The uncertainty of a causal fit: a normal law for the coefficients of the directions in which it may be wrong.

It takes less on trust than the estimate does. Any predictor may be confounded, also one that the instruments do not
move; the confounding may have curves that the rows did not show; and the noise may differ between rows. What the
instruments seem to say only by chance counts for nothing.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from pyro_invariance.stats.evidence import owners
from pyro_invariance.stats.groups import cluster_sums
from pyro_invariance.stats.projection import orthonormal_basis, project_out
from pyro_invariance.training.allowance import Allowance
from pyro_invariance.training.averaging import TEMPERATURE, weighted_steps
from pyro_invariance.training.constants import CLEAR_LEVEL, EXACT_FIT, MOST_MOVED, MOVED_LEVEL
from pyro_invariance.training.effects.directions import Directions
from pyro_invariance.training.linearisation import Linearisation, settled
from pyro_invariance.training.objective import allowance_share
from pyro_invariance.training.plan import PlanTable
from pyro_invariance.training.problem import CONDITIONAL_MEAN, INDEPENDENCE, Problem

_BIAS_VARIANCE = 4.0
"""Of the fit's error along any direction, over that of y. It is wide, for it is all that weak instruments leave."""
_UNSEEN_CONFOUNDING = 0.03
"""The variance of confounding that is a curve in X, over that of the residual. No rows tell it from the effect."""


def holds_independence(plan: PlanTable) -> bool:
    return plan["penalty"].choice == type(INDEPENDENCE).__name__


def by_cluster(problem: Problem, scores: Tensor) -> Tensor:
    """Sums of the scores that are independent of each other."""
    clusters = problem.rows.clusters
    return scores if clusters is None else cluster_sums(torch.clone, clusters, scores)


def posterior_root(problem: Problem, plan: PlanTable, directions: Directions) -> Tensor:
    """R, such that the coefficients of the directions are ``R z`` for standard normal z."""
    slopes = directions(problem.inputs) / problem.spread
    slopes -= slopes.mean(0)
    residual = problem.at(problem.parameters.read())[1] / problem.spread
    if residual.std() < EXACT_FIT:
        return slopes.new_zeros(slopes.shape[1], 1)
    gram = slopes.T @ slopes / len(problem)
    prior = gram / _BIAS_VARIANCE + (directions.precisions + 1e-9 * gram.diagonal() + 1e-20).diag()
    has_allowance = plan["allowance"].choice == "on" and problem.is_flexible and len(directions.moved.columns)
    root = _given_rows(problem, prior, slopes, residual, directions if has_allowance else None)

    # The moments narrow the few axes that the instruments move most.
    bound = problem.bind(CONDITIONAL_MEAN)
    moments = bound.features_times(slopes) @ root
    root = root @ torch.linalg.eigh(moments.T @ moments)[1].flip(1)
    changes = bound.adjusted(slopes @ root[:, : min(len(moments), MOST_MOVED)]).T.contiguous()
    for axis, change in enumerate(changes):
        root[:, axis] /= (1 + _information(problem, change, residual)) ** 0.5

    # Independence may narrow the widest of those that remain.
    if holds_independence(plan):
        root = root @ torch.linalg.eigh(root.T @ gram @ root)[1].flip(1)
        for axis, change in enumerate((slopes @ root[:, :3]).T.contiguous()):
            root[:, axis] *= _narrowing_by_spread(problem, change, residual)
    return root


def _given_rows(
    problem: Problem, prior: Tensor, slopes: Tensor, residual: Tensor, directions: Directions | None
) -> Tensor:
    """The root before the instruments are asked. With ``directions``, the rows speak through an allowance."""
    if directions is not None:
        allowance = _cautious_allowance(problem, directions, slopes, residual)
        informative, noise = allowance.noise_in(slopes), allowance.noise_in(residual[:, None])[:, 0]
        trust = allowance_share(len(problem)) / allowance.noise
    else:
        # The residual has no trend in the controls. To say the same of a curve in them would make it an instrument.
        lines = orthonormal_basis(problem.rows.controls.design()) if problem.rows.controls else None
        informative, noise, trust = slopes - project_out(slopes, lines), residual, 1 / float(residual.var())
    precision = prior + trust * slopes.T @ informative
    root = torch.linalg.inv(torch.linalg.cholesky((precision + precision.T) / 2)).T
    # The sandwich: where the noise is greater than on average, or shared within clusters, the rows say less.
    informative = informative @ root
    scores = by_cluster(problem, trust * informative * noise[:, None])
    excess, axes = torch.linalg.eigh(scores.T @ scores - trust * informative.T @ informative)
    return root @ axes * (1 + excess.clamp(min=0)).sqrt()


def _cautious_allowance(problem: Problem, directions: Directions, slopes: Tensor, residual: Tensor) -> Allowance:
    """It also forgives any line in X, small curves in X, and all that the instruments explain."""
    variance, count = float(residual.var()), len(directions.point)
    allowance = Allowance.of(problem, directions.moved, variance)
    linear = Linearisation(problem, allowance, residual, slopes[:, :count].T, directions.active, directions.point)
    allowance = settled(allowance, linear, directions.precisions[:count].reciprocal())
    lines, curves = directions.lines_and_curves(problem.rows.predictors.sample.design())
    features = torch.cat([allowance.features, lines, curves], 1)
    variances = torch.cat([allowance.variances, residual.new_tensor([1e3, _UNSEEN_CONFOUNDING * variance])])
    variances[1].clamp_(min=1.0)
    owner = torch.cat([allowance.owner, len(allowance.variances) + owners([lines, curves])])
    return replace(allowance, features=features, gram=features.T @ features, owner=owner, variances=variances)


def _information(problem: Problem, change: Tensor, residual: Tensor) -> float:
    """What the conditional mean says about the coefficient of one change of the function.

    It is the squared strength of the first stage over the robust variance of its moment. The strength is counted
    beyond what chance gives, and beyond one standard deviation of that.
    """
    bound, tracked = problem.bind(CONDITIONAL_MEAN), change.clone().requires_grad_()
    strength = bound.features_times(tracked[:, None]).square().sum()
    (first_stage,) = torch.autograd.grad(strength / 2, tracked)
    n_moments = float(bound.feature_variance())
    if problem.rows.clusters is None:
        chance = float(change @ change) * n_moments
    else:
        chance = float(by_cluster(problem, bound.features * change[:, None]).square().sum())
    signal = float(strength.detach()) - chance * (1 + (2 / n_moments) ** 0.5)
    variance = float(by_cluster(problem, (first_stage * bound.adjusted(residual))[:, None]).square().sum())
    return signal**2 / variance if signal > 0 and variance > 0 else 0.0


def _narrowing_by_spread(problem: Problem, change: Tensor, residual: Tensor) -> float:
    """For a change whose spread the instruments move, but not its mean: the quasi-posterior's spread about the fit."""
    bound, column = problem.bind(INDEPENDENCE), change[:, None]
    if problem.bind(CONDITIONAL_MEAN).moves(column, CLEAR_LEVEL)[0] or not bound.moves(column, MOVED_LEVEL)[0]:
        return 1.0

    def statistic(step: Tensor) -> Tensor:
        return len(problem) * bound.value(residual - step * change, None) / TEMPERATURE + step**2

    steps, shares = weighted_steps(statistic, len(problem) ** -0.5 / 2, change)
    return min(1.0, float(shares @ steps.square()) ** 0.5)
