"""Invariance as a residual whose mean is zero at every value of the instruments."""

from __future__ import annotations

import torch
from torch import Tensor

from pyro_invariance.inputs.settings import require_choice, require_count
from pyro_invariance.inputs.streams import Stream
from pyro_invariance.penalties.features import BoundFeatures, FeaturePenalty
from pyro_invariance.penalties.groups import BoundGroups
from pyro_invariance.penalties.instrument_kernel import InstrumentKernel
from pyro_invariance.penalties.kernels import KERNELS
from pyro_invariance.penalties.standard_scores import z_scores
from pyro_invariance.rows.lazy import total
from pyro_invariance.stats.groups import group_sums
from pyro_invariance.stats.null_law import InvarianceTest, NullLaw


class KernelMomentPenalty(FeaturePenalty):
    """The share of the residual's variance that smooth functions of the instruments explain.

    It asks for ``E[residual | instruments] = 0``, which is weaker than independence. That still holds for a 0/1 or
    count response, for one that is mostly zero, and where the noise's spread follows X or the instruments. It cannot
    use an instrument that only moves the spread of X to identify a slope, and a flexible function can meet it even
    if the instruments are invalid.

    The value is ``|Psi' r / n|^2`` for the standardised residual r and the whitened kernel features Psi of
    :class:`HSICPenalty`. The test refers these moments to their own covariance, so the noise may differ between rows.

    Parameters
    ----------
    kernel, unbiased, max_rank
        As in :class:`HSICPenalty`.

    Examples
    --------
    >>> a, noise = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    >>> bound = KernelMomentPenalty().bind(a)
    >>> bound.test(a**2 + noise).p_value < 0.001 < bound.test(a * noise).p_value
    True
    """

    invariance = "mean"

    def __init__(self, *, kernel: str = "auto", unbiased: bool = False, max_rank: int = 128) -> None:
        super().__init__(unbiased)
        require_choice("kernel", kernel, KERNELS)
        self.kernel = kernel
        self.max_rank = require_count("max_rank", max_rank)

    def _bind(
        self, instruments: Stream, controls: Stream | None, clusters: Stream | None, scale: float | None
    ) -> BoundFeatures:
        kernel = InstrumentKernel(self.kernel, None, True, self.max_rank)
        if indicators := kernel.indicators(instruments, controls, clusters):
            return _GroupedKernelMoments(indicators, instruments.values, None, None, self.unbiased, scale)
        return _BoundKernelMoments(*kernel.features(instruments, controls), clusters, self.unbiased, scale)


class _BoundKernelMoments(BoundFeatures):
    def test_vector(self, residual: Tensor) -> InvarianceTest:
        return self.robust_test(z_scores(self.adjusted(residual), self.shards))


class _GroupedKernelMoments(BoundGroups):
    def test_vector(self, residual: Tensor) -> InvarianceTest:
        """The weighted squares of the categories' sums, with their exact moments over random signs of the rows."""

        def power_sums(some: Tensor, codes: Tensor) -> Tensor:
            return group_sums(torch.stack([some, some**2, some**4, some**6], 1), codes, len(self.scales))

        scores, weights = z_scores(self.adjusted(residual), self.shards), self.scales.square()
        sums, second, fourth, sixth = total(self.chunked(power_sums), scores, self.features).T
        terms = [sums**2, second, 2 * (second**2 - fourth), 8 * (second**3 - 3 * second * fourth + 2 * sixth)]
        statistic, mean, variance, third = (
            float(weights**power @ term) for power, term in zip((1, 1, 2, 3), terms, strict=True)
        )
        law = NullLaw(mean, variance, third / variance**1.5 if variance > 0 else 0.0)
        return InvarianceTest(statistic / self.n**2, law.p_value(statistic))
