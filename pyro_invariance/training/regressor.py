"""A user's network, with the scaling that lets it train the same way in any units."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import constant_columns


class Head(nn.Module):
    """A network's output as one float64 number per row, in the response's units."""

    def __init__(self, network: nn.Module, spread: float) -> None:
        super().__init__()
        self.network, self.spread = network, spread

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.network(inputs)
        if not isinstance(output, Tensor) or output.shape not in ((len(inputs),), (len(inputs), 1)):
            got = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(
                f"The network returned {got} for {len(inputs)} rows. It must return one number per row, "
                "of shape (n,) or (n, 1)."
            )
        return self.spread * output.reshape(-1).double()


class Regressor(nn.Module):
    """``intercept + spread * network((inputs - centre) / scale)``, around a copy of the network."""

    centre: Tensor
    scale: Tensor
    intercept: Tensor

    def __init__(
        self,
        network: nn.Module,
        design: Tensor,
        response: Tensor,
        row_shape: tuple[int, ...] | None,
        standardize: bool,
    ) -> None:
        super().__init__()
        centre, scale = torch.zeros_like(design[0]), torch.ones_like(design[0])
        if standardize:
            # The pixels of an image share one scale.
            pooled = design if row_shape is None else design.reshape(-1, 1)
            centre += pooled.mean(0)
            scale *= pooled.std(0).masked_fill(constant_columns(pooled), 1.0)
        self.head = Head(copy.deepcopy(network).to(design.device), float(response.std()) if standardize else 1.0)
        self.row_shape = row_shape or (design.shape[1],)
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)
        self.register_buffer("intercept", design.new_zeros(()))
        self.eval()

    @property
    def network(self) -> nn.Module:
        return self.head.network

    def prepare(self, inputs: Tensor) -> Tensor:
        """Raw rows as the network takes them."""
        standard = (inputs.reshape(len(inputs), -1).to(self.centre.device) - self.centre) / self.scale
        return standard.reshape(-1, *self.row_shape).to(next(self.parameters()).dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        prediction = self.head(self.prepare(inputs)) + self.intercept
        return prediction.to(inputs) if inputs.is_floating_point() else prediction
