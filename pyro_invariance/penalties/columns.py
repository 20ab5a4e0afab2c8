"""A penalty on a residual with several columns."""

from __future__ import annotations

from torch import Tensor

from pyro_invariance.penalties.base import BoundPenalty
from pyro_invariance.stats.null_law import InvarianceTest


class BoundColumns(BoundPenalty):
    """The sum of the columns' penalties. The test is that of the clearest column, with Bonferroni's correction."""

    def __init__(self, single: BoundPenalty) -> None:
        super().__init__(single.n)
        self.single, self.n_moments = single, single.n_moments

    def value(self, residual: Tensor, rows: Tensor | None) -> Tensor:
        first, *others = (self.single.value(column, rows) for column in residual.T.contiguous())
        return sum(others, first)

    def test_vector(self, residual: Tensor) -> InvarianceTest:
        tests = [self.single.test_vector(column) for column in residual.T.contiguous()]
        clearest = min(tests, key=lambda test: test.p_value)
        return InvarianceTest(clearest.statistic, min(1.0, clearest.p_value * len(tests)))

    def for_minibatches(self) -> BoundPenalty:
        return BoundColumns(self.single.for_minibatches())

    def unit(self, residual: Tensor) -> float:
        return self.single.unit(residual[:, 0].contiguous())
