"""Where a classifier makes no errors, calibration says nothing about it."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch

from pyro_invariance.stats.environments import Environments
from pyro_invariance.training.losses.classes import Multinomial
from pyro_invariance.training.problem import Problem

_SEPARATED = 0.01
"""A log loss below this share of a constant's."""
_FEWEST_ROWS = 30  # fewer may be free of errors by chance


def by_class_if_separated(problem: Problem) -> Problem | None:
    """At the parameters in place: the problem with the stronger demand, if some environment has no errors."""
    held, loss = problem.held, problem.loss
    if not isinstance(loss, Multinomial) or "residual" in vars(loss):
        return None
    with torch.no_grad():
        prediction, response, _ = held.predict()
    codes = Environments.of(held.rows.instruments.sample, held.rows.predictors.sample).codes
    for rows in codes.argsort(stable=True).split(codes.bincount().tolist()):
        is_judged = len(rows) >= _FEWEST_ROWS and len(response[rows].unique()) > 1
        if is_judged and loss(prediction[rows], response[rows]) < _SEPARATED * held.loss_of_constant:
            loss = copy.copy(loss)
            loss.by_class, loss.residual_name = True, "each class's own logit, since some environment has no errors"
            return replace(problem, loss=loss, pilot=problem.pilot and replace(problem.pilot, loss=loss))
    return None
