"""Invariance as independence of the residual and the instruments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.settings import require_choice, require_count, require_number
from pyro_invariance.inputs.streams import MOST_HELD_ROWS, Stream
from pyro_invariance.penalties.base import BoundPenalty
from pyro_invariance.penalties.features import (
    BoundFeatures,
    FeaturePenalty,
)
from pyro_invariance.penalties.groups import BoundGroups
from pyro_invariance.penalties.kernels import KERNELS, bandwidth_pair
from pyro_invariance.penalties.landmarks import stream_features
from pyro_invariance.penalties.residual_kernel import (
    BumpProduct,
    bumps,
    lattice,
    robust_standardise,
    whitening,
)
from pyro_invariance.rows.chunks import chunk_rows, in_steps
from pyro_invariance.rows.lazy import Matrix, n_rows, rowwise, total
from pyro_invariance.stats.groups import Indicators, count_categories, group_shares
from pyro_invariance.stats.null_law import InvarianceTest, cross_product_and_law, raw_sums, studentised_product_and_law
from pyro_invariance.stats.projection import centred, cross, orthonormal_basis, project_out, require_free_instruments

_WIDEN = 1.5
_RIDGE = 0.01


class HSICPenalty(FeaturePenalty):
    """The Hilbert-Schmidt independence criterion of the residual and the instruments, in linear time.

    It sees any dependence, such as an instrument that only changes the spread, and so can identify more
    coefficients than there are instruments (Saengkyongam, Henckel, Pfister and Peters, 2022).

    With features Phi of the residual's Gaussian kernel and Psi of the instruments' kernel, plain HSIC is
    ``|C|^2`` for their covariance C. By default both sets of features are first whitened, with a small
    ridge. That weights the moments efficiently and puts n times the penalty on a chi-square scale.

    The test's null hypothesis is independence. With controls it is independence given the controls:
    smooth functions of the controls are regressed out of both sets of features, and the null law allows
    the spread of either side to depend on them.

    Parameters
    ----------
    kernel : "auto", "gaussian" or "discrete"
        The kernel of numeric instruments; "auto" is Gaussian unless a column has two values. Labels always
        take the discrete kernel, and mixed columns the product.
    bandwidth : pair, optional
        Fixed bandwidths of the residual and the instruments, in their own units; either may be None.
    whiten : bool
        False gives plain HSIC, with median-rule bandwidths.
    unbiased : bool
        Return the U-statistic, for minibatches. It has mean zero under invariance and can be negative.
    max_rank : int
        The most features of the instruments. Reaching it costs power, never validity. Without controls, a lone
        label column keeps all its categories, however many.

    Examples
    --------
    >>> generator = torch.Generator().manual_seed(0)
    >>> a, noise = torch.randn(2, 500, generator=generator)
    >>> bound = HSICPenalty().bind(a)
    >>> bound.test(a * noise).p_value < 0.001 < bound.test(noise).p_value
    True
    """

    def __init__(
        self,
        *,
        kernel: str = "auto",
        bandwidth: Any = None,
        whiten: bool = True,
        unbiased: bool = False,
        max_rank: int = 128,
    ) -> None:
        super().__init__(unbiased)
        require_choice("kernel", kernel, KERNELS)
        self.kernel = kernel
        self.bandwidth = bandwidth_pair(bandwidth)
        self.whiten = whiten
        self.max_rank = require_count("max_rank", max_rank)

    def _bind(self, instruments: Stream, controls: Stream | None, scale: float | None) -> _BoundHSIC:
        if self.bandwidth[0] is not None:
            scale = require_number("bandwidth", self.bandwidth[0]) / lattice(self.whiten)[0]
        if (count := count_categories(instruments.sample)) > self.max_rank and controls is None:
            shares = group_shares(instruments.values, count)
            scales = (shares + _RIDGE * shares.max()).rsqrt() if self.whiten else torch.ones_like(shares)
            return _GroupedHSIC(Indicators(scales, shares), self, instruments.values, None, scale)
        control_basis = None if controls is None else _smooth_functions(controls)
        features = stream_features(
            instruments,
            tolerance=1e-4 if self.whiten else 1e-7,
            max_rank=self.max_rank,
            kernel=self.kernel,
            bandwidth=self.bandwidth[1],
            widen=_WIDEN if self.whiten else 1.0,
            short_tails=self.whiten,
        )
        if control_basis is not None:
            schema = instruments.sample.schema
            # The controls cannot determine a label that has more dummies than they have functions.
            if all(len(levels or ()) <= control_basis.shape[1] + 1 for levels in schema.levels):
                require_free_instruments(schema.names, orthonormal_basis(instruments.design(), control_basis).shape[1])
            features = project_out(features, control_basis)
        if self.whiten:
            covariance = cross(features, features) / n_rows(features)
            mixing = whitening(covariance, _RIDGE * float(torch.linalg.eigvalsh(covariance)[-1]))
            features = rowwise(lambda rows: (mixing.T @ rows.T).T, features, keep=True)
        return _BoundHSIC(self, features, control_basis, scale)


def _smooth_functions(controls: Stream) -> Matrix:
    """An orthonormal basis: the controls themselves, then the leading features of their kernel."""
    linear = orthonormal_basis(controls.design())
    # More features leave less of the controls' influence behind, but each uses up a row's worth of data.
    max_rank = max(1, min(200, len(controls.sample) // 10))
    curved = orthonormal_basis(stream_features(controls, tolerance=1e-4, max_rank=max_rank, widen=_WIDEN), linear)
    return rowwise(lambda *parts: torch.cat(parts, 1), linear, curved, keep=True)


class _BoundHSIC(BoundFeatures):
    nodes: Tensor
    mixing: Tensor

    def __init__(
        self, penalty: HSICPenalty, features: Matrix, control_basis: Matrix | None, scale: float | None
    ) -> None:
        super().__init__(features, control_basis, penalty.unbiased)
        self.bandwidth, nodes, mixing = lattice(penalty.whiten)
        self.register_buffer("nodes", nodes.to(features.device), persistent=False)
        self.register_buffer("mixing", mixing.to(features.device), persistent=False)
        self.whitened = self.is_omnibus = penalty.whiten
        self.scale = scale

    def standardise(self, residual: Tensor) -> Tensor:
        if self.scale is None:
            return robust_standardise(residual, self.shards)
        return (residual - self.shards.sample(residual, MOST_HELD_ROWS).median()) / self.scale

    def residual_features(self, standard: Tensor) -> Tensor:
        return bumps(standard / self.bandwidth, self.nodes).T @ self.mixing

    def cross_product(self, standard: Tensor, features: Tensor) -> Tensor:
        return self.mixing.T @ BumpProduct.apply(standard / self.bandwidth, self.nodes, features)

    def unit(self, residual: Tensor) -> float:
        return super().unit(residual) if self.whitened else BoundPenalty.unit(self, residual)

    def test_vector(self, residual: Tensor) -> InvarianceTest:
        standard = self.standardise(self.adjusted(residual))
        if self.control_basis is None:
            step = chunk_rows(len(self.nodes), standard.device)
            summed = in_steps(lambda some, other: raw_sums(self.residual_features(some), other), step)
            statistic, law = cross_product_and_law(total(summed, standard, self.features), self.mixing.shape[1])
        else:
            left = rowwise(lambda some, _: self.residual_features(some), standard, self.features)
            leverage = rowwise(lambda rows: rows.square().sum(1, keepdim=True) + 1 / self.n, self.control_basis)
            left = project_out(centred(left), self.control_basis)
            statistic, law = studentised_product_and_law(left, self.features, leverage)
        return InvarianceTest(statistic / self.n**2, law.p_value(statistic))


class _GroupedHSIC(BoundGroups, _BoundHSIC):
    def test_vector(self, residual: Tensor) -> InvarianceTest:
        standard = self.standardise(self.adjusted(residual))
        parts = self.residual_sums, lambda some, _: raw_sums(self.residual_features(some))
        sums, gram = (total(self.chunked(part), standard, self.features) for part in parts)
        statistic, law = self.indicators.product_and_law(sums, gram)
        return InvarianceTest(statistic / self.n**2, law.p_value(statistic))
