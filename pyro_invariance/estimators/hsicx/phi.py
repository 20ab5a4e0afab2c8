"""The function classes of HSICX, as modules that map X's columns and then the controls to one number."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.stats.evidence import Evidence
from pyro_invariance.stats.projection import standard_columns
from pyro_invariance.stats.splines import SmoothCurves

_FEW_ROWS = 10  # a feature that fewer rows carry could fit just those
_MOST_DECAY = 3.0
_SPLINES = 24  # ample, since the prior and not their number sets the smoothness
_LINE_SCALE = 3.0  # a slope's prior, in standard units: wide enough to leave lines alone
_LEAST_CURVE = 0.01  # confounding can hide a curve from the ordinary fit, so none is ruled out


def linear(design: Tensor) -> nn.Linear:
    layer = nn.Linear(design.shape[1], 1, bias=False, device="meta")  # which draws no random weights
    layer.weight = nn.Parameter(torch.zeros_like(design[:1]))
    return layer


def features_of(phi: Callable[[Tensor], Any], X: Tensor) -> Tensor:
    features = phi(X)
    if not isinstance(features, Tensor):
        features = torch.as_tensor(features, device=X.device)
    if features.shape[:1] != X.shape[:1]:
        raise ValueError(
            f"phi returned shape {tuple(features.shape)} for {len(X)} rows. It must map an (n, d) tensor to "
            "(n, p) features."
        )
    return features.reshape(len(X), -1)


class LearntFeatures(nn.Module):
    """A linear head on a module's features of X and on the controls."""

    def __init__(self, phi: nn.Module, example: Tensor, n_controls: int) -> None:
        """``example`` holds the features of some rows."""
        super().__init__()
        self.phi, self.has_controls = phi, n_controls > 0
        self.head = nn.Linear(example.shape[1] + n_controls, 1, bias=False, dtype=example.dtype, device="cpu")

    def forward(self, X: Tensor, controls: Tensor | None = None) -> Tensor:
        features = self.phi(X).unsqueeze(-1).flatten(1)
        return self.head(torch.cat([features, controls], 1) if self.has_controls else features)  # type: ignore[list-item]


class FixedFeatures(nn.Module):
    """A function's features of X in raw units, beside the controls."""

    def __init__(self, phi: Callable[[Tensor], Any], n_predictors: int, device: torch.device) -> None:
        """``device`` is that of the fit."""
        super().__init__()
        self.phi, self.n_predictors, self.device = phi, n_predictors, device

    def forward(self, inputs: Tensor) -> Tensor:
        X = inputs[:, : self.n_predictors].to(torch.float64, copy=True)
        # The function's own constants may be float32, which a matrix product does not promote, or on another device.
        for device, dtype in product((X.device, self.device, torch.device("cpu")), (torch.float64, torch.float32)):
            try:
                return torch.cat(
                    [features_of(self.phi, X.to(device, dtype)).to(inputs), inputs[:, self.n_predictors :]], 1
                )
            except RuntimeError as error:
                failure = error
        raise failure


class SplineFeatures(nn.Module):
    """X's columns, then curves in each one that has over three values. Their roughness is a sum of squares."""

    def __init__(self, X: Tensor) -> None:
        super().__init__()
        found = {position: SmoothCurves.of(column, _SPLINES) for position, column in enumerate(X.T)}
        self.curves = {position: curves for position, curves in found.items() if curves}

    def names(self, columns: list[str]) -> list[str]:
        sizes = {columns[position]: curves.mixing.shape[1] for position, curves in self.curves.items()}
        return [*columns, *(f"{name}:curve{k}" for name, size in sizes.items() for k in range(size))]

    def forward(self, X: Tensor) -> Tensor:
        return torch.cat([X, *(curves(X[:, position]) for position, curves in self.curves.items())], 1)

    def prior(self, features: Tensor, n_predictors: int, response: Tensor) -> tuple[Tensor, float]:
        """As :func:`basis_prior`. Lines are nearly free, and the evidence sets the size of each column's curves."""
        sizes = [n_predictors, *(curves.mixing.shape[1] for curves in self.curves.values())]
        X, *curves, controls = (features - features.mean(0)).split([*sizes, features.shape[1] - sum(sizes)], 1)
        groups = [standard_columns(torch.cat([X, controls], 1)), *curves]
        given = [_LINE_SCALE**2, *[None] * len(curves)]
        variances = Evidence.of(groups, standard_columns(response), given).variances.tolist()
        scales = [group.std(0) * max(v, _LEAST_CURVE) ** 0.5 for group, v in zip(curves, variances[1:], strict=True)]
        return torch.cat([torch.full_like(X[0], _LINE_SCALE), *scales, torch.full_like(controls[0], _LINE_SCALE)]), 1.0


def basis_prior(features: Tensor, response: Tensor) -> tuple[Tensor, float]:
    """The relative prior scales of the standardised features' coefficients, and the weight decay.

    A feature that few rows reach keeps its relative size: blown up to unit variance, the tail of a distant bump
    would be free to fit single rows. The decay is mild, and less where the data shows large coefficients, as the
    powers of a shifted x have.
    """
    squares = (features - features.mean(0)).square()
    spreads = squares.mean(0).sqrt()
    supported = squares.sum(0).square() >= _FEW_ROWS * squares.square().sum(0)
    constant = constant_columns(features)
    supported &= ~constant
    typical = spreads[supported].median() if supported.any() else spreads.max()
    scales = torch.where(supported | constant, 1.0, (spreads / typical).clamp(max=1))
    variance = Evidence.of([standard_columns(features) * scales], standard_columns(response)).variances
    return scales, min(_MOST_DECAY, 1 / float(variance))


class BasisHead(nn.Module):
    """Linear in standardised features, each shrunk to its prior scale."""

    scales: Tensor

    def __init__(self, scales: Tensor) -> None:
        super().__init__()
        self.register_buffer("scales", scales)
        self.linear = linear(scales[None])

    def forward(self, standard: Tensor) -> Tensor:
        return self.linear(standard * self.scales)
