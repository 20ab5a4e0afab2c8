"""A user's network, with the scaling that lets it train the same way in any units."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pyro_invariance.inputs.dataset import Dataset, constant_columns
from pyro_invariance.inputs.table import listed
from pyro_invariance.scm.pyro_internals import independent_copy
from pyro_invariance.training.raw_units import Scaling


class Head(nn.Module):
    """A network's output as one float64 number per row, in the response's units."""

    def __init__(self, network: nn.Module, spread: float, offset: Tensor | None) -> None:
        super().__init__()
        self.network, self.spread = network, spread
        self.centre = 0.0 if offset is None else float(offset)
        self.offset = 0.0 if offset is None else nn.Parameter(torch.zeros_like(offset))

    def get_extra_state(self) -> Tensor:
        """So that a state dict holds the response's units too."""
        return torch.tensor([self.centre, self.spread], dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.centre, self.spread = state.tolist()

    def forward(self, inputs: Tensor) -> Tensor:
        output = self.network(inputs)
        if not isinstance(output, Tensor) or output.shape not in ((len(inputs),), (len(inputs), 1)):
            got = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(
                f"The network returned {got} for {len(inputs)} rows. It must return one number per row, "
                "of shape (n,) or (n, 1)."
            )
        return self.centre + self.spread * (output.reshape(-1).double() + self.offset)


class Regressor(nn.Module):
    """``intercept + spread * network((inputs - centre) / scale)``, around a copy of the network."""

    centre: Tensor
    scale: Tensor
    intercept: Tensor

    def __init__(self, network: nn.Module, design: Tensor, data: Dataset, standardize: bool, offset: bool) -> None:
        """With ``offset`` the intercept is trained, since the loss does not make it the residual's mean."""
        super().__init__()
        if not isinstance(network, nn.Module) or not any(p.requires_grad for p in network.parameters()):
            raise ValueError(f"network must be an nn.Module with trainable parameters, but got {network!r}.")
        row_shape, response = data.predictors.schema.row_shape, data.response
        if row_shape and data.controls is not None:
            raise ValueError(f"Controls cannot be appended to rows of shape {row_shape}. Flatten X first.")
        centre, scale, first = torch.zeros_like(design[0]), torch.ones_like(design[0]), next(network.parameters())
        # A frozen first layer was trained on the values as they are, and cannot adapt to others.
        if standardize and first.requires_grad:
            # A convolution shares its weights among the pixels, which must then share one scale.
            is_dense = (
                row_shape is None or isinstance(first, nn.UninitializedParameter) or first.shape[1:] == design.shape[1:]
            )
            pooled = design if is_dense else design.reshape(-1, 1)
            centre += pooled.mean(0)
            scale *= pooled.std(0).masked_fill(constant_columns(pooled), 1.0)
        network = independent_copy(network).to(design.device)
        self.head = Head(network, float(response.std()) if standardize else 1.0, response.mean() if offset else None)
        self.row_shape = row_shape or (design.shape[1],)
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)
        self.register_buffer("intercept", design.new_zeros(()))
        self._batch_norms = [m for m in network.modules() if isinstance(m, _BatchNorm) and not _is_frozen(m)]
        self.eval()
        self._try(self.prepare(design), data.design_names)

    def _try(self, inputs: Tensor, names: list[str]) -> None:
        """Run the network once, which also creates lazy parameters."""
        try:
            output = self.head.network(inputs[:2])
        except RuntimeError as error:
            raise ValueError(
                f"The network failed on inputs of shape {tuple(inputs.shape)}, with the columns "
                f"{listed(names)} (X, then the controls; labels as dummies): {error}"
            ) from error
        self.head(inputs[:2])
        if not output.requires_grad:
            raise ValueError("The network's output does not depend on its trainable parameters. Do not detach it.")

    def set_batch_norm(self, design: Tensor) -> None:
        """Give the layers that are not frozen the statistics of these rows, for good."""
        for layer in self._batch_norms:
            layer.reset_running_stats()
            layer.momentum, layer.training = None, True
        if self._batch_norms:
            with torch.no_grad():
                self.head(self.prepare(design))
        self.eval()

    @property
    def network(self) -> nn.Module:
        return self.head.network

    def state_of_network(self, design: Tensor) -> dict[str, Tensor]:
        """A state dict under which the bare network is this model, in raw units.

        Where its outer linear layers cannot absorb the scaling, that is in extra entries, which make loading fail.
        """
        network, rows = copy.deepcopy(self.network), design[:256]
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
        with torch.no_grad():
            offset = self.intercept + self.head.centre + self.head.spread * self.head.offset
            if layers and layers[0].in_features == len(self.centre) and None not in (layers[0].bias, layers[-1].bias):
                of_inputs = self.centre.to(layers[0].weight), self.scale.to(layers[0].weight)
                bias = layers[-1].bias
                of_output = torch.full_like(bias, float(offset)), torch.full_like(bias, self.head.spread)
                Scaling({layers[0]: of_inputs}, {layers[-1]: of_output}).fold()
                output = network(rows.reshape(-1, *self.row_shape).to(layers[0].weight))
                if (output.reshape(-1) - self(rows)).abs().max() <= 1e-3 * self.head.spread:
                    return network.state_dict()
        spread = offset.new_tensor(self.head.spread)
        scaling = {"centre": self.centre, "scale": self.scale, "intercept": offset, "spread": spread}
        return copy.deepcopy({**self.network.state_dict(), **{f"scaling.{name}": scaling[name] for name in scaling}})

    def prepare(self, inputs: Tensor) -> Tensor:
        """Raw rows as the network takes them."""
        standard = (inputs.reshape(len(inputs), -1).to(self.centre.device) - self.centre) / self.scale
        return standard.reshape(-1, *self.row_shape).to(next(self.network.parameters()).dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        prediction = self.head(self.prepare(inputs)) + self.intercept
        return prediction.to(inputs) if inputs.is_floating_point() else prediction


def _is_frozen(layer: nn.Module) -> bool:
    return not any([parameter.requires_grad for parameter in layer.parameters()] or [layer.training])
