"""A loss that the user gives as a function."""

from __future__ import annotations

from contextlib import suppress

import torch
from torch import Tensor

from pyro_invariance.rows.shards import ALONE, Shards
from pyro_invariance.training.losses.base import Loss, LossFunction
from pyro_invariance.training.losses.classes import Multinomial


class FunctionLoss(Loss):
    """A user's function. If it is the squared error in all but name, it is treated as that.

    If it is not least where the prediction equals y, the prediction is on another scale, such as that of log odds. The
    residual is then minus the loss's derivative.
    """

    def __init__(self, function: LossFunction, response: Tensor) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self.is_plain, self.outputs = response.ndim == 1, response[0].numel()
        self.is_squared = self.is_scaled = False
        some = response[:: max(1, len(response) // 64)]
        outwards = (some - response.mean(0)) / 10
        waves = torch.arange(some.numel(), device=some.device).cos().view_as(some) * response.std(0)
        # A loss that refuses these trials is for probabilities, which must not be scaled.
        with torch.no_grad(), suppress(RuntimeError):
            at_y, *beside = (float(self(some + step * outwards, some)) for step in (0, -1, 1))
            self.is_additive = self.is_scaled = not any(value < at_y for value in beside)
            ratios = torch.stack(
                [self(some + size * waves, some) / (size * waves).square().mean() for size in (-9, 0.1, 1)]
            )
            self.is_squared = self.is_plain and bool(((ratios / ratios[0] - 1).abs() < 1e-4).all())
        self.name = "squared" if self.is_squared else self.name
        if not self.is_additive:
            self.residual_name = "minus the derivative of the loss"
            self.not_causal = f"The prediction of {self.name} is not on the scale of y. {Multinomial.not_causal}"

    def __call__(self, prediction: Tensor, response: Tensor) -> Tensor:
        return self.function(prediction, response).mean()

    def residual(self, prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor:
        if self.is_additive:
            return response - prediction
        return -torch.func.grad(lambda values: self(values, response))(prediction) * len(response)

    def units(self, response: Tensor) -> tuple[Tensor, Tensor] | None:
        return super().units(response) if self.is_scaled else None

    def error(self, prediction: Tensor, response: Tensor) -> Tensor:
        residual = self.residual(prediction, response)
        return residual if self.is_plain else residual.norm(dim=1)
