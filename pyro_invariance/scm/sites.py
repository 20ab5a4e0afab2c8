"""Where the rows lie in the value of a site."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.scm.pyro_internals import is_deterministic


@dataclass(frozen=True)
class Site:
    """A variable of the model. Users see its value as (n, *event), whatever layout its plates give it."""

    name: str
    event_shape: tuple[int, ...]
    other_axes: tuple[int, ...]
    """The shape in the model, without the rows."""
    row_axis: int | None
    """None for a site that is drawn once for all rows."""
    dtype: torch.dtype
    deterministic: bool

    @classmethod
    def from_probes(cls, first: Any, second: Any, sizes: tuple[int, int]) -> Site:
        """Find the rows by comparing the site's messages from runs of two sizes."""
        name, value = first["name"], first["value"]
        shapes = tuple(value.shape), tuple(second["value"].shape)
        moved = [axis for axis, pair in enumerate(zip(*shapes, strict=False)) if pair[0] != pair[1]]
        if (
            len(moved) > 1
            or len(shapes[0]) != len(shapes[1])
            or any((shapes[0][axis], shapes[1][axis]) != sizes for axis in moved)
        ):
            raise ValueError(
                f"Site {name!r} has shape {shapes[0]} with {sizes[0]} rows, but exactly one dimension may hold "
                "the rows. If a mean of shape (n, 1) comes from a network, use .squeeze(-1); if the site is a "
                "vector, use .to_event(1)."
            )
        if not moved:
            return cls(name, shapes[0], shapes[0], None, value.dtype, is_deterministic(first))
        other_axes = shapes[0][: moved[0]] + shapes[0][moved[0] + 1 :]
        # Plates to the right of the rows leave a dimension of length one in the sites outside them.
        padding = max((-frame.dim - 1 for frame in first["cond_indep_stack"] if frame.vectorized), default=0)
        event_shape = tuple(size for axis, size in enumerate(other_axes) if size > 1 or axis >= padding)
        return cls(name, event_shape, other_axes, moved[0], value.dtype, is_deterministic(first))

    def model_shape(self, n: int) -> tuple[int, ...]:
        if self.row_axis is None:
            return self.other_axes
        return (*self.other_axes[: self.row_axis], n, *self.other_axes[self.row_axis :])

    def user_shape(self, n: int) -> tuple[int, ...]:
        return self.event_shape if self.row_axis is None else (n, *self.event_shape)

    def from_model(self, value: Tensor, n: int) -> Tensor:
        if value.shape != self.model_shape(n):
            raise ValueError(
                f"Site {self.name!r} has shape {tuple(value.shape)} with {n} rows; expected "
                f"{self.model_shape(n)}. The row plate must have size n and no subsample_size."
            )
        return value if self.row_axis is None else value.movedim(self.row_axis, 0).reshape(self.user_shape(n))

    def to_model(self, value: Tensor) -> Tensor:
        if self.row_axis is None:
            return value
        return value.reshape(len(value), *self.other_axes).movedim(0, self.row_axis)
