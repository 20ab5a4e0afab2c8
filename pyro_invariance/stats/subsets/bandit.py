"""Logged bandit data: propensities, doubly robust rewards, and the test of invariance on all rows."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from pyro_invariance.inputs.labels import Labels
from pyro_invariance.stats.subsets.moments import Adjustment, Moments, Units, with_intercept
from pyro_invariance.stats.subsets.tails import bonferroni

SPARE_ROWS = 6
_RIDGE = 1e-6  # of one row: it only settles directions that an action's rows do not span


@dataclass(frozen=True)
class Log:
    """For each row: the action taken, its reward, the logger's probability of it, and the environment."""

    actions: Labels
    rewards: Tensor
    propensities: Tensor
    environments: Labels


class Overlap(NamedTuple):
    """How well a log covers a policy. A row's weight is 1 / propensity if the two agree on it, and else zero."""

    rows: int
    least_propensity: float
    effective_sample_size: float
    mean_weight: float
    """Near one, if the propensities are right and the logger could take the policy's actions."""

    @classmethod
    def of(cls, weights: Tensor, propensities: Tensor) -> Overlap:
        effective = weights.sum().square() / weights.square().sum().clamp_min(1)
        return cls(len(weights), float(propensities.min()), float(effective), float(weights.mean()))

    @property
    def poor(self) -> bool:
        return self.effective_sample_size < 10 or abs(self.mean_weight - 1) > 0.1 + 3 / self.effective_sample_size**0.5


def estimate_propensities(design: Tensor, actions: Labels, environments: Labels) -> Tensor:
    """The probability of each action taken, by multinomial logistic regression within its environment."""
    propensities = design.new_ones(len(design))
    for rows in environments.rows():
        features = Units.of(design[rows]).standardise(design[rows]).cpu().numpy()
        taken = actions.codes[rows].unique(return_inverse=True)[1].cpu().numpy()
        if taken.any():
            probabilities = LogisticRegression(max_iter=1000).fit(features, taken).predict_proba(features)
            propensities[rows] = design.new_tensor(probabilities[np.arange(len(taken)), taken])
    # A logger unlike the model gives rows probabilities near zero, and one such row would outweigh all others.
    return propensities.clamp_min(1 / len(design))


class _Regression:
    """Rewards on standardised covariates, over the rows in which one action was taken."""

    def __init__(self, features: Tensor, rewards: Tensor) -> None:
        self.features = features
        ridge = _RIDGE * torch.eye(features.shape[1], dtype=features.dtype, device=features.device)
        self.inverse = torch.linalg.inv(features.T @ features + ridge)
        self.coef = self.inverse @ (features.T @ rewards)
        self.residuals = rewards - features @ self.coef
        self.leverages = ((features @ self.inverse) * features).sum(1)

    def held_out_residuals(self) -> Tensor:
        return self.residuals / (1 - self.leverages.clamp_max(0.9))

    def adjustment(self, features: Tensor, taken: Tensor, weights: Tensor, noise: Tensor) -> Adjustment:
        """How fitting this regression moves the scores of the environment, whose rows are ``features``."""
        weighted = self.features * weights[:, None]
        imbalance = self.inverse @ (features.T @ features - self.features.T @ weighted)
        influence = weighted + self.features @ imbalance
        scores = torch.zeros_like(features)
        scores[taken] = influence * self.held_out_residuals()[:, None] - weighted * self.residuals[:, None]
        # A row that fits itself, or a category that never got this action, shows no noise but has the usual amount.
        unseen = influence.T @ (influence * self.leverages[:, None]) + _RIDGE * imbalance.T @ imbalance
        return Adjustment(scores, noise * unseen)


class DoublyRobust:
    """The reward that each row would have had under each action: ``mu(x) + 1{taken} (reward - mu(x)) / propensity``.

    mu is a regression on the whole design, within each environment and action. Where these have too few rows it is
    the action's mean reward, and the pair is ``left_out`` of the test.

    Attributes
    ----------
    rewards : shape (n, actions), with each row's own reward held out of its mu
    """

    def __init__(self, design: Tensor, log: Log, n_sets: int) -> None:
        self.rewards = design.new_empty(len(design), len(log.actions))
        self.left_out: list[tuple[Hashable, Hashable]] = []
        self.moments: list[Moments] = []
        environments = log.environments.rows()
        features = [with_intercept(Units.of(design[rows]).standardise(design[rows])) for rows in environments]
        for action in range(len(log.actions)):
            self._add(action, design, log, list(zip(environments, features, strict=True)), n_sets)

    def _add(
        self, action: int, design: Tensor, log: Log, environments: list[tuple[Tensor, Tensor]], n_sets: int
    ) -> None:
        chosen = log.actions.codes == action
        mean = log.rewards[chosen].mean()
        centred = log.rewards - mean
        outcomes = chosen * centred / log.propensities
        self.rewards[:, action] = mean + outcomes
        cells = []
        for name, (rows, features) in zip(log.environments.names, environments, strict=True):
            own = rows[taken := chosen[rows]]
            if len(own) < design.shape[1] + SPARE_ROWS:
                self.left_out.append((name, log.actions.names[action]))
                continue
            fit, weights = _Regression(features[taken], centred[own]), 1 / log.propensities[own]
            outcomes[rows] = features @ fit.coef
            self.rewards[rows, action] = mean + outcomes[rows]
            self.rewards[own, action] = log.rewards[own] + (weights - 1) * fit.held_out_residuals()
            outcomes[own] += weights * fit.residuals
            cells.append((rows, fit, (features, taken, weights)))
        if len(cells) > 1:
            noise = torch.cat([fit.residuals for _, fit, _ in cells]).square().mean()
            scale = Units.of(outcomes[:, None]).inverse
            adjustments = [fit.adjustment(*arguments, noise) for _, fit, arguments in cells]
            standardised = [Adjustment(part.scores * scale, part.variance * scale**2) for part in adjustments]
            self.moments.append(Moments(design, outcomes, [rows for rows, *_ in cells], n_sets, standardised))

    def test(self, columns: Tensor) -> np.ndarray:
        """Log p-values of: for each action, these rewards have one linear projection on the set in all environments."""
        if not self.moments:
            raise ValueError(
                f"Too few rows: the test needs an action that two environments each took {SPARE_ROWS} more times than "
                "X has columns. Merge environments or actions, or use fewer columns (screen= keeps the best)."
            )
        return bonferroni([moments.equal_coefficients(moments.fit(columns)) for moments in self.moments])
