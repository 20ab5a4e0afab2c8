"""Invariance as independence of the residual and the instruments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.settings import require_choice, require_count, require_number
from pyro_invariance.inputs.table import Table
from pyro_invariance.penalties.base import BoundPenalty
from pyro_invariance.penalties.features import (
    BoundFeatures,
    FeaturePenalty,
    centred,
)
from pyro_invariance.penalties.kernels import KERNELS, KernelRows, bandwidth_pair
from pyro_invariance.penalties.landmarks import centred_features
from pyro_invariance.penalties.residual_kernel import (
    BumpProduct,
    bumps,
    lattice,
    robust_standardise,
    whitening,
)
from pyro_invariance.stats.chunks import chunk_rows
from pyro_invariance.stats.null_law import InvarianceTest, cross_product_and_law, studentised_product_and_law
from pyro_invariance.stats.projection import orthonormal_basis, project_out, require_free_instruments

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
        The most features of the instruments. Reaching it costs power, never validity.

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

    def _bind(self, instruments: Table, controls: Table | None, scale: float | None) -> _BoundHSIC:
        control_basis = None if controls is None else _smooth_functions(controls)
        widen = _WIDEN if self.whiten else 1.0
        rows = KernelRows.of(
            instruments, kernel=self.kernel, bandwidth=self.bandwidth[1], widen=widen, short_tails=self.whiten
        )
        features = centred_features(rows, tolerance=1e-4 if self.whiten else 1e-7, max_rank=self.max_rank)
        if controls is not None:
            require_free_instruments(
                instruments.schema.names, orthonormal_basis(instruments.design(), control_basis).shape[1]
            )
            features = project_out(features, control_basis)
        if self.whiten:
            covariance = features.T @ features / len(features)
            mixing = whitening(covariance, _RIDGE * float(torch.linalg.eigvalsh(covariance)[-1]))
            for chunk in features.split(chunk_rows(len(mixing), features.device)):  # in place: it may be huge
                chunk[:, : mixing.shape[1]] = (mixing.T @ chunk.T).T
            features = features[:, : mixing.shape[1]]
        if self.bandwidth[0] is not None:
            scale = require_number("bandwidth", self.bandwidth[0]) / lattice(self.whiten)[0]
        return _BoundHSIC(self, features, control_basis, scale)


def _smooth_functions(controls: Table) -> Tensor:
    """An orthonormal basis: the controls themselves, then the leading features of their kernel."""
    linear = orthonormal_basis(controls.design())
    rows = KernelRows.of(controls, widen=_WIDEN)
    # More features leave less of the controls' influence behind, but each uses up a row's worth of data.
    max_rank = max(1, min(200, len(controls) // 10))
    curved = orthonormal_basis(centred_features(rows, tolerance=1e-4, max_rank=max_rank), linear)
    return torch.cat([linear, curved], 1)


class _BoundHSIC(BoundFeatures):
    nodes: Tensor
    mixing: Tensor

    def __init__(
        self, penalty: HSICPenalty, features: Tensor, control_basis: Tensor | None, scale: float | None
    ) -> None:
        super().__init__(features, control_basis, penalty.unbiased)
        self.bandwidth, nodes, mixing = lattice(penalty.whiten)
        self.register_buffer("nodes", nodes.to(features.device), persistent=False)
        self.register_buffer("mixing", mixing.to(features.device), persistent=False)
        self.whitened = self.is_omnibus = penalty.whiten
        self.scale = scale

    def standardise(self, residual: Tensor) -> Tensor:
        return robust_standardise(residual) if self.scale is None else (residual - residual.median()) / self.scale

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
            chunks = map(self.residual_features, standard.split(step))
            total, law = cross_product_and_law(zip(chunks, self.features.split(step), strict=True))
        else:
            left = project_out(centred(self.residual_features(standard)), self.control_basis)
            leverage = self.control_basis.square().sum(1, keepdim=True) + 1 / self.n
            total, law = studentised_product_and_law(left, self.features, leverage)
        return InvarianceTest(total / self.n**2, law.p_value(total))
