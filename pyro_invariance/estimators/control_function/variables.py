"""The control variables V: what the instruments leave unexplained of the directions of X that they move."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.streams import Stream, Streams
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.stats.controls import ControlSpace
from pyro_invariance.stats.first_stage import FirstStage
from pyro_invariance.stats.linear.anderson_rubin import AndersonRubin
from pyro_invariance.stats.linear.design import factorise
from pyro_invariance.stats.projection import standard_columns
from pyro_invariance.training.constants import MOVED_LEVEL
from pyro_invariance.training.explaining import ExplainingFeatures
from pyro_invariance.training.moved import Moved
from pyro_invariance.training.problem import INDEPENDENCE, bind_once

_TESTED_ROWS = 5000  # more would reject departures that are too small to matter


@dataclass(frozen=True)
class ControlVariables:
    """The first stage's result.

    Attributes
    ----------
    values : shape (n, rank), standardised
    unmoved : the combinations of the moved predictors that stay put, shape (n, n_moved - rank)
    explaining : columns that span what the first stage drew on
    n_moved : how many predictors the instruments move; the rank is less if they move them together
    p_value : of the test that V is independent of the instruments, given the controls
    """

    values: Tensor
    unmoved: Tensor
    explaining: ControlSpace | None
    n_moved: int
    p_value: float

    @classmethod
    def of(cls, data: Dataset) -> ControlVariables:
        rows, X = Streams.of(data, data), standard_columns(data.predictors.design())
        moved = Moved.of(rows, rows)
        if not len(moved.columns):
            return cls(X[:, :0], X[:, :0], None, 0, 1.0)
        others = torch.cat([X[:, moved.unmoved], standard_columns(data.design()[:, X.shape[1] :])], 1)
        explaining = ExplainingFeatures(data.instruments, others)(data.instruments.values, others)
        columns, unmoved = _split(X[:, moved.columns], data, explaining.of_instruments[-1], others, moved.in_mean)
        # What no instrument moves is left to the regression, which is what makes the fit the most predictive.
        columns = columns - unmoved @ torch.linalg.lstsq(unmoved, columns).solution if unmoved.shape[1] else columns
        V = standard_columns(torch.stack([FirstStage(x, explaining)(x, explaining) for x in columns.T], 1))

        tested = data if data.n <= _TESTED_ROWS else replace(data, extras={"V": _table("V", V)}).sample(_TESTED_ROWS)
        bound = bind_once(INDEPENDENCE, rows if tested is data else Streams.of(tested, tested))
        p_values = [
            bound.test_vector(v.contiguous()).p_value for v in (V if tested is data else tested.extras["V"].values).T
        ]

        spanned = torch.cat([*explaining.of_instruments, *explaining.of_others, unmoved], 1)
        return cls(
            V, unmoved, _span(spanned, explaining.labels), len(moved.columns), min(1.0, len(p_values) * min(p_values))
        )


def _split(X: Tensor, data: Dataset, smooth: Tensor, others: Tensor, in_mean: bool) -> tuple[Tensor, Tensor]:
    """Canonical variates of the moved columns: those whose mean the instruments demonstrably move, and the rest."""
    if X.shape[1] == 1 or not in_mean:
        return X, X[:, :0]
    table, controls = data.instruments, _table("controls", others) if others.shape[1] else None
    if not all(table.schema.levels) and len(table.schema.design_names) < X.shape[1]:
        table = _table("instruments", torch.cat([table.design(), smooth[:, : 4 * X.shape[1]]], 1))
    _, factors = factorise(Dataset(_table("X", X), data.response, table, controls, 0), intercept=True)
    rank = max(1, AndersonRubin(factors).demonstrable_rank(MOVED_LEVEL))
    if rank == X.shape[1]:
        return X, X[:, :0]
    variates = standard_columns(X @ X.new_tensor(factors.path.directions))
    variates = variates * variates.pow(3).sum(0).sign()  # the factorisation leaves signs open
    return variates[:, :rank], variates[:, rank:]


def _table(argument: str, values: Tensor) -> Table:
    width = values.shape[1]
    return Table(argument, values, Schema(tuple(f"{argument}{position}" for position in range(width)), (None,) * width))


def _span(columns: Tensor, labels: list[tuple[Tensor, int]]) -> ControlSpace:
    table = _table("instruments", torch.cat([columns, *(codes for codes, _ in labels)], 1))
    levels = (*[None] * columns.shape[1], *(tuple(range(count)) for _, count in labels))
    return ControlSpace(Stream.whole(replace(table, schema=replace(table.schema, levels=levels))))
