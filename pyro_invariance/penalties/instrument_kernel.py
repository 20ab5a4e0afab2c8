"""The instruments' side of the kernel penalties."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from pyro_invariance.inputs.streams import Stream
from pyro_invariance.penalties.landmarks import stream_features
from pyro_invariance.penalties.residual_kernel import whitening
from pyro_invariance.rows.lazy import n_rows, rowwise
from pyro_invariance.stats.controls import ControlSpace
from pyro_invariance.stats.groups import count_categories, group_shares
from pyro_invariance.stats.indicators import Indicators
from pyro_invariance.stats.projection import cross, orthonormal_basis, project_out, require_free_instruments

_WIDEN = 1.5  # whitening brings out a kernel's fine features, so a wider one loses nothing
_RIDGE = 0.01  # of the largest variance: whitening further would weigh features that few rows carry


@dataclass(frozen=True)
class InstrumentKernel:
    """The settings are those of :class:`HSICPenalty`."""

    kernel: str = "auto"
    bandwidth: Any = None
    whiten: bool = True
    max_rank: int = 128

    def indicators(self, instruments: Stream, controls: Stream | None, clusters: Stream | None) -> Indicators | None:
        """For a lone label column with more categories than ``max_rank``: features that are never formed."""
        if (count := count_categories(instruments.sample)) <= self.max_rank or controls or clusters:
            return None
        shares = group_shares(instruments.values, count)
        return Indicators((shares + _RIDGE * shares.max()).rsqrt() if self.whiten else torch.ones_like(shares), shares)

    def features(self, instruments: Stream, controls: Stream | None) -> tuple[Any, ControlSpace | None]:
        """Centred features of the instruments, and the functions of the controls that are regressed out."""
        if self.bandwidth is not None:
            return self._features(instruments, controls)
        key = self, id(controls)
        if key not in instruments.derived:
            instruments.derived[key] = self._features(instruments, controls)
        return instruments.derived[key]

    def _features(self, instruments: Stream, controls: Stream | None) -> tuple[Any, ControlSpace | None]:
        space = None if controls is None else _smooth_functions(controls)
        features = stream_features(
            instruments,
            tolerance=1e-4 if self.whiten else 1e-7,
            max_rank=self.max_rank,
            kernel=self.kernel,
            bandwidth=self.bandwidth,
            widen=_WIDEN if self.whiten else 1.0,
            short_tails=self.whiten,
        )
        if space is not None:
            schema = instruments.sample.schema
            # The controls cannot determine a label that has more dummies than they have functions.
            if all(len(levels or ()) <= space.rank + 1 for levels in schema.levels):
                require_free_instruments(schema.names, orthonormal_basis(instruments.design(), space).shape[1])
            features = project_out(features, space)
        if self.whiten:
            covariance = cross(features, features) / n_rows(features)
            mixing = whitening(covariance, _RIDGE * float(torch.linalg.eigvalsh(covariance)[-1]))
            features = rowwise(lambda rows: (mixing.T @ rows.T).T, features, keep=True)
        return features, space


def _smooth_functions(controls: Stream) -> ControlSpace:
    """The controls themselves, then the leading features of the kernel of those that are not absorbed."""
    space = ControlSpace(controls)
    if space.rest:
        # More features leave less of the controls' influence behind, but each uses up a row's worth of data.
        max_rank = max(1, min(200, len(controls.sample) // 10))
        space.extend(stream_features(space.rest, tolerance=1e-4, max_rank=max_rank, widen=_WIDEN))
    return space
