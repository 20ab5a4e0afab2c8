"""The models that :class:`ShiftRobustRegressor` averages. All see standardised X and y, as NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import eigh
from scipy.special import fdtrc
from scipy.stats import f_oneway

from pyro_invariance.evaluation.features import Curves, Lines, Waves
from pyro_invariance.stats.boosting import BoostedTrees

_GAMMAS = {Lines: (0.1, 1, 3, 10, 100, 1000), Curves: (0.1, 1, 3, 10, 100, 1000), Waves: (0.1, 1, 4, 30, 1000)}
_LINE_RIDGE = 0.1  # a tenth of one row: it only settles collinear columns
_DRIG_GAMMAS = (2, 6)
_TREES = 60
_RIDGES = 10.0 ** np.arange(-3, 4, 0.5)
_CHUNK_ROWS = 2**14
_MOST_SEARCHED = 30
"""Past this many predictors, no stable subset is sought."""


class Training:
    """Rows, and the sums over them that the candidates share.

    Parameters
    ----------
    codes : each row's environment
    anchors : continuous anchors, or None where the environments' indicators are the anchors
    """

    def __init__(self, X: np.ndarray, y: np.ndarray, codes: np.ndarray, anchors: np.ndarray | None) -> None:
        self.X, self.y, self.anchors, self.codes = X, y, anchors, np.unique(codes, return_inverse=True)[1]
        self._sums: dict[Lines, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        self._features: dict[Lines, np.ndarray] = {}

    def take(self, rows: np.ndarray) -> Training:
        return Training(
            self.X[rows], self.y[rows], self.codes[rows], None if self.anchors is None else self.anchors[rows]
        )

    @cached_property
    def by_class(self) -> dict[int, Training]:
        """Where y numbers classes: the rows with an indicator of each that occurs. Two classes need one."""
        present = np.unique(self.y).astype(int).tolist()
        indicators = {k: 1.0 * (self.y == k) for k in present[len(present) == 2 :]}
        by_class = {k: Training(self.X, y, self.codes, self.anchors) for k, y in indicators.items()}
        for rows in by_class.values():
            rows._features = self._features
        return by_class

    def chunks(self, features: Lines) -> Iterator[tuple[slice, np.ndarray]]:
        """Some rows at a time, with their features. Those of the first chunk are kept, since it is often all."""
        if features not in self._features:
            self._features[features] = features(self.X[:_CHUNK_ROWS])
        yield slice(_CHUNK_ROWS), self._features[features]
        for start in range(_CHUNK_ROWS, len(self.y), _CHUNK_ROWS):
            yield (rows := slice(start, start + _CHUNK_ROWS)), features(self.X[rows])

    @cached_property
    def basis(self) -> Any:
        """Orthonormal columns that span the anchors and the constant."""
        n = len(self.y)
        if self.anchors is None:
            return sparse.csr_array((np.bincount(self.codes)[self.codes] ** -0.5, self.codes, np.arange(n + 1)))
        columns, sizes, _ = np.linalg.svd(np.column_stack([np.ones(n), self.anchors]), full_matrices=False)
        return columns[:, sizes > 1e-6 * sizes[0]]

    def sums(self, features: Lines) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the features and then y: their means, their centred cross-products, and those of their projections."""
        if features not in self._sums:
            totals: Any = [0.0] * 3
            n = len(self.y)
            for rows, values in self.chunks(features):
                columns = np.column_stack([values, self.y[rows]])
                parts = columns.sum(0) / n, columns.T @ columns, self.basis[rows].T @ columns
                totals = [total + part for total, part in zip(totals, parts, strict=True)]
            means, gram, loadings = totals
            self._sums[features] = means, *(one - n * np.outer(means, means) for one in (gram, loadings.T @ loadings))
        return self._sums[features]

    @cached_property
    def second_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Of ``[X, 1, y]``: the mean over environments, and those of the environment in which X varies least."""
        columns, sizes = np.column_stack([self.X, np.ones(len(self.y)), self.y]), np.bincount(self.codes)
        means = np.column_stack([np.bincount(self.codes, column) for column in self.X.T]) / sizes[:, None]
        spreads = np.bincount(self.codes, np.square(self.X).sum(1)) / sizes - np.square(means).sum(1)
        calm = columns[self.codes == np.where(sizes >= np.median(sizes), spreads, np.inf).argmin()]
        return columns.T @ (columns / sizes[self.codes, None]) / len(sizes), calm.T @ calm / len(calm)


@dataclass(frozen=True)
class OnFeatures:
    """A fitted linear combination of features, with any trees on top."""

    features: Lines
    slopes: np.ndarray
    intercept: float
    trees: BoostedTrees | None = None

    def __call__(self, X: np.ndarray, features: np.ndarray | None = None) -> np.ndarray:
        prediction = (self.features(X) if features is None else features) @ self.slopes + self.intercept
        return prediction if self.trees is None else prediction + self.trees.predict(X)


class Recipe:
    """A way of fitting. The default mix is what is trusted before any environment has been held out."""

    features: Lines
    dropped: tuple[int, ...] = ()
    """Predictors that are left out."""

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def is_default(self) -> bool:
        return False

    @property
    def is_ordinary(self) -> bool:
        return False

    def fit(self, rows: Training) -> Any:
        """A function of X and, to save time, its ``features``."""
        raise NotImplementedError


@dataclass(frozen=True)
class Anchored(Recipe):
    """Anchor regression on features. Below a gamma of one it fits within environments, and above it across them."""

    features: Lines
    ridge: float
    gamma: float
    dropped: tuple[int, ...] = ()

    @property
    def is_default(self) -> bool:
        return type(self.features) is Lines and self.gamma < 1

    @property
    def is_ordinary(self) -> bool:
        return self.gamma == 1 and not self.dropped

    @property
    def name(self) -> str:
        if self.is_ordinary and type(self.features) is Lines:
            return "least squares"
        return f"{self.features.name}, " + ("stable predictors" if self.dropped else f"gamma {self.gamma:g}")

    def fit(self, rows: Training) -> OnFeatures:
        means, gram, explained = rows.sums(self.features)
        kept = np.flatnonzero(~np.isin(self.features.owner, self.dropped))
        form, slopes = gram + (self.gamma - 1) * explained, np.zeros(len(means) - 1)
        ridges = np.where(kept < rows.X.shape[1], _LINE_RIDGE, self.ridge)
        slopes[kept] = np.linalg.solve(form[np.ix_(kept, kept)] + np.diag(ridges), form[kept, -1])
        return OnFeatures(self.features, slopes, means[-1] - means[:-1] @ slopes)


@dataclass(frozen=True)
class AnchoredTrees(Recipe):
    """Boosted trees with the same loss, alone or on top of the linear fit."""

    features: Lines
    gamma: float
    on_line: bool
    seed: int

    @property
    def name(self) -> str:
        return f"{'linear and ' * self.on_line}trees, gamma {self.gamma:g}"

    @property
    def is_default(self) -> bool:
        return True

    @property
    def is_ordinary(self) -> bool:
        return self.gamma == 1

    def fit(self, rows: Training) -> OnFeatures:
        slopes = Anchored(self.features, 0.0, self.gamma).fit(rows).slopes * self.on_line
        residual, trees = rows.y - rows.X @ slopes, BoostedTrees("random")
        *_, rest = islice(trees.grow(rows.X, residual - residual.mean(), rows.basis, self.gamma, self.seed), _TREES)
        return OnFeatures(self.features, slopes, residual.mean() + rest.mean(), trees)


@dataclass(frozen=True)
class DRIG(Recipe):
    """Least ``risk in the calmest environment + gamma (mean risk - that risk)``, which also sees shifts of spread.

    After Shen, Bühlmann and Taeb (2023).
    """

    features: Lines
    gamma: float

    @property
    def name(self) -> str:
        return f"DRIG, gamma {self.gamma:g}"

    def fit(self, rows: Training) -> OnFeatures:
        mean, calm = rows.second_moments
        # Where no environment is calmer in every direction, the loss would have no minimum. Such directions are left.
        sizes, axes = eigh(mean - calm, mean + _LINE_RIDGE / len(rows.y) * np.eye(len(mean)))
        roots = np.linalg.inv(axes).T * np.sqrt(1 + (self.gamma - 1) * sizes.clip(min=0))
        *slopes, intercept = np.linalg.lstsq(roots[:-1].T, roots[-1])[0]
        return OnFeatures(self.features, np.array(slopes), intercept)


@dataclass(frozen=True)
class Controlled(Recipe):
    """The control function: X's deviation from what the anchors explain is a further regressor, and is then dropped.

    Its part that the anchors cannot move is a function of X, and stays.
    """

    features: Lines
    ridge: float

    @property
    def name(self) -> str:
        return f"{self.features.name}, control function"

    def fit(self, rows: Training) -> OnFeatures:
        (means, gram, explained), d, n = rows.sums(self.features), rows.X.shape[1], len(rows.y)
        shares, directions = eigh(explained[:d, :d], gram[:d, :d] + _LINE_RIDGE * np.eye(d))
        moved = directions[:, shares * n > 10 * rows.basis.shape[1]]  # as for a first-stage F above 10
        within = (gram - explained)[:, :d] @ moved
        form = gram - within @ np.linalg.pinv(moved.T @ within[:d], rtol=1e-9) @ within.T
        ridges = np.where(np.arange(len(form) - 1) < d, _LINE_RIDGE, self.ridge)
        slopes = np.linalg.solve(form[:-1, :-1] + np.diag(ridges), form[:-1, -1])
        return OnFeatures(self.features, slopes, means[-1] - means[:-1] @ slopes)


def candidates_for(rows: Training, folds: list[np.ndarray], seed: int) -> list[Recipe]:
    """The first is least squares."""
    lines, curves, waves = kinds = [kind(rows.X, seed) for kind in _GAMMAS]
    ridges = {features: _ridge(rows, features) for features in kinds}
    found: list[Recipe] = [Anchored(one, ridges[one], gamma) for one in kinds for gamma in _GAMMAS[type(one)]]
    found.insert(0, found.pop(1))
    found += [AnchoredTrees(lines, gamma, on_line, seed) for gamma, on_line in ((1, False), (0.1, False), (0.1, True))]
    found += [DRIG(lines, gamma) for gamma in _DRIG_GAMMAS]
    found += [Controlled(features, ridges[features]) for features in (lines, waves)]
    if len(folds) < 3:  # a fit to one environment is the same at every gamma, so none could be validated
        found = [candidate for candidate in found if candidate.is_ordinary]
    if dropped := _unstable_predictors([rows.take(fold) for fold in folds], curves):
        found += [Anchored(features, ridges[features], 1, dropped) for features in (lines, curves)]
    return found


def _ridge(rows: Training, features: Lines) -> float:
    """For the features beyond the lines, by generalised cross-validation."""
    (_, gram, _), d, n = rows.sums(features), rows.X.shape[1], len(rows.y)
    rest = gram[d:, d:] - gram[d:, :d] @ np.linalg.solve(gram[:d, :d] + _LINE_RIDGE * np.eye(d), gram[:d, d:])
    sizes, axes = np.linalg.eigh(rest[:-1, :-1])
    inverses = 1 / (sizes.clip(min=0) + _RIDGES[:, None])
    misfits = rest[-1, -1] - inverses * (1 + inverses * _RIDGES[:, None]) @ (axes.T @ rest[:-1, -1]) ** 2
    return float(_RIDGES[(misfits / (n - 1 - d - inverses @ sizes).clip(min=1) ** 2).argmin()])


def _unstable_predictors(groups: list[Training], features: Lines) -> tuple[int, ...]:
    """Those without which one additive regression fits all groups of environments, if with them it clearly does not.

    They are dropped one by one, by Chow's test. The residual must then also have one spread.
    """
    d, owner = groups[0].X.shape[1], np.r_[features.owner, -1]
    # The curves end where the bulk of the data does, so rows beyond would look like a change.
    groups = [group.take(((features.low <= group.X) & (features.high >= group.X)).all(1)) for group in groups]
    n = sum(len(group.y) for group in groups)
    if d > _MOST_SEARCHED or min(len(group.y) for group in groups) < 3 * len(owner):
        return ()
    columns = [np.column_stack([features(group.X), np.ones(len(group.y)), group.y]) for group in groups]
    grams = np.array([part.T @ part for part in columns])
    grams = np.concatenate([grams, grams.sum(0)[None]])

    def chow(dropped: tuple[int, ...]) -> tuple[float, float]:
        kept = np.flatnonzero(~np.isin(owner, dropped))
        slopes = np.linalg.solve(grams[:, kept[:, None], kept] + 1e-6 * np.eye(len(kept)), grams[:, kept, -1:])
        *own, pooled = grams[:, -1, -1] - (slopes * grams[:, kept, -1:]).sum((1, 2))
        df, spare = (len(groups) - 1) * len(kept), n - len(groups) * len(kept)
        statistic = (pooled - sum(own)) / df / (max(sum(own), 1e-12) / spare)
        return (statistic - 1) * df, float(fdtrc(df, spare, max(statistic, 0)))

    dropped: tuple[int, ...] = ()
    if chow(dropped)[1] > 1e-4:
        return dropped
    while len(dropped) < d - 1:
        dropped = min(((*dropped, j) for j in range(d) if j not in dropped), key=chow)
        if chow(dropped)[1] > 0.01:
            kept = np.flatnonzero(~np.isin(owner, dropped))
            slopes = np.linalg.lstsq(grams[-1][np.ix_(kept, kept)], grams[-1][kept, -1])[0]
            spreads = [abs(part[:, -1] - part[:, kept] @ slopes) for part in columns]
            return dropped if f_oneway(*spreads).pvalue > 0.001 else ()
    return ()


def held_out_predictions(candidates: list[Recipe], rows: Training, held: np.ndarray) -> np.ndarray:
    """With the candidates along the last axis, after fitting to the other rows."""
    training, X = rows.take(~held), rows.X[held]
    features = {kind: kind(X) for kind in {candidate.features for candidate in candidates}}
    return np.stack([candidate.fit(training)(X, features[candidate.features]) for candidate in candidates], -1)
