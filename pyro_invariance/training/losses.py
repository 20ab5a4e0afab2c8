"""A loss says how well a prediction fits, and which residual must be invariant."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pyro_invariance.inputs.settings import require_choice

LossFunction = Callable[[Tensor, Tensor], Tensor]


class Loss:
    """The squared error, on which other losses build."""

    name = "squared"
    is_squared = True
    """Whether it is a multiple of the squared error, which the allowance and the evidence assume."""

    def __call__(self, prediction: Tensor, response: Tensor) -> Tensor:
        """The mean over these rows."""
        residual = response - prediction
        return residual @ residual / len(residual)

    def residual(self, prediction: Tensor, response: Tensor) -> Tensor:
        return response - prediction


class FunctionLoss(Loss):
    """A user's function. If it is the squared error in all but name, it is treated as that."""

    def __init__(self, function: LossFunction, response: Tensor) -> None:
        self.function = function
        some = response[:: max(1, len(response) // 64)]
        errors = [response.std() * size * torch.arange(len(some), device=some.device).cos() for size in (-9, 0.1, 1)]
        with torch.no_grad():
            ratios = torch.stack([self(some + error, some) / error.square().mean() for error in errors])
        self.is_squared = bool(((ratios / ratios[0] - 1).abs() < 1e-4).all())
        self.name = "squared" if self.is_squared else getattr(function, "__name__", type(function).__name__)

    def __call__(self, prediction: Tensor, response: Tensor) -> Tensor:
        return self.function(prediction, response).mean()


LOSSES = {"squared": Loss}


def require_loss(loss: str | LossFunction | None) -> None:
    if not (loss is None or callable(loss)):
        require_choice("loss, unless a function of (prediction, response),", loss, list(LOSSES))


def resolve_loss(loss: str | LossFunction | None, response: Tensor) -> Loss:
    return FunctionLoss(loss, response) if callable(loss) else LOSSES[loss or "squared"]()
