"""The features of the linear and smooth candidates."""

from __future__ import annotations

import numpy as np
import torch

from pyro_invariance.stats.splines import SmoothCurves

_CURVES, _ALL_CURVES = 12, 240
_WAVES = 192


class Lines:
    """The standardised predictors themselves. Every kind of features starts with them."""

    name = "linear"

    def __init__(self, X: np.ndarray, seed: int) -> None:
        self.owner = np.arange(X.shape[1])
        """The predictor that each feature comes from, or -1 for several."""
        self.low, self.high = np.quantile(X, [0.005, 0.995], axis=0)

    def __call__(self, X: np.ndarray) -> np.ndarray:
        # Beyond the bulk of the data only the lines go on, since nothing there could check a curve.
        return np.hstack([X, *self._bends(X.clip(self.low, self.high))])

    def _bends(self, X: np.ndarray) -> list[np.ndarray]:
        return []


class Curves(Lines):
    """A smooth curve in each predictor."""

    name = "additive"

    def __init__(self, X: np.ndarray, seed: int) -> None:
        super().__init__(X, seed)
        size, columns = max(1, min(_CURVES, _ALL_CURVES // X.shape[1])), torch.from_numpy(X.clip(self.low, self.high)).T
        found = ((position, SmoothCurves.of(column, _CURVES + 2)) for position, column in enumerate(columns))
        self.curves = {j: SmoothCurves(one.basis, one.mixing[:, :size]) for j, one in found if one}
        self.owner = np.concatenate([self.owner, *([j] * one.mixing.shape[1] for j, one in self.curves.items())])

    def _bends(self, X: np.ndarray) -> list[np.ndarray]:
        return [curves(torch.from_numpy(X[:, position].copy())).numpy() for position, curves in self.curves.items()]


class Waves(Curves):
    """The curves, and random Fourier features of a Gaussian kernel at two widths, for interactions."""

    name = "smooth"

    def __init__(self, X: np.ndarray, seed: int) -> None:
        super().__init__(X, seed)
        rng, d = np.random.default_rng(seed), X.shape[1]
        self.frequencies = rng.normal(size=(d, _WAVES // 2)) * np.resize([0.8, 1.6], _WAVES // 2) / d**0.5
        self.frequencies = self.frequencies[np.argsort(np.argsort(np.sum(X**3, 0), kind="stable"))]  # in any order of X
        self.owner = np.concatenate([self.owner, [-1] * _WAVES])

    def _bends(self, X: np.ndarray) -> list[np.ndarray]:
        phases = torch.from_numpy(X @ self.frequencies)
        return [*super()._bends(X), *(wave(phases).numpy() * (8 / _WAVES) ** 0.5 for wave in (torch.cos, torch.sin))]
