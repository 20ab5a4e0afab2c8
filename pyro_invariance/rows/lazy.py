"""Matrices with too many rows to hold, and the three operations through which code can treat them as tensors.

Given tensors, :func:`rowwise`, :func:`total` and :func:`collect` just call their function. Given a :class:`LazyRows`,
they call it chunk by chunk, keep nothing for the gradient, and add up over processes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pyro_invariance.rows.chunks import uninitialised
from pyro_invariance.rows.shards import ALONE, Shards

_KEPT_CELLS, _KEPT_COLUMNS = 2**26, 16
"""A cache holds 256 MB, or 64 bytes a row if that is more: less than a fit needs for its vectors anyway."""


class LazyRows:
    """``function(*operands)``, computed for the rows that are asked for.

    With ``keep``, values are rounded to float32 and the first ones are remembered.
    """

    def __init__(
        self, function: Callable[..., Tensor], operands: Sequence[Matrix], shards: Shards, step: int, keep: bool = False
    ) -> None:
        self.function, self.operands, self.shards, self.step, self.keep = function, operands, shards, step, keep
        self._kept: dict[int, Tensor] = {}
        self._last: tuple[slice | None, Tensor] = (None, first := function(*(part[:1] for part in operands)))
        self.shape: tuple[int, ...] = (len(operands[0]), *first.shape[1:])
        self.device, self.dtype = first.device, first.dtype
        self._room = max(_KEPT_CELLS, _KEPT_COLUMNS * len(self)) // max(1, first.numel())

    def __len__(self) -> int:
        return self.shape[0]

    def slices(self) -> list[slice]:
        return [slice(start, start + self.step) for start in range(0, len(self), self.step)]

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        if not isinstance(rows, slice) or rows.start is None or rows.stop != rows.start + self.step:
            return self._compute(rows).to(self.dtype)
        if rows != self._last[0]:  # one chunk is often wanted by several matrices that derive from this one
            values = self._kept[rows.start] if rows.start in self._kept else self._compute(rows)
            if self.keep and rows.stop <= self._room:
                self._kept[rows.start] = values
            self._last = rows, values.to(self.dtype)
        return self._last[1]

    def _compute(self, rows: slice | Tensor) -> Tensor:
        values = self.function(*(part[rows] for part in self.operands))
        return values.float() if self.keep else values


Matrix: TypeAlias = Tensor | LazyRows


def _lazy(operands: Sequence[Any]) -> LazyRows | None:
    return next((operand for operand in operands if isinstance(operand, LazyRows)), None)


def shards_of(matrix: Matrix) -> Shards:
    return matrix.shards if isinstance(matrix, LazyRows) else ALONE


def n_rows(matrix: Matrix) -> int:
    """In all processes together."""
    return shards_of(matrix).n_rows(matrix)


def rowwise(function: Callable[..., Tensor], *operands: Matrix, keep: bool = False) -> Any:
    """For a function that treats each row on its own. The result is lazy if an operand is."""
    lazy = _lazy(operands)
    return function(*operands) if lazy is None else LazyRows(function, operands, lazy.shards, lazy.step, keep)


def total(function: Callable[..., Tensor], *operands: Matrix) -> Tensor:
    """For a function that sums over rows. Differentiable in the operands that are tensors."""
    lazy = _lazy(operands)
    return function(*operands) if lazy is None else lazy.shards.sum(_Total.apply(function, lazy.slices(), *operands))


def collect(function: Callable[[Tensor], Tensor], operand: Matrix, parameters: Sequence[Tensor] = ()) -> Tensor:
    """As :func:`rowwise`, for a narrow result that is wanted whole. Differentiable in the function's ``parameters``."""
    return function(operand) if isinstance(operand, Tensor) else _Collect.apply(function, operand, *parameters)


def fold(function: Callable[[Tensor], Tensor], matrix: Matrix) -> Tensor:
    """For a function whose result, a few rows, can stand in for its input: extremes, or a triangular factor."""
    if isinstance(matrix, Tensor):
        return function(matrix)
    first, *rest = matrix.slices()
    result = function(matrix[first])
    for rows in rest:
        result = function(torch.cat([result, matrix[rows]]))
    return function(torch.cat(matrix.shards.gather(result)))


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], slices: list[slice], *operands: Any) -> Any:
        ctx.function, ctx.slices, ctx.operands = function, slices, operands
        return sum(function(*(operand[rows] for operand in operands)) for rows in slices)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        wanted = [i for i, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted]
        gradients = {i: uninitialised(*ctx.operands[i].shape, like=ctx.operands[i]) for i in wanted}
        for rows in ctx.slices:
            chunks = [one[rows].detach().requires_grad_(i in gradients) for i, one in enumerate(ctx.operands)]
            with torch.enable_grad():
                sums = ctx.function(*chunks)
            parts = torch.autograd.grad(sums, [chunks[i] for i in gradients], upstream)
            for i, part in zip(gradients, parts, strict=True):
                gradients[i][rows] = part
        return None, None, *map(gradients.get, range(len(ctx.operands)))


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor], Tensor], operand: LazyRows, *parameters: Tensor) -> Tensor:
        ctx.function, ctx.operand, ctx.parameters = function, operand, parameters
        first, *rest = operand.slices()
        values = function(operand[first])
        whole = uninitialised(len(operand), *values.shape[1:], like=values)
        whole[first] = values
        for rows in rest:
            whole[rows] = function(operand[rows])
        return whole

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        sums = [torch.zeros_like(parameter, dtype=torch.float64) for parameter in ctx.parameters]
        for rows in ctx.operand.slices():
            with torch.enable_grad():
                values = ctx.function(ctx.operand[rows])
            parts = torch.autograd.grad(values, ctx.parameters, upstream[rows], materialize_grads=True)
            for running, part in zip(sums, parts, strict=True):
                running += part
        return None, None, *sums


def side_by_side(*blocks: Matrix) -> Any:
    return blocks[0] if len(blocks) == 1 else rowwise(lambda *parts: torch.cat(parts, 1), *blocks)


def minibatch(matrix: Matrix, rows: Tensor) -> Tensor:
    """These rows, together with those that the other processes ask for."""
    return shards_of(matrix).joined(matrix[rows])
