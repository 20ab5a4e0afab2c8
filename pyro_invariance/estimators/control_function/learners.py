"""Functions other than the smooth one: boosted trees, and a regressor of the user's."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from sklearn.base import clone
from torch import Tensor

from pyro_invariance.estimators.control_function.smooth import SmoothFit
from pyro_invariance.stats.boosting import BoostedTrees, in_fixed_order

_STEP, _MOST_TREES = 5, 500
_LEAST_GAIN = 0.97
"""Boosting stops when two steps leave more than this share of the held-out error."""
_HELD_OUT_EVERY = 5


@dataclass(frozen=True)
class LearntFunction:
    """A line, plus what a learner adds to it."""

    learner: Any
    slopes: np.ndarray
    intercept: float

    def __call__(self, X: Tensor) -> Tensor:
        rows = X.detach().cpu().numpy()
        return X.new_tensor(rows @ self.slopes + self.intercept + np.ravel(self.learner.predict(rows)))


class _Profiled:
    """The lines ``X @ directions`` and the features of the confounding, fitted by least squares beside a learner."""

    def __init__(self, X: np.ndarray, directions: np.ndarray, nuisance: np.ndarray) -> None:
        self.columns, self.directions = np.column_stack([np.ones(len(X)), X @ directions, nuisance]), directions
        scales = np.linalg.norm(self.columns, axis=0) + 1e-300
        sizes, axes = np.linalg.eigh((self.columns / scales).T @ (self.columns / scales))
        self.mixing = (axes / scales[:, None])[:, sizes > 1e-9] / np.sqrt(sizes[sizes > 1e-9])
        self.basis = self.columns @ self.mixing

    def slopes(self, residual: np.ndarray) -> np.ndarray:
        return self.mixing @ (self.basis.T @ residual)

    def beside(self, learner: Any, residual: np.ndarray) -> LearntFunction:
        slopes = self.slopes(residual)
        return LearntFunction(learner, self.directions @ slopes[1 : self.directions.shape[1] + 1], slopes[0])


def boosted(
    X: Tensor, y: Tensor, unmoved: Tensor, smooth: SmoothFit, seed: int, must_win: bool
) -> LearntFunction | None:
    """Trees, with lines in the unmoved directions, where the confounding helps to predict.

    A fifth of the rows choose their number. With ``must_win``, None unless they clearly beat the smooth fit there.
    """
    rows, response, nuisance, rival = (part.cpu().numpy() for part in (X, y, smooth.nuisance, smooth.held_out))
    directions, held = np.linalg.lstsq(rows, unmoved.cpu().numpy())[0], np.zeros(len(rows), dtype=bool)
    held[in_fixed_order(rows, response)[_HELD_OUT_EVERY // 2 :: _HELD_OUT_EVERY]] = True
    whole, training = _Profiled(rows, directions, nuisance), _Profiled(rows[~held], directions, nuisance[~held])
    trees, rest, squares = BoostedTrees("best"), response[held].copy(), []
    growth = trees.grow(rows[~held], response[~held], training.basis, 0.0, seed)
    for residual in islice(growth, _STEP - 1, _MOST_TREES, _STEP):
        rest -= trees.predict(rows[held], len(trees.trees) - _STEP)
        squares.append((rest - whole.columns[held] @ training.slopes(residual)) ** 2)
        errors = np.mean(squares, 1)
        if len(errors) > 2 and errors[-2:].min() > _LEAST_GAIN * errors[:-2].min():
            break
    gains = rival[held] ** 2 - squares[best := int(errors.argmin())]
    if must_win and gains.mean() <= 2 * gains.std() / len(gains) ** 0.5:
        return None
    trees = BoostedTrees("best")
    *_, residual = islice(trees.grow(rows, response, whole.basis, 0.0, seed), _STEP * (best + 1))
    return whole.beside(trees, residual)


def with_regressor(regressor: Any, X: Tensor, y: Tensor, smooth: SmoothFit, seed: int) -> LearntFunction:
    """The regressor sees y without the smooth fit's estimate of the confounding, and without a line in X."""
    rows, target = X.cpu().numpy(), (y - smooth.confounding).cpu().numpy()
    learner = clone(regressor)
    unseeded = [name for name, value in learner.get_params().items() if name.endswith("random_state") and value is None]
    lines = _Profiled(rows, np.eye(rows.shape[1]), rows[:, :0])
    learner.set_params(**dict.fromkeys(unseeded, seed)).fit(rows, target - lines.columns @ lines.slopes(target))
    return lines.beside(learner, target)
