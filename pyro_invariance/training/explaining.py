"""The features from which a first stage explains the predictors that the instruments move."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pyro_invariance.inputs.table import Table
from pyro_invariance.penalties.kernels import KernelRows, Placement
from pyro_invariance.penalties.landmarks import Landmarks
from pyro_invariance.stats.first_stage import AdditiveCurves, Explaining
from pyro_invariance.stats.projection import Standardiser

RANK = 48  # of each group: the cost of the evidence grows with the cube of the features


class ExplainingFeatures:
    """Lines and smooth functions of the instruments and of other, standardised columns."""

    def __init__(self, instruments: Table, others: Tensor) -> None:
        a, self.place = instruments.values, Placement.of(instruments, short_tails=True)
        self.standard_a, self.kernel_of_a = Standardiser(a[:, self.place.continuous]), kernel_features(self.place(a))
        self.categories = [len(levels or ()) for levels in instruments.schema.levels]
        self.curves_of_others = AdditiveCurves(others)
        self.kernel_of_others = kernel_features(jointly(others)) if others.shape[1] > 1 else None

    def __call__(self, a: Tensor, others: Tensor) -> Explaining:
        of_instruments = [self.standard_a(a[:, self.place.continuous]), self.kernel_of_a(self.place(a))]
        of_others = [others, *self.curves_of_others(others)] if others.shape[1] else []
        of_others += [self.kernel_of_others(jointly(others))] if self.kernel_of_others else []
        labels = [(a[:, position, None], count) for position, count in enumerate(self.categories) if count > RANK]
        return Explaining(of_instruments, of_others, labels)


def kernel_features(rows: KernelRows) -> Any:
    """The map from any rows to kernel features that are centred on these."""
    landmarks = Landmarks.of(rows, tolerance=1e-3, max_rank=RANK)
    centre = landmarks.features(rows).mean(0)
    return lambda some: landmarks.features(some) - centre


def jointly(standard: Tensor) -> KernelRows:
    return KernelRows(standard / standard.shape[1] ** 0.5, standard[:, :0])
