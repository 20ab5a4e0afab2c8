"""A network whose first part is frozen, such as a pretrained encoder. That part's features are computed once."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.training.layout import Layout

_ROWS_AT_ONCE, _CELLS_AT_ONCE = 256, 2**20
_MOST_CELLS = 2**27
"""Of all rows' features. More are computed anew in every pass."""


class _Tracer(fx.Tracer):
    def __init__(self, frozen: frozenset[str]) -> None:
        super().__init__()
        self.frozen = frozen

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return name in self.frozen or super().is_leaf_module(module, name)


class _Stages(NamedTuple):
    """The steps of a network's forward pass."""

    arguments: list[fx.Node]
    first: list[fx.Node]
    features: list[fx.Node]
    """Those of the first that the rest reads."""
    rest: list[fx.Node]


class Staged(nn.Module):
    """A network in two stages: ``features`` of X that no trained parameter affects, and ``forward`` of those."""

    def __init__(self, network: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.network, self.layout = network, layout
        self.trained = frozenset(name for name, tensor in network.named_parameters() if tensor.requires_grad)
        self.examples: list[tuple[tuple[int, ...], torch.dtype]] = []

    @classmethod
    def of(cls, network: nn.Module, layout: Layout, rows: Tensor, n: int) -> Staged | None:
        """None if nothing is frozen, or ``torch.fx`` cannot follow the network."""
        staged = cls(network, layout)
        if all(tensor.requires_grad for tensor in network.parameters()):
            return None
        try:
            is_useful = any(
                node.op == "call_module" and staged._holds_parameters(node) for node in staged._stages.first
            )
            values = staged._feature_values(rows)
        except (RuntimeError, TypeError, ValueError):
            return None
        if not (is_useful and all(isinstance(value, Tensor) and value.shape[:1] == rows.shape[:1] for value in values)):
            return None
        staged.examples = [(tuple(value.shape[1:]), value.dtype) for value in values]
        return staged if n * staged.width <= _MOST_CELLS else None

    @property
    def width(self) -> int:
        return sum(torch.Size(shape).numel() for shape, _ in self.examples)

    def layout_of_features(self) -> Layout:
        """Only a new dense head gets them standardised. Other layers may be pretrained on them as they are."""
        first = next(tensor for tensor in self.parameters() if tensor.requires_grad)
        is_dense = len(self.examples) == 1 and first.shape[1:] == (self.width,)
        return Layout((self.width,), self.layout.controls, "columns" if is_dense else None)

    def _is_trained(self, name: str) -> bool:
        return any(f"{own}.".startswith(f"{name}.") for own in self.trained)

    def _holds_parameters(self, node: fx.Node) -> bool:
        return any(True for _ in self.network.get_submodule(str(node.target)).parameters())

    @cached_property
    def _stages(self) -> _Stages:
        frozen = frozenset(name for name, _ in self.network.named_modules() if not self._is_trained(name))
        nodes = list(_Tracer(frozen).trace(self.network).nodes)
        arguments = [node for node in nodes if node.op == "placeholder"]
        of_x, is_late = {arguments[0]}, set(arguments[1:])
        for node in nodes:
            sources = set(node.all_input_nodes)
            is_trained = node.op in ("call_module", "get_attr") and self._is_trained(str(node.target))
            if is_trained or sources & is_late or node.op == "output":
                is_late.add(node)
            elif sources & of_x:
                of_x.add(node)
        steps = [node for node in nodes if node.op != "placeholder"]
        features = [node for node in nodes if node in of_x and set(node.users) & is_late]
        first, rest = ([node for node in steps if node not in others] for others in (is_late, of_x))
        return _Stages(arguments, first, features, rest)

    def _run(self, steps: list[fx.Node], known: dict[fx.Node, Any]) -> dict[fx.Node, Any]:
        interpreter = fx.Interpreter(self.network, garbage_collect_values=False, graph=steps[0].graph)
        interpreter.env = known
        for node in steps:
            known[node] = getattr(interpreter, node.op)(node.target, *interpreter.fetch_args_kwargs_from_env(node))
        return known

    def _feature_values(self, X: Tensor) -> list[Any]:
        stages, dtype = self._stages, next(self.parameters()).dtype
        values = self._run(stages.first, {stages.arguments[0]: self.layout.arguments(X.to(dtype))[0]})
        return [values[node] for node in stages.features]

    def features(self, X: Tensor) -> Tensor:
        return torch.cat([value.reshape(value.shape[0], -1).double() for value in self._feature_values(X)], 1)

    def forward(self, features: Tensor, *controls: Tensor) -> Tensor:
        stages, sizes = self._stages, [torch.Size(shape).numel() for shape, _ in self.examples]
        known: dict[fx.Node, Any] = {node: node.args[0] for node in stages.arguments[1:] if node.args}
        known |= zip(stages.arguments[1:], controls, strict=False)
        for node, part, (shape, dtype) in zip(stages.features, features.split(sizes, 1), self.examples, strict=True):
            known[node] = part.reshape(part.shape[0], *shape).to(dtype)
        return self._run(stages.rest, known)[stages.rest[-1]]

    @torch.no_grad()
    def with_features(self, data: Dataset) -> Dataset:
        """In place of X."""
        table, dtype = data.predictors, next(self.parameters()).dtype
        chunks = table.cells.split(max(8, min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // table.cells.shape[1])))
        cells = torch.cat([self.features(table.schema.design(rows, "X")).to(dtype) for rows in chunks])
        schema = Schema(tuple(f"feature{position}" for position in range(self.width)), (None,) * self.width)
        return replace(data, predictors=Table("X", cells, schema))

    def __getstate__(self) -> dict[str, Any]:
        """Without the traced steps, which are code."""
        return {name: value for name, value in super().__getstate__().items() if name != "_stages"}


class Encoded(nn.Module):
    """The fitted model of a :class:`Staged` network, on raw rows."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def encode(self, inputs: Tensor) -> Tensor:
        """The features, and then the controls."""
        staged = self.model.network
        rows = inputs.flatten(1).to(self.model.centre.device)
        return torch.cat([staged.features(rows), rows[:, staged.layout.width :].double()], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        prediction = self.model(self.encode(inputs))
        return prediction.to(inputs) if inputs.is_floating_point() else prediction
