"""From the settings ``loss`` and ``residual`` to a Loss."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from pyro_invariance.inputs.settings import require_choice
from pyro_invariance.rows.shards import ALONE, Shards
from pyro_invariance.training.losses.base import Loss, LossFunction, VectorSquared
from pyro_invariance.training.losses.classes import Logistic, Multinomial
from pyro_invariance.training.losses.counts import Poisson
from pyro_invariance.training.losses.function import FunctionLoss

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
