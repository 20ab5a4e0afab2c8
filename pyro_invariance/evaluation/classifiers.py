"""The models that :class:`ShiftRobustClassifier` averages. Each gives a probability for every class."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax
from torch import nn

from pyro_invariance.evaluation.candidates import AnchoredTrees, OnFeatures, Recipe, Training
from pyro_invariance.evaluation.features import Lines
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.training.trainer import Trainer

_LEAST_PROBABILITY = 1e-3
"""Of trees, whose sum can leave the unit interval."""


@dataclass(frozen=True)
class Probabilities:
    """A softmax of ``scores @ slopes + intercepts``, or without slopes the scores themselves.

    The scores are those of the ``regressions``, or else X. ``present`` numbers the classes that were in the rows.
    """

    features: Lines
    regressions: tuple[OnFeatures, ...]
    slopes: np.ndarray | None
    intercepts: np.ndarray | None
    present: np.ndarray
    n_classes: int

    def __call__(self, X: np.ndarray, features: np.ndarray | None = None) -> np.ndarray:
        scores = np.column_stack([one(X, features) for one in self.regressions]) if self.regressions else X
        if self.slopes is not None:
            scores = softmax(scores @ self.slopes + self.intercepts, 1)
        else:
            scores = np.hstack([1 - scores, scores]) if len(self.present) == 2 else scores
            scores = scores.clip(min=_LEAST_PROBABILITY)
        probabilities = np.zeros((len(X), self.n_classes))
        probabilities[:, self.present] = scores / scores.sum(1, keepdims=True)
        return probabilities


@dataclass(frozen=True)
class ByIndicators(Recipe):
    """A regression of each class's indicator. A logistic link then turns smooth fits into probabilities."""

    features: Lines
    regression: Recipe
    n_classes: int

    @property
    def name(self) -> str:
        return self.regression.name.replace("least squares", "linear, gamma 1")

    @property
    def is_default(self) -> bool:
        return self.regression.is_default

    @property
    def is_ordinary(self) -> bool:
        return self.regression.is_ordinary

    def fit(self, rows: Training) -> Probabilities:
        from sklearn.linear_model import LogisticRegression  # slow to import

        regressions, present = tuple(map(self.regression.fit, rows.by_class.values())), np.unique(rows.y).astype(int)
        # Trees fit their own rows too well for those to calibrate them.
        if isinstance(self.regression, AnchoredTrees) or len(present) == 1:
            return Probabilities(self.features, regressions, None, None, present, self.n_classes)
        chunks = rows.chunks(self.features)
        scores = np.vstack([np.array([one(rows.X[at], values) for one in regressions]).T for at, values in chunks])
        link = LogisticRegression(C=100, solver="newton-cholesky").fit(scores, rows.y)
        slopes, intercepts = link.coef_.T, link.intercept_
        if len(present) == 2:
            slopes, intercepts = np.hstack([0 * slopes, slopes]), np.r_[0, intercepts]
        return Probabilities(self.features, regressions, slopes, intercepts, present, self.n_classes)


@dataclass(frozen=True)
class Calibrated(Recipe):
    """The linear classifier that is calibrated in every environment."""

    features: Lines
    n_classes: int
    seed: int

    @property
    def name(self) -> str:
        return "linear, calibrated in every environment"

    def fit(self, rows: Training) -> Probabilities:
        return self.tested(rows)[0]

    def tested(self, rows: Training) -> tuple[Probabilities, bool]:
        """Also whether it passes its test, where the ordinary classifier does not."""
        present, d = np.unique(rows.y).astype(int), rows.X.shape[1]
        is_binary, levels = len(present) == 2, tuple(range(rows.codes.max() + 1))
        layer = nn.Linear(d, 1 if is_binary else len(present), bias=False, device="meta")
        layer.weight = nn.Parameter(torch.zeros(layer.weight.shape, dtype=torch.float64, device="cpu"))
        labels = Table("instruments", torch.from_numpy(rows.codes[:, None]), Schema(("environments",), (levels,)))
        trainer = Trainer(loss="logistic" if is_binary else "multinomial", seed=self.seed, progress=False)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            fit = trainer.fit(layer, rows.X, rows.y, labels if rows.anchors is None else rows.anchors)
        logits = fit.model(torch.from_numpy(np.eye(d + 1, d))).detach().numpy()
        logits = np.column_stack([0 * logits, logits]) if is_binary else logits
        model = Probabilities(self.features, (), logits[:d] - logits[d], logits[d], present, self.n_classes)
        return model, fit.status == "mean_invariant" and fit.weight > 0
