"""The interface of a loss, and the squared error."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor
from torch.nn.functional import mse_loss

from pyro_invariance.rows.shards import ALONE, Shards

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Of a prediction and a response."""


class Loss:
    """The squared error of one number, on which other losses build. A named loss is a subclass listed in LOSSES.

    A prediction is the network's output: shape (n,), or (n, outputs).
    """

    name = "squared"
    residual_name = "y minus the prediction"
    takes_labels: ClassVar[bool] = False
    is_squared = True
    """Whether it is a multiple of the squared error, which the allowance and the evidence assume."""
    is_additive = True
    """Whether the residual is y minus the prediction, and so may be independent of the instruments."""
    is_plain = True
    """Whether the residual is one column."""
    outputs = 1
    not_causal: str | None = None
    """Why the causal goal is refused, if it is."""

    def __init__(self, response: Tensor, goal: str) -> None:
        """``response`` is a sample. Labels arrive as their numbers."""

    def __call__(self, prediction: Tensor, response: Tensor) -> Tensor:
        """The mean over these rows."""
        return mse_loss(prediction, response)

    def residual(self, prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor:
        return response - prediction

    def constant(self, response: Tensor, shards: Shards = ALONE) -> Tensor:
        """The best prediction that ignores X, for one row."""
        return shards.mean(response)

    def units(self, response: Tensor) -> tuple[Tensor, Tensor] | None:
        """The centre and the spread of the prediction; None if the network's output must stay as it is."""
        return self.constant(response), response.std(0)

    def reference(self, achieved: float) -> float:
        """The loss of which an n-th is one unit of a chi-square statistic."""
        return achieved

    def miscalibration(self, prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor | float:
        """A penalty on all rows together, for what must hold even where the loss hardly counts."""
        return 0.0

    def expected(self, prediction: Tensor) -> Tensor:
        """The mean response, or the probability of each class."""
        return prediction

    def error(self, prediction: Tensor, response: Tensor) -> Tensor:
        """One number for each row, whose square judges a prediction in held-out environments."""
        return response - self.expected(prediction)


class VectorSquared(Loss):
    """Each column counts in units of its own variance."""

    is_squared = is_plain = False

    def __init__(self, response: Tensor, goal: str) -> None:
        self.outputs, self.spreads = response.shape[1], response.std(0)

    def __call__(self, prediction: Tensor, response: Tensor) -> Tensor:
        return self.residual(prediction, response).square().mean()

    def residual(self, prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor:
        return (response - prediction) / self.spreads

    def error(self, prediction: Tensor, response: Tensor) -> Tensor:
        return self.residual(prediction, response).norm(dim=1)
