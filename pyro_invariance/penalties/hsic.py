"""Invariance as independence of the residual and the instruments."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pyro_invariance.inputs.settings import require_choice, require_count, require_number
from pyro_invariance.inputs.streams import MOST_HELD_ROWS, Stream
from pyro_invariance.penalties.base import BoundPenalty
from pyro_invariance.penalties.features import BoundFeatures, FeaturePenalty
from pyro_invariance.penalties.groups import BoundGroups
from pyro_invariance.penalties.instrument_kernel import InstrumentKernel
from pyro_invariance.penalties.kernels import KERNELS, bandwidth_pair
from pyro_invariance.penalties.residual_kernel import BumpProduct, bumps, lattice
from pyro_invariance.penalties.standard_scores import robust_scores
from pyro_invariance.rows.chunks import chunk_rows, in_steps
from pyro_invariance.rows.lazy import total
from pyro_invariance.stats.null_law import InvarianceTest, cross_product_and_law, raw_sums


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
        The most features of the instruments. Reaching it costs power, never validity. Without controls or clusters,
        a lone label column keeps all its categories, however many.

    Examples
    --------
    >>> import torch
    >>> a, noise = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    >>> bound = HSICPenalty().bind(a)
    >>> bound.test(a * noise).p_value < 0.001 < bound.test(noise).p_value
    True
    """

    invariance = "independence"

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
        self.whiten = self.is_chi_square = whiten
        self.max_rank = require_count("max_rank", max_rank)

    def _bind(
        self, instruments: Stream, controls: Stream | None, clusters: Stream | None, scale: float | None
    ) -> _BoundHSIC:
        if self.bandwidth[0] is not None:
            scale = require_number("bandwidth", self.bandwidth[0]) / lattice(self.whiten)[0]
        kernel = InstrumentKernel(self.kernel, self.bandwidth[1], self.whiten, self.max_rank)
        if indicators := kernel.indicators(instruments, controls, clusters):
            return _GroupedHSIC(indicators, self.whiten, instruments.values, None, None, self.unbiased, scale)
        return _BoundHSIC(self.whiten, *kernel.features(instruments, controls), clusters, self.unbiased, scale)


class _BoundHSIC(BoundFeatures):
    nodes: Tensor
    mixing: Tensor

    def __init__(self, whitened: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.bandwidth, nodes, mixing = lattice(whitened)
        self.register_buffer("nodes", nodes.to(self.features.device), persistent=False)
        self.register_buffer("mixing", mixing.to(self.features.device), persistent=False)
        self.whitened = whitened

    def standardise(self, residual: Tensor) -> Tensor:
        if self.scale is None:
            return robust_scores(residual, self.shards)
        return (residual - self.shards.sample(residual, MOST_HELD_ROWS).median()) / self.scale

    def residual_features(self, standard: Tensor) -> Tensor:
        return bumps(standard / self.bandwidth, self.nodes).T @ self.mixing

    def cross_product(self, standard: Tensor, features: Tensor) -> Tensor:
        return self.mixing.T @ BumpProduct.apply(standard / self.bandwidth, self.nodes, features)

    def unit(self, residual: Tensor) -> float:
        return super().unit(residual) if self.whitened else BoundPenalty.unit(self, residual)

    def test_vector(self, residual: Tensor) -> InvarianceTest:
        standard = self.standardise(self.adjusted(residual))
        if self.controls is not None or self.clusters:
            return self.robust_test(standard)
        step = chunk_rows(len(self.nodes), standard.device)
        summed = in_steps(lambda some, other: raw_sums(self.residual_features(some), other), step)
        statistic, law = cross_product_and_law(total(summed, standard, self.features), self.mixing.shape[1])
        return InvarianceTest(statistic / self.n**2, law.p_value(statistic))


class _GroupedHSIC(BoundGroups, _BoundHSIC):
    def test_vector(self, residual: Tensor) -> InvarianceTest:
        standard = self.standardise(self.adjusted(residual))
        parts = self.residual_sums, lambda some, _: raw_sums(self.residual_features(some))
        sums, gram = (total(self.chunked(part), standard, self.features) for part in parts)
        statistic, law = self.indicators.product_and_law(sums, gram)
        return InvarianceTest(statistic / self.n**2, law.p_value(statistic))
