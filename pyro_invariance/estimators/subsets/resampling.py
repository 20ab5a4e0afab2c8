"""The test of Saengkyongam et al.: resample the log as if actions were uniform, then compare ranks."""

from __future__ import annotations

import numpy as np
from scipy import stats
from torch import Tensor

from pyro_invariance.estimators.subsets.bandit import Log, standard_features
from pyro_invariance.estimators.subsets.tails import bonferroni, log_chi2_tail

_TRIALS, _SIZES = 10, 20
_LEAST_MEAN_P = 0.23  # the 0.001 quantile of a mean of ten uniform p-values


class Resampling:
    """One resample serves all sets, so that their p-values can be compared."""

    def __init__(self, design: Tensor, log: Log, seed: int) -> None:
        self.features = standard_features(design).cpu().numpy()
        self.actions, self.environments, self.rewards, self.propensities = (
            column.cpu().numpy()
            for column in (log.actions.codes, log.environments.codes, log.rewards, log.propensities)
        )
        self.rng = np.random.default_rng(seed)
        n, order = len(design), self._order()
        size = self._size()
        own = [order[self.environments[order] == environment] for environment in range(len(log.environments))]
        rows = np.concatenate([part[: size * len(part) // n] for part in own])
        by_action = (rows[self.actions[rows] == action] for action in range(len(log.actions)))
        self.samples = [part for part in by_action if len(np.unique(self.environments[part])) > 1]
        if not self.samples:
            raise ValueError(
                f"Too few rows: in a resample of {size}, no action occurs in two environments. Merge environments, "
                'or pass test="doubly_robust", which uses all rows.'
            )

    def _order(self) -> np.ndarray:
        """Rows as they are drawn one at a time, without replacement and with weights 1 / propensity."""
        return np.argsort(self.rng.exponential(size=len(self.rewards)) * self.propensities)

    def _size(self) -> int:
        """The authors' rule: grow the resample from n^0.6 for as long as its actions look independent of X."""
        n = len(self.rewards)
        sizes = np.linspace(n**0.6, n, _SIZES).astype(int).tolist()
        for last, size in zip([sizes[0], *sizes], sizes, strict=False):
            draws = (self._order()[:size] for _ in range(_TRIALS))
            tails = [bonferroni(_equal_ranks(self.features[rows, 1:].T, self.actions[rows])) for rows in draws]
            if np.exp(tails).mean() <= _LEAST_MEAN_P:
                return last
        return n

    def test(self, columns: Tensor) -> np.ndarray:
        """Log p-values of: for each action, the residuals of pooled least squares rank alike in all environments."""
        tails, index = [], np.pad(columns.cpu().numpy() + 1, ((0, 0), (1, 0)))
        for rows in self.samples:
            features, rewards = self.features[rows], self.rewards[rows] - self.rewards[rows].mean()
            fitted = [features[:, own] @ np.linalg.lstsq(features[:, own], rewards)[0] for own in index]
            # Rounded, so that equal residuals tie.
            residuals = ((rewards - np.array(fitted)) / (rewards.std() or 1)).round(10)
            tails.append(_equal_ranks(residuals, self.environments[rows]))
        return bonferroni(tails)


def _equal_ranks(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Kruskal and Wallis's test of each row of values. For two groups it is the two-sided rank-sum test."""
    indicators = groups[:, None] == np.unique(groups)
    ranks = stats.rankdata(values, axis=1) - (len(groups) + 1) / 2
    between = ((ranks @ indicators) ** 2 / indicators.sum(0)).sum(1)
    return log_chi2_tail((len(groups) - 1) * between / np.maximum((ranks**2).sum(1), 0.25), indicators.shape[1] - 1)
