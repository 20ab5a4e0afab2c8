"""Leave-one-experiment-out scores of models, which are rows of term numbers."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from pyro_invariance.estimators.kinetics.design import Design
from pyro_invariance.estimators.kinetics.least_squares import entries, solve, squared_residual
from pyro_invariance.rows.chunks import chunk_rows

CRITERIA = ("geometric", "absolute", "relative", "max_absolute", "max_relative")
MAX_TABLE_CELLS = 2**25


def _indicators(groups: Tensor) -> Tensor:
    return one_hot(groups).double()


class Criterion:
    """How the misfits of curves become a positive loss per experiment, and those a score."""

    def __init__(self, name: str, design: Design) -> None:
        self.geometric, self.worst, relative = name == "geometric", name.startswith("max"), name.endswith("relative")
        self.offset = float(relative)  # losses are ratios, from which reported scores subtract one
        self.experiment, member = design.experiment, _indicators(design.experiment)
        self.units = design.noise.square() / (design.free_misfit if relative else 1)
        if self.geometric:
            points = (design.repetitions * design.curve.bincount()) @ member
            self.shares, self.sizes = design.repetitions[:, None] * member / points, torch.ones_like(points)
        else:
            self.shares, self.sizes = member / member.sum(0), member.sum(0)
        self.floor = design.floors @ member / member.sum(0) * self.geometric

    def losses(self, misfits: Tensor) -> Tensor:
        """(models, experiments) from (models, curves)."""
        scaled = misfits * self.units
        if not self.worst:
            return scaled @ self.shares + self.floor
        losses = scaled.new_zeros(len(scaled), len(self.sizes))
        return losses.scatter_reduce(1, self.experiment.expand_as(scaled), scaled, "amax")

    def scores(self, losses: Tensor, counts: Tensor | None = None) -> Tensor:
        """One score per model, with each experiment counted as often as ``counts`` says."""
        weights = self.sizes if counts is None else self.sizes * counts
        if self.worst:
            return losses[:, weights > 0].amax(1)
        weights = weights / weights.sum()
        return (losses.log() @ weights).exp() if self.geometric else losses @ weights


class Scorer:
    """Scores models from the rows of the design. Memory does not depend on how many terms there are."""

    def __init__(self, design: Design, criterion: str, signs: Tensor | None) -> None:
        self.design, self.criterion, self.signs = design, Criterion(criterion, design), signs
        self.in_curve = _indicators(design.curve)
        # Sums run over the other experiments: the total minus the own could be all rounding error.
        self.in_fold = 1 - _indicators(design.experiment[design.curve])

    def signs_of(self, models: Tensor) -> list[Tensor] | None:
        return None if self.signs is None else list(self.signs[models.T, None])

    def _fit(self, models: Tensor, folds: Tensor) -> Tensor:
        k, matrix = models.shape[1], self.design.fitting
        rows = [*(matrix.index_select(0, terms) for terms in models.T), matrix[-1]]
        return torch.stack(
            solve({(i, j): (rows[i] * rows[j]) @ folds for i, j in entries(k)}, k, self.signs_of(models))
        )

    def _chunks(self, models: Tensor) -> tuple[Tensor, ...]:
        return models.split(chunk_rows(len(self.in_curve), models.device))

    def coefficients(self, models: Tensor) -> Tensor:
        """(models, experiments + 1, terms): fitted without each experiment, and last on all."""
        folds = pad(self.in_fold, (0, 1), value=1.0)
        return torch.cat([self._fit(chunk, folds).permute(1, 2, 0) for chunk in self._chunks(models)])

    def losses(self, models: Tensor) -> Tensor:
        """(models, experiments): the loss of each experiment under coefficients fitted to the others."""
        design, misfits = self.design, []
        for chunk in self._chunks(models):
            residual = design.misfit[-1]
            for terms, coefficient in zip(chunk.T, self._fit(chunk, self.in_fold), strict=True):
                by_column = coefficient[:, design.experiment[design.curve]]
                residual = torch.addcmul(residual, by_column, design.misfit.index_select(0, terms), value=-1)
            misfits.append(residual.square() @ self.in_curve)
        return self.criterion.losses(torch.cat(misfits))

    def scores(self, models: Tensor) -> Tensor:
        return self.criterion.scores(self.losses(models))


class TabulatedScorer:
    """Gives a scorer's scores from the inner products of all pairs of terms, at a cost free of the number of times."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.design = scorer, scorer.design
        self.training = self._tabulate(self.design.fitting) @ (1 - _indicators(self.design.experiment))
        self.held_out = self._tabulate(self.design.misfit)

    @staticmethod
    def fits_in_memory(scorer: Scorer) -> bool:
        return 2 * len(scorer.design.misfit) ** 2 * len(scorer.design.experiment) <= MAX_TABLE_CELLS

    def _tabulate(self, matrix: Tensor) -> Tensor:
        blocks = matrix.split(self.design.curve.bincount().tolist(), 1)
        return torch.stack([(block @ block.T).flatten() for block in blocks], 1)

    def scores(self, models: Tensor) -> Tensor:
        k, size, criterion = models.shape[1], len(self.design.misfit), self.scorer.criterion
        terms = [*models.T, models.new_tensor(size - 1)]
        cells = {(i, j): terms[i] * size + terms[j] for i, j in entries(k)}
        training, held_out = (
            {entry: table.index_select(0, cell) for entry, cell in cells.items()}
            for table in (self.training, self.held_out)
        )
        coefficients = solve(training, k, self.scorer.signs_of(models))
        if self.held_out.shape != self.training.shape:  # some experiment has several curves
            coefficients = [values[:, self.design.experiment] for values in coefficients]
        return criterion.scores(criterion.losses(squared_residual(held_out, coefficients, self.held_out[-1])))
