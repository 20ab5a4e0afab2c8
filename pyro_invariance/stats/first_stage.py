"""What the instruments and the other columns leave unexplained of a predictor: its control variable."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_invariance.stats.evidence import Evidence
from pyro_invariance.stats.groups import group_sums
from pyro_invariance.stats.splines import SmoothCurves

Transform = Callable[[Tensor], Tensor]

_MOST_SPLINES, _FEWEST_SPLINES = 36, 8
_ALL_SPLINES = 128
"""Shared among the columns, since the cost grows with the square of their number."""


class AdditiveCurves:
    """For each column with over three values, a group of centred curves."""

    def __init__(self, columns: Tensor) -> None:
        size = min(_MOST_SPLINES, max(_FEWEST_SPLINES, _ALL_SPLINES // max(1, columns.shape[1])))
        found = ((position, SmoothCurves.of(column, size)) for position, column in enumerate(columns.T))
        self.curves = [(j, curves, curves(columns[:, j]).mean(0)) for j, curves in found if curves]

    def __call__(self, columns: Tensor) -> list[Tensor]:
        return [curves(columns[:, position]) - centre for position, curves, centre in self.curves]


class Explaining(NamedTuple):
    """What a first stage draws on. The features are centred, and in groups."""

    of_instruments: list[Tensor]
    of_others: list[Tensor]
    labels: list[tuple[Tensor, int]]
    """Instruments with too many categories for features: their numbers (n, 1), and how many there are."""


class FirstStage:
    """``column = mean + scale * V``, by Bayesian regression.

    The mean is a sum of functions of the instruments and of other columns, which may also scale the instruments'
    effect. The logarithm of the scale is a function of the instruments and of the other columns' first group.
    """

    def __init__(self, column: Tensor, given: Explaining) -> None:
        fit = Evidence.of([*given.of_instruments, *given.of_others], column)
        self.effect_slopes = fit.mean[: sum(group.shape[1] for group in given.of_instruments)]
        self.by_category: list[Tensor] = []
        rest = column - torch.cat([*given.of_instruments, *given.of_others], 1) @ fit.mean
        for codes, count in given.labels:
            self.by_category.append(_random_effects(rest, codes, count))
            rest = rest - self.by_category[-1][codes[:, 0].long()]
        groups = self._groups(given)
        if given.of_others:
            fit = Evidence.of([group - group.mean(0) for group in groups], column - self._of_categories(given))
        self.slopes, self.centre = fit.mean, column.new_zeros(())
        groups = self._scale_groups(given)
        self.scale_slopes = torch.zeros_like(torch.cat(groups, 1)[0])
        self.centre = self(column, given).mean()
        for _ in range(3):
            # Softened, or the few values near zero would decide the fit. The next round makes up for that.
            squares = self(column, given).square()
            sizes = (squares + squares.mean() / 10 + 1e-20).log() / 2
            self.scale_slopes += Evidence.of(groups, sizes - sizes.mean()).mean

    def __call__(self, column: Tensor, given: Explaining) -> Tensor:
        """V, up to a factor."""
        mean = torch.cat(self._groups(given), 1) @ self.slopes + self._of_categories(given) + self.centre
        return (column - mean) / (torch.cat(self._scale_groups(given), 1) @ self.scale_slopes).exp()

    def effect(self, given: Explaining) -> Tensor:
        """Of the instruments on the mean."""
        return torch.cat(given.of_instruments, 1) @ self.effect_slopes + self._of_categories(given)

    def _of_categories(self, given: Explaining) -> Tensor | float:
        return sum(means[codes[:, 0].long()] for means, (codes, _) in zip(self.by_category, given.labels, strict=True))

    def _groups(self, given: Explaining) -> list[Tensor]:
        effect = self.effect(given)[:, None]
        return [*given.of_instruments, *given.of_others, *(effect * group for group in given.of_others)]

    def _scale_groups(self, given: Explaining) -> list[Tensor]:
        return [*given.of_instruments, *given.of_others[:1]]


def _random_effects(values: Tensor, codes: Tensor, count: int) -> Tensor:
    """Each category's mean, shrunk as the analysis of variance suggests."""
    sizes, sums = group_sums(torch.stack([torch.ones_like(values), values], 1), codes, count).T
    between, present = (sums.square() / sizes.clamp(min=1)).sum(), sizes.count_nonzero()
    noise = (values @ values - between) / (len(values) - present).clamp(min=1)
    variance = ((between - present * noise) / len(values)).clamp(min=0)
    return variance * sums / (variance * sizes + noise + 1e-20)


def unskewing(column: Tensor) -> Transform | None:
    """The shifted logarithm that makes a standardised column most normal, if that gains much."""
    if abs(skewness := float(column.pow(3).mean())) < 1:
        return None
    edge = column.min() if skewness > 0 else column.max()
    widths = column.new_tensor([0.03, 0.1, 0.3, 1.0])
    scaled = (column - edge)[:, None] / widths
    # Minus the normal log-likelihood per row, with the map's Jacobian, beside that of the column itself.
    costs = (scaled.asinh().std(0) * widths).log() + scaled.square().log1p().mean(0) / 2
    width = widths[costs.argmin()]
    return (lambda values: ((values - edge) / width).asinh()) if costs.min() < -0.1 else None
