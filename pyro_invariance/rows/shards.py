"""Rows that are spread over the processes of a ``torch.distributed`` group."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Shards:
    """Turns sums over this process's rows into sums over all. Without a group, every method is a plain local one.

    Every process must make the same calls in the same order, so branch only on values that have been reduced.
    """

    group: Any = None
    sizes: tuple[int, ...] = ()

    def n_rows(self, local: Any) -> int:
        return sum(self.sizes) or len(local)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    def sum(self, part: Tensor) -> Tensor:
        """Differentiable. Each process then holds a share of the gradient; see :meth:`gradient`."""
        return part if self.group is None else _AllSum.apply(part, self.group)

    def mean(self, values: Tensor) -> Tensor:
        return values.mean(0) if self.group is None else self.sum(values.sum(0)) / self.n_rows(values)

    def std(self, values: Tensor) -> float:
        deviations = values - self.mean(values)
        return float(self.sum(deviations.flatten() @ deviations.flatten()) / (self.n_rows(values) - 1)) ** 0.5

    def joined(self, rows: Tensor) -> Tensor:
        """Every process's rows, one below the other. Differentiable, as :meth:`sum` is."""
        if self.group is None:
            return rows
        sizes, rank = self.gather(len(rows)), self.rank
        above, below = (rows.new_zeros(sum(part), *rows.shape[1:]) for part in (sizes[:rank], sizes[rank + 1 :]))
        return self.sum(torch.cat([above, rows, below]))

    def gradient(self, share: Tensor) -> Tensor:
        """Of a value that every process computed from the same sums, given what autograd gave here."""
        return share if self.group is None else self.sum(share) / len(self.sizes)

    def bounds(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The least and greatest value of each column."""
        low, high = values.amin(0).double(), values.amax(0).double()
        return torch.stack(self.gather(low)).amin(0), torch.stack(self.gather(high)).amax(0)

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank. Tensors arrive on the device of this process's own."""
        if self.group is None:
            return [value]
        _roll_call(self.group)
        parts: list[Any] = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(parts, value.cpu().clone() if isinstance(value, Tensor) else value, self.group)
        return [part.to(value.device) for part in parts] if isinstance(value, Tensor) else parts

    def first(self, value: T) -> T:
        """The first process's value, for what all must agree on exactly."""
        return self.gather(value)[0]

    def sample(self, values: Tensor, count: int) -> Tensor:
        """A float64 copy of at most ``count`` of all rows: the same ones however the rows are spread."""
        if (n := self.n_rows(values)) > count:
            start = sum(self.sizes[: self.rank])
            chosen = np.sort(np.random.default_rng(0).choice(n, count, replace=False)) - start
            values = values[torch.as_tensor(chosen[(chosen >= 0) & (chosen < len(values))], device=values.device)]
        return torch.cat(self.gather(values.double()))

    def share(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite these tensors with the first process's."""
        if self.group is None:
            return
        if len(set(self.gather(tuple(tensor.shape for tensor in tensors)))) > 1:
            raise ValueError("The processes passed models of different sizes. Build the same one in each.")
        with torch.no_grad():
            for tensor, first in zip(tensors, self.first([tensor.detach().cpu() for tensor in tensors]), strict=True):
                tensor.copy_(first)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An error in one process is raised in all, so that none waits for it. This must enclose every exchange."""
        if self.group is None:
            yield
            return
        try:
            yield
        except FailedElsewhere:
            raise
        except BaseException as error:
            with suppress(FailedElsewhere):
                _roll_call(self.group, f"{type(error).__name__}: {error}")
            raise
        _roll_call(self.group)


class FailedElsewhere(ValueError):
    """Another process of the group has raised an error."""


def _roll_call(group: Any, failure: str = "") -> None:
    """Precedes every exchange. A process that fails cannot know which one the others have reached, but joins this."""
    count = torch.tensor([int(bool(failure))], device="cuda" if dist.get_backend(group) == "nccl" else "cpu")
    dist.all_reduce(count, group=group)
    if count:
        failures: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(failures, failure, group)
        rank = next(rank for rank, message in enumerate(failures) if message)
        raise FailedElsewhere(f"The process of rank {rank} failed with {failures[rank]}")


def collective(fit: Callable[P, T]) -> Callable[P, T]:
    """For a method that takes ``process_group=``: all its processes fail together."""

    @wraps(fit)
    def wrapped(*arguments: P.args, **options: P.kwargs) -> T:
        with Shards(options.get("process_group")).failing_together():
            return fit(*arguments, **options)

    return wrapped


ALONE = Shards()


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.group, whole = group, part.clone(memory_format=torch.contiguous_format)
        _roll_call(group)
        dist.all_reduce(whole, group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _AllSum.apply(upstream, ctx.group), None
