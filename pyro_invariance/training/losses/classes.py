"""The losses for labels."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_invariance.rows.shards import ALONE, Shards
from pyro_invariance.training.losses.base import Loss


class Multinomial(Loss):
    """The log loss of logits. They must be calibrated in every environment.

    That asks for two moments of each class: its error of probability, and that error times the class's logit. With
    ``by_class``, each class's mean logit must be the same in every environment instead.
    """

    name = "multinomial"
    residual_name = "the error of probability, alone and times the logit"
    takes_labels = True
    is_squared = is_additive = is_plain = by_class = False
    not_causal = (
        "With a hidden cause inside the link, no residual of a classifier identifies its coefficients. For the effect "
        "on a probability, use the squared loss on a 0/1 response, ControlFunction, or fit_scm with no response."
    )

    def __init__(self, response: Tensor, goal: str, count: int = 0) -> None:
        self.outputs = self.count = max(count, int(response.max()) + 1)

    def logits(self, prediction: Tensor) -> Tensor:
        """A column for each class, centred. Columns lie together in memory, since short rows are slow to reduce."""
        by_class = prediction.T.contiguous()
        return (by_class - by_class.mean(0)).T

    def _indicators(self, response: Tensor) -> Tensor:
        return (response == torch.arange(self.count, device=response.device)[:, None]).double().T

    def __call__(self, prediction: Tensor, response: Tensor) -> Tensor:
        return -(self.logits(prediction).T.log_softmax(0).T * self._indicators(response)).sum() / len(response)

    def residual(self, prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor:
        logits, indicators = self.logits(prediction), self._indicators(response)
        if self.by_class:
            return indicators * (logits - shards.mean(indicators * logits) / shards.mean(indicators).clamp(min=1e-12))
        errors = (indicators - logits.T.softmax(0).T)[:, -self.outputs :]
        return torch.cat([errors, errors * logits[:, -self.outputs :]], 1)

    def miscalibration(self, prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor:
        """Score tests of each logit's level and slope."""
        logits = self.logits(prediction)
        probabilities = logits.T.softmax(0).T
        errors, variances = self._indicators(response) - probabilities, probabilities * (1 - probabilities)
        level = shards.mean(errors).square() / (shards.mean(variances) + 1e-6)
        slope = shards.mean(errors * logits).square() / (shards.mean(variances * logits.square()) + 1e-6)
        return (level + slope)[-self.outputs :].sum()

    def constant(self, response: Tensor, shards: Shards = ALONE) -> Tensor:
        return shards.mean(self._indicators(response)).clamp(min=1e-12).log()

    def units(self, response: Tensor) -> tuple[Tensor, Tensor]:
        return self.constant(response), response.new_ones(())

    def reference(self, achieved: float) -> float:
        return 0.5

    def expected(self, prediction: Tensor) -> Tensor:
        return self.logits(prediction).T.softmax(0).T

    def error(self, prediction: Tensor, response: Tensor) -> Tensor:
        errors = self._indicators(response) - self.expected(prediction)
        return errors[:, 1] if self.count == 2 else errors.norm(dim=1)


class Logistic(Multinomial):
    """For two classes, with the log odds of the second as the prediction."""

    name = "logistic"

    def __init__(self, response: Tensor, goal: str, count: int = 0) -> None:
        if max(count, int(response.max()) + 1) > 2:
            raise ValueError('loss="logistic" is for two classes, but y has more. Use loss="multinomial".')
        self.count = 2

    def logits(self, prediction: Tensor) -> Tensor:
        return torch.stack([-prediction, prediction]).T / 2

    def constant(self, response: Tensor, shards: Shards = ALONE) -> Tensor:
        return shards.mean(response).logit(1e-12)
