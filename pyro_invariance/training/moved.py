"""Which predictors the instruments move."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.streams import Streams
from pyro_invariance.penalties.base import Penalty
from pyro_invariance.penalties.instrument_kernel import InstrumentKernel
from pyro_invariance.rows.lazy import Matrix, collect, rowwise
from pyro_invariance.stats.projection import centred, orthonormal_basis
from pyro_invariance.stats.reduction import Reduction
from pyro_invariance.training.constants import CLEAR_LEVEL, MOST_MOVED, MOVED_LEVEL
from pyro_invariance.training.problem import CONDITIONAL_MEAN, INDEPENDENCE, Problem, bind_once


@dataclass(frozen=True)
class Moved:
    """Some of X's columns or, if those are many, X's canonical variates."""

    columns: Tensor
    unmoved: Tensor
    in_mean: bool
    """Whether the mean of any of them clearly moves, and not only its spread."""
    reduction: Reduction | None = None

    @classmethod
    def of(cls, rows: Streams, held: Streams, is_causal: bool = True) -> Moved:
        """The ``held`` rows are asked first. A weak instrument may show only in all of them."""
        X = held.predictors.sample.design()
        numbers, level = torch.arange(X.shape[1], device=X.device), MOVED_LEVEL / X.shape[1]

        def p_value(penalty: Penalty, column: int) -> float:
            for some in (held,) if held is rows else (held, rows):
                with torch.no_grad():
                    values = collect(lambda design: design[:, column].contiguous(), some.predictors.design())
                    found = rows.shards.first(bind_once(penalty, some).test_vector(values).p_value)
                if found < min(level, CLEAR_LEVEL):
                    break
            return found

        # For an effect, fewer are too many already if they are most of X and outnumber the instruments.
        count = len(held.instruments.sample.schema.design_names)
        most = min(MOST_MOVED, max(MOST_MOVED // 3, X.shape[1] // 2, count)) if is_causal else MOST_MOVED
        flags, in_mean = [], False
        for column in range(X.shape[1]):
            of_mean = p_value(CONDITIONAL_MEAN, column)
            flags.append(of_mean < level or p_value(INDEPENDENCE, column) < level)
            in_mean |= flags[-1] and of_mean < CLEAR_LEVEL
            if sum(flags) > most:
                instruments, _ = InstrumentKernel().features(held.instruments, held.controls)
                return cls(numbers, numbers[:0], in_mean, Reduction(X, instruments, MOST_MOVED))
        is_moved = X.new_tensor(flags).bool()
        return cls(numbers[is_moved], numbers[~is_moved], in_mean)

    def __call__(self, X: Tensor) -> Tensor:
        return X[:, self.columns] if self.reduction is None else self.reduction(X)


def invariant_mixes(problem: Problem, ordinary: Tensor) -> tuple[Matrix, Matrix]:
    """Orthonormal mixes of the columns and the ordinary fit that the instruments do not move: on held and all rows.

    With several moved predictors there can be such mixes, as of a cause and an effect of y. They are free to predict.
    """

    def columns_of(some: Problem) -> Any:
        prediction = some.response - some.at(ordinary)[1]
        return centred(rowwise(lambda *parts: torch.column_stack(parts), some.rows.design(), prediction))

    held, columns = problem.held, columns_of(problem.held)
    basis, bounds = orthonormal_basis(columns), [held.bind(penalty) for penalty in (CONDITIONAL_MEAN, INDEPENDENCE)]
    mixes = basis @ torch.linalg.svd(bounds[0].features_times(basis))[2].T  # the most moved come first
    count = 1
    while count < mixes.shape[1] and any(bound.moves(mixes[:, count, None], MOVED_LEVEL)[0] for bound in bounds):
        count += 1
    sizes = columns.norm(dim=0).clamp(min=1e-300)
    mixing = problem.shards.first(torch.linalg.pinv(columns / sizes) @ mixes[:, count:] / sizes[:, None])
    return columns @ mixing, orthonormal_basis(rowwise(lambda rows: rows @ mixing, columns_of(problem)))
