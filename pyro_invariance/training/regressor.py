"""A user's network, with the scaling that lets it train the same way in any units."""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.scm.pyro_internals import independent_copy
from pyro_invariance.training.layout import Layout
from pyro_invariance.training.losses.base import Loss
from pyro_invariance.training.raw_units import Scaling


class Head(nn.Module):
    """A network's output in float64 and in the response's units: shape (n,), or (n, outputs)."""

    centre: Tensor
    spread: Tensor

    def __init__(
        self, network: nn.Module, layout: Layout, rows: Tensor, loss: Loss, response: Tensor, standardize: bool
    ) -> None:
        """Under the squared error the intercept is the residual's mean. Under any other loss it is trained."""
        super().__init__()
        self.network, self.layout, self.outputs = network, layout, loss.outputs
        self.takes_two_logits = loss.name == "logistic"
        units, zero = loss.units(response), response.new_zeros(())
        self.register_buffer("centre", zero if units is None or loss.is_squared else units[0])
        self.register_buffer("spread", units[1] if units is not None and standardize else zero + 1)
        self.offset = None if units is None or loss.is_squared else nn.Parameter(torch.zeros_like(units[0]))
        count = rows.shape[1] - layout.width if layout.controls == "linear" else 0
        shape = (count,) if loss.outputs == 1 else (count, loss.outputs)
        self.control_slopes = nn.Parameter(response.new_zeros(shape)) if count else None

    def forward(self, inputs: Tensor) -> Tensor:
        output = self._checked(self.network(*self.layout.arguments(inputs)), inputs.shape[0]).double()
        if self.control_slopes is not None:
            output = output + inputs[:, self.layout.width :].double() @ self.control_slopes
        return self.centre + self.spread * (output if self.offset is None else output + self.offset)

    def _checked(self, output: Tensor, n: int) -> Tensor:
        shape = tuple(output.shape) if isinstance(output, Tensor) else None
        if self.takes_two_logits and shape == (n, 2):
            return output[:, 1] - output[:, 0]
        if shape == (n, self.outputs) or (self.outputs == 1 and shape == (n,)):
            return output.reshape(-1) if self.outputs == 1 else output
        got = f"a {type(output).__name__}" if shape is None else f"shape {shape}"
        wanted = f"one number for each of y's classes or columns, of shape (n, {self.outputs})"
        wanted = "one number per row, of shape (n,) or (n, 1)" if self.outputs == 1 else wanted
        raise ValueError(f"The network returned {got} for {n} rows. It must return {wanted}.")


class Regressor(nn.Module):
    """``intercept + head((inputs - centre) / scale)``."""

    centre: Tensor
    scale: Tensor
    intercept: Tensor

    def __init__(self, head: Head, design: Tensor, standardize: bool) -> None:
        super().__init__()
        self.head, layout = head, head.layout
        centre, scale = torch.zeros_like(design[0]), torch.ones_like(design[0])
        X, controls = slice(layout.width), slice(layout.width, None)
        for columns, scaling in ((X, layout.scaling), (controls, "columns")):
            if standardize and scaling and centre[columns].numel():
                values = design[:, columns].reshape(-1, 1) if scaling == "pooled" else design[:, columns]
                centre[columns] = values.mean(0)
                scale[columns] = values.std(0).masked_fill(constant_columns(values), 1.0)
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)
        self.register_buffer("intercept", design.new_zeros(()))
        self.eval()
        head(inputs := self.prepare(design[:2]))
        if not self.network(*layout.arguments(inputs)).requires_grad:
            raise ValueError("The network's output does not depend on its trainable parameters. Do not detach it.")

    def set_batch_norm(self, layers: list[_BatchNorm], design: Tensor) -> None:
        """Give these layers the statistics of the rows, for good."""
        for layer in layers:
            layer.reset_running_stats()
            layer.momentum, layer.training = None, True
        if layers:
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
        head, network, rows = self.head, independent_copy(self.network), design[:256]
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear) and layer.weight.requires_grad]
        with torch.no_grad():
            offset = self.intercept + head.centre + (0 if head.offset is None else head.spread * head.offset)
            if layers and None not in (layers[0].bias, layers[-1].bias) and len(layers[-1].bias) == head.outputs:
                first, last = layers[0], layers[-1]
                of_inputs = {first: (self.centre.to(first.weight), self.scale.to(first.weight))}
                of_output = {
                    last: (offset.to(last.bias).expand_as(last.bias), head.spread.to(last.bias).expand_as(last.bias))
                }
                Scaling(of_inputs if first.in_features == len(self.centre) else {}, of_output).fold()
                output, expected = network(*head.layout.arguments(rows.to(first.weight))), self(rows)
                if ((output.reshape(expected.shape) - expected).abs() <= 1e-3 * head.spread).all():
                    return network.state_dict()
        scaling = {"centre": self.centre, "scale": self.scale, "intercept": offset, "spread": head.spread}
        scaling |= {} if head.control_slopes is None else {"control_slopes": head.control_slopes.detach()}
        return copy.deepcopy({**self.network.state_dict(), **{f"scaling.{name}": scaling[name] for name in scaling}})

    def prepare(self, inputs: Tensor) -> Tensor:
        """Raw rows as the head takes them."""
        standard = (inputs.reshape(inputs.shape[0], -1).to(self.centre.device) - self.centre) / self.scale
        return standard.to(next(self.network.parameters()).dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        prediction = self.head(self.prepare(inputs)) + self.intercept
        return prediction.to(inputs) if inputs.is_floating_point() else prediction


def learning_batch_norms(network: nn.Module) -> list[_BatchNorm]:
    """Those that are not frozen. One without parameters is frozen if it is in evaluation mode."""
    layers = [module for module in network.modules() if isinstance(module, _BatchNorm)]
    return [layer for layer in layers if any([one.requires_grad for one in layer.parameters()] or [layer.training])]
