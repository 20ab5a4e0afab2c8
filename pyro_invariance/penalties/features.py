"""What the built-in penalties share: each is a squared covariance of residual and instrument features."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.settings import require_number
from pyro_invariance.inputs.streams import Stream
from pyro_invariance.penalties.base import BoundForward, BoundPenalty, Penalty, read_instruments
from pyro_invariance.penalties.standard_scores import z_scores
from pyro_invariance.rows.lazy import Matrix, minibatch, n_rows, rowwise, shards_of, total
from pyro_invariance.rows.shards import ALONE
from pyro_invariance.stats.controls import ControlSpace
from pyro_invariance.stats.null_law import InvarianceTest, studentised_product_and_law, with_lengths
from pyro_invariance.stats.projection import centred, cross, project_out


class FeaturePenalty(Penalty):
    """A penalty whose instruments are factored by :meth:`bind`; all other calls go through that."""

    is_chi_square = True

    def __init__(self, unbiased: bool) -> None:
        super().__init__()
        self.unbiased = unbiased

    @property
    def has_sums(self) -> bool:
        """Unless a subclass has a ``forward`` of its own, which needs whole columns."""
        return type(self).forward is FeaturePenalty.forward

    @property
    def may_draw(self) -> bool:
        return not self.has_sums

    def forward(self, residual: Tensor, instruments: Any, controls: Any = None) -> Tensor:
        """The penalty. This factors the instruments at each call; in a loop, :meth:`bind` them first."""
        return self._built_in(*read_instruments(instruments, controls), None)(residual)

    def test(self, residual: Any, instruments: Any, controls: Any = None, *, clusters: Any = None) -> InvarianceTest:
        with torch.no_grad():
            return self._built_in(*read_instruments(instruments, controls, clusters), None).test(residual)

    def bind(
        self, instruments: Any, controls: Any = None, *, clusters: Any = None, residual_scale: Any = None
    ) -> BoundPenalty:
        """Factor the instruments once, which fixes their scales for every later call.

        Parameters
        ----------
        instruments : shape (n,) or (n, k)
        controls : shape (n,) or (n, c), optional
            Invariance is then asked of the instruments given these.
        clusters : shape (n,), optional
            A label for each row. The test then lets rows with the same label depend on each other.
        residual_scale : float, optional
            A fixed standard deviation in which to measure residuals. By default each residual is measured
            in its own, which keeps the penalty bounded and free of units.
        """
        scale = None if residual_scale is None else require_number("residual_scale", residual_scale)
        instruments, controls, clusters = read_instruments(instruments, controls, clusters)
        bound = self._built_in(instruments, controls, clusters, scale)
        is_built_in = self.has_sums and type(self).test is FeaturePenalty.test
        return bound if is_built_in else _BoundSubclass(self, instruments, controls, bound)

    def _built_in(
        self, instruments: Stream, controls: Stream | None, clusters: Stream | None, scale: float | None
    ) -> BoundFeatures:
        bound = self._bind(instruments, controls, clusters, scale)
        bound.index = instruments.sample.index
        return bound

    def _bind(
        self, instruments: Stream, controls: Stream | None, clusters: Stream | None, scale: float | None
    ) -> BoundFeatures:
        raise NotImplementedError


class _BoundSubclass(BoundForward):
    """The ``forward`` or the ``test`` of a user's subclass, and for the rest the built-in penalty."""

    def __init__(self, penalty: Penalty, instruments: Stream, controls: Stream | None, built_in: BoundPenalty) -> None:
        super().__init__(penalty, instruments, controls)
        self.built_in, self.n_moments = built_in, built_in.n_moments

    def value(self, residual: Tensor, rows: Tensor | None) -> Tensor:
        return self.built_in.value(residual, rows) if self.penalty.has_sums else super().value(residual, rows)

    def unit(self, residual: Tensor) -> float:
        rescaling = float((self.value(residual, None) / self.built_in.value(residual, None)).nan_to_num(1, 1, 1))
        return self.built_in.unit(residual) * (abs(rescaling) or 1)

    def test_vector(self, residual: Tensor) -> InvarianceTest:
        inherited = type(self.penalty).test is FeaturePenalty.test
        return self.built_in.test_vector(residual) if inherited else super().test_vector(residual)


class BoundFeatures(BoundPenalty):
    """``|Phi' Psi / n|^2`` for features Phi of the residual and fixed, centred features Psi."""

    features: Any

    def __init__(
        self,
        features: Matrix,
        controls: ControlSpace | None,
        clusters: Stream | None,
        unbiased: bool,
        scale: float | None,
    ) -> None:
        super().__init__(n_rows(features))
        self.clusters, self.unbiased, self.scale, self.shards = clusters, unbiased, scale, shards_of(features)
        self.controls = controls
        if isinstance(features, Tensor):
            self.register_buffer("features", features, persistent=False)
        else:
            self.features = features

    def standardise(self, residual: Tensor) -> Tensor:
        """The residual, centred and in units of its scale."""
        return z_scores(residual, self.shards) if self.scale is None else centred(residual) / self.scale

    def residual_features(self, standard: Tensor) -> Tensor:
        """Phi, shape (n, r). A penalty on the mean has the residual itself."""
        return standard[:, None]

    def cross_product(self, standard: Tensor, features: Tensor) -> Tensor:
        """``Phi' Psi``, the sum over rows from which the penalty follows."""
        return standard @ features

    def adjusted(self, residual: Tensor) -> Tensor:
        """The residual of all rows, without the part that the controls explain."""
        return project_out(residual.to(self.features.device, self.features.dtype), self.controls)

    def value(self, residual: Tensor, rows: Tensor | None) -> Tensor:
        return self.statistic(
            self.standardise(self.adjusted(residual) if rows is None else residual.to(self.features.dtype)), rows
        )

    def statistic(self, standard: Tensor, rows: Tensor | None) -> Tensor:
        """The penalty of a standardised residual."""
        features = self.features if rows is None else centred(minibatch(self.features, rows))
        m = n_rows(features)
        if not self.unbiased:
            return total(self.cross_product, standard, features).square().sum() / m**2

        def sums(some: Tensor, other: Tensor) -> Tensor:
            return with_lengths(self.residual_features(some)) @ with_lengths(other).T

        return u_statistic(total(sums, standard, features), m)

    def robust_test(self, standard: Tensor) -> InvarianceTest:
        """A test that lets the moments' covariance differ between rows, and rows depend on their cluster."""
        left = centred(rowwise(lambda some, _: self.residual_features(some), standard, self.features))
        if self.controls is None:
            leverage = rowwise(lambda rows: torch.full_like(rows[:, :1], 1 / self.n), self.features)
        else:
            leverage = self.controls.leverage()
        left = project_out(left, self.controls)
        statistic, law = studentised_product_and_law(left, self.features, leverage, self.clusters)
        return InvarianceTest(statistic / self.n**2, law.p_value(statistic))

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
        twin.unbiased, twin.shards = True, ALONE  # each process sees the whole of a minibatch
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
