"""A loss says how well a prediction fits, and which residual must be invariant."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_invariance.inputs.settings import require_choice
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
        residual = response - prediction
        return residual @ residual / len(residual)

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
        """A column for each class, centred."""
        return prediction - prediction.mean(1, keepdim=True)

    def _indicators(self, response: Tensor) -> Tensor:
        return (response[:, None] == torch.arange(self.count, device=response.device)).double()

    def __call__(self, prediction: Tensor, response: Tensor) -> Tensor:
        return -(self.logits(prediction).log_softmax(1) * self._indicators(response)).sum() / len(response)

    def residual(self, prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor:
        logits, indicators = self.logits(prediction), self._indicators(response)
        if self.by_class:
            return indicators * (logits - shards.mean(indicators * logits) / shards.mean(indicators).clamp(min=1e-12))
        errors = (indicators - logits.softmax(1))[:, -self.outputs :]
        return torch.cat([errors, errors * logits[:, -self.outputs :]], 1)

    def miscalibration(self, prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor:
        """Score tests of each logit's level and slope."""
        logits = self.logits(prediction)
        probabilities = logits.softmax(1)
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
        return self.logits(prediction).softmax(1)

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
        return torch.stack([-prediction, prediction], 1) / 2

    def constant(self, response: Tensor, shards: Shards = ALONE) -> Tensor:
        return shards.mean(response).logit(1e-12)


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


LOSSES: dict[str, type[Loss]] = {"squared": Loss, "logistic": Logistic, "multinomial": Multinomial, "poisson": Poisson}
_PYTORCH_NAMES = {
    "logistic": (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits),
    "multinomial": (nn.CrossEntropyLoss, functional.cross_entropy),
}


def named(loss: str | LossFunction | None) -> str | LossFunction:
    """PyTorch's own spellings of a named loss, with their default settings, are that loss."""
    spelling: Any = loss
    for name, (kind, function) in _PYTORCH_NAMES.items():
        if spelling is function or (
            type(loss) is kind and not list(spelling.buffers()) and not getattr(spelling, "label_smoothing", 0)
        ):
            return name
    return loss or "squared"


def require_loss(loss: str | LossFunction | None, residual: LossFunction | None) -> None:
    if not (loss is None or callable(loss)):
        require_choice("loss, unless a function of (prediction, response),", loss, list(LOSSES))
    if not (residual is None or callable(residual)):
        raise ValueError(f"residual must be a function of (prediction, response), but got {residual!r}.")


def takes_labels(loss: str | LossFunction | None) -> bool:
    return isinstance(name := named(loss), str) and LOSSES[name].takes_labels


def resolve_loss(
    loss: str | LossFunction | None,
    response: Tensor,
    goal: str = "prediction",
    residual: LossFunction | None = None,
    n_classes: int = 0,
) -> Loss:
    loss = named(loss)
    if callable(loss):
        found: Loss = FunctionLoss(loss, response)
    elif issubclass(kind := LOSSES[loss], Multinomial):
        found = kind(response, goal, n_classes)
    else:
        found = (VectorSquared if kind is Loss and response.ndim > 1 else kind)(response, goal)
    if residual is not None:
        return _with_residual(found, residual, response)
    if goal == "causal" and found.not_causal:
        raise ValueError(f'goal="causal" is not identified under this loss. {found.not_causal}')
    return found


def _with_residual(loss: Loss, function: LossFunction, response: Tensor) -> Loss:
    def residual(prediction: Tensor, response: Tensor, shards: Shards = ALONE) -> Tensor:
        values = function(prediction, response)
        if not isinstance(values, Tensor) or values.shape[:1] != response.shape[:1] or values.ndim > 2:
            raise ValueError("residual must return a tensor with one number, or one vector, for each row.")
        return values.squeeze(1) if values.ndim == 2 else values

    constant = loss.constant(response)
    loss.is_plain = residual(constant.expand(len(response), *constant.shape), response).ndim == 1
    loss.residual, loss.residual_name = residual, "the one given"  # type: ignore[method-assign]
    loss.is_squared = loss.is_additive = False
    return loss
