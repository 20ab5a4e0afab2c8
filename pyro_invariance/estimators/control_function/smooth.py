"""The regression of y on smooth features of X and of the control variables, with priors chosen by the evidence."""

from __future__ import annotations

from itertools import combinations

import torch
from torch import Tensor

from pyro_invariance.estimators.control_function.variables import ControlVariables
from pyro_invariance.stats.evidence import Evidence, owners
from pyro_invariance.stats.first_stage import AdditiveCurves
from pyro_invariance.stats.groups import group_sums

_BANDS = (3, 8, 16)
"""Where a column's curves are split by roughness. Each band has its own variance, so the data choose the smoothness."""
_INTERACTIONS = 240
"""The features that curves with varying slopes may take in all."""
_MOST_PRODUCTS = 64  # past it, products of columns would outnumber the curves
_LINE_VARIANCE = 100.0  # in standard units: so wide that lines are not shrunk
_ROUNDS = 20


class FunctionFeatures:
    """Groups of features of standardised columns: lines, curves and, for few columns, their products."""

    def __init__(self, X: Tensor) -> None:
        self.curves, d = AdditiveCurves(X), X.shape[1]
        self.pairs = list(combinations(range(d), 2)) if d * (d - 1) // 2 <= _MOST_PRODUCTS else []
        # Each curve may have a slope in any one or two other columns, while enough features are left for each.
        self.varying: list[tuple[int, list[int]]] = []
        for order in (1, 2) if self.pairs else ():
            more = [
                (number, list(factors))
                for number, (own, _, _) in enumerate(self.curves.curves)
                for factors in combinations(sorted(set(range(d)) - {own}), order)
            ]
            self.varying += more * (10 * len(self.varying + more) <= _INTERACTIONS)

    def __call__(self, X: Tensor) -> list[Tensor]:
        curves, size = self.curves(X), _INTERACTIONS // max(1, len(self.varying))
        bands = [band for one in curves for band in one.tensor_split(_BANDS, 1) if band.shape[1]]
        products = [torch.stack([X[:, j] * X[:, k] for j, k in self.pairs], 1)] if self.pairs else []
        varying = [X[:, factors].prod(1, keepdim=True) * curves[number][:, :size] for number, factors in self.varying]
        return [X, *bands, *products, *varying]


def confounding_features(X: Tensor, V: Tensor, curves_of_x: list[Tensor]) -> list[Tensor]:
    """Groups whose mean over V is zero at any X: lines and curves in V, and slopes in V that vary with X."""
    if not V.shape[1]:
        return []
    curves = [one[:, :8] for one in AdditiveCurves(V)(V)]
    groups = [V, *curves]
    if X.shape[1] * V.shape[1] <= _MOST_PRODUCTS:
        groups.append(_products(V, X))
    if curves_of_x and curves and len(curves_of_x) * V.shape[1] <= 4:
        of_x, of_v = (torch.cat([one[:, :size] for one in some], 1) for some, size in ((curves_of_x, 6), (curves, 3)))
        groups += [_products(V, of_x), _products(of_v, X), _products(of_v, of_x)][: 3 if X.shape[1] == 1 else 1]
    return groups


def _products(left: Tensor, right: Tensor) -> Tensor:
    return (left[:, :, None] * right[:, None]).flatten(1)


class SmoothFunction:
    """``f(X)`` in ``y = f(X) + g(X, V) + noise``, with the law of its error. It keeps no rows."""

    def __init__(self, features: FunctionFeatures, slopes: Tensor, intercept: Tensor, covariance: Tensor) -> None:
        self.features, self.slopes, self.intercept, self.covariance = features, slopes, intercept, covariance

    def design(self, X: Tensor) -> Tensor:
        return torch.cat(self.features(X), 1)

    def __call__(self, X: Tensor) -> Tensor:
        return self.design(X) @ self.slopes + self.intercept


class SmoothFit:
    """The regression, with what other learners need of its rows.

    Attributes
    ----------
    function : SmoothFunction
    confounding : the fitted g of each row
    nuisance : the features of g that the evidence kept
    held_out : each row's residual from the fit to the other rows
    ordinary : the residual of a fit that ignores V
    """

    def __init__(self, X: Tensor, y: Tensor, variables: ControlVariables) -> None:
        features = FunctionFeatures(X)
        own, others = features(X), confounding_features(X, variables.values, features.curves(X))
        columns, owner = torch.cat([*own, *others, y[:, None]], 1), owners([*own, *others])
        means, width = columns.mean(0), sum(group.shape[1] for group in own)
        columns = columns - means
        sums, design = columns.T @ columns, columns[:, :-1]

        # Each group starts by explaining a tenth of y. The lines of X and of V are never shrunk.
        sizes = group_sums(sums.diagonal()[:-1], owner, len(own) + len(others)) / len(y)
        is_free = torch.ones_like(sizes, dtype=torch.bool)
        is_free[0] = is_free[len(own) % len(sizes)] = False
        variances = (0.1 / sizes.clamp(min=1e-6)).where(is_free, _LINE_VARIANCE)
        evidence = Evidence.from_sums(sums, len(y), owner, variances, is_free, 0.1, _ROUNDS)
        ridge = evidence.noise / evidence.variances[owner] + 1e-11 * sums.diagonal()[:-1]
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(sums[:-1, :-1] + ridge.diag()))
        slopes, influence = inverse @ sums[:-1, -1], design @ inverse

        residual = columns[:, -1] - design @ slopes
        self.held_out = residual / (1 - 1 / len(y) - (influence * design).sum(1)).clamp(min=0.05)
        self.confounding = (design[:, width:] + means[width:-1]) @ slopes[width:]
        is_kept = (evidence.determined > 0.5)[owner[width:]]
        self.nuisance = (design[:, width:] + means[width:-1])[:, is_kept]
        ordinary = torch.linalg.solve(sums[:width, :width] + ridge[:width].diag(), sums[:width, -1])
        self.ordinary = columns[:, -1] - design[:, :width] @ ordinary

        # A row moves the fit through its own noise, and through the first stage. The prior adds its possible bias.
        terms = influence[:, :width] * self.held_out[:, None]
        if variables.explaining is not None:
            explained = influence[:, :width] - variables.explaining.remove(influence[:, :width])
            terms = terms + explained * (self.confounding - self.confounding.mean())[:, None]
        covariance = terms.T @ terms + evidence.noise * (inverse[:width] * ridge) @ inverse[:, :width]
        self.function = SmoothFunction(features, slopes[:width], means[-1] - means[:-1] @ slopes, covariance)
