"""What the built-in penalties share: each is a squared covariance of residual and instrument features."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.settings import require_number
from pyro_invariance.inputs.streams import Stream
from pyro_invariance.penalties.base import BoundPenalty, Penalty, read_instruments
from pyro_invariance.rows.lazy import LazyRows, Matrix, n_rows, shards_of, total
from pyro_invariance.rows.shards import Shards
from pyro_invariance.stats.null_law import InvarianceTest, with_lengths
from pyro_invariance.stats.projection import centred, cross, project_out


class FeaturePenalty(Penalty):
    """A penalty whose instruments are factored by :meth:`bind`; all other calls go through that."""

    has_sums = True

    def __init__(self, unbiased: bool) -> None:
        super().__init__()
        self.unbiased = unbiased

    def forward(self, residual: Tensor, instruments: Any, controls: Any = None) -> Tensor:
        """The penalty. This factors the instruments at each call; in a loop, :meth:`bind` them first."""
        return self.bind(instruments, controls)(residual)

    def test(self, residual: Any, instruments: Any, controls: Any = None) -> InvarianceTest:
        return self.bind(instruments, controls).test(residual)

    def bind(self, instruments: Any, controls: Any = None, *, residual_scale: Any = None) -> BoundFeatures:
        """Factor the instruments once, which fixes their scales for every later call.

        Parameters
        ----------
        instruments : shape (n,) or (n, k)
        controls : shape (n,) or (n, c), optional
            Invariance is then asked of the instruments given these.
        residual_scale : float, optional
            A fixed standard deviation in which to measure residuals. By default each residual is measured
            in its own, which keeps the penalty bounded and free of units.
        """
        scale = None if residual_scale is None else require_number("residual_scale", residual_scale)
        return self._bind(*read_instruments(instruments, controls), scale)

    def _bind(self, instruments: Stream, controls: Stream | None, scale: float | None) -> BoundFeatures:
        raise NotImplementedError


class BoundFeatures(BoundPenalty):
    """``|Phi' Psi / n|^2`` for features Phi of the residual and fixed, centred features Psi."""

    features: Any
    control_basis: Any

    def __init__(self, features: Matrix, control_basis: Matrix | None, unbiased: bool) -> None:
        super().__init__(n_rows(features))
        self.unbiased, self.shards = unbiased, shards_of(features)
        if isinstance(features, Tensor) and not isinstance(control_basis, LazyRows):
            self.register_buffer("features", features, persistent=False)
            self.register_buffer("control_basis", control_basis, persistent=False)
        else:
            self.features, self.control_basis = features, control_basis

    def standardise(self, residual: Tensor) -> Tensor:
        """The residual, centred and in units of its scale."""
        raise NotImplementedError

    def residual_features(self, standard: Tensor) -> Tensor:
        """Phi, shape (n, r)."""
        raise NotImplementedError

    def cross_product(self, standard: Tensor, features: Tensor) -> Tensor:
        """``Phi' Psi``, the sum over rows from which the penalty follows."""
        raise NotImplementedError

    def adjusted(self, residual: Tensor) -> Tensor:
        """The residual of all rows, without the part that the controls explain."""
        return project_out(residual.to(self.features.device, self.features.dtype), self.control_basis)

    def value(self, residual: Tensor, rows: Tensor | None) -> Tensor:
        if residual.device != self.features.device:
            self.to(residual.device)
        return self.statistic(
            self.standardise(self.adjusted(residual) if rows is None else residual.to(self.features.dtype)), rows
        )

    def statistic(self, standard: Tensor, rows: Tensor | None) -> Tensor:
        """The penalty of a standardised residual."""
        features = self.features if rows is None else centred(self.features[rows])
        m = n_rows(features)
        if not self.unbiased:
            return total(self.cross_product, standard, features).square().sum() / m**2

        def sums(some: Tensor, other: Tensor) -> Tensor:
            return with_lengths(self.residual_features(some)) @ with_lengths(other).T

        return u_statistic(total(sums, standard, features), m)

    def features_times(self, columns: Tensor) -> Tensor:
        return cross(self.features, columns)

    def feature_variance(self) -> Tensor:
        return self.features.square().sum() / self.n

    def linearise(self, residual: Tensor, changes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Moments m with ``|m|^2 = n * penalty``, and their Jacobian J as the residual gains columns of ``changes``.

        Also the mean of ``J' J`` if those columns had nothing to do with the instruments.
        """
        residual, changes = self.adjusted(residual), self.adjusted(changes)
        standard = self.standardise(residual)
        bounded, changes = standard.clamp(-4, 4), centred(changes)
        # The scale moves with the residual.
        shifts = (changes - standard.outer(bounded @ changes / (bounded @ standard))) * standard.std() / residual.std()
        slopes = (self.residual_features(standard + 1e-4) - self.residual_features(standard - 1e-4)) / 2e-4
        jacobian = torch.cat([self.features_times(slope[:, None] * shifts) for slope in slopes.T]) / self.n**0.5
        means = slopes.T @ shifts / self.n
        spread = (shifts * slopes.square().sum(1, keepdim=True)).T @ shifts / self.n - means.T @ means
        moments = self.cross_product(standard, self.features).flatten() / self.n**0.5
        return moments, jacobian, spread * self.feature_variance()

    def for_minibatches(self) -> BoundPenalty:
        twin = copy.copy(self)
        twin.unbiased = True
        return twin

    def unit(self, residual: Tensor) -> float:
        return 1 / self.n


def u_statistic(both: Tensor, m: int) -> Tensor:
    """The squared covariance without the terms that pair a row with itself.

    ``both`` is the product over m rows of the two sides :func:`with_lengths`; the right one is centred.
    """
    if m < 4:
        raise ValueError(f"An unbiased penalty needs at least 4 rows, but got {m}. Drop the last minibatch.")
    mean = both[2:, 0] / m
    distances = torch.cat([(mean @ mean)[None], mean.new_ones(1), -2 * mean]) @ both  # |left - mean|^2
    pairs = both[2:, 2:].square().sum() - m / (m - 2) * distances[1] + distances[0] * both[0, 1] / ((m - 1) * (m - 2))
    return pairs / (m * (m - 3))


def z_scores(residual: Tensor, shards: Shards) -> Tensor:
    """A constant residual has scores and gradient zero."""
    deviations = residual - shards.mean(residual)
    variance = shards.sum(deviations @ deviations) / shards.n_rows(residual)
    return deviations * variance.masked_fill(variance == 0, torch.inf).rsqrt()
