"""Logged bandit data: propensities, doubly robust rewards, and the test of invariance on all rows."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.estimators.subsets.linked import LinkedSets, link_of
from pyro_invariance.estimators.subsets.moments import Moments
from pyro_invariance.estimators.subsets.stacks import Adjustment, with_intercept
from pyro_invariance.estimators.subsets.tails import bonferroni
from pyro_invariance.inputs.labels import Labels
from pyro_invariance.stats.projection import Standardiser

SPARE_ROWS = 6  # beyond the coefficients, so that residuals can show the noise
_RIDGE = 1e-6  # of one row: it only settles directions that an action's rows do not span


@dataclass(frozen=True)
class Log:
    """For each row: the action taken, its reward, the logger's probability of it, and the environment."""

    actions: Labels
    rewards: Tensor
    propensities: Tensor
    environments: Labels
    clusters: Tensor | None = None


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
        """Few rows count, one could outweigh all others, or the weights are further from one than chance allows."""
        if self.effective_sample_size < 10 or self.least_propensity * self.rows < 0.1:
            return True
        return abs(self.mean_weight - 1) > 0.1 + 3 / self.effective_sample_size**0.5


def estimate_propensities(design: Tensor, actions: Labels, environments: Labels) -> Tensor:
    """The probability of each action taken, by multinomial logistic regression within its environment.

    Each action's probabilities are then calibrated by isotonic regression. A logger that is greedy but for a fixed
    share of its decisions has steps, and a logistic curve through those would give its explorations huge weights.
    """
    from sklearn.isotonic import IsotonicRegression  # slow to import
    from sklearn.linear_model import LogisticRegression

    propensities = design.new_ones(len(design))
    for rows in environments.rows():
        features = standard_features(design[rows])[:, 1:].cpu().numpy()
        taken = actions.codes[rows].unique(return_inverse=True)[1].cpu().numpy()
        if taken.any():
            scores = LogisticRegression(max_iter=1000).fit(features, taken).predict_proba(features)
            calibrated = np.array([IsotonicRegression().fit_transform(s, taken == a) for a, s in enumerate(scores.T)])
            propensities[rows] = design.new_tensor(calibrated[taken, np.arange(len(taken))])
    return propensities


def standard_features(design: Tensor) -> Tensor:
    return with_intercept(Standardiser(design)(design))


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
        # The high power spares ordinary rows, whose held-out residuals show theirs.
        unseen = influence.T @ (influence * self.leverages[:, None] ** 4) + _RIDGE * imbalance.T @ imbalance
        return Adjustment(scores, noise * unseen)


class DoublyRobust:
    """The reward that each row would have had under each action: ``mu(x) + 1{taken} (reward - mu(x)) / propensity``.

    mu is a regression on the whole design, within each environment and action. A pair of these with too few rows is
    ``left_out`` of the test, and its mu is pooled over the environments.

    Attributes
    ----------
    rewards : shape (n, actions), with each row's own reward held out of its mu
    """

    def __init__(self, design: Tensor, log: Log, n_sets: int, alpha: float) -> None:
        self.design, self.log, self.n_sets, self.alpha = design, log, n_sets, alpha
        self.environments = [(rows, standard_features(design[rows])) for rows in log.environments.rows()]
        self.left_out: list[tuple[Hashable, Hashable]] = []
        self.moments: list[Moments] = []
        self.linked: list[LinkedSets] = []
        pooled = standard_features(design)
        self.rewards = torch.stack([self._add(action, pooled) for action in range(len(log.actions))], 1)

    def _add(self, action: int, pooled: Tensor) -> Tensor:
        """Prepare the test of one action, and give its rewards."""
        log, enough = self.log, self.design.shape[1] + SPARE_ROWS
        chosen = log.actions.codes == action
        mean = log.rewards[chosen].mean()
        centred, weights = log.rewards - mean, 1 / log.propensities
        held_out, outcomes = torch.empty_like(centred), torch.zeros_like(centred)

        def regress(rows: Tensor, features: Tensor) -> _Regression:
            own = rows[chosen[rows]]
            fit = _Regression(features[chosen[rows]], centred[own])
            held_out[rows] = outcomes[rows] = features @ fit.coef
            held_out[own] = centred[own] + (weights[own] - 1) * fit.held_out_residuals()
            outcomes[own] += weights[own] * fit.residuals
            return fit

        regress(torch.arange(len(pooled), device=pooled.device), pooled if chosen.sum() >= enough else pooled[:, :1])
        cells = []
        for name, (rows, features) in zip(log.environments.names, self.environments, strict=True):
            if (taken := chosen[rows]).sum() >= enough:
                cells.append((rows, regress(rows, features), (features, taken, weights[rows[taken]])))
            else:
                self.left_out.append((name, log.actions.names[action]))
        if len(cells) > 1:
            noise = torch.cat([fit.residuals for _, fit, _ in cells]).square().mean()
            scale = Standardiser(outcomes).factors
            adjustments = [fit.adjustment(*arguments, noise) for _, fit, arguments in cells]
            standardised = [Adjustment(part.scores * scale, part.variance * scale**2) for part in adjustments]
            tested = [cell[0] for cell in cells]
            self.moments.append(Moments(self.design, outcomes, tested, self.n_sets, log.clusters, standardised))
            if link_of(log.rewards):
                self.linked.append(LinkedSets(self.design, log.rewards, mean + held_out, tested, log.clusters))
        return mean + held_out

    def test(self, columns: Tensor) -> np.ndarray:
        """Log p-values of: for each action, these rewards have one linear projection on the set in all environments."""
        if not self.moments:
            raise ValueError(
                f"Too few rows: the test needs an action that two environments each took {SPARE_ROWS} more times than "
                "X has columns. Merge environments or actions, or use fewer columns (screen= keeps the best)."
            )
        tails = [moments.equal_coefficients(moments.fit(columns)) for moments in self.moments]
        for position, linked in enumerate(self.linked):
            tails[position] = linked.second_look(columns, tails[position], self.alpha / len(tails))
        return bonferroni(tails)
