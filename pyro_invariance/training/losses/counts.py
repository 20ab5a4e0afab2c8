"""The loss for counts."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_invariance.rows.shards import ALONE, Shards
from pyro_invariance.training.losses.base import Loss


class Poisson(Loss):
    """The deviance of a count whose log mean is the prediction.

    A hidden cause in the log mean multiplies the count. So the causal residual is a ratio, after Mullahy (1997).
    """

    name = "poisson"
    is_squared = is_additive = False

    def __init__(self, response: Tensor, goal: str) -> None:
        if response.ndim > 1 or response.min() < 0:
            raise ValueError('loss="poisson" needs one column of counts, but y has several or negative values.')
        self.is_ratio = goal == "causal"
        self.residual_name = "y over its predicted mean" if self.is_ratio else "y minus its predicted mean"

    def __call__(self, prediction: Tensor, response: Tensor) -> Tensor:
        return 2 * (torch.xlogy(response, response) - response * (prediction + 1) + prediction.exp()).mean()

    def residual(self, prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor:
        return response * (-prediction).exp() - 1 if self.is_ratio else response - prediction.exp()

    def constant(self, response: Tensor, shards: Shards = ALONE) -> Tensor:
        return shards.mean(response).log()

    def units(self, response: Tensor) -> tuple[Tensor, Tensor]:
        return self.constant(response), response.new_ones(())

    def miscalibration(self, prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor:
        residual = self.residual(prediction, response)
        return shards.mean(residual).square() / shards.mean(residual.square())

    def expected(self, prediction: Tensor) -> Tensor:
        return prediction.exp()
