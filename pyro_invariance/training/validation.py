"""Checking a prediction on environments that it has not seen, and choosing its weight there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.seeding import permutations
from pyro_invariance.stats.environments import Environments, HeldOutErrors, is_labelled
from pyro_invariance.training.checks import ENVIRONMENTS, Check
from pyro_invariance.training.path import Candidate, Path
from pyro_invariance.training.problem import Problem
from pyro_invariance.training.search import Outcome

LEAST_ENVIRONMENTS = 4  # one for each fold
_WEIGHTS = (0.5, 3.0, 20.0)
"""On the scale of :class:`Objective`. They are tried between the ordinary fit and the weight that the test chooses."""
_TRAINING_ROWS = 2000  # keeps the folds' fits quicker than the main one
_NOTICEABLE = 1.05
"""A held-out error must be this many times the validated weight's to count against a fit."""


def environments_of(problem: Problem, required: bool) -> Environments | None:
    """Unless they are ``required``, only labels count, and only if they are enough to judge by."""
    rows = problem.held.rows
    table = rows.instruments.sample
    # The check looks for a bias in the mean of one additive residual.
    is_checked = problem.loss.is_plain and problem.loss.is_additive
    if not (required or (is_checked and len(table.schema.names) == 1 and is_labelled(table))):
        return None
    environments = Environments.of(table, rows.predictors.sample)
    if required and len(environments) < 3:
        raise ValueError(
            f'weight="cv" holds environments out, and needs at least 3, but the instruments have {len(environments)} '
            "values. Give a number, or leave the weight to the test."
        )
    return environments if required or len(environments) >= LEAST_ENVIRONMENTS else None


def validated(
    outcome: Outcome, environments: Environments, search: Callable[[Problem], Outcome], always: bool, seed: int
) -> Outcome:
    """The outcome with this check, and with the validated weight if that fails or is ``always`` wanted."""
    problem, plan = outcome.path.problem, outcome.plan
    errors = problem.shards.first(_held_out_errors(problem.held, environments, search, seed))
    if errors is None:
        if always:
            raise ValueError('weight="cv" failed: no model could be fitted with some environments left out.')
        return outcome
    best = errors.cautious_best()
    ratio = errors.error[-1] / errors.error[best]
    # New environments also show the error of extrapolating, so a fit fails only if it keeps the bias and does harm.
    passed = bool(errors.bias[-1] - errors.chance[0] <= errors.bias[0] / 2 or ratio <= _NOTICEABLE)
    explanation = (
        f"In held-out environments the invariant fit is still biased, and has {ratio:.3g} times the error of a less "
        "invariant one, which was kept in its place."
    )
    made = (*outcome.checks, Check.of(ENVIRONMENTS, passed, None, explanation))
    if not always and passed and outcome.status != "rejected":
        return replace(outcome, checks=made)
    chosen = _fits(outcome.path, outcome.chosen, [best])[0]
    plan = plan.noting("weight", f"{outcome.path.user_weight(chosen.weight):.4g}", "by held-out environments")
    return Outcome(plan, outcome.path, chosen, "validated" if always else "rejected", () if always else made)


def _fits(path: Path, tested: Candidate, numbers: list[int]) -> list[Candidate]:
    """Number 0 is the ordinary fit, and the last is the one that the test chose."""
    known, fits, start = {0: path.ordinary, len(_WEIGHTS) + 1: tested}, [], path.ordinary
    for number in numbers:
        is_between = number not in known and _WEIGHTS[number - 1] < tested.weight
        fits.append(start := path.fit(_WEIGHTS[number - 1], start.point) if is_between else known.get(number, tested))
    return fits


def _held_out_errors(
    problem: Problem, environments: Environments, search: Callable[[Problem], Outcome], seed: int
) -> HeldOutErrors | None:
    """The whole search is repeated in each fold. None if it cannot be, as when a control is constant in one."""
    residuals = np.empty((len(problem), len(_WEIGHTS) + 2))
    for held in environments.folds():
        rows = (~held).nonzero()[:, 0]
        if len(rows) > _TRAINING_ROWS:
            rows = rows[next(permutations(len(rows), 1, seed, rows.device))[:_TRAINING_ROWS]]
        training = problem.take(rows)
        try:
            outcome = search(training)
            fits = _fits(outcome.path, outcome.chosen, list(range(residuals.shape[1])))
        except ValueError:
            return None
        residuals[held.cpu().numpy()] = torch.stack([_residual(training, problem, held, fit) for fit in fits], 1).cpu()
    return environments.errors(residuals)


def _residual(training: Problem, whole: Problem, held: Tensor, fit: Candidate) -> Tensor:
    """With the intercept of the training rows."""
    whole.parameters.write(fit.point)
    with torch.no_grad():
        prediction = whole.function(whole.inputs[held]) + (training.intercept() if whole.free_intercept else 0)
        return whole.loss.error(prediction, whole.response[held])
