"""Boosted trees for the loss ``|r|^2 + (gamma - 1) |P r|^2``, where P projects the residual on given columns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

_LEAF_RIDGE = 10.0
"""In rows. It keeps a leaf with few of them near zero."""
_SEARCHED_ROWS = 3000
"""A tree's splits come from so many rows, or a twentieth of them if that is more. Its values come from all."""
_LEARNING_RATES = {"random": 0.2, "best": 0.3}
_SHAPES: dict[str, dict[str, Any]] = {
    "random": {"splitter": "random", "max_leaf_nodes": 32},  # smoother, which extrapolates better
    "best": {"splitter": "best", "max_leaf_nodes": 8},  # sharper, for a function with steps
}


class BoostedTrees:
    """Each tree takes its splits from the gradient, and its values from an exact step.

    A gamma of zero profiles the columns out, and a large one keeps the residual uncorrelated with them.
    """

    def __init__(self, splits: str) -> None:
        self.splits = splits
        self.trees: list[tuple[Any, np.ndarray]] = []

    def grow(self, X: np.ndarray, y: np.ndarray, basis: Any, gamma: float, seed: int) -> Iterator[np.ndarray]:
        """Add one tree at each step, and yield the residual. ``basis`` has orthonormal columns, and may be sparse."""
        from sklearn import config_context
        from sklearn.tree import DecisionTreeRegressor  # slow to import, and needed only here

        # Random choices are made in an order that the data fix, so that the order given does not matter.
        self.columns, order = np.argsort(np.square(X).T @ np.square(y), kind="stable"), in_fixed_order(X, y)
        X, residual, n = self._prepared(X), y.copy(), len(y)
        rng, shape = np.random.default_rng(seed), _SHAPES[self.splits]
        tree = DecisionTreeRegressor(min_samples_leaf=5, random_state=np.random.RandomState(seed), **shape)
        searched, ones, starts = min(max(_SEARCHED_ROWS, n // 20), 2 * n // 3), np.ones(n), np.arange(n + 1)
        across = basis.T
        while True:
            gradient = residual if gamma == 1 else residual + (gamma - 1) * (basis @ (across @ residual))
            rows = order[rng.choice(n, searched, replace=False, shuffle=False)]
            with config_context(skip_parameter_validation=True):
                # Rounding makes equally good splits tie exactly, so that the same one is always taken.
                nodes = tree.fit(X[rows], np.round(gradient[rows] * 2**16) / 2**16, check_input=False).tree_
            leaves = nodes.apply(X)
            curvature = np.diag(np.bincount(leaves, minlength=nodes.node_count) + _LEAF_RIDGE)
            if gamma != 1:
                loadings = across @ sparse.csr_array((ones, leaves, starts), (n, nodes.node_count))
                loadings = loadings.toarray() if sparse.issparse(loadings) else loadings
                curvature += (gamma - 1) * (loadings.T @ loadings)
            step = np.linalg.solve(curvature, np.bincount(leaves, gradient, nodes.node_count))
            values = _LEARNING_RATES[self.splits] * step
            residual -= values[leaves]
            self.trees.append((nodes, values))
            yield residual

    def _prepared(self, X: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(X[:, self.columns], dtype=np.float32)

    def predict(self, X: np.ndarray, start: int = 0) -> np.ndarray:
        """The sum of the trees from the one numbered ``start``."""
        X = self._prepared(X)
        return sum((values[nodes.apply(X)] for nodes, values in self.trees[start:]), np.zeros(len(X)))


def in_fixed_order(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Row numbers in an order that depends on neither the rows' nor the columns' own, for standardised values."""
    return np.lexsort((X.sum(1).round(6), y.round(6)))
