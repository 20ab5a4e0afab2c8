"""How each row's prediction changes with each parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from pyro_invariance.training.constants import MOST_PARAMETERS, MOST_PASSES

Function = Callable[[Any], Tensor]
"""From rows to one number for each. Its layers may see each row several times in succession."""


class Tangents:
    """The Jacobian of a function of rows. All linear layers take one backward pass; any other parameter takes one."""

    def __init__(self, function: Function, tensors: Sequence[Tensor], layers: list[nn.Linear]) -> None:
        self.function, self.tensors, self.layers = function, tensors, layers

    @classmethod
    def of(
        cls,
        function: Function,
        tensors: Sequence[Tensor],
        modules: Iterable[nn.Module],
        inputs: Any,
        most_passes: int = MOST_PASSES,
    ) -> Tangents | None:
        """None if the Jacobian would cost too much, or the function cannot be differentiated twice."""
        if sum(tensor.numel() for tensor in tensors) > MOST_PARAMETERS:
            return None
        tangents = cls(function, tensors, [module for module in modules if isinstance(module, nn.Linear)])
        # A layer may mix rows, share its weights or have another forward. Autograd is the judge.
        mix = torch.arange(len(inputs), dtype=torch.float64, device=tensors[0].device).cos()
        gradients = torch.autograd.grad(function(inputs).double() @ mix, tensors, materialize_grads=True)
        expected = {id(tensor): gradient.flatten() for tensor, gradient in zip(tensors, gradients, strict=True)}

        def is_right(key: int, block: Tensor) -> bool:
            return bool((block @ mix - expected[key]).norm() <= 1e-3 * block.norm())

        wrong = {key for key, block in tangents._of_layers(inputs).items() if not is_right(key, block)}
        tangents.layers = [layer for layer in tangents.layers if not wrong & {id(layer.weight), id(layer.bias)}]
        quick = tangents._of_layers(inputs)
        if sum(tensor.numel() for tensor in tensors if id(tensor) not in quick) > most_passes:
            return None
        try:
            blocks = tangents._blocks(inputs)
        except RuntimeError:
            return None
        return tangents if all(map(is_right, map(id, tensors), blocks)) else None

    def __call__(self, inputs: Any) -> Tensor:
        """Shape (parameters, n), in float64, at the parameters that are in place."""
        with torch.enable_grad():
            return torch.cat(self._blocks(inputs))

    def _blocks(self, inputs: Any) -> list[Tensor]:
        blocks = self._of_layers(inputs)
        if others := [tensor for tensor in self.tensors if id(tensor) not in blocks]:
            prediction = self.function(inputs)
            # The gradient of ``prediction @ mix`` is linear in mix, with the Jacobian as its coefficients.
            mix = torch.zeros_like(prediction, requires_grad=True)
            gradients = torch.autograd.grad(prediction, others, mix, create_graph=True, materialize_grads=True)
            for tensor, gradient in zip(others, gradients, strict=True):
                entries = gradient.flatten() + 0 * mix[0]
                rows = [torch.autograd.grad(entry, mix, retain_graph=True)[0] for entry in entries]
                blocks[id(tensor)] = torch.stack(rows).double()
        return [blocks[id(tensor)] for tensor in self.tensors]

    def _of_layers(self, inputs: Any) -> dict[int, Tensor]:
        """By the ``id`` of a weight or bias."""
        calls: list[tuple[nn.Linear, Tensor, Tensor]] = []

        def record(layer: nn.Linear, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if output.requires_grad and given and output.numel() % (len(inputs) * layer.out_features) == 0:
                calls.append((layer, given[0].detach(), output))
            return output.clone()  # the next layer may work in place

        if not self.layers:
            return {}
        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(record, prepend=True))
            total = self.function(inputs).sum()
        slopes = torch.autograd.grad(total, [call[2] for call in calls], materialize_grads=True) if calls else ()
        blocks: dict[int, Tensor] = {}
        for (layer, given, _), slope in zip(calls, slopes, strict=True):
            given, slope = (part.reshape(len(inputs), -1, part.shape[-1]) for part in (given, slope))
            if given.shape[1] == 1:
                given, slope = (part[:, 0].T.double().contiguous() for part in (given, slope))
                parts = (slope[:, None] * given).flatten(end_dim=1), slope
            else:
                parts = (slope.mT @ given).flatten(1).T.double(), slope.sum(1).T.double()
            for key, part in zip((id(layer.weight), id(layer.bias)), parts, strict=True):
                blocks[key] = blocks[key] + part if key in blocks else part
        return {key: blocks[key] for key in map(id, self.tensors) if key in blocks}
