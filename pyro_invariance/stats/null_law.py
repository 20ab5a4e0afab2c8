"""Null laws of ``|left' right|^2``, the squared cross-product of two sets of centred features."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from scipy.special import chdtrc
from torch import Tensor

from pyro_invariance.inputs.seeding import permutations


@dataclass(frozen=True)
class InvarianceTest:
    """The outcome of a test whose null hypothesis is invariance. Large statistics speak against it."""

    statistic: float
    p_value: float


@dataclass(frozen=True)
class FeatureMoments:
    """What the null law needs to know of the Gram matrix G of centred features."""

    n: int
    trace: float
    trace_of_square: float
    trace_of_cube: float
    diagonal_squares: float

    @classmethod
    def from_raw_sums(cls, gram: Tensor) -> FeatureMoments:
        """From the Gram matrix of the columns ``[1, |f|^2, f]``, where the features f are not centred."""
        n, mean = gram[0, 0], gram[0, 2:] / gram[0, 0]
        squared_distance = torch.cat([(mean @ mean)[None], mean.new_ones(1), -2 * mean])  # |f - mean|^2
        scatter = gram[2:, 2:] - n * mean.outer(mean)
        square = scatter @ scatter
        traces = [scatter.trace(), square.trace(), (square * scatter).sum()]
        return cls(int(n), *torch.stack([*traces, squared_distance @ gram @ squared_distance]).tolist())

    @property
    def spectral_spread(self) -> float:
        return (self.n - 1) * self.trace_of_square - self.trace**2

    @property
    def diagonal_spread(self) -> float:
        n = self.n
        return n * (n + 1) * self.diagonal_squares - (n - 1) * (self.trace**2 + 2 * self.trace_of_square)


@dataclass(frozen=True)
class NullLaw:
    """A shifted gamma law, fitted by three moments."""

    mean: float
    variance: float
    skewness: float
    lumpy: bool = False
    """A few rows carry the statistic (rare values on both sides), so no smooth law fits it."""

    @classmethod
    def under_permutation(cls, left: FeatureMoments, right: FeatureMoments) -> NullLaw:
        """Exact mean and variance over all pairings of the rows, and the large-sample skewness.

        Exact moments are what keeps the level under ties and rare categories.
        """
        n = left.n
        spectral = 2 * left.spectral_spread * right.spectral_spread / ((n - 1) ** 2 * (n + 1) * (n - 2))
        diagonal = left.diagonal_spread * right.diagonal_spread / ((n + 1) * n * (n - 1) * (n - 2) * (n - 3))
        if min(left.trace, right.trace) <= 1e-12 * n:
            return cls(0.0, 0.0, 0.0)  # one side is constant
        return cls(
            left.trace * right.trace / (n - 1),
            spectral + diagonal,
            _skewness(left.trace_of_square * right.trace_of_square, left.trace_of_cube * right.trace_of_cube),
            lumpy=diagonal > spectral / 4,
        )

    def p_value(self, statistic: float) -> float:
        if self.variance <= 1e-12 * self.mean**2 or self.mean <= 0:
            return 1.0  # every pairing gives the same statistic
        deviation = math.sqrt(self.variance)
        # A weighted sum of chi-squares is at least as skewed as the gamma law with its mean and variance.
        df = 8 / max(self.skewness, 2 * deviation / self.mean) ** 2
        return float(chdtrc(df, max(0.0, df + (statistic - self.mean) / deviation * math.sqrt(2 * df))))


def cross_product_and_law(chunks: Iterable[tuple[Tensor, Tensor]]) -> tuple[float, NullLaw]:
    """The statistic and its law under independence, in one pass over chunks of uncentred features."""
    left_gram: Any = 0
    right_gram: Any = 0
    cross: Any = 0
    for features in chunks:
        left, right = (torch.cat([torch.ones_like(f.T[:1]), f.T.square().sum(0, True), f.T]) for f in features)
        left_gram, right_gram, cross = (
            left_gram + left @ left.T,
            right_gram + right @ right.T,
            cross + left @ right.T,
        )
    statistic = (cross[2:, 2:] - cross[2:, 0].outer(cross[0, 2:]) / cross[0, 0]).square().sum()
    law = NullLaw.under_permutation(FeatureMoments.from_raw_sums(left_gram), FeatureMoments.from_raw_sums(right_gram))
    return float(statistic), law


def studentised_product_and_law(left: Tensor, right: Tensor, leverage: Tensor) -> tuple[float, NullLaw]:
    """A statistic and its law when each row's outer product has mean zero, whatever its own covariance.

    Both sides are residuals of a regression with the given ``leverage`` (n, 1). Moments that vary more than
    they would under independence are weighted down, or their noise would drown the others.
    """
    n, width = len(left), left.shape[1] * right.shape[1]
    step = max(1, 2**20 // width)
    # The regression shrinks each row by its leverage, as in the HC2 covariance.
    chunks = list(zip((left * (1 - leverage).clamp(min=1e-6).rsqrt()).split(step), right.split(step), strict=True))

    def products() -> Iterable[Tensor]:
        return ((some[:, :, None] * other[:, None, :]).flatten(1) for some, other in chunks)

    usual = torch.linalg.eigvalsh(left.T @ left)[-1] * torch.linalg.eigvalsh(right.T @ right)[-1] / n
    if usual <= 1e-12 * n:
        return 0.0, NullLaw(0.0, 0.0, 0.0)
    variances, directions = torch.linalg.eigh(sum(rows.T @ rows for rows in products()))
    weights = (1 + variances / usual).reciprocal()
    directions = directions * weights.sqrt()
    spectrum = variances * weights
    # Moments over random signs of the rows: a row paired with itself adds to the mean only.
    squares, cubes = float(spectrum.square().sum()), float(spectrum.pow(3).sum())
    for rows in products():
        energy = (rows @ directions).square_()
        lengths = energy.sum(1)
        squares -= float(lengths @ lengths)
        cubes -= float(lengths @ (3 * energy @ spectrum - 2 * lengths.square()))
    statistic = float(((left.T @ right).flatten() @ directions).square().sum())
    return statistic, NullLaw(float(spectrum.sum()), 2 * squares, _skewness(squares, cubes))


def _skewness(sum_of_squares: float, sum_of_cubes: float) -> float:
    """Of a sum of chi-squares, from the power sums of its weights."""
    return 8 * sum_of_cubes / (2 * sum_of_squares) ** 1.5 if sum_of_squares > 0 else 0.0


def permutation_test(statistic: Callable[[Tensor], Tensor], rows: Tensor, count: int, seed: int = 0) -> InvarianceTest:
    """Rank ``statistic(rows)`` among its values on shuffled rows."""
    observed = statistic(rows)
    shuffled = torch.stack([statistic(rows[order]) for order in permutations(len(rows), count, seed, rows.device)])
    # Pairings that tie with the observed one count against rejection, however they were rounded.
    reached = int((shuffled >= observed - 1e-9 * observed.abs()).sum())
    return InvarianceTest(float(observed), (1 + reached) / (1 + count))
