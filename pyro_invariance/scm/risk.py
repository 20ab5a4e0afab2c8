"""Scoring a predictor on simulated rows."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_invariance.inputs.containers import read_table
from pyro_invariance.inputs.dataset import widest_float
from pyro_invariance.scm.program import evaluation_mode


@dataclass(frozen=True)
class Risk:
    """The expected loss of a predictor under each of a list of interventions."""

    values: np.ndarray
    std_errors: np.ndarray
    """Monte Carlo errors; NaN if the loss returns a mean rather than one value per row."""
    interventions: Sequence[Mapping[str, Any]]

    @property
    def worst(self) -> float:
        return float(self.values.max())


def predict_rows(predict: Any, predictors: dict[str, Tensor], controls: dict[str, Tensor]) -> Tensor:
    """Call a fitted estimator, a Fit, a module or a function in the way that it expects."""
    arguments = [_matrix(predictors, getattr(predict, "feature_names_in_", ()))]
    if controls:
        arguments.append(_matrix(controls, getattr(predict, "control_names_in_", ())))
    device = arguments[0].device
    if hasattr(predict, "predict"):
        X, *rest = (argument.cpu().numpy() for argument in arguments)
        prediction = predict.predict(X, controls=rest[0]) if rest else predict.predict(X)
    elif isinstance(predict, nn.Module):
        inputs = torch.cat(arguments, 1)
        with evaluation_mode(predict.modules()):
            prediction = predict(inputs.to(next(predict.parameters(), inputs)))
    elif not callable(predict):
        raise ValueError(f"predict must be a fitted estimator, a Fit or a function, but got {predict!r}.")
    elif controls and len(inspect.signature(predict).parameters) > 1:
        prediction = predict(*arguments)
    else:
        prediction = predict(torch.cat(arguments, 1))
    return torch.as_tensor(prediction if isinstance(prediction, Tensor) else np.array(prediction), device=device)


def _matrix(sites: dict[str, Tensor], fitted_names: Sequence[str]) -> Tensor:
    """The sites side by side; in the order of the fitted columns if those have the same names."""
    table = read_table(sites, "X")
    values, names = table.values, table.schema.names
    if sorted(fitted_names) == sorted(names):
        values = values[:, [names.index(name) for name in fitted_names]]
    return values.to(widest_float(sites.values(), default=torch.get_default_dtype()))


def mean_loss(
    loss: Callable[[Tensor, Tensor], Tensor] | None, prediction: Tensor, response: Tensor
) -> tuple[float, float]:
    """The mean loss and its standard error."""
    n = len(response)
    if prediction.numel() == response.numel() and prediction.shape[:1] == (n,):
        prediction = prediction.reshape(response.shape)
    elif loss is None or prediction.shape[:1] != (n,) or prediction.shape[1:] == (n,):
        raise ValueError(
            f"predict returned shape {tuple(prediction.shape)}, but the response has shape "
            f"{tuple(response.shape)}. Return one prediction per row."
        )
    prediction = prediction.double()
    if loss is None:
        losses = (prediction - response).square()
    else:
        losses = loss(prediction, response.double() if response.is_floating_point() else response)
        losses = torch.as_tensor(losses, dtype=torch.float64, device=response.device)
    if losses.isnan().any():
        raise ValueError("The loss is NaN on some rows. Check that predict is defined under this intervention.")
    if losses.ndim == 0:
        return float(losses), math.nan
    by_row = losses.reshape(n, -1).mean(1)
    return float(by_row.mean()), float(by_row.std()) / math.sqrt(n)
