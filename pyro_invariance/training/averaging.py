"""The mean of the quasi-posterior ``exp(-n objective / 2)`` in place of its mode.

A weakly identified direction is far from normal: an instrument that only scales X leaves two mirror minima, with the
truth between them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyro_invariance.training.linearisation import Linearisation
from pyro_invariance.training.objective import Objective

TEMPERATURE = 2.0
"""Chance moves a statistic of many moments more than it would a likelihood, so the penalty is divided by this."""


def weighted_steps(statistic: Callable[[Tensor], Tensor], finest: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """Steps up to three either way and their shares of ``exp(-statistic / 2)``. They grow, to resolve any peak."""
    positions = math.asinh(3 / finest) * torch.linspace(-1, 1, 31, dtype=like.dtype, device=like.device)
    steps = finest * positions.sinh()
    with torch.no_grad():
        statistics = torch.stack([statistic(step) for step in steps]).nan_to_num(torch.inf)
    return steps, (positions.cosh().log() - statistics / 2).softmax(0)


def posterior_mean(objective: Objective, mode: Tensor) -> Tensor:
    """Along up to three axes on which the residual's mean gives under a tenth of the information of least squares."""
    n, linear = len(objective.problem), Linearisation.of(objective, mode)[1]
    sizes, directions = torch.linalg.eigh(linear.curvature(replace(objective, weight=0.0)))
    whitening = (directions * sizes.rsqrt())[:, sizes > 1e-10 * sizes[-1]]  # one step is the size of the noise
    information, axes = torch.linalg.eigh(whitening.T @ linear.curvature(objective) @ whitening)
    tempered, point = replace(objective, unit=TEMPERATURE * objective.unit), mode

    def statistic(start: Tensor, axis: Tensor, step: Tensor) -> Tensor:
        objective.problem.parameters.write(start + step * axis)
        return n * tempered.value()

    for axis in (whitening @ axes[:, information < 0.1]).T[:3]:
        steps, shares = weighted_steps(partial(statistic, point, axis), n**-0.5, mode)
        point = point + (shares @ steps) * axis
    return point
