"""The function classes of HSICX, as modules that map X's columns and then the controls to one number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.stats.projection import unit_columns

_HIDDEN_UNITS = 32
_FEW_ROWS = 10
_MOST_DECAY = 3.0


def linear(design: Tensor) -> nn.Linear:
    layer = nn.Linear(design.shape[1], 1, bias=False, dtype=design.dtype, device=design.device)
    nn.init.zeros_(layer.weight)
    return layer


def mlp(design: Tensor) -> nn.Module:
    """Drawn on the CPU, so that a seed gives the same network on every device."""
    return nn.Sequential(
        nn.Linear(design.shape[1], _HIDDEN_UNITS, dtype=torch.float32, device="cpu"),
        nn.Tanh(),
        nn.Linear(_HIDDEN_UNITS, 1, bias=False, dtype=torch.float32, device="cpu"),
    )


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

    def __init__(self, phi: nn.Module, design: Tensor, n_predictors: int) -> None:
        super().__init__()
        self.phi, self.n_predictors = phi.to(design.device).eval(), n_predictors
        dtype = next(phi.parameters()).dtype
        with torch.no_grad():
            width = self._features(design[:2].to(dtype)).shape[1]
        self.head = nn.Linear(width, 1, bias=False, dtype=dtype, device="cpu")

    def _features(self, inputs: Tensor) -> Tensor:
        return torch.cat([features_of(self.phi, inputs[:, : self.n_predictors]), inputs[:, self.n_predictors :]], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self._features(inputs))


class FixedFeatures(nn.Module):
    """A function's features of X in raw units, beside the controls."""

    def __init__(self, phi: Callable[[Tensor], Any], n_predictors: int) -> None:
        super().__init__()
        self.phi, self.n_predictors = phi, n_predictors

    def forward(self, inputs: Tensor) -> Tensor:
        X = inputs[:, : self.n_predictors].to(torch.float64, copy=True)
        try:
            features = features_of(self.phi, X)
        except RuntimeError:
            # The function's own constants may be float32, which a matrix product does not promote.
            features = features_of(self.phi, X.float())
        return torch.cat([features.to(inputs.dtype), inputs[:, self.n_predictors :]], 1)


class BasisHead(nn.Module):
    """Linear in standardised features, except that one which few rows reach keeps its relative size.

    Blown up to unit variance, the tail of a distant bump would be free to fit single rows.
    """

    shrinkage: Tensor

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        squares = (features - features.mean(0)).square()
        spreads = squares.mean(0).sqrt()
        supported = (squares.sum(0).square() >= _FEW_ROWS * squares.square().sum(0)) & ~constant_columns(features)
        typical = spreads[supported].median() if supported.any() else spreads.max()
        self.register_buffer("shrinkage", torch.where(supported, 1.0, (spreads / typical).clamp(max=1)))
        self.linear = linear(features)

    def weight_decay(self, features: Tensor, response: Tensor) -> float:
        """A mild ridge, and less where the data shows large coefficients, as powers of a shifted x have."""
        from sklearn.linear_model import BayesianRidge  # slow to import, and needed only here

        design = unit_columns(features) * self.shrinkage
        scale = len(response) ** 0.5
        evidence = BayesianRidge().fit(*(scale * part.cpu().numpy() for part in (design, unit_columns(response))))
        return min(_MOST_DECAY, float(evidence.lambda_))

    def forward(self, standard: Tensor) -> Tensor:
        return self.linear(standard * self.shrinkage)
