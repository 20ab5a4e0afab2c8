"""Null laws of ``|left' right|^2``, the squared cross-product of two sets of centred features."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from scipy.special import chdtrc
from torch import Tensor

from pyro_invariance.inputs.seeding import permutations
from pyro_invariance.inputs.streams import Stream
from pyro_invariance.rows.chunks import chunk_rows, in_steps
from pyro_invariance.rows.lazy import Matrix, n_rows, rowwise, total
from pyro_invariance.stats.groups import cluster_sums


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

    @classmethod
    def from_gram(cls, gram: Tensor) -> FeatureMoments:
        """From G itself. Its cube only shapes the tail, so single precision serves for that."""
        diagonal, cells, rounded = gram.diagonal(), gram.flatten(), gram.float()
        cube = (rounded @ rounded).mul_(rounded).sum()
        return cls(len(gram), *torch.stack([diagonal.sum(), cells @ cells, cube, diagonal @ diagonal]).tolist())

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


def with_lengths(features: Tensor) -> Tensor:
    """``[1, |f|^2, f]`` for each row f, transposed. Sums of their products allow centring afterwards."""
    return torch.cat([torch.ones_like(features.T[:1]), features.T.square().sum(0, True), features.T])


def raw_sums(*sides: Tensor) -> Tensor:
    rows = torch.cat([with_lengths(side) for side in sides])
    return rows @ rows.T


def cross_product_and_law(sums: Tensor, width: int) -> tuple[float, NullLaw]:
    """The statistic and its law under independence, from :func:`raw_sums` with ``width`` features on the left."""
    left, right = slice(width + 2), slice(width + 2, None)
    both = sums[left, right]
    statistic = (both[2:, 2:] - both[2:, 0].outer(both[0, 2:]) / both[0, 0]).square().sum()
    moments = (FeatureMoments.from_raw_sums(sums[side, side]) for side in (left, right))
    return float(statistic), NullLaw.under_permutation(*moments)


def studentised_product_and_law(
    left: Matrix, right: Matrix, leverage: Matrix, clusters: Stream | None = None
) -> tuple[float, NullLaw]:
    """A statistic and its law when each row's outer product has mean zero, whatever its own covariance.

    Both sides are residuals of a regression with the given ``leverage`` (n, 1). Moments that vary more than
    they would under independence are weighted down, or their noise would hide the others. With ``clusters``,
    the sum of a cluster's outer products takes the place of a row's.
    """
    n, width = n_rows(left), left.shape[1] * right.shape[1]
    # The regression shrinks each row by its leverage, as in the HC2 covariance.
    stretched = rowwise(lambda rows, own: rows * (1 - own).clamp(min=1e-6).rsqrt(), left, leverage)
    products = None
    if clusters is not None:
        products = cluster_sums(outer_products, clusters, stretched, right)
    elif isinstance(right, Tensor) and n < width:
        products = outer_products(stretched, right)

    def over_products(function: Callable[[Tensor], Tensor]) -> Tensor:
        # These sums only shape the null law, so each few rows may be multiplied in float32.
        def of_few(some: Tensor, other: Tensor) -> Tensor:
            return function(outer_products(some.float(), other.float())).double()

        if products is not None:
            return function(products.float()).double()
        return total(in_steps(of_few, 8 * chunk_rows(width, left.device)), stretched, right)

    def plain_sums(some: Tensor, other: Tensor) -> Tensor:
        return torch.cat([(some.T @ some).flatten(), (other.T @ other).flatten(), (some.T @ other).flatten()])

    widths = left.shape[1], right.shape[1]
    *grams, moments = total(plain_sums, left, right).split([widths[0] ** 2, widths[1] ** 2, width])
    usual = math.prod(torch.linalg.eigvalsh(gram.view(k, k))[-1] for gram, k in zip(grams, widths, strict=True)) / n
    if usual <= 1e-12 * n:
        return 0.0, NullLaw(0.0, 0.0, 0.0)
    if products is not None and len(products) < width:  # their own Gram matrix is smaller, with the same spectrum
        variances, axes = torch.linalg.eigh(products @ products.T)
        directions = products.T @ axes * variances.clamp(min=1e-12 * usual).rsqrt()
    else:
        variances, directions = torch.linalg.eigh(over_products(lambda rows: rows.T @ rows))
    weights = (1 + variances / usual).reciprocal()
    directions = directions * weights.sqrt()
    spectrum, rounded = variances * weights, directions.float()

    def own_pairs(rows: Tensor) -> Tensor:
        energy = (rounded.T @ rows.T).square_()
        lengths, weighted = energy.sum(0).double(), (spectrum.float() @ energy).double()
        return torch.stack([lengths @ lengths, lengths @ (3 * weighted - 2 * lengths.square())])

    # Moments over random signs of the rows: a row paired with itself adds to the mean only.
    squares, cubes = (torch.stack([spectrum.square().sum(), spectrum.pow(3).sum()]) - over_products(own_pairs)).tolist()
    statistic = float((moments @ directions).square().sum())
    return statistic, NullLaw(float(spectrum.sum()), 2 * squares, _skewness(squares, cubes))


def outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Of each pair of rows, flattened. Features are stored column by column, and so is the result."""
    return (left.T.contiguous()[:, None] * right.T.contiguous()).flatten(end_dim=1).T


def _skewness(sum_of_squares: float, sum_of_cubes: float) -> float:
    """Of a sum of chi-squares, from the power sums of its weights."""
    return 8 * sum_of_cubes / (2 * sum_of_squares) ** 1.5 if sum_of_squares > 0 else 0.0


def permutation_test(statistic: Callable[[Tensor], Tensor], rows: Tensor, count: int, seed: int = 0) -> InvarianceTest:
    """Rank ``statistic(rows)`` among its values on shuffled rows."""
    observed = statistic(rows)
    # Filled in place: small results that were kept between the large shuffles would stop the heap from being reused.
    shuffled = observed.new_empty(count)
    for number, order in enumerate(permutations(len(rows), count, seed, rows.device)):
        shuffled[number] = statistic(rows[order])
    # Pairings that tie with the observed one count against rejection, however they were rounded.
    reached = int((shuffled >= observed - 1e-9 * observed.abs()).sum())
    return InvarianceTest(float(observed), (1 + reached) / (1 + count))
