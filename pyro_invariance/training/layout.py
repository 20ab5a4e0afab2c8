"""How a flat row of X's columns and the controls becomes the arguments of a user's network."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.table import listed


@dataclass(frozen=True)
class Layout:
    """
    Attributes
    ----------
    row_shape : of one row of the network's first argument
    controls : as further columns of that; as a second argument; or added to the output, linearly
    scaling : whether X is standardised column by column, all together as pixels must be, or not at all
    takes_ids : whether X reaches the network as whole numbers
    """

    row_shape: tuple[int, ...]
    controls: Literal["joined", "second", "linear"]
    scaling: Literal["columns", "pooled"] | None
    takes_ids: bool = False

    @classmethod
    def of(cls, network: nn.Module, rows: Tensor, data: Dataset) -> Layout:
        """Found by running the network on a few ``rows`` of the design, which also creates lazy parameters."""
        schema, first = data.predictors.schema, next(network.parameters(), rows)
        width = rows.shape[1] - (0 if data.controls is None else len(data.controls.schema.design_names))
        is_lazy, is_whole = isinstance(first, nn.UninitializedParameter), not data.predictors.cells.is_floating_point()
        layout = cls(schema.row_shape or (width,), "linear", "columns")
        if _takes_second_argument(network) and data.controls is not None:
            layout = replace(layout, controls="second")
        if schema.row_shape and not is_lazy and first.shape[1:] != (width,):
            layout = replace(layout, scaling="pooled")
        has_table = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in network.modules())
        # A frozen first layer was trained on the values as they are, and an embedding looks them up.
        if has_table or not first.requires_grad:
            layout = replace(layout, scaling=None)
        as_ids = replace(layout, scaling=None, takes_ids=True)
        if not schema.row_shape and layout.controls == "linear":
            layout = replace(layout, row_shape=(rows.shape[1],), controls="joined")
        failures = []
        for trial in (layout, as_ids) if is_whole else (layout,):
            try:
                network(*trial.arguments(rows.to(first.dtype)))
            except (RuntimeError, IndexError, TypeError) as error:
                failures.append(error)
            else:
                return trial
        raise ValueError(
            f"The network failed on inputs of shape {(len(data.response), *layout.row_shape)}, with the columns "
            f"{listed(data.design_names)} (X, then the controls; labels as dummies): {failures[-1 if has_table else 0]}"
        ) from failures[0]

    @property
    def width(self) -> int:
        return torch.Size(self.row_shape).numel()

    def arguments(self, rows: Tensor) -> tuple[Tensor, ...]:
        X = (rows if self.controls == "joined" else rows[:, : self.width]).reshape(rows.shape[0], *self.row_shape)
        X = X.long() if self.takes_ids else X
        return (X, rows[:, self.width :]) if self.controls == "second" else (X,)


def _takes_second_argument(network: nn.Module) -> bool:
    _, *others = inspect.signature(network.forward).parameters.values()
    return bool(others) and (
        others[0].name == "controls"
        or (others[0].default is others[0].empty and others[0].kind is others[0].POSITIONAL_OR_KEYWORD)
    )
