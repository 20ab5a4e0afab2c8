"""Invariance as zero correlation between the residual and the instruments."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from scipy.special import chdtrc
from torch import Tensor

from pyro_invariance.inputs.streams import Stream
from pyro_invariance.penalties.features import (
    BoundFeatures,
    FeaturePenalty,
)
from pyro_invariance.penalties.groups import BoundGroups
from pyro_invariance.penalties.standard_scores import z_scores
from pyro_invariance.rows.lazy import n_rows, rowwise, total
from pyro_invariance.stats.controls import ControlSpace
from pyro_invariance.stats.groups import cluster_sums, count_categories, group_shares
from pyro_invariance.stats.indicators import Indicators
from pyro_invariance.stats.linear.robust import self_normalised_p_value
from pyro_invariance.stats.null_law import InvarianceTest
from pyro_invariance.stats.projection import (
    cross,
    orthonormal_basis,
    require_free_instruments,
    require_spare_rows,
)

_MOST_DUMMIES = 32  # past it, sums by category are faster


class MomentPenalty(FeaturePenalty):
    """The share of the residual's variance that the instruments explain linearly: ``|P r|^2 / |r|^2``.

    The intercept and any controls are first regressed out of both. The test refers ``n - k - c`` times the
    share to a chi-square law with k degrees of freedom, where k is the rank of the instruments and c that
    of the controls with the intercept. This is the test of PULSE (Jakobsen and Peters, 2022), so the most
    predictive linear model that it accepts is the PULSE estimate. It assumes noise of constant variance.

    Parameters
    ----------
    robust : bool
        Test with ``g' S^-1 g``, ``g = sum z_i r_i``, ``S = sum r_i^2 z_i z_i'``, which allows the variance
        to differ between rows. With clusters, S always sums within each of them first. The penalty stays the same.
    unbiased : bool
        Return the U-statistic, for minibatches. It has mean zero under invariance and can be negative.

    Examples
    --------
    >>> a = torch.tensor([-1.0, 1.0]).repeat(50)
    >>> noise = torch.tensor([1.0, 1.0, -1.0, -1.0]).repeat(25)
    >>> MomentPenalty()(a + noise, a)
    tensor(0.5000)
    """

    def __init__(self, *, robust: bool = False, unbiased: bool = False) -> None:
        super().__init__(unbiased)
        self.robust = robust

    def _bind(
        self, instruments: Stream, controls: Stream | None, clusters: Stream | None, scale: float | None
    ) -> _BoundMoments:
        count = count_categories(instruments.sample)
        if count > _MOST_DUMMIES and controls is None and clusters is None and not self.robust:
            shares = group_shares(instruments.values, count)
            indicators, rank = Indicators(shares.rsqrt().nan_to_num(posinf=0.0), shares), int(shares.count_nonzero())
            return _GroupedMoments(indicators, rank - 1, False, instruments.values, None, None, self.unbiased, scale)
        space = None if controls is None else ControlSpace(controls)
        basis = orthonormal_basis(instruments.design(), space)
        require_free_instruments(instruments.sample.schema.names, basis.shape[1])
        features = rowwise(partial(torch.mul, other=n_rows(basis) ** 0.5), basis)
        return _BoundMoments(basis.shape[1], self.robust, features, space, clusters, self.unbiased, scale)


class _BoundMoments(BoundFeatures):
    def __init__(self, rank: int, robust: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.n_moments, self.robust = rank, robust
        self.residual_df = self.n - rank - 1 - (0 if self.controls is None else self.controls.rank)
        require_spare_rows(self.n, self.n - self.residual_df, "the instruments and controls")

    def test_vector(self, residual: Tensor) -> InvarianceTest:
        scores = z_scores(self.adjusted(residual), self.shards)
        moments = total(self.cross_product, scores, self.features).flatten()
        if not (self.robust or self.clusters):
            statistic = self.residual_df * float(moments @ moments) / self.n**2
            return InvarianceTest(statistic, float(chdtrc(self.n_moments, statistic)))
        products = rowwise(lambda rows, some: rows * some[:, None], self.features, scores)
        if self.clusters:
            products = cluster_sums(torch.clone, self.clusters, products)
        statistic = float(moments @ torch.linalg.pinv(cross(products, products), hermitian=True) @ moments)
        terms = int(products.any(1).sum()) if self.clusters else self.residual_df + moments.numel()
        statistic *= 1 if self.clusters else terms / self.n  # the controls have shrunk each row's residual
        return InvarianceTest(statistic, float(self_normalised_p_value(statistic, moments.numel(), terms)))


class _GroupedMoments(BoundGroups, _BoundMoments):
    pass
