"""The directions in which a fitted function may be wrong."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_invariance.inputs.seeding import seeded
from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.stats.first_stage import AdditiveCurves
from pyro_invariance.stats.projection import Standardiser
from pyro_invariance.training.moved import Moved
from pyro_invariance.training.prior import Prior
from pyro_invariance.training.problem import Problem

_RANDOM_DIRECTIONS = 256
_STEP = 0.01  # of the prior's spread: small for a derivative, and large beside float32's rounding
_UNSEEN_CURVES = 0.01
"""The prior variance, over that of y, of curves that the fit's own prior may have ruled out on little evidence."""


class Directions:
    """The function's tangents; for a flexible one, also lines in X and curves in what the instruments move.

    ``precisions`` are those of the prior on their coefficients, and ``point`` is the fit's value of the first ones.
    """

    def __init__(self, problem: Problem, prior: Prior, moved: Moved) -> None:
        self.function, self.parameters, self.tangents = problem.function, problem.parameters, problem.tangents
        self.active, self.moved, self.is_flexible = prior.active, moved, problem.is_flexible
        self.point, own = self.parameters.read()[self.active], prior.precisions[self.active]
        if self.tangents is None:
            # Too many parameters: random directions, whose combinations have the same prior.
            sizes = prior.precisions.rsqrt().nan_to_num(posinf=1.0)
            with seeded(0):
                noise = torch.randn(_RANDOM_DIRECTIONS, len(sizes), dtype=sizes.dtype, device="cpu").to(sizes.device)
            self.steps = _STEP * sizes * noise / _RANDOM_DIRECTIONS**0.5
            self.point, own = own.new_zeros(_RANDOM_DIRECTIONS), own.new_ones(_RANDOM_DIRECTIONS)
        X = problem.rows.predictors.sample.design()
        self.width, self.spread = X.shape[1], problem.spread
        self.standard_X, self.standard_moved = Standardiser(X), Standardiser(moved(X))
        self.curves = AdditiveCurves(self.standard_moved(moved(X)))
        lines, curves = self.lines_and_curves(X[:1])
        others = [torch.zeros_like(lines[0]), torch.full_like(curves[0], 1 / _UNSEEN_CURVES)]
        self.precisions = torch.cat([own, *others]) if self.is_flexible else own

    def lines_and_curves(self, X: Tensor) -> tuple[Tensor, Tensor]:
        return self.standard_X(X), torch.cat([X[:, :0], *self.curves(self.standard_moved(self.moved(X)))], 1)

    def __call__(self, design: Tensor) -> Tensor:
        """Shape (n, directions), in the response's units."""
        step = 32 * chunk_rows(len(self.parameters), design.device)
        own = torch.cat([self._own(rows) for rows in design.split(step)])
        if not self.is_flexible:
            return own
        return torch.cat([own, *(self.spread * part for part in self.lines_and_curves(design[:, : self.width]))], 1)

    def changes_of_parameters(self, coefficients: Tensor) -> Tensor:
        """From columns of coefficients of the function's own directions."""
        if self.tangents is None:
            return self.steps.T @ coefficients / _STEP
        return coefficients.new_zeros(len(self.parameters), coefficients.shape[1]).index_copy(
            0, self.active, coefficients
        )

    def _own(self, design: Tensor) -> Tensor:
        if self.tangents is not None:
            return self.tangents(design)[self.active].T
        point = self.parameters.read()

        def values(parameters: Tensor) -> Tensor:
            self.parameters.write(parameters)
            return self.function(design)

        try:
            with torch.no_grad():
                changes = [values(point + step) - values(point - step) for step in self.steps]
        finally:
            self.parameters.write(point)
        return torch.stack(changes, 1) / (2 * _STEP)
