"""What penalties and curves regress out: the controls, with their large labels absorbed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.streams import Stream
from pyro_invariance.rows.lazy import Matrix, collect, n_rows, rowwise, shards_of, total
from pyro_invariance.stats.fixed_effects import MOST_DUMMIES, FixedEffects, label_positions
from pyro_invariance.stats.projection import RANK_TOLERANCE, centred, cross, orthonormal_basis, project_out


class ControlSpace(nn.Module):
    """The span of the controls, apart from the intercept. It serves wherever an orthonormal basis is projected out.

    Attributes
    ----------
    rest : the controls that are not absorbed, if any
    basis : orthonormal columns for these, at right angles to the absorbed ones
    """

    basis: Any
    codes: Tensor

    def __init__(self, controls: Stream) -> None:
        super().__init__()
        schema, values = controls.sample.schema, controls.values
        self.n, self.shards = n_rows(values), shards_of(values)
        self.schema = schema
        self.absorbed = label_positions(schema, MOST_DUMMIES)
        others = [position for position in range(len(schema.names)) if position not in self.absorbed]
        self.rest = controls.columns(others) if others else None
        self.effects: FixedEffects | None = None
        codes = collect(torch.Tensor.long, controls.columns(self.absorbed).values)
        self.register_buffer("codes", codes, persistent=False)
        if self.absorbed:
            counts = [len(schema.levels[position] or ()) for position in self.absorbed]
            self.effects = FixedEffects(self.codes.unbind(1), counts, None, self.shards)
        self._hold(rowwise(lambda rows: rows[:, :0], values))
        if self.rest:
            self.extend(self.rest.design())

    def extend(self, columns: Matrix) -> None:
        added = orthonormal_basis(columns, self)
        self._hold(rowwise(lambda *parts: torch.cat(parts, 1), self.basis, added, keep=self.basis.shape[1] > 0))

    def _hold(self, basis: Matrix) -> None:
        if isinstance(basis, Tensor):
            self.register_buffer("basis", basis, persistent=False)
        else:
            self.basis = basis

    @property
    def rank(self) -> int:
        sizes = self.effects.sizes if self.effects else []
        return self.basis.shape[1] + sum(int((one > 0).sum()) - 1 for one in sizes)

    def remove(self, columns: Matrix) -> Any:
        """What is left of the columns, or of one vector. With absorbed labels, the mean goes too."""
        if self.effects:
            columns = self._without_effects(self.effects, columns)
        return project_out(columns, self.basis) if self.basis.shape[1] else columns

    def _without_effects(self, equations: FixedEffects, columns: Matrix) -> Any:
        if isinstance(columns, Tensor):
            matrix = columns.reshape(len(columns), -1)
            return equations.remove(matrix - self.shards.mean(matrix), *self.codes.unbind(1)).reshape(columns.shape)
        columns = centred(columns)
        sums = total(lambda rows, some: equations.sums(rows, *some.unbind(1)), columns, self.codes)
        effects = equations.solve(sums, total(lambda rows: rows.square().sum(0), columns))
        return rowwise(lambda rows, some: rows - equations.fitted(effects, *some.unbind(1)), columns, self.codes)

    def regress(self, values: Tensor) -> tuple[float, Tensor]:
        """The intercept and the coefficients of all dummies and numbers, in the least-squares fit of a vector."""
        numeric = values.new_zeros(0)
        if self.rest:
            design = self.rest.design()
            loadings = cross(self.basis, centred(design))
            scales = loadings.norm(dim=0)
            spreads = total(lambda rows: rows.square().sum(0), centred(design)).sqrt()
            scales = scales.masked_fill(scales <= RANK_TOLERANCE * spreads, torch.inf)  # the labels determine these
            numeric = torch.linalg.pinv(loadings / scales) @ cross(self.basis, values) / scales
            values = values - collect(lambda rows: rows @ numeric, design)
        intercept, labels = self.shards.mean(values), {}
        if equations := self.effects:
            solved = equations.effects_on((values - intercept)[:, None], *self.codes.unbind(1))
            labels = dict(zip(self.absorbed, solved[:, 0].split(equations.counts), strict=True))
        parts = []
        for position, levels in enumerate(self.schema.levels):
            if (effects := labels.get(position)) is not None:
                intercept = intercept + effects[0]
                parts.append(effects[1:] - effects[0])
            else:
                width = 1 if levels is None else len(levels) - 1
                parts.append(numeric[:width])
                numeric = numeric[width:]
        return float(intercept), torch.cat(parts)

    def leverage(self) -> Any:
        """Shape (n, 1), with the intercept's share. Several labels count as if they were balanced."""
        of_labels = self.codes.new_full((len(self.codes), 1), 1 / self.n, dtype=torch.float64)
        if self.effects:
            for sizes, codes in zip(self.effects.sizes, self.codes.unbind(1), strict=True):
                of_labels += 1 / of_labels.new_tensor(sizes)[codes, None] - 1 / self.n
        return rowwise(lambda rows, own: (rows.square().sum(1, keepdim=True) + own).clamp(max=1), self.basis, of_labels)


def exposure(residuals: Tensor, instruments: Stream) -> list[float]:
    """For each column, the part of its mean square that the instruments explain linearly."""
    residuals = residuals - residuals.mean(0)
    return (residuals - ControlSpace(instruments).remove(residuals)).square().mean(0).tolist()
